//! Writing to stdout and stderr. `println!` is not used, as it panics on a closed pipe.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::mpsc::{Sender, SyncSender, channel, sync_channel};
use std::time::Duration;

use crate::Result;

/// Past this many notices that wait, new ones are dropped.
const BACKLOG: usize = 4096;

/// A notice, or a sender to drop once all before it are written.
type Queued = (Vec<u8>, Option<Sender<()>>);

static QUEUE: OnceLock<SyncSender<Queued>> = OnceLock::new();

struct Notices;

impl Write for Notices {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else { return io::stderr().write(bytes) };
        queue.try_send((bytes.into(), None)).ok();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// From now on a thread of its own writes the notices, so that a stderr that nobody reads holds nothing up.
pub fn queue_notices() -> io::Result<()> {
    let (queue, notices) = sync_channel::<Queued>(BACKLOG);
    let write_all = || notices.into_iter().for_each(|(notice, _)| drop(io::stderr().write_all(&notice)));
    std::thread::Builder::new().name("notices".into()).spawn(write_all)?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

pub fn flush_notices(patience: Duration) {
    let (reached, heard) = channel();
    if QUEUE.get().is_some_and(|queue| queue.try_send((Vec::new(), Some(reached))).is_ok()) {
        heard.recv_timeout(patience).ok();
    }
}

/// Sends the engine's notices to stderr as plain lines.
pub fn show_notices() {
    tracing_subscriber::fmt()
        .with_writer(|| Notices)
        .without_time()
        .with_level(false)
        .with_target(false)
        .log_internal_errors(false)
        .init();
}

/// Writes to stderr. If that fails, there is nowhere left to say so.
pub fn note(text: &str) {
    io::stderr().write_all(text.as_bytes()).ok();
}

/// Ends the process as a wrong flag does.
pub fn misuse(problem: &str) -> ! {
    note(&format!("error: {problem}\n"));
    std::process::exit(2)
}

/// Writes to stdout at once. False means that the reader has gone, as `head` does, which is no failure.
pub fn print(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(format!("cannot write to stdout: {error}").into()),
    }
}

/// A line of a report, on stdout.
pub fn line(text: impl std::fmt::Display) -> Result<()> {
    print(&format!("{text}\n")).map(drop)
}
