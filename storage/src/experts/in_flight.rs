//! A layer's experts between the drives, or the hub, and the kernels.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use deltafin_kernels::{Bytes, Mlp};

use crate::catalog::Part;
use crate::hub::Downloaders;
use crate::read::{Arrival, CancelToken, Rank, Readers, Slabs, wait};
use crate::{Result, StorageError};

pub struct Sources {
    pub readers: Arc<Readers>,
    pub slabs: Slabs,
    /// Started when the hub is first needed.
    downloaders: Option<Downloaders>,
    pub reads: u64,
}

impl Sources {
    pub fn new(readers: Arc<Readers>, slabs: Slabs) -> Self {
        Self { readers, slabs, downloaders: None, reads: 0 }
    }

    fn ask_hub(&mut self, piece: usize, cancel_token: &CancelToken, reply: &Sender<Arrival>) -> Result<()> {
        let downloaders = self.downloaders.take().map_or_else(|| Downloaders::start(self.readers.catalog()), Ok)?;
        self.downloaders.insert(downloaders).send(piece, cancel_token, reply);
        Ok(())
    }
}

struct Coming {
    cancel_token: CancelToken,
    runs: Vec<Option<Bytes>>,
    is_from_hub: bool,
    /// Whether its shard was known when it was asked for.
    knew_its_shard: bool,
}

pub struct InFlightReads {
    pub layer: usize,
    coming: HashMap<usize, Coming>,
    reply: Sender<Arrival>,
    arrivals: Receiver<Arrival>,
}

impl InFlightReads {
    pub fn new(layer: usize) -> Self {
        let (reply, arrivals) = channel();
        Self { layer, coming: HashMap::new(), reply, arrivals }
    }

    pub fn len(&self) -> usize {
        self.coming.len()
    }

    pub fn lowest(&self) -> Option<usize> {
        self.coming.keys().copied().min()
    }

    pub fn has(&self, expert: usize) -> bool {
        self.coming.contains_key(&expert)
    }

    pub fn read(&mut self, sources: &mut Sources, experts: &[usize], are_guesses: bool) {
        let (catalog, mut reads) = (sources.readers.catalog(), Vec::new());
        for (index, &expert) in (self.len()..).zip(experts) {
            let (piece, cancel_token) = (catalog.layers[self.layer].pieces.start + expert, CancelToken::default());
            let (runs, rank) =
                (catalog.pieces[piece].runs(), if are_guesses { Rank::Guess(index) } else { Rank::Demand });
            reads.extend((0..runs).map(|run| (Part { piece, run }, rank, cancel_token.clone())));
            let knew_its_shard = catalog.has_arrived(piece);
            self.coming
                .insert(expert, Coming { cancel_token, runs: vec![None; runs], is_from_hub: false, knew_its_shard });
        }
        if !reads.is_empty() {
            sources.readers.submit(
                reads.iter().map(|(part, rank, cancel_token)| (*part, *rank, cancel_token)),
                &sources.slabs,
                &self.reply,
            );
            sources.reads += experts.len() as u64;
        }
    }

    /// Cancels the wrong guesses, and hurries the right ones.
    pub fn confirm(&mut self, sources: &Sources, needed: &[bool]) {
        self.coming.retain(|&expert, _| needed[expert]);
        let first = sources.readers.catalog().layers[self.layer].pieces.start;
        // The wrong ones that have arrived give their memory back before further reads need it.
        for arrival in Vec::from_iter(self.arrivals.try_iter().filter(|(part, _)| needed[part.piece - first])) {
            self.reply.send(arrival).ok();
        }
        if self.len() > 0 {
            sources.readers.demand_guesses();
        }
    }

    /// Up to `most` experts that have arrived. If `waits`, at least one.
    pub fn arrived(&mut self, sources: &mut Sources, most: usize, waits: bool) -> Result<Vec<(usize, Mlp)>> {
        let mut arrived = Vec::new();
        while arrived.len() < most {
            let arrival = match self.arrivals.try_recv() {
                Ok(arrival) => arrival,
                Err(_) if waits && arrived.is_empty() => wait(&self.arrivals)?,
                Err(_) => break,
            };
            arrived.extend(self.take(sources, arrival)?);
        }
        Ok(arrived)
    }

    fn take(&mut self, sources: &mut Sources, (part, bytes): Arrival) -> Result<Option<(usize, Mlp)>> {
        let catalog = sources.readers.catalog().clone();
        let stored = &catalog.layers[self.layer];
        let expert = part.piece - stored.pieces.start;
        let Some(coming) = self.coming.get_mut(&expert) else { return Ok(None) };
        match bytes {
            Ok(bytes) => coming.runs[part.run] = Some(bytes),
            // A stalled drive, or a process out of files, is no reason to download.
            Err(error @ (StorageError::Hub { .. } | StorageError::System { .. })) => return Err(error),
            Err(error) if catalog.hub.is_none() => return Err(error),
            Err(_) if coming.is_from_hub => {}
            Err(error) => {
                catalog.notice_new_shards();
                if !coming.knew_its_shard && catalog.has_arrived(part.piece) {
                    self.read(sources, &[expert], false);
                    return Ok(None);
                }
                if catalog.is_local(part.piece) {
                    tracing::warn!("{error}. Fetching it again");
                }
                coming.is_from_hub = true;
                sources.ask_hub(part.piece, &coming.cancel_token, &self.reply)?;
            }
        }
        let Some(runs) = coming.runs.iter().cloned().collect::<Option<Vec<_>>>() else { return Ok(None) };
        self.coming.remove(&expert);
        let [gate, up, down] = stored.matrices.map(|matrix| matrix.matrix(&runs));
        Ok(Some((expert, Mlp { gate, up, down })))
    }
}
