//! A repository on a model hub, reached only by its `resolve` URLs.

mod downloaders;
mod request;

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::records::Published;
use crate::{Result, StorageError};
pub(crate) use downloaders::Downloaders;
use request::{Answer, Failure};

pub const K3_REPO: &str = "moonshotai/Kimi-K3";
pub const DSPARK_REPO: &str = "Inferact/Kimi-K3-DSpark";
pub const QWEN_REPOS: [&str; 2] = ["Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-1.7B-Base"];
const PINNED: [(&str, &str); 4] = [
    (K3_REPO, "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721"),
    (DSPARK_REPO, "cf6b8244620e7ea4b0651d214f28e89eac75bed6"),
    (QWEN_REPOS[0], "da87bfb608c14b7cf20ba1ce41287e8de496c0cd"),
    (QWEN_REPOS[1], "ea980cb0a6c2ae4b936e82123acc929f1cec04c1"),
];

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// For connecting, for the headers, and for a body, which is then asked for again from where it got to.
const TIMEOUT: Duration = Duration::from_secs(30);
/// A hub that ignores ranges can't be asked again like that.
const WHOLE_FILE_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
/// From such a hub, this much of a file may be read and dropped to get at a part.
const LONGEST_SKIP: u64 = 256 << 20;
/// Failures in a row that bring no new byte. The pause between them doubles: 16 s in all.
const TRIES: u32 = 7;
/// A transfer that has got somewhere holds out for about eight minutes.
const TRIES_UNDER_WAY: u32 = 22;
const FIRST_PAUSE: Duration = Duration::from_millis(250);

pub struct Repo {
    agent: Agent,
    endpoint: String,
    pub name: String,
    pub revision: String,
    token: Option<String>,
    /// Where files were redirected to. Only `resolve` URLs count against the hub's rate limit.
    signed: Mutex<HashMap<String, String>>,
    not_before: Mutex<Instant>,
    ignores_ranges: AtomicBool,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn token() -> Option<String> {
    let home = variable("HF_HOME").map(Into::into).or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")));
    let saved = || {
        std::fs::read_to_string(home?.join("token")).ok().map(|text| text.trim_start_matches('\u{feff}').trim().into())
    };
    variable("HF_TOKEN").or_else(saved).filter(|token: &String| !token.is_empty())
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
            .max_idle_connections_per_host(16);
        let config = config.user_agent(concat!("deltafin/", env!("CARGO_PKG_VERSION"))).timeout_connect(Some(TIMEOUT));
        Ok(Self {
            agent: config.timeout_resolve(Some(TIMEOUT)).timeout_recv_response(Some(TIMEOUT)).build().into(),
            endpoint: variable("HF_ENDPOINT")
                .or(endpoint)
                .as_deref()
                .unwrap_or(DEFAULT_ENDPOINT)
                .trim_end_matches('/')
                .into(),
            name: name.into(),
            revision: revision.or(pinned).unwrap_or("main").into(),
            token: token(),
            signed: Mutex::default(),
            not_before: Mutex::new(Instant::now()),
            ignores_ranges: false.into(),
        })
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
        tries: u32,
        mut attempt: impl FnMut() -> (std::result::Result<T, Failure>, u64),
    ) -> Result<Option<T>> {
        let (mut failures, mut furthest) = (0, 0);
        loop {
            let problem = match attempt() {
                (Ok(value), _) => return Ok(Some(value)),
                (Err(Failure::NoSuchFile), _) => return Ok(None),
                (Err(Failure::Lasting(error)), _) => return Err(error),
                (Err(Failure::Passing(_)), got) if got > furthest => {
                    (failures, furthest) = (0, got);
                    continue;
                }
                (Err(Failure::Passing(problem)), _) => problem,
            };
            failures += 1;
            if failures >= if furthest > 0 && tries == TRIES { TRIES_UNDER_WAY } else { tries } {
                return Err(self.complain(
                    file,
                    format_args!("{problem}; check the network, HF_ENDPOINT and any proxy, and try again"),
                ));
            }
            std::thread::sleep((FIRST_PAUSE * (1 << (failures - 1).min(8))).min(TIMEOUT));
        }
    }

    /// A file's size and hash, and the commit that the revision stands for.
    pub(crate) fn about(&self, file: &str) -> Result<Option<(Published, Option<String>)>> {
        let describe = |Answer { size, sha256, commit, mut body, .. }| {
            let counted =
                || std::io::copy(&mut body, &mut std::io::sink()).map_err(|cause| Failure::Passing(cause.to_string()));
            Ok((Published { size: size.map_or_else(counted, Ok)?, sha256 }, commit))
        };
        self.persist(file, TRIES, || (self.request(file, 0..1, false, TIMEOUT).and_then(describe), 0))
    }

    /// Hands `sink` some bytes of a file of `size` bytes, in order, however often the transfer breaks off.
    pub(crate) fn read(
        &self,
        file: &str,
        size: u64,
        bytes: Range<u64>,
        tries: u32,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut next, mut buffer) = (bytes.start, vec![0; (bytes.end - bytes.start).min(1 << 20) as usize]);
        let mut attempt = |next: &mut u64| {
            let timeout = if self.ignores_ranges.load(Relaxed) { WHOLE_FILE_TIMEOUT } else { TIMEOUT };
            let Answer { size: actual, start, mut body, .. } = self.request(file, *next..bytes.end, true, timeout)?;
            if let Some(actual) = actual.filter(|&actual| actual != size) {
                return Err(Failure::Lasting(self.complain(
                    file,
                    format_args!("it has {actual} bytes there, not {size}; the hub's files have changed"),
                )));
            }
            self.ignores_ranges.fetch_or(start < *next, Relaxed);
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
            Ok(())
        };
        let done = self.persist(file, tries, || {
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
        self.read(file, size, bytes, TRIES, sink)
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
