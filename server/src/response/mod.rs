//! From a job's steps to server-sent events or one JSON object.

mod scores;
mod shape;
mod stream;
mod whole;

use std::sync::Arc;

use axum::http::HeaderValue;
use axum::response::Response;
use deltafin_engine::{Spine, Submitted};
use serde_json::Value;

use crate::Timings;
use crate::allowance::Held;
use crate::app::App;
use crate::cancel::CancelOptions;
use crate::error::ApiError;
use crate::job::Job;
use crate::monitor::RequestLog;
use crate::request::{Delivery, ValidatedRequest};
use scores::Scores;
use shape::Shape;

/// Tells nginx to pass bytes on as they come.
const UNBUFFERED: (&str, &str) = ("x-accel-buffering", "no");

/// A request that has its place in the queue, or its answer from the memo.
pub struct Pending {
    job: Job,
    shape: Shape,
    delivery: Delivery,
    no_effect: Vec<String>,
    timings: Timings,
    spine: Spine,
}

impl Pending {
    /// May replay a long reply, so it must not run on an async thread.
    pub fn submit(
        app: &App,
        request: ValidatedRequest,
        cancel: CancelOptions,
        log: Arc<RequestLog>,
        held: Option<Held>,
    ) -> Result<Self, ApiError> {
        let ValidatedRequest { endpoint, requests, delivery, no_effect } = request;
        let is_scored = requests.iter().any(|admitted| admitted.request().top_logprobs.is_some());
        let shape = Shape::new(endpoint, app.model_name(), is_scored.then(|| Scores::new(app.served.codec.clone())));
        Ok(Self {
            job: Job::submit(app, requests, &shape.id, cancel, log, held)?,
            shape,
            delivery,
            no_effect,
            timings: app.settings.timings,
            spine: app.served.spine,
        })
    }

    /// The whole reply, for a caller that has no connection to keep alive.
    pub async fn collect(self) -> Result<Value, ApiError> {
        whole::collect(self.job, self.shape).await
    }

    pub async fn respond(self) -> Result<Response, ApiError> {
        let Self { job, shape, delivery, no_effect, timings, spine } = self;
        let memo = if job.submitted == Submitted::Recalled { "hit" } else { "miss" };
        let id = HeaderValue::try_from(&shape.id).expect("an id is plain ASCII");
        let mut response = match delivery {
            Delivery::Stream(extras) => stream::respond(job, shape, extras, timings.keep_alive),
            Delivery::Whole => whole::respond(job, shape, timings).await?,
        };
        response.headers_mut().insert("x-deltafin-id", id);
        response.headers_mut().insert("x-deltafin-memo", HeaderValue::from_static(memo));
        response.headers_mut().insert("x-deltafin-spine", HeaderValue::from_static(spine.name()));
        // Escaped, so that no name can end the header.
        let no_effect = no_effect.join(", ").escape_default().to_string();
        if !no_effect.is_empty()
            && let Ok(names) = HeaderValue::try_from(no_effect)
        {
            response.headers_mut().insert("x-deltafin-no-effect", names);
        }
        Ok(response)
    }
}
