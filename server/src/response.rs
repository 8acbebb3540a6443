//! From a job's steps to server-sent events or one JSON object, with keep-alives while the model is silent.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::HeaderValue;
use axum::response::sse::Sse;
use axum::response::{IntoResponse, Response};
use deltafin_engine::{Spine, Submitted};
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use crate::Timings;
use crate::allowance::Held;
use crate::app::App;
use crate::cancel::CancelOptions;
use crate::dialect::{Encoder, Endpoint, Events, Head};
use crate::error::ApiError;
use crate::job::{Job, Step};
use crate::monitor::RequestLog;
use crate::request::ValidatedRequest;

/// Tells nginx to pass bytes on as they come.
const UNBUFFERED: (&str, &str) = ("x-accel-buffering", "no");

/// A request that has its place in the queue, or its answer from the memo.
pub struct Pending {
    reply: Reply,
    endpoint: Endpoint,
    no_effect: Vec<String>,
    timings: Timings,
    spine: Spine,
}

struct Reply {
    job: Job,
    encoder: Box<dyn Encoder>,
    events: Events,
}

impl Reply {
    /// Encodes the job's next step. None is lost if the future is dropped.
    async fn advance(&mut self) -> Result<(), ApiError> {
        match self.job.next().await? {
            Step::Delta(delta, drafted) => self.encoder.delta(delta, drafted, &mut self.events),
            Step::Score(score) => self.encoder.score(score),
            Step::Finished(end) => self.encoder.end_choice(&end, &mut self.events),
        }
        if self.job.is_done() {
            self.encoder.end(&self.job.usage, &mut self.events);
        }
        Ok(())
    }

    async fn whole(mut self) -> Result<Value, ApiError> {
        while !self.job.is_done() {
            self.advance().await?;
        }
        Ok(self.encoder.whole(&self.events.head))
    }

    fn stream(mut self, timings: Timings) -> Response {
        let events = async_stream::stream! {
            let mut last_sent = Instant::now();
            let mut has_failed = false;
            loop {
                for event in self.events.take() {
                    yield Ok::<_, Infallible>(event);
                    last_sent = Instant::now();
                }
                if has_failed || self.job.is_done() {
                    return;
                }
                match timeout_at(last_sent + timings.keep_alive, self.advance()).await {
                    Err(_silence) => self.encoder.keep_alive(&mut self.events),
                    Ok(Err(error)) => {
                        self.encoder.fail(&error, &mut self.events);
                        self.job.abandon();
                        has_failed = true;
                    }
                    Ok(Ok(())) => {}
                }
            }
        };
        ([UNBUFFERED], Sse::new(events)).into_response()
    }

    /// A slow reply is sent as a 200 that starts with newlines, which JSON allows and which keep the client waiting.
    async fn padded(self, endpoint: Endpoint, timings: Timings) -> Result<Response, ApiError> {
        let mut reply = Box::pin(self.whole());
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
            yield Ok(result.unwrap_or_else(|error| endpoint.error_body(&error)).to_string());
        };
        Ok(([("content-type", "application/json"), UNBUFFERED], Body::from_stream(padded)).into_response())
    }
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
        let ValidatedRequest { endpoint, choices, mut encoder, streams, no_effect } = request;
        let mut events = Events::new(Head::new(endpoint, app.model_name(), choices.seed), streams);
        let job = Job::submit(app, choices, &events.head.id, cancel, log, held)?;
        encoder.begin(&job.usage, &mut events);
        let reply = Reply { job, encoder, events };
        Ok(Self { reply, endpoint, no_effect, timings: app.settings.timings, spine: app.served.spine })
    }

    /// The whole reply, for a caller that has no connection to keep alive.
    pub async fn collect(self) -> Result<Value, ApiError> {
        self.reply.whole().await
    }

    pub async fn respond(self) -> Result<Response, ApiError> {
        let Self { reply, endpoint, no_effect, timings, spine } = self;
        let memo = if reply.job.submitted == Submitted::Recalled { "hit" } else { "miss" };
        let id = HeaderValue::try_from(&reply.events.head.id).expect("an id is plain ASCII");
        let seed = reply.events.head.seed;
        let mut response = match reply.events.are_sent() {
            true => reply.stream(timings),
            false => reply.padded(endpoint, timings).await?,
        };
        let headers = response.headers_mut();
        headers.insert("x-deltafin-id", id);
        headers.insert("x-deltafin-memo", HeaderValue::from_static(memo));
        headers.insert("x-deltafin-spine", HeaderValue::from_static(spine.name()));
        if let Some(seed) = seed {
            headers.insert("x-deltafin-seed", seed.into());
        }
        Ok(naming(&no_effect, response))
    }
}

/// Adds the header that names the fields without effect, if there are any.
pub fn naming(no_effect: &[String], mut response: Response) -> Response {
    // Escaped, so that no name can end the header.
    let names = no_effect.join(", ").escape_default().to_string();
    if !names.is_empty()
        && let Ok(names) = HeaderValue::try_from(names)
    {
        response.headers_mut().insert("x-deltafin-no-effect", names);
    }
    response
}
