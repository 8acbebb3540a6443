//! One request for part of a file: redirects, the token, rate limits, and what the answer's headers say.

use std::io::Read;
use std::ops::Range;
use std::time::{Duration, Instant};

use ureq::http::Response;
use ureq::{Body, BodyReader};

use super::{Repo, lock};
use crate::StorageError;

const MOST_REDIRECTS: usize = 8;
/// The hub's window is five minutes.
const LONGEST_WAIT: u64 = 600;
const MOST_WAITS: usize = 30;
const MOST_DRAINED_BYTES: u64 = 16 << 10;

pub enum Failure {
    NoSuchFile,
    /// Worth another try.
    Passing(String),
    Lasting(StorageError),
}

#[derive(PartialEq, Eq)]
enum Start {
    Resolve,
    /// For a URL that further ranges are to be asked of.
    ResolveToKeep,
    Signed,
}

pub struct Answer {
    pub size: Option<u64>,
    pub sha256: Option<String>,
    pub commit: Option<String>,
    /// Where in the file the body starts.
    pub start: u64,
    pub body: BodyReader<'static>,
    /// Where the redirects ended.
    url: String,
}

/// A connection is used again only once its body has been read to the end.
pub fn keep_connection(body: BodyReader) {
    std::io::copy(&mut body.take(MOST_DRAINED_BYTES), &mut std::io::sink()).ok();
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn hex_header(response: &Response<Body>, name: &str, digits: usize) -> Option<String> {
    let value = header(response, name)?.trim_start_matches("W/").trim_matches('"');
    (value.len() == digits && value.bytes().all(|digit| digit.is_ascii_hexdigit())).then(|| value.to_ascii_lowercase())
}

/// The scheme and the host.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

fn follow(url: &str, location: &str) -> String {
    let path = url.split('?').next().unwrap_or(url);
    match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ if location.starts_with("//") => format!("{}:{location}", url.split(':').next().unwrap_or("")),
        _ if location.starts_with('/') => format!("{}{location}", origin(url)),
        _ => format!("{}/{location}", path.rsplit_once('/').map_or(path, |(folder, _)| folder)),
    }
}

/// The seconds to wait before the next request, if the answer says that none is left.
fn wait_asked(response: &Response<Body>) -> Option<u64> {
    let limit = |key: &str| {
        header(response, "ratelimit")?.split(';').find_map(|item| item.trim().strip_prefix(key)?.parse::<u64>().ok())
    };
    let after = header(response, "retry-after").and_then(|seconds| seconds.parse().ok());
    match response.status().as_u16() {
        429 => Some(after.or(limit("t=")).unwrap_or(5).max(1)),
        503 => after,
        _ => limit("t=").filter(|_| limit("r=") == Some(0)),
    }
}

impl Repo {
    fn get(&self, url: &str, bytes: Option<&Range<u64>>) -> Result<Response<Body>, Failure> {
        let is_hub = origin(url) == origin(&self.endpoint);
        let mut waits = 0;
        loop {
            let pause = lock(&self.not_before).saturating_duration_since(Instant::now());
            std::thread::sleep(if is_hub || waits > 0 { pause } else { Duration::ZERO });
            let mut request = self.agent.get(url).header("accept-encoding", "identity");
            let token = self.token.as_ref().filter(|_| is_hub).and_then(|token| Some((token, token.authorization()?)));
            if let Some((_, authorization)) = &token {
                request = request.header("authorization", authorization);
            }
            if let Some(bytes) = bytes {
                request = request.header("range", format!("bytes={}-{}", bytes.start, bytes.end - 1));
            }
            let response = request.call().map_err(|cause| Failure::Passing(cause.to_string()))?;
            if let Some((token, _)) = token.filter(|_| response.status() == 401) {
                token.give_up();
                continue;
            }
            if let Some(seconds) = wait_asked(&response).map(|seconds| seconds.min(LONGEST_WAIT)) {
                let was =
                    std::mem::replace(&mut *lock(&self.not_before), Instant::now() + Duration::from_secs(seconds));
                if was <= Instant::now() && seconds > 2 {
                    tracing::warn!("the hub's rate limit is reached: waiting {seconds} s. An HF_TOKEN raises it");
                }
            }
            waits += 1;
            if response.status() != 429 || waits > MOST_WAITS {
                return Ok(response);
            }
        }
    }

