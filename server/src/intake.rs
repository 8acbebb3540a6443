//! Receiving a body, within limits on its size, its pace and the memory of all bodies together.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::EXPECT;
use tokio::time::{Instant, timeout};
use tokio_stream::StreamExt;

use crate::allowance::Held;
use crate::app::App;
use crate::error::ApiError;

/// After the server's patience, in bytes a second.
const SLOWEST_PACE: f64 = 16_384.0;
/// Up to the first, a body is part of its connection. Up to the second it waits for its memory, which large ones can't
/// crowd it out of.
const SMALL_BYTES: usize = 32 << 10;
const ORDINARY_BYTES: usize = 1 << 20;
/// The longest that one wait for a client counts for, since the process may have been stopped meanwhile.
const TICK: Duration = Duration::from_millis(100);
const LINGER: Duration = Duration::from_secs(2);

pub struct Received {
    bytes: Vec<u8>,
    held: Vec<Held>,
    /// The bytes that it may have.
    room: usize,
}

impl Received {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn extend(&mut self, app: &App, piece: &[u8]) -> Result<(), ApiError> {
        let len = self.bytes.len() + piece.len();
        if len > self.room {
            check_size(app, len)?;
            let more = (len - self.room).next_multiple_of(SMALL_BYTES).min(app.settings.max_request_bytes - self.room);
            self.held.push(app.allowance.large_bodies.take_now(more)?);
            self.room += more;
        }
        self.bytes.extend_from_slice(piece);
        Ok(())
    }
}

fn check_size(app: &App, len: usize) -> Result<(), ApiError> {
    match app.settings.max_request_bytes {
        limit if len > limit => Err(ApiError::too_large(format!(
            "the body is larger than {limit} bytes, the server's `--max-request-bytes`"
        ))),
        _ => app.allowance.large_bodies.check(len, "holding"),
    }
}

/// Answers at once and reads on for a moment: closing on a client that is still sending would lose it the message.
pub fn refuse(request: Request, error: ApiError) -> ApiError {
    if !request.headers().contains_key(EXPECT) {
        discard(request.into_body());
    }
    error
}

fn discard(body: Body) {
    if !body.is_end_stream() {
        tokio::spawn(timeout(LINGER, async { body.into_data_stream().all(|piece| piece.is_ok()).await }));
    }
}

pub async fn receive(app: &App, request: Request) -> Result<Received, ApiError> {
    let declared = usize::try_from(request.body().size_hint().lower()).unwrap_or(usize::MAX);
    if let Err(error) = check_size(app, declared) {
        return Err(refuse(request, error));
    }
    let mut body =
        Received { bytes: Vec::new(), held: Vec::new(), room: SMALL_BYTES.min(app.settings.max_request_bytes) };
    if (SMALL_BYTES..=ORDINARY_BYTES).contains(&declared) {
        body.held.push(app.allowance.ordinary_bodies.take(declared).await);
        body.bytes.reserve_exact(declared);
        body.room = declared;
    }
    let patience = app.settings.timings.request_patience;
    let mut pieces = request.into_body().into_data_stream();
    let mut waited = Duration::ZERO;
    let error = loop {
        let due = waited.min(Duration::from_secs_f64(body.bytes.len() as f64 / SLOWEST_PACE)) + patience;
        match next_piece(&mut pieces, &mut waited, due).await {
            Ok(None) => return Ok(body),
            Ok(Some(piece)) if let Err(error) = body.extend(app, &piece) => break error,
            Ok(Some(_)) => {}
            Err(error) => break error,
        }
    };
    discard(Body::from_stream(pieces));
    Err(error)
}

async fn next_piece(
    pieces: &mut BodyDataStream,
    waited: &mut Duration,
    due: Duration,
) -> Result<Option<Bytes>, ApiError> {
    while *waited < due {
        let start = Instant::now();
        let next = timeout(TICK, pieces.next()).await;
        *waited += start.elapsed().min(TICK);
        if let Ok(next) = next {
            return next.transpose().map_err(|cause| ApiError::invalid(format!("the body could not be read: {cause}")));
        }
    }
    Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body arrived too slowly").with_code("request_timeout"))
}
