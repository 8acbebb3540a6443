use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{SystemTime, UNIX_EPOCH};

use deltafin_engine::{Engine, Queue, QueueSettings, Served};
use deltafin_openapi::RequestSchema;
use tokio::sync::watch;

use crate::allowance::Allowance;
use crate::cancel::CancelTokens;
use crate::dialect::{Endpoint, ResponseStore};
use crate::monitor::Monitor;
use crate::{Decoding, Settings};

/// What all handlers share.
pub struct App {
    pub settings: Settings,
    pub decoding: Decoding,
    pub served: Arc<Served>,
    pub queue: Queue,
    pub parallel: usize,
    pub cancel_tokens: CancelTokens,
    pub responses: Arc<ResponseStore>,
    /// By endpoint, each compiled when it is first needed.
    schemas: [OnceLock<RequestSchema>; Endpoint::ALL.len()],
    pub tokenize_schema: RequestSchema,
    pub detokenize_schema: RequestSchema,
    pub cancel_schema: RequestSchema,
    pub monitor: Arc<Monitor>,
    pub allowance: Allowance,
    pub is_loopback: bool,
    pub started: u64,
    pub stopping: watch::Receiver<bool>,
}

impl App {
    /// Also gives the model's thread.
    pub fn start(
        engine: Engine,
        settings: Settings,
        decoding: Decoding,
        queue: QueueSettings,
        monitor: Monitor,
        is_loopback: bool,
        stopping: watch::Receiver<bool>,
    ) -> std::io::Result<(Arc<Self>, JoinHandle<()>)> {
        let served = engine.served();
        let parallel = engine.parallel();
        let allowance = Allowance::new(engine.request_memory(), settings.max_request_bytes);
        let monitor = Arc::new(monitor);
        let observer = monitor.clone();
        let queue = queue.on_pass(move |pass, requests| observer.count_pass(pass, requests));
        let (queue, model) = Queue::start_with(engine, queue)?;
        let app = Self {
            monitor,
            parallel,
            cancel_tokens: CancelTokens::default(),
            cancel_schema: RequestSchema::cancel(),
            responses: Arc::new(ResponseStore::new(allowance.stored_responses)),
            allowance,
            is_loopback,
            served,
            queue,
            settings,
            decoding,
            schemas: Default::default(),
            tokenize_schema: RequestSchema::tokenize().sampling(decoding.samples),
            detokenize_schema: RequestSchema::detokenize(),
            started: unix_seconds(),
            stopping,
        };
        Ok((Arc::new(app), model))
    }

    pub fn schema(&self, endpoint: Endpoint) -> &RequestSchema {
        self.schemas[endpoint as usize].get_or_init(|| endpoint.schema().sampling(self.decoding.samples))
    }

    pub fn model_name(&self) -> &str {
        self.settings.model_name.as_deref().unwrap_or(&self.served.name)
    }
}

pub fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}
