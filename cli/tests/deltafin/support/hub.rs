//! A model hub on loopback, with a store behind it on another port, that can be made to misbehave.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::{Deltafin, repo};

pub const TINY: &str = "test/tiny";
pub const MINI: &str = "test/mini";
pub const SEEING: &str = "test/seeing";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
pub struct Manners {
    pub is_down: bool,
    pub ignores_ranges: bool,
    /// It has no file of this name.
    pub lacks: Option<&'static str>,
    /// Every other body of the store's breaks off after this many bytes.
    pub breaks_off: Option<usize>,
    /// The request of this number is told to wait a second.
    pub throttles: Option<usize>,
    /// Signatures expire with every this many requests.
    pub signature_life: Option<usize>,
    /// So many long bodies have a wrong byte.
    pub corrupts: usize,
    /// Once this much has been sent in all, bodies hang.
    pub hangs_after: Option<usize>,
    pub claims_size: Option<u64>,
    /// This token gets a 401, whatever is asked for.
    pub refuses_token: Option<&'static str>,
    /// The next long body is sent in 33 pieces, a second apart.
    pub trickles: bool,
    pub connections: usize,
    pub sent: usize,
    /// Each request's line and headers, in lower case.
    pub requests: Vec<String>,
    pub came_too_soon: bool,
    pub throttled: Option<std::time::Instant>,
}

pub struct Hub {
    pub url: String,
    manners: Arc<Mutex<Manners>>,
}

impl Hub {
    pub fn start(manners: Manners) -> Self {
        let [hub, store] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [url, store_url] = [&hub, &store].map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let manners = Arc::new(Mutex::new(manners));
        for listener in [hub, store] {
            let (manners, store_url) = (manners.clone(), store_url.clone());
            std::thread::spawn(move || {
                for socket in listener.incoming().flatten() {
                    let (manners, store_url) = (manners.clone(), store_url.clone());
                    std::thread::spawn(move || answer(socket, &manners, &store_url));
                }
            });
        }
        Self { url, manners }
    }

    pub fn manners(&self) -> MutexGuard<'_, Manners> {
        self.manners.lock().unwrap()
    }

    pub fn command(&self, root: &Path, args: &[&str]) -> Deltafin {
        Deltafin::new(args).root(root).env("HF_ENDPOINT", &self.url)
    }
}

fn file(path: &str) -> Option<Vec<u8>> {
    let (name, rest) = path.trim_start_matches('/').split_once("/resolve/")?;
    let folder = match name {
        TINY | "moonshotai/Kimi-K3" => "fixtures/k3-tiny",
        SEEING => "fixtures/vision-tiny",
        "moonshotai/Kimi-K3.1-Pro" => "fixtures/k31-tiny",
        MINI => "mini/k3-mini",
        "Inferact/Kimi-K3-DSpark" => "fixtures/dspark-tiny",
        "Qwen/Qwen3-0.6B-Base" | "Qwen/Qwen3-1.7B-Base" => "mini/qwen-mini",
        _ => return None,
    };
    std::fs::read(repo(folder).join(rest.split_once('/')?.1)).ok()
}

fn answer(mut socket: TcpStream, manners: &Mutex<Manners>, store: &str) {
    manners.lock().unwrap().connections += 1;
    socket.set_nodelay(true).unwrap();
    let mut lines = BufReader::new(socket.try_clone().unwrap()).lines().map_while(Result::ok);
    loop {
        let head = Vec::from_iter(lines.by_ref().take_while(|line| !line.is_empty())).join("\n");
        let Some(target) = head.split(' ').nth(1) else { return };
        let (status, headers, body, sends) = reply(target, &head.to_lowercase(), &mut manners.lock().unwrap(), store);
        let head = format!("HTTP/1.1 {status} -\r\n{headers}content-length: {}\r\n\r\n", body.len());
        let bytes = [head.as_bytes(), &body[..sends]].concat();
        let trickles = sends > 100_000 && std::mem::take(&mut manners.lock().unwrap().trickles);
        for piece in bytes.chunks(bytes.len().div_ceil(if trickles { 33 } else { 1 })) {
            socket.write_all(piece).ok();
            std::thread::sleep(Duration::from_secs(trickles.into()));
        }
        if sends < body.len() {
            if manners.lock().unwrap().hangs_after.is_some() {
                lines.for_each(drop);
            }
            return;
        }
    }
}

