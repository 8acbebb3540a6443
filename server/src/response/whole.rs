use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use deltafin_text::Reply;
use serde_json::Value;
use tokio::time::timeout;

use super::UNBUFFERED;
use super::shape::Shape;
use crate::Timings;
use crate::error::ApiError;
use crate::job::{Job, Step};

/// A slow reply is sent as a 200 that starts with newlines, which JSON allows and which keep the client waiting.
pub async fn respond(job: Job, shape: Shape, timings: Timings) -> Result<Response, ApiError> {
    let mut reply = Box::pin(collect(job, shape));
    if let Ok(result) = timeout(timings.status_patience, &mut reply).await {
        return Ok(Json(result?).into_response());
    }
    let padded = async_stream::stream! {
        let result = loop {
            yield Ok::<_, Infallible>("\n".to_owned());
            if let Ok(result) = timeout(timings.keep_alive, &mut reply).await {
                break result;
            }
        };
        yield Ok(result.unwrap_or_else(|error| error.body()).to_string());
    };
    Ok(([("content-type", "application/json"), UNBUFFERED], Body::from_stream(padded)).into_response())
}

pub async fn collect(mut job: Job, mut shape: Shape) -> Result<Value, ApiError> {
    let mut finished = Vec::new();
    let mut reply = Reply::default();
    while finished.len() < job.choices {
        match job.next().await? {
            Step::Delta(delta, _) => reply.absorb(&delta),
            Step::Score(score) => shape.add_score(score),
            Step::Finished(finish) => {
                finished.push(shape.whole_choice(finished.len(), std::mem::take(&mut reply), finish))
            }
        }
    }
    Ok(shape.whole(finished, job.usage()))
}