    /// From where the file was last found, as long as that works.
    pub(super) fn request(&self, file: &str, bytes: &Range<u64>) -> Result<Answer, Failure> {
        let place = lock(&self.signed).entry(file.into()).or_default().clone();
        let known = lock(&place).clone();
        if let Some(url) = &known {
            match self.follow_all(file, url.clone(), bytes, Start::Signed) {
                Err(Failure::NoSuchFile | Failure::Lasting(_)) => {}
                Err(Failure::Passing(problem)) => {
                    lock(&place).take_if(|current| current == url);
                    return Err(Failure::Passing(problem));
                }
                answer => return answer,
            }
        }
        // One thread resolves for all that want the file.
        let mut current = lock(&place);
        if current.is_some() && *current != known {
            drop(current);
            return self.request(file, bytes);
        }
        let answer = self.follow_all(file, self.url(file), bytes, Start::ResolveToKeep);
        *current = answer.as_ref().ok().map(|answer| answer.url.clone());
        answer
    }

    /// The first byte, with the size and the hash, which are on the redirect.
    pub(super) fn peek(&self, file: &str) -> Result<Answer, Failure> {
        self.follow_all(file, self.url(file), &(0..1), Start::Resolve)
    }

    fn follow_all(&self, file: &str, mut url: String, bytes: &Range<u64>, start: Start) -> Result<Answer, Failure> {
        let resolves = start != Start::Signed;
        let (mut size, mut sha256, mut commit) = (None, None, None);
        let mut keeps_url = start == Start::ResolveToKeep;
        let mut is_direct = resolves;
        for _ in 0..MOST_REDIRECTS {
            // A URL that is signed in answer to a range may be good for that range alone.
            let may_redirect = keeps_url && origin(&url) == origin(&self.endpoint) && url.contains("/resolve/");
            let response = self.get(&url, Some(bytes).filter(|_| !may_redirect))?;
            size = size.or(header(&response, "x-linked-size").and_then(|size| size.parse().ok()));
            commit = commit.or(hex_header(&response, "x-repo-commit", 40));
            sha256 = sha256.or(hex_header(&response, "x-linked-etag", 64));
            let lasting = |problem: &str| {
                Failure::Lasting(self.complain(file, format_args!("{problem} (HTTP {})", response.status())))
            };
            let range =
                header(&response, "content-range").and_then(|range| range.strip_prefix("bytes ")?.split_once('/'));
            let (start, total) = match (response.status().as_u16(), header(&response, "location")) {
                (300..400, Some(location)) => {
                    url = follow(&url, location);
                    is_direct = false;
                    keep_connection(response.into_body().into_reader());
                    continue;
                }
                (200, _) if may_redirect && bytes.start > 0 => {
                    keeps_url = false;
                    continue;
                }
                (200, _) => (0, response.body().content_length()),
                (206 | 416, _) => {
                    let start = range.and_then(|(part, _)| {
                        if part == "*" { Some(bytes.start) } else { part.split_once('-')?.0.parse().ok() }
                    });
                    let start = start
                        .filter(|&start| start <= bytes.start)
                        .ok_or_else(|| Failure::Passing("the hub sent another range than was asked for".into()))?;
                    (start, range.and_then(|(_, total)| total.parse().ok()))
                }
                (400..500, _) if !resolves => return Err(lasting("its signature has expired")),
                (404, _) if header(&response, "x-error-code").is_none_or(|code| code == "EntryNotFound") => {
                    return Err(Failure::NoSuchFile);
                }
                (401 | 403 | 404, _) if is_direct => {
                    let code = header(&response, "x-error-code").unwrap_or("refused");
                    let source = self.token.as_ref().map_or("HF_TOKEN", |token| &token.source);
                    return Err(lasting(&format!(
                        "{}: check the name, and for a gated or private model, the token in {source}",
                        code.escape_debug()
                    )));
                }
                (403 | 408 | 410 | 429 | 500.., _) => {
                    return Err(Failure::Passing(format!("HTTP {}", response.status())));
                }
                _ => return Err(lasting("the hub's answer makes no sense")),
            };
            // A mirror that serves a file itself gives the hash as its tag. A store behind a redirect tags as it likes.
            sha256 = sha256.or(hex_header(&response, "etag", 64).filter(|_| is_direct));
            return Ok(Answer {
                size: size.or(total),
                sha256,
                commit,
                start,
                url,
                body: response.into_body().into_reader(),
            });
        }
        Err(Failure::Lasting(self.complain(file, "it is redirected without end")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_location_is_followed() {
        let ends = ["https://cdn.test/f?s=1", "//cdn.test/f", "/api/f", "g"]
            .map(|location| follow("https://hub.test:8/a/b?q=/", location));
        assert_eq!(
            ends,
            ["https://cdn.test/f?s=1", "https://cdn.test/f", "https://hub.test:8/api/f", "https://hub.test:8/a/g"]
        );
    }
}
