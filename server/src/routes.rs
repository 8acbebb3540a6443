use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Router};
use deltafin_openapi::excerpt;
use deltafin_storage::release_heap;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tower_service::Service;

use crate::app::App;
use crate::cancel::{CancelOptions, cancel};
use crate::dialect::{Endpoint, reshape_errors};
use crate::error::ApiError;
use crate::intake::{receive, refuse};
use crate::monitor::{self, RequestLog};
use crate::request::{self, tokens};
use crate::response::Pending;
use crate::{access, info, page};

/// A smaller body is measured on the socket's thread.
const QUICK_BYTES: usize = 64 << 10;
/// After more, the allocator is made to give back what was freed.
const TRIMMED_COST: usize = 4 << 20;

/// A request meets the layers from the last to the first.
pub fn router(app: Arc<App>) -> Router {
    let generating = |endpoint| post(move |State(app), Extension(log), request| generate(app, endpoint, log, request));
    let counting = |endpoint| {
        post(move |State(app), request| with_body(app, request, move |app, bytes| tokens::count(app, endpoint, bytes)))
    };
    let rendering = |endpoint| {
        post(move |State(app), request| with_body(app, request, move |app, bytes| tokens::render(app, endpoint, bytes)))
    };
    let apis = Endpoint::ALL
        .into_iter()
        .fold(Router::new(), |router, endpoint| router.route(endpoint.path(), generating(endpoint)))
        .route("/responses/input_tokens", counting(Endpoint::Responses))
        .route("/messages/count_tokens", counting(Endpoint::Messages))
        .route("/chat/completions/render", rendering(Endpoint::Chat))
        .route("/completions/render", rendering(Endpoint::Completions))
        .route("/responses/render", rendering(Endpoint::Responses))
        .route("/cancel", post(|State(app), request| with_body(app, request, cancel)))
        .route("/models", get(info::models))
        .route("/models/{*id}", get(info::model));
    let guarded = Router::new()
        .nest("/v1", apis.clone())
        .merge(apis)
        .route("/tokenize", post(|State(app), request| with_body(app, request, tokens::tokenize)))
        .route("/detokenize", post(|State(app), request| with_body(app, request, tokens::detokenize)))
        .route("/tokenizer_info", get(info::tokenizer))
        .route("/status", get(monitor::status))
        .route("/metrics", get(monitor::metrics))
        .route("/openapi.json", get(info::contract))
        .fallback(unknown_path)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(app.clone(), access::require_key));
    let mut all =
        page::files().route("/health", get(info::health)).method_not_allowed_fallback(wrong_method).merge(guarded);
    if !app.settings.origins.is_empty() {
        all = all.layer(access::cors(&app.settings.origins));
    }
    outermost(all, app)
}

/// For connections that are made while the model loads. `/health` says so, and all else waits for the `later` routes.
pub fn while_loading(later: watch::Receiver<Option<Router>>) -> Router {
    Router::new().fallback(move |request: Request| {
        let mut later = later.clone();
        async move {
            if request.uri().path() == "/health" && later.borrow().is_none() {
                return Err(loading());
            }
            let router = later.wait_for(Option::is_some).await.ok().and_then(|router| router.clone());
            let Ok(response) = router.ok_or_else(loading)?.call(request).await;
            Ok(response)
        }
    })
}

/// For those past the limit meanwhile.
pub fn when_full_and_loading() -> Router {
    Router::new().fallback(|request: Request| async { refuse(request, loading()) }).layer(from_fn(reshape_errors))
}

fn loading() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the model is loading").with_code("loading")
}

/// For connections past the `limit`. A busy server is still a healthy one.
pub fn when_full(app: Arc<App>, limit: usize) -> Router {
    let full = move |request: Request| async move {
        let message =
            format!("the server has its limit of {limit} connections; try later, or raise `--max-connections`");
        refuse(request, ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message).with_code("too_many_connections"))
    };
    outermost(Router::new().route("/health", get(info::health)).fallback(full), app)
}

fn outermost(router: Router<Arc<App>>, app: Arc<App>) -> Router {
    router
        .layer(from_fn_with_state(app.clone(), access::bar_foreign_pages))
        .layer(from_fn(reshape_errors))
        .layer(from_fn_with_state(app.clone(), monitor::track))
        .with_state(app)
}

async fn generate(
    app: Arc<App>,
    endpoint: Endpoint,
    log: Arc<RequestLog>,
    request: Request,
) -> Result<Response, ApiError> {
    let cancel = match CancelOptions::read(request.headers()) {
        Ok(cancel) => cancel,
        Err(error) => return Err(refuse(request, error)),
    };
    let submit = move |app: &App, bytes: &[u8]| {
        let request = request::prepare(app, endpoint, bytes)?;
        let held = app.allowance.waiting.take_now(request.choices.bytes)?;
        Pending::submit(app, request, cancel, log, Some(held))
    };
    with_body(app, request, submit).await?.respond().await
}

/// Parsing and tokenising take time, so they stay off the sockets' threads. A body is JSON whatever its content type
/// says, as plain `curl -d` calls it a form.
async fn with_body<T: Send + 'static>(
    app: Arc<App>,
    request: Request,
    work: impl FnOnce(&App, &[u8]) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let body = receive(&app, request).await?;
    let failed = |_| ApiError::internal("the request could not be prepared");
    let (cost, body) = match body.bytes().len() {
        ..QUICK_BYTES => (request::parsing_cost(&app, body.bytes()), body),
        _ => {
            let app = app.clone();
            spawn_blocking(move || (request::parsing_cost(&app, body.bytes()), body)).await.map_err(failed)?
        }
    };
    let held = app.allowance.parsing.take(*cost.as_ref().unwrap_or(&0)).await;
    let parse = move || {
        let used = body.bytes().len() + cost.as_ref().unwrap_or(&0);
        let result = cost.and_then(|_| work(&app, body.bytes()));
        drop(body);
        if used > TRIMMED_COST {
            release_heap();
        }
        drop(held);
        result
    };
    spawn_blocking(parse).await.map_err(failed)?
}

async fn unknown_path(request: Request) -> ApiError {
    let message = format!("nothing is served at {}; /openapi.json lists the paths", excerpt(request.uri().path()));
    refuse(request, ApiError::new(StatusCode::NOT_FOUND, message).with_code("unknown_url"))
}

async fn wrong_method(request: Request) -> ApiError {
    let message =
        format!("this path does not take {}; the Allow header says what it takes", excerpt(request.method().as_str()));
    refuse(request, ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message))
}
