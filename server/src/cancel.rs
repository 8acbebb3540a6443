//! Cancelling on purpose. A client that only leaves may be about to retry, so its prompt is read on.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use deltafin_openapi::excerpt;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::app::App;
use crate::error::ApiError;
use crate::request::Body;

const ON_DISCONNECT: &str = "x-deltafin-on-disconnect";

/// What a request's headers say of cancelling it.
#[derive(Default)]
pub struct CancelOptions {
    /// A whole reply's id comes only with the reply, so the client may choose a name of its own.
    name: Option<String>,
    on_disconnect: bool,
}

impl CancelOptions {
    pub fn read(headers: &HeaderMap) -> Result<Self, ApiError> {
        let on_disconnect = match headers.get(ON_DISCONNECT).map(|value| value.as_bytes()) {
            None | Some(b"continue") => false,
            Some(b"cancel") => true,
            Some(_) => {
                return Err(ApiError::invalid(format!("the header `{ON_DISCONNECT}` must be `cancel` or `continue`")));
            }
        };
        let name = headers.get("x-request-id").map(|name| String::from_utf8_lossy(name.as_bytes()).into_owned());
        Ok(Self { name, on_disconnect })
    }
}

/// Lives as long as the client or the model has the request.
pub struct CancelToken {
    id: String,
    options: CancelOptions,
    is_cancelled: watch::Sender<bool>,
}

impl CancelToken {
    pub fn is_cancelled(&self) -> bool {
        *self.is_cancelled.borrow()
    }

    pub fn cancels_on_disconnect(&self) -> bool {
        self.options.on_disconnect
    }

    pub async fn cancelled(&self) {
        self.is_cancelled.subscribe().wait_for(|&is_cancelled| is_cancelled).await.ok();
    }
}

#[derive(Default)]
pub struct CancelTokens(Mutex<Vec<Weak<CancelToken>>>);

impl CancelTokens {
    pub fn issue(&self, id: &str, options: CancelOptions) -> Arc<CancelToken> {
        let token = Arc::new(CancelToken { id: id.into(), options, is_cancelled: watch::Sender::new(false) });
        let mut tokens = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        tokens.retain(|token| token.strong_count() > 0);
        tokens.push(Arc::downgrade(&token));
        token
    }

    /// Gives the number of requests that had this id or name.
    fn cancel(&self, id: &str) -> usize {
        let tokens = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_named = |token: &Arc<CancelToken>| token.id == id || token.options.name.as_deref() == Some(id);
        let named = Vec::from_iter(tokens.iter().filter_map(Weak::upgrade).filter(is_named));
        named.iter().for_each(|token| _ = token.is_cancelled.send_replace(true));
        named.len()
    }
}

pub fn cancel(app: &App, bytes: &[u8]) -> Result<Json<Value>, ApiError> {
    let body = Body::parse(bytes, &[])?;
    body.check(&app.cancel_schema, app)?;
    let id = body.get("id").as_str().unwrap_or_default();
    match app.cancel_tokens.cancel(id) {
        0 => {
            let message = format!("no request `{}` is waiting or running; it may have ended already", excerpt(id));
            Err(ApiError::new(StatusCode::NOT_FOUND, message).with_param("id").with_code("request_not_found"))
        }
        count => Ok(Json(json!({"id": id, "cancelled": count}))),
    }
}