/// The status, further headers, the body, and how much of that is sent.
fn reply(target: &str, head: &str, manners: &mut Manners, store: &str) -> (u16, String, Vec<u8>, usize) {
    manners.requests.push(head.into());
    let (number, empty) = (manners.requests.len(), |status, headers: String| (status, headers, Vec::new(), 0));
    let signature = manners.signature_life.map_or(0, |life| number / life);
    // A URL that was signed in answer to a range is good for that range alone.
    let asked = head.lines().find_map(|line| line.strip_prefix("range: bytes="));
    let (target, tied_to) = target.split_once("&range=").map_or((target, None), |(rest, range)| (rest, Some(range)));
    let (path, signed) =
        target.split_once("?signature=").map_or((target, None), |(path, signed)| (path, signed.parse().ok()));
    manners.came_too_soon |=
        signed.is_none() && manners.throttled.is_some_and(|when| (400..900).contains(&when.elapsed().as_millis()));
    let (path, is_cached) = path.strip_prefix("/cache").map_or((path, false), |path| (path, true));
    let content = match file(path).filter(|_| manners.lacks.is_none_or(|name| !path.ends_with(name))) {
        _ if manners.is_down => return empty(502, String::new()),
        _ if manners.refuses_token.is_some_and(|token| head.contains(token)) => return empty(401, String::new()),
        _ if tied_to.is_some() && tied_to != asked => return empty(403, String::new()),
        _ if manners.throttles == Some(number) => {
            manners.throttled = Some(std::time::Instant::now());
            return empty(429, "ratelimit: \"resolvers\";r=0;t=1\r\n".into());
        }
        _ if signed.is_some_and(|signed: usize| signed + 1 < signature) => return empty(403, String::new()),
        None => return empty(404, "x-error-code: EntryNotFound\r\n".into()),
        Some(content) if signed.is_none() && path.ends_with(".safetensors") => {
            let (size, hash) =
                (manners.claims_size.unwrap_or(content.len() as u64), hex::encode(Sha256::digest(content)));
            let tie = asked.map(|range| format!("&range={range}")).unwrap_or_default();
            return empty(
                302,
                format!(
                    "location: {store}{path}?signature={signature}{tie}\r\nx-linked-size: {size}\r\nx-linked-etag: \"{hash}\"\r\n"
                ),
            );
        }
        Some(_) if signed.is_none() && !is_cached => {
            return empty(307, format!("location: /cache{path}\r\nx-repo-commit: {COMMIT}\r\n"));
        }
        Some(content) => content,
    };
    let range = asked.and_then(|range| range.split_once('-')).filter(|_| !manners.ignores_ranges);
    let (status, headers, mut body) = match range
        .map(|(first, last)| (first.parse::<usize>().unwrap(), last.parse::<usize>().unwrap()))
    {
        Some((first, last)) => {
            (206, format!("content-range: bytes {first}-{last}/{}\r\n", content.len()), content[first..=last].to_vec())
        }
        None => (200, String::new(), content),
    };
    if manners.corrupts > 0 && body.len() > 300_000 {
        (manners.corrupts, body[299_000]) = (manners.corrupts - 1, !body[299_000]);
    }
    let limits = [
        manners.breaks_off.filter(|_| number % 2 == 0),
        manners.hangs_after.map(|most| most.saturating_sub(manners.sent)),
    ];
    let sends = limits.into_iter().flatten().fold(body.len(), usize::min);
    manners.sent += sends;
    (status, format!("{headers}etag: \"{}\"\r\n", "f".repeat(64)), body, sends)
}
