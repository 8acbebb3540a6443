//! Who may call the server: those with the key, or without one, anything on this machine but a foreign web page.

use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::Response;
use tower_http::cors::{AllowHeaders, CorsLayer};

use crate::app::App;
use crate::error::ApiError;
use crate::intake::refuse;

const MAX_KEY_BYTES: usize = 1024;

/// Kept as a hash, which compares in constant time.
#[derive(Clone, Debug)]
pub struct ApiKey(blake3::Hash);

impl FromStr for ApiKey {
    type Err = String;

    fn from_str(key: &str) -> Result<Self, String> {
        let key = key.trim().trim_start_matches('\u{feff}');
        if !(1..=MAX_KEY_BYTES).contains(&key.len()) || !key.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
            return Err(format!("the API key must be 1 to {MAX_KEY_BYTES} printable ASCII characters"));
        }
        Ok(Self(blake3::hash(key.as_bytes())))
    }
}

/// Spelt as a browser sends it.
#[derive(Clone, Debug)]
pub struct Origin(HeaderValue);

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let spelt = |uri: Uri| {
            let (scheme, authority) = (uri.scheme_str()?, uri.authority()?);
            let is_usual_port = matches!((scheme, authority.port_u16()), ("http", Some(80)) | ("https", Some(443)));
            let origin = format!("{scheme}://{}", if is_usual_port { authority.host() } else { authority.as_str() });
            origin
                .parse()
                .ok()
                .filter(|_| uri.path().len() <= 1 && uri.query().is_none() && !origin.contains(['*', '@']))
        };
        let origin = text.trim().to_lowercase().parse().ok().and_then(spelt);
        origin
            .map(Self)
            .ok_or_else(|| "name one origin, such as https://chat.example.com or http://localhost:3000".into())
    }
}

pub fn cors(origins: &[Origin]) -> CorsLayer {
    let ours = [
        "x-deltafin-id",
        "x-deltafin-memo",
        "x-deltafin-no-effect",
        "x-deltafin-seed",
        "x-deltafin-spine",
        "retry-after",
    ];
    CorsLayer::new()
        .allow_origin(Vec::from_iter(origins.iter().map(|origin| origin.0.clone())))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(ours.map(HeaderName::from_static))
}

pub async fn require_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Result<Response, ApiError> {
    match check_key(app.settings.api_key.as_ref(), request.headers()) {
        Ok(()) => Ok(next.run(request).await),
        Err(error) => Err(refuse(request, error)),
    }
}

pub fn check_key(key: Option<&ApiKey>, headers: &HeaderMap) -> Result<(), ApiError> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    // A client of Anthropic's may send both, with a key for elsewhere in one.
    let given =
        Vec::from_iter(bearer.into_iter().chain(header("x-api-key")).map(|key| blake3::hash(key.trim().as_bytes())));
    let message = match key {
        Some(_) if given.is_empty() => {
            "this server needs its API key: send the header `Authorization: Bearer KEY`, or `x-api-key: KEY`"
        }
        Some(key) if !given.contains(&key.0) => "the API key is wrong",
        _ => return Ok(()),
    };
    Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
}

/// Any web page can make a browser post to a local port, or point its own name at one and read the answers.
pub async fn bar_foreign_pages(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    match foreignness(&app, request.headers()).filter(|_| app.settings.api_key.is_none()) {
        Some((code, message)) => Err(refuse(request, ApiError::new(StatusCode::FORBIDDEN, message).with_code(code))),
        None => Ok(next.run(request).await),
    }
}

fn foreignness(app: &App, headers: &HeaderMap) -> Option<(&'static str, &'static str)> {
    let is_local = |host: &HeaderValue| {
        let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
        let name = authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_lowercase();
        name.parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
            || name.rsplit('.').next() == Some("localhost")
            || name.eq_ignore_ascii_case(&app.settings.host)
    };
    let is_allowed = |origin: &HeaderValue| {
        let own = origin.to_str().ok().and_then(|origin| origin.split_once("://")).zip(headers.get(HOST));
        own.is_some_and(|((_, authority), host)| host.as_bytes().eq_ignore_ascii_case(authority.as_bytes()))
            || app.settings.origins.iter().any(|named| named.0 == origin)
    };
    if app.is_loopback && !headers.get_all(HOST).iter().all(is_local) {
        Some((
            "foreign_host",
            "the Host header does not name this machine; call it localhost, or start the server with `--api-key`",
        ))
    } else if !headers.get_all(ORIGIN).iter().all(is_allowed) {
        Some(("foreign_origin", "pages from this Origin may not call the server; name it with `--allow-origin`"))
    } else {
        None
    }
}
