//! The page at `/`. Its files hold nothing of the server's state, so they need no key.

use axum::Router;
use axum::routing::get;

/// Nothing is fetched from elsewhere, and only the sanitiser can turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// A file's route, type and content, from its path under `page/`.
macro_rules! file_at {
    ($path:literal, $kind:expr) => {
        (concat!("/page/", $path), $kind, include_str!(concat!("../page/", $path)))
    };
}

const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    file_at!("style.css", "text/css; charset=utf-8"),
    file_at!("icon.svg", "image/svg+xml"),
    file_at!("api.js", SCRIPT),
    file_at!("captions.js", SCRIPT),
    file_at!("chat.js", SCRIPT),
    file_at!("chats.js", SCRIPT),
    file_at!("clipboard.js", SCRIPT),
    file_at!("composer.js", SCRIPT),
    file_at!("current.js", SCRIPT),
    file_at!("export.js", SCRIPT),
    file_at!("following.js", SCRIPT),
    file_at!("images.js", SCRIPT),
    file_at!("key.js", SCRIPT),
    file_at!("keyboard.js", SCRIPT),
    file_at!("list.js", SCRIPT),
    file_at!("live.js", SCRIPT),
    file_at!("markdown.js", SCRIPT),
    file_at!("messages.js", SCRIPT),
    file_at!("replies.js", SCRIPT),
    file_at!("reply.js", SCRIPT),
    file_at!("requests.js", SCRIPT),
    file_at!("settings.js", SCRIPT),
    file_at!("show.js", SCRIPT),
    file_at!("status.js", SCRIPT),
    file_at!("store.js", SCRIPT),
    file_at!("turn.js", SCRIPT),
    file_at!("vendor/highlight.js", SCRIPT),
    file_at!("vendor/marked.js", SCRIPT),
    file_at!("vendor/purify.js", SCRIPT),
    file_at!("vendor/licences.txt", "text/plain; charset=utf-8"),
];

pub fn files<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, &(path, kind, content)| {
        let headers = [
            ("content-type", kind),
            ("content-security-policy", POLICY),
            ("x-content-type-options", "nosniff"),
            ("cache-control", "no-cache"),
        ];
        router.route(path, get(move || async move { (headers, content) }))
    })
}
