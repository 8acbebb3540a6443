use axum::Json;
use axum::http::header::{CONNECTION, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use deltafin_engine::Refusal;
use deltafin_openapi::{Violation, excerpt};
use deltafin_text::ChatError;
use serde_json::{Value, json};

/// Clients try only a few times, so a short wait would use their tries up before a slow request ends.
const RETRY_AFTER_SECONDS: u32 = 30;

/// A refusal or failure. Its response has OpenAI's shape, and holds it as an extension for another dialect's.
#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    pub message: String,
    param: Option<String>,
    /// What the log may say of it: its message can quote the request.
    pub code: Option<&'static str>,
    /// Whether the request is not at fault, and a later try may well succeed.
    pub is_passing: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None, is_passing: false }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// nginx's status for a request that its client gave up. Unlike 408 and 409, no SDK retries it.
    pub fn cancelled() -> Self {
        Self::new(StatusCode::from_u16(499).expect("a valid status"), "the request was cancelled")
    }

    pub fn too_large(message: String) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message).with_code("request_too_large")
    }

    pub fn unknown_model(asked: &str, served: &str) -> Self {
        let message = format!("the model `{}` is not served here; ask for `{served}`", excerpt(asked));
        Self::new(StatusCode::NOT_FOUND, message).with_param("model").with_code("model_not_found")
    }

    pub fn refused_prompt(param: &str, refusal: &Refusal) -> Self {
        match refusal {
            // Agents match on this code and on the refusal's first words, and then compact their history.
            Refusal::TooLong { .. } => Self::invalid(refusal.to_string()).with_code("context_length_exceeded"),
            _ => Self::invalid(format!("`{param}` cannot be used: {refusal}")),
        }
        .with_param(param)
    }

    pub fn with_param(self, param: &str) -> Self {
        Self { param: (!param.is_empty()).then(|| param.into()), ..self }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn body(&self) -> Value {
        // Some clients retry by this type, whatever the status.
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<Violation> for ApiError {
    fn from(violation: Violation) -> Self {
        Self::invalid(violation.message).with_param(&violation.param)
    }
}

impl From<ChatError> for ApiError {
    fn from(error: ChatError) -> Self {
        Self::invalid(error.message).with_param(&error.param)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        // Whoever isn't let in must not keep a connection from those who are.
        if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&self.status) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        if [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&self.status) {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from(RETRY_AFTER_SECONDS));
        }
        response.extensions_mut().insert(self);
        response
    }
}
