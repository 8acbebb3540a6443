//! Threads that fetch the experts that a pass needs and no drive has, and keep them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, Weak};

use deltafin_kernels::Bytes;

use super::Waiting;
use crate::catalog::{Part, loose_copy};
use crate::read::{Arrival, CancelToken, fault, is_zero, nan_scale};
use crate::{Catalog, Result, StorageError, files};

const THREADS: usize = 8;
/// Each thread's connections to the hub and to its store, and the file that it writes.
pub const MOST_OPEN_FILES: usize = 3 * THREADS;
/// No drive is filled beyond this, since other programs need it too.
const RESERVE: u64 = 1 << 30;

pub struct Downloaders(Sender<(usize, Weak<()>, Sender<Arrival>)>);

impl Downloaders {
    pub fn start(catalog: &Arc<Catalog>) -> Result<Self> {
        let (sender, downloads) = channel::<(usize, Weak<()>, Sender<Arrival>)>();
        let shared = Arc::new((Mutex::new(downloads), AtomicBool::new(false)));
        for _ in 0..THREADS {
            let (catalog, shared) = (catalog.clone(), shared.clone());
            let work = move || {
                let downloads = std::iter::from_fn(|| shared.0.lock().ok()?.recv().ok());
                for (piece, _, reply) in downloads.filter(|(_, cancel_token, _)| cancel_token.strong_count() > 0) {
                    let runs = match catalog.fetch_expert(piece, Waiting::InCaller) {
                        Ok(runs) => runs,
                        Err(error) => {
                            reply.send((Part { piece, run: 0 }, Err(error))).ok();
                            continue;
                        }
                    };
                    if let Err(error) =
                        catalog.drive_for(piece).and_then(|drive| catalog.keep_runs(piece, drive, &runs))
                        && !shared.1.swap(true, Relaxed)
                    {
                        tracing::warn!("fetched experts can't be kept, and will be fetched again: {error}");
                    }
                    runs.into_iter()
                        .enumerate()
                        .for_each(|(run, bytes)| drop(reply.send((Part { piece, run }, Ok(bytes)))));
                }
            };
            let started = std::thread::Builder::new().name("downloader".into()).spawn(work);
            started.map_err(|cause| StorageError::System { what: "start a thread for the hub".into(), cause })?;
        }
        Ok(Self(sender))
    }

    /// `reply` gets the piece's runs, or one error.
    pub fn send(&self, piece: usize, cancel_token: &CancelToken, reply: &Sender<Arrival>) {
        self.0.send((piece, Arc::downgrade(cancel_token), reply.clone())).ok();
    }
}

impl Catalog {
    pub(crate) fn fetch_expert(&self, piece: usize, waiting: Waiting) -> Result<Vec<Bytes>> {
        let (Some(hub), name) = (&self.hub, &self.pieces[piece].name) else {
            return Err(self.absent(Part { piece, run: 0 }));
        };
        let fetch = |run: usize| {
            let (span, part, mut bytes) = (self.pieces[piece].spans[run], Part { piece, run }, Vec::new());
            let shard = &self.shards[span.shard];
            bytes.try_reserve_exact(span.len as usize).map_err(|cause| StorageError::System {
                what: format!("allocate {} bytes for weights", span.len),
                cause: cause.into(),
            })?;
            let mut keep = |more: &[u8]| {
                bytes.extend_from_slice(more);
                Ok(())
            };
            hub.read(&shard.name, shard.len, span.offset..span.end(), waiting, &mut keep)?;
            match fault(self, part, loose_copy(0), crc32fast::hash(&bytes), is_zero(&bytes)).is_some()
                || nan_scale(self, part, 0, &bytes).is_some()
            {
                true => Err(hub.complain(
                    &shard.name,
                    "what it sent, or the checksum recorded before, is damaged; `deltafin setup` mends that",
                )),
                false => Ok(bytes.into()),
            }
        };
        (0..self.pieces[piece].runs()).map(fetch).collect::<Result<_>>().map_err(|error| match error {
            StorageError::Hub { url, problem } => {
                StorageError::Hub { url: format!("the expert {name}, which no drive has, from {url}"), problem }
            }
            other => other,
        })
    }

    /// Our drives that have room take turns, so that a layer's experts can be read from all at once. A copy that has
    /// failed is replaced where it is.
    pub(crate) fn drive_for(&self, piece: usize) -> Result<usize> {
        let (own, drives, len) = (self.store.claim_own()?, &self.store.drives, self.pieces[piece].len());
        let ours = || (0..drives.len()).filter(|&drive| drive == own || drives[drive].is_ours);
        let has_room = |&drive: &usize| {
            files::free_space(&drives[drive].path).is_ok_and(|(_, free)| free > len + RESERVE.min(64 * len))
        };
        let roomy: Vec<_> = ours().filter(has_room).collect();
        let replaced = ours().find(|&drive| self.pieces[piece].loose.load(Relaxed) & loose_copy(drive) != 0);
        replaced
            .or(roomy.get(piece % roomy.len().max(1)).copied())
            .ok_or_else(|| StorageError::file(&drives[own].path, "is full; free some space, or add a --drive"))
    }
}
