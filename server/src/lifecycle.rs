use std::io;
use std::sync::Arc;

use deltafin_engine::{Engine, QueueSettings};
use tokio::net::TcpListener;
use tokio::runtime::{self, Runtime};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use crate::app::App;
use crate::monitor::Monitor;
use crate::{Decoding, Settings, connections};

/// The cores belong to the model; moving bytes needs few.
const SOCKET_THREADS: usize = 2;
/// How many bodies are parsed and tokenised at once.
const PREPARING_THREADS: usize = 4;

/// A running server, on threads of its own.
pub struct Server {
    runtime: Runtime,
    serving: JoinHandle<()>,
    stopping: watch::Sender<bool>,
    app: Arc<App>,
    model: std::thread::JoinHandle<()>,
}

/// A server whose model is still being opened. `/health` says so, and other requests wait.
#[non_exhaustive]
pub struct Loading {
    runtime: Runtime,
    serving: JoinHandle<()>,
    stopping: watch::Sender<bool>,
    loaded: oneshot::Sender<Arc<App>>,
    is_loopback: bool,
}

impl Loading {
    pub fn start(listener: std::net::TcpListener) -> io::Result<Self> {
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(SOCKET_THREADS)
            .max_blocking_threads(PREPARING_THREADS)
            .thread_name("deltafin-http")
            .enable_all()
            .build()?;
        listener.set_nonblocking(true)?;
        let is_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
        let (stopping, stop_signal) = watch::channel(false);
        let (loaded, app) = oneshot::channel();
        let serving = runtime.spawn(connections::serve(listener, app, stop_signal));
        Ok(Self { runtime, serving, stopping, loaded, is_loopback })
    }

    pub fn serve(self, engine: Engine, settings: Settings, decoding: Decoding) -> io::Result<Server> {
        let Self { runtime, serving, stopping, loaded, is_loopback } = self;
        let queue = QueueSettings::new(settings.queue);
        let (app, model) =
            App::start(engine, settings, decoding, queue, Monitor::with_log()?, is_loopback, stopping.subscribe())?;
        loaded.send(app.clone()).ok();
        Ok(Server { runtime, serving, stopping, app, model })
    }
}

impl Server {
    pub fn start(listener: std::net::TcpListener, engine: Engine, settings: Settings) -> io::Result<Self> {
        Loading::start(listener)?.serve(engine, settings, Decoding::default())
    }

    /// Ends every open reply with an error that says why, gives its client a moment to read it, and waits until the
    /// saved prefixes are on disk.
    pub fn stop(self) {
        let grace = self.app.settings.timings.stop_grace;
        self.app.queue.close();
        self.stopping.send_replace(true);
        if self.runtime.block_on(async { tokio::time::timeout(grace, self.serving).await }).is_err() {
            tracing::warn!("closing connections whose clients did not finish in time");
        }
        self.runtime.shutdown_timeout(grace);
        self.model.join().ok();
        self.app.monitor.flush_log(grace);
    }
}
