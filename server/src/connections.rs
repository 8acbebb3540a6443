//! Accepting connections, within limits on their number, their headers and their silence.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::app::App;
use crate::routes;

const MAX_HEADER_BYTES: usize = 64 << 10;
/// Connections past the limit that are told so, and how long each may take to ask. Further ones are closed.
const MOST_REFUSED: usize = 64;
const REFUSED_PATIENCE: Duration = Duration::from_secs(2);
/// For a client that has vanished, or that takes no byte of its reply.
const LONGEST_STALL: Duration = Duration::from_secs(600);

/// So many connections, and how they are served.
struct Listener {
    places: Arc<Semaphore>,
    http: http1::Builder,
    router: Router,
}

impl Listener {
    fn new(places: usize, patience: Duration, keeps_alive: bool, router: Router) -> Self {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(patience)
            .max_header_size(MAX_HEADER_BYTES)
            .keep_alive(keeps_alive);
        Self { places: Arc::new(Semaphore::new(places)), http, router }
    }
}

/// Returns once the server is stopping and every connection has ended.
pub async fn serve(listener: TcpListener, app: Arc<App>) {
    let listeners = [
        Listener::new(
            app.settings.max_connections,
            app.settings.timings.request_patience,
            true,
            routes::router(app.clone()),
        ),
        Listener::new(MOST_REFUSED, REFUSED_PATIENCE, false, routes::when_full(app.clone())),
    ];
    let (open, mut stopping, mut sweep) =
        (GracefulShutdown::new(), app.stopping.clone(), tokio::time::interval(Duration::from_secs(1)));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = stopping.wait_for(|&stop| stop) => break,
            // Looking at the queue clears out the clients that have left it, and so logs them.
            _ = sweep.tick() => {
                app.queue.load();
                continue;
            }
        };
        let Ok((socket, _)) = accepted else {
            // Out of file descriptors, most likely, until some connection ends.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        tune(&socket).ok();
        if let Some((place, listener)) =
            listeners.iter().find_map(|listener| Some((listener.places.clone().try_acquire_owned().ok()?, listener)))
        {
            let connection = open.watch(
                listener.http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(listener.router.clone())),
            );
            tokio::spawn(async move { drop((connection.await, place)) });
        }
    }
    drop(listener);
    open.shutdown().await;
}

/// Fails only on a socket that is already dead.
fn tune(socket: &TcpStream) -> std::io::Result<()> {
    // Nagle's algorithm would hold tokens back.
    socket.set_nodelay(true)?;
    #[cfg(target_os = "linux")]
    SockRef::from(socket).set_tcp_user_timeout(Some(LONGEST_STALL))?;
    SockRef::from(socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(LONGEST_STALL))
}
