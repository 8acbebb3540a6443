//! The routes that never wait for the model.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::STAND_IN_NOTICE;
use crate::app::App;
use crate::error::ApiError;

pub async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"object": "list", "data": [describe(&app)]}))
}

pub async fn model(
    State(app): State<Arc<App>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|rejection| ApiError::new(rejection.status(), rejection.body_text()))?;
    if id != app.model_name() {
        return Err(ApiError::unknown_model(&id, app.model_name()));
    }
    Ok(Json(describe(&app)))
}

pub async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    if let Some(fault) = app.queue.lasting_fault() {
        let message = format!("the GPU is lost until the server is started again: {fault}");
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message).with_code("device_lost"));
    }
    let load = app.queue.counts();
    Ok(Json(json!({
        "status": "ok",
        "model": app.model_name(),
        "running": load.running > 0,
        "running_requests": load.running,
        "waiting": load.waiting,
    })))
}

/// No prompt starts with a token of ours, and none is padded.
pub async fn tokenizer(State(app): State<Arc<App>>) -> Json<Value> {
    let codec = &app.served.codec;
    Json(json!({
        "eos_token": codec.stop_tokens().first().map(|&id| codec.tokenizer().decode(&[id])),
        "bos_token": null,
        "pad_token": null,
        "stop_token_ids": codec.stop_tokens(),
        "vocab_size": app.served.vocab,
        "max_model_len": app.served.context,
    }))
}

pub async fn contract() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], deltafin_openapi::DOCUMENT)
}

fn describe(app: &App) -> Value {
    let mut model = json!({
        "id": app.model_name(),
        "object": "model",
        "created": app.started,
        "owned_by": "deltafin",
        "context_length": app.served.context,
        "stand_in": app.served.stand_in,
        "spine": app.served.spine.name(),
    });
    if app.served.stand_in {
        model["description"] = STAND_IN_NOTICE.into();
    }
    model
}
