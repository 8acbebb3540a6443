//! A repository on a model hub, reached only by its `resolve` URLs.

mod cache;
mod downloaders;
mod outage;
mod request;
mod token;

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

use crate::records::Published;
use crate::{Result, StorageError};
pub use cache::cached_models;
pub(crate) use downloaders::{Downloaders, MOST_OPEN_FILES};
use outage::Outage;
use request::{Answer, Failure};
use token::Token;

pub const K3_REPO: &str = "moonshotai/Kimi-K3";
pub const K31_REPO: &str = "moonshotai/Kimi-K3.1-Pro";
pub const DSPARK_REPO: &str = "Inferact/Kimi-K3-DSpark";
pub const QWEN_REPOS: [&str; 2] = ["Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-1.7B-Base"];
const PINNED: [(&str, &str); 5] = [
    (K31_REPO, "d9e99b0792a5e93b78ea9bea62a68167e36ddd9e"),
    (K3_REPO, "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721"),
    (DSPARK_REPO, "cf6b8244620e7ea4b0651d214f28e89eac75bed6"),
    (QWEN_REPOS[0], "da87bfb608c14b7cf20ba1ce41287e8de496c0cd"),
    (QWEN_REPOS[1], "ea980cb0a6c2ae4b936e82123acc929f1cec04c1"),
];

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// For connecting, and for each silence after that.
const TIMEOUT: Duration = Duration::from_secs(30);
/// From a hub that ignores ranges, this much of a file may be read and dropped to get at a part.
const LONGEST_SKIP: u64 = 256 << 20;
/// Between tries. It doubles from the first to the second.
const PAUSE: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(4)];
/// For a pass, whose requests may be cancelled meanwhile.
const BRIEF_TRIES: u32 = 3;
const MOST_CONNECTIONS: usize = 64;
const PROXY_VARIABLES: [&str; 6] = ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

/// What is done while the hub is down.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Waiting {
    Here,
    /// The caller gets an error that is [worth waiting out](StorageError::is_worth_waiting_out).
    InCaller,
}

