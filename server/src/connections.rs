//! Accepting connections, within limits on their number, their headers and their silence.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use crate::app::App;
use crate::{Timings, routes};

const MAX_HEADER_BYTES: usize = 64 << 10;
const MAX_BUFFER_BYTES: usize = 2 * MAX_HEADER_BYTES;
/// Connections past the limit that are told so, and how long each may take to ask. A further one takes the oldest's
/// place, so that `/health` is answered however many are idle.
const MOST_REFUSED: usize = 32;
const REFUSED_PATIENCE: Duration = Duration::from_secs(2);
const MOST_WHILE_LOADING: usize = 256;
/// Files for the standard streams, the runtime and the saved state; and for readers, until their number is known.
const OWN_FILES: usize = 24;
const LOADING_FILES: usize = 160;
/// For a client that has vanished, or that takes no byte of its reply.
const LONGEST_STALL: Duration = Duration::from_secs(600);

/// How connections are served, within the limit and past it.
struct Routes {
    limit: usize,
    patience: Duration,
    within: Router,
    past: Router,
}

/// The connections that leave the model so many files.
fn connections_beside(files: usize) -> usize {
    let allowed = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |most| most.try_into().unwrap_or(usize::MAX));
    allowed.saturating_sub(files + OWN_FILES + MOST_REFUSED).max(1)
}

impl Routes {
    fn of(app: &Arc<App>) -> Self {
        let limit = app.settings.max_connections.min(connections_beside(app.served.drives.most_open_files()));
        if limit < app.settings.max_connections {
            tracing::warn!("the limit on open files allows only {limit} connections; `ulimit -n` raises it");
        }
        Self {
            limit,
            patience: app.settings.timings.request_patience,
            within: routes::router(app.clone()),
            past: routes::when_full(app.clone(), limit),
        }
    }
}

struct Connections {
    open: GracefulShutdown,
    /// Each connection within the limit holds a clone.
    place: Arc<()>,
    refused: VecDeque<JoinHandle<()>>,
}

impl Connections {
    async fn add(&mut self, socket: TcpStream, routes: &Routes) {
        tune(&socket).ok();
        let place = (Arc::strong_count(&self.place) <= routes.limit).then(|| self.place.clone());
        let is_within = place.is_some();
        let (patience, router) =
            if is_within { (routes.patience, &routes.within) } else { (REFUSED_PATIENCE, &routes.past) };
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(patience).keep_alive(is_within);
        http.max_header_size(MAX_HEADER_BYTES).max_buf_size(MAX_BUFFER_BYTES);
        let connection =
            self.open.watch(http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(router.clone())));
        let task = tokio::spawn(async move { drop((connection.await, place)) });
        if !is_within {
            self.refused.retain(|task| !task.is_finished());
            self.refused.push_back(task);
        }
        if self.refused.len() > MOST_REFUSED
            && let Some(oldest) = self.refused.pop_front()
        {
            oldest.abort();
            oldest.await.ok();
        }
    }
}

/// Returns once the server is stopping and every connection has ended.
pub async fn serve(
    listener: TcpListener,
    mut loaded: oneshot::Receiver<Arc<App>>,
    mut stopping: watch::Receiver<bool>,
) {
    let (later, waiting) = watch::channel(None);
    let mut routes = Routes {
        limit: MOST_WHILE_LOADING.min(connections_beside(LOADING_FILES)),
        patience: Timings::default().request_patience,
        within: routes::while_loading(waiting),
        past: routes::when_full_and_loading(),
    };
    let mut app: Option<Arc<App>> = None;
    let mut connections =
        Connections { open: GracefulShutdown::new(), place: Arc::default(), refused: VecDeque::new() };
    let mut sweep = tokio::time::interval(Duration::from_secs(1));
    loop {
        let accepted = tokio::select! {
            biased;
            () = async { stopping.wait_for(|&stop| stop).await.map_or((), drop) } => break,
            started = &mut loaded, if app.is_none() => {
                let Ok(started) = started else { break };
                routes = Routes::of(app.insert(started));
                later.send_replace(Some(routes.within.clone()));
                continue;
            }
            // Looking at the queue clears out the clients that have left it, and so logs them.
            _ = sweep.tick() => {
                app.iter().for_each(|app| _ = app.queue.load());
                continue;
            }
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((socket, _)) => connections.add(socket, &routes).await,
            // Out of file descriptors, most likely, until some connection ends.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
    drop(listener);
    connections.open.shutdown().await;
}

/// Fails only on a socket that is already dead.
fn tune(socket: &TcpStream) -> std::io::Result<()> {
    // Nagle's algorithm would hold tokens back.
    socket.set_nodelay(true)?;
    #[cfg(target_os = "linux")]
    SockRef::from(socket).set_tcp_user_timeout(Some(LONGEST_STALL))?;
    SockRef::from(socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(LONGEST_STALL))
}
