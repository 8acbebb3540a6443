//! Answering requests that come from a file. They take the server's own path, without a socket.

use std::io;
use std::sync::Arc;

use axum::http::StatusCode;
use deltafin_engine::{Engine, QueueSettings};
use deltafin_openapi::excerpt;
use serde_json::Value;
use tokio::runtime::{self, Runtime};
use tokio::sync::watch;

use crate::app::App;
use crate::cancel::CancelOptions;
use crate::dialect::Endpoint;
use crate::error::ApiError;
use crate::monitor::{Monitor, RequestLog};
use crate::response::Pending;
use crate::{Decoding, Settings, request};

/// What the server would have replied.
#[non_exhaustive]
pub struct BatchAnswer {
    pub status: u16,
    pub body: Value,
    /// Whether it is an error that the request is not at fault for, such as a drive's.
    pub is_passing_fault: bool,
}

impl BatchAnswer {
    fn new(endpoint: Option<Endpoint>, result: Result<Value, ApiError>) -> Self {
        match result {
            Ok(body) => Self { status: 200, body, is_passing_fault: false },
            Err(error) => {
                let body = endpoint.unwrap_or(Endpoint::Chat).error_body(&error);
                Self { status: error.status().as_u16(), body, is_passing_fault: error.is_passing }
            }
        }
    }
}

/// A running model that takes any number of requests. The caller limits how many are open at once.
pub struct Batch {
    runtime: Runtime,
    stopping: watch::Sender<bool>,
    app: Arc<App>,
    model: std::thread::JoinHandle<()>,
}

impl Batch {
    pub fn start(engine: Engine, settings: Settings) -> io::Result<Self> {
        Self::start_with(engine, settings, Decoding::default())
    }

    pub fn start_with(engine: Engine, settings: Settings, decoding: Decoding) -> io::Result<Self> {
        let runtime = runtime::Builder::new_multi_thread().worker_threads(1).thread_name("deltafin-batch").build()?;
        let (stopping, stop_signal) = watch::channel(false);
        let queue = QueueSettings::new(usize::MAX).unattended();
        let (app, model) = App::start(engine, settings, decoding, queue, Monitor::new(None), true, stop_signal)?;
        Ok(Self { runtime, stopping, app, model })
    }

    /// `answered` is called once, on any thread.
    pub fn submit(&self, url: &str, body: &[u8], answered: impl FnOnce(BatchAnswer) + Send + 'static) {
        let endpoint = Endpoint::at(url);
        let answer = move |result| answered(BatchAnswer::new(endpoint, result));
        match self.queue(url, body) {
            Ok(pending) => drop(self.runtime.spawn(async { answer(pending.collect().await) })),
            Err(error) => answer(Err(error)),
        }
    }

    fn queue(&self, url: &str, body: &[u8]) -> Result<Pending, ApiError> {
        let endpoint = Endpoint::at(url).ok_or_else(|| {
            let paths = Endpoint::ALL.map(|endpoint| format!("/v1{}", endpoint.path())).join(", ");
            let message = format!("a batch can't ask {}; use one of {paths}", excerpt(url));
            ApiError::new(StatusCode::NOT_FOUND, message).with_code("unknown_url")
        })?;
        request::parsing_cost(&self.app, body)?;
        let request = request::prepare(&self.app, endpoint, body)?;
        if request.streams {
            return Err(ApiError::invalid("`stream` can't be true in a batch").with_param("stream"));
        }
        Pending::submit(&self.app, request, CancelOptions::default(), RequestLog::new(&self.app, url), None)
    }

    /// What `submit` submits shares its first pass.
    pub fn together<T>(&self, submit: impl FnOnce() -> T) -> T {
        self.app.queue.together(submit)
    }

    /// Ends the open requests with a passing fault, and waits until their work is on disk.
    pub fn stop(self) {
        self.app.queue.close();
        self.stopping.send_replace(true);
        self.model.join().ok();
    }
}