pub struct Repo {
    agent: Agent,
    endpoint: String,
    pub name: String,
    pub revision: String,
    token: Option<Token>,
    /// Where files were redirected to. Only `resolve` URLs count against the hub's rate limit.
    signed: Mutex<HashMap<String, Arc<Mutex<Option<String>>>>>,
    not_before: Mutex<Instant>,
    outage: Mutex<Outage>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Safe both in a URL and as a folder's name.
pub(crate) fn is_plain(name: &str) -> bool {
    (1..=200).contains(&name.len())
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

impl Repo {
    /// By default, at its pinned revision or else at `main`.
    pub fn new(name: &str, revision: Option<&str>) -> Result<Self> {
        Self::at(None, name, revision)
    }

    pub fn is_id(name: &str) -> bool {
        name.split_once('/').is_some_and(|(owner, model)| is_plain(owner) && is_plain(model))
    }

    pub(crate) fn at(endpoint: Option<String>, name: &str, revision: Option<&str>) -> Result<Self> {
        if !Self::is_id(name) {
            return Err(StorageError::Refused(format!("{name:?} is not a hub id such as {K3_REPO}")));
        }
        let pinned = PINNED.iter().find(|(repo, _)| *repo == name).map(|(_, revision)| *revision);
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds in a fraction of aws-lc's time")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(MOST_CONNECTIONS)
            .max_idle_connections_per_host(MOST_CONNECTIONS)
            .max_idle_age(2 * TIMEOUT)
            .user_agent(concat!("deltafin/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(TIMEOUT))
            .timeout_connect(Some(TIMEOUT))
            .timeout_recv_response(Some(TIMEOUT))
            .timeout_per_read(Some(TIMEOUT));
        if let Some(name) = PROXY_VARIABLES.into_iter().find(|name| variable(name).is_some())
            && Proxy::try_from_env().is_none()
        {
            tracing::warn!(
                "{name} is no proxy's URL, such as http://HOST:PORT or socks5://HOST:PORT; connecting directly"
            );
        }
        Ok(Self {
            agent: config.build().into(),
            endpoint: variable("HF_ENDPOINT")
                .or(endpoint)
                .as_deref()
                .unwrap_or(DEFAULT_ENDPOINT)
                .trim_end_matches('/')
                .into(),
            name: name.into(),
            revision: revision.or(pinned).unwrap_or("main").into(),
            token: Token::find(),
            signed: Mutex::default(),
            not_before: Mutex::new(Instant::now()),
            outage: Mutex::default(),
        })
    }

    /// For one that the model was installed from.
    pub(crate) fn known(self) -> Self {
        Self { outage: Mutex::new(Outage::of_a_known_hub(Instant::now())), ..self }
    }

    fn url(&self, file: &str) -> String {
        format!("{}/{}/resolve/{}/{file}", self.endpoint, self.name, self.revision)
    }

    pub(crate) fn complain(&self, file: &str, problem: impl std::fmt::Display) -> StorageError {
        // An endpoint may hold a password.
        let url = self.url(file);
        StorageError::Hub {
            url: url.rsplit_once('@').map_or(&*url, |(_, rest)| rest).into(),
            problem: problem.to_string(),
        }
    }

    /// `attempt` also says how far it has got. `None` if there is no such file.
    fn persist<T>(
        &self,
        file: &str,
        waiting: Waiting,
        mut attempt: impl FnMut() -> (std::result::Result<T, Failure>, u64),
    ) -> Result<Option<T>> {
        let mut failures = 0;
        let mut furthest = 0;
        loop {
            let problem = match attempt() {
                (Ok(value), _) => {
                    lock(&self.outage).end();
                    return Ok(Some(value));
                }
                (Err(Failure::NoSuchFile), _) => return Ok(None),
                (Err(Failure::Lasting(error)), _) => return Err(error),
                (Err(Failure::Passing(_)), got) if got > furthest => {
                    lock(&self.outage).end();
                    failures = 0;
                    furthest = got;
                    continue;
                }
                (Err(Failure::Passing(problem)), _) => problem,
            };
            failures += 1;
            if !lock(&self.outage).bears(&problem, Instant::now()) && failures >= BRIEF_TRIES {
                return Err(self.complain(
                    file,
                    format_args!("{problem}; check the network, HF_ENDPOINT and any proxy, and try again"),
                ));
            }
            if waiting == Waiting::InCaller && failures >= BRIEF_TRIES {
                return Err(StorageError::hub_is_down(file, problem));
            }
            std::thread::sleep(PAUSE[1].min(PAUSE[0] * (1 << (failures - 1).min(8))));
        }
    }

    /// A file's size and hash, and the commit that the revision stands for.
    pub(crate) fn about(&self, file: &str) -> Result<Option<(Published, Option<String>)>> {
        let describe = |Answer { size, sha256, commit, mut body, .. }| {
            let counted =
                || std::io::copy(&mut body, &mut std::io::sink()).map_err(|cause| Failure::Passing(cause.to_string()));
            let size = size.map_or_else(counted, Ok)?;
            request::keep_connection(body);
            Ok((Published { size, sha256 }, commit))
        };
        self.persist(file, Waiting::Here, || (self.peek(file).and_then(describe), 0))
    }

    /// Hands `sink` some bytes of a file of `size` bytes, in order, however often the transfer breaks off.
    pub(crate) fn read(
        &self,
        file: &str,
        size: u64,
        bytes: Range<u64>,
        waiting: Waiting,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut next, mut buffer) = (bytes.start, vec![0; (bytes.end - bytes.start).min(1 << 20) as usize]);
        let mut attempt = |next: &mut u64| {
            let Answer { size: actual, start, mut body, .. } = self.request(file, &(*next..bytes.end))?;
            if let Some(actual) = actual.filter(|&actual| actual != size) {
                return Err(Failure::Lasting(self.complain(
                    file,
                    format_args!("it has {actual} bytes there, not {size}; the hub's files have changed"),
                )));
            }
            if *next - start > LONGEST_SKIP && bytes.end < size {
                return Err(Failure::Lasting(self.complain(
                    file,
                    "the hub ignores ranges, so parts can't be fetched; use `deltafin setup --full`",
                )));
            }
            let broke = |cause: std::io::Error| Failure::Passing(format!("the transfer broke off: {cause}"));
            std::io::copy(&mut body.by_ref().take(*next - start), &mut std::io::sink()).map_err(broke)?;
            while *next < bytes.end {
                let room = buffer.len().min((bytes.end - *next) as usize);
                let count = Some(body.read(&mut buffer[..room]).map_err(broke)?).filter(|&count| count > 0);
                let count = count.ok_or_else(|| broke(std::io::ErrorKind::UnexpectedEof.into()))?;
                sink(&buffer[..count]).map_err(Failure::Lasting)?;
                *next += count as u64;
            }
            request::keep_connection(body);
            Ok(())
        };
        let done = self.persist(file, waiting, || {
            (if next < bytes.end { attempt(&mut next) } else { Ok(()) }, next - bytes.start)
        })?;
        done.ok_or_else(|| self.complain(file, "the hub has no such file"))
    }

    pub(crate) fn read_patiently(
        &self,
        file: &str,
        size: u64,
        bytes: Range<u64>,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.read(file, size, bytes, Waiting::Here, sink)
    }

    pub(crate) fn bytes(&self, file: &str, size: u64, bytes: Range<u64>) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        let mut keep = |more: &[u8]| {
            all.extend_from_slice(more);
            Ok(())
        };
        self.read_patiently(file, size, bytes, &mut keep).map(|()| all)
    }
}
