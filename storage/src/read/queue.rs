//! All the reads that are waiting or under way, and the state of the drives.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::drive_stats::{DriveStats, STRIKES};
use super::pending::{Allocation, PendingRead, ReadRequest, Verdict};
use super::schedule::{Claim, Rank, has_room, pick};
use super::slab::Slab;
use super::transfer::{ReadBuffer, Sample, Transfer};
use crate::catalog::{Copies, Part, any_copy, drive_of, each_copy};
use crate::{Catalog, Result, StorageError};

/// How long past ten times its due a read may take, if there is another copy to go to and if there is none. A disk may
/// take half a minute to spin up, and a controller as long to be reset.
const PATIENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];
/// The watch looks in several times a second, so a longer gap means that the process was stopped or asleep.
const LONGEST_GAP: Duration = Duration::from_millis(500);
/// Copies that have failed get another chance after the first of these times, which doubles up to the second.
const PARDON_AFTER: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(320)];

/// Each choice of a read goes through all that are pending, so any more wait in the backlog.
const MOST_PENDING: usize = 48;

pub enum Work {
    Allocate(Allocation),
    Read(u64, Transfer),
}

struct Reading {
    id: u64,
    copy: Copies,
    buffer: Arc<ReadBuffer>,
    bytes: usize,
    started: Instant,
    due: Duration,
    /// The drive is done with it, and it is being checked.
    has_landed: bool,
}

pub struct ReadQueue {
    catalog: Arc<Catalog>,
    pending: Vec<PendingRead>,
    /// By rank, piece and id.
    backlog: BTreeMap<(Rank, usize, u64), ReadRequest>,
    reading: Vec<Reading>,
    pub drive_stats: Vec<DriveStats>,
    /// With any read under way.
    pub busy: Duration,
    /// The time that the process has run, and the real time then.
    updated: Instant,
    observed: Instant,
    pardon: Option<Instant>,
    pardon_after: Duration,
    next_id: u64,
}

impl ReadQueue {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        let now = Instant::now();
        let drive_stats = catalog.store.drives.iter().map(|drive| DriveStats::new(drive.speed, now)).collect();
        Self {
            catalog,
            pending: Vec::new(),
            backlog: BTreeMap::new(),
            reading: Vec::new(),
            drive_stats,
            busy: Duration::ZERO,
            updated: now,
            observed: now,
            pardon: None,
            pardon_after: PARDON_AFTER[0],
            next_id: 0,
        }
    }

    /// Comes before any other call.
    pub fn advance(&mut self) {
        let before = std::mem::replace(&mut self.observed, Instant::now());
        let now = self.updated + (self.observed - before).min(LONGEST_GAP);
        self.busy +=
            if self.reading.iter().all(|reading| reading.has_landed) { Duration::ZERO } else { now - self.updated };
        self.updated = now;
        self.drive_stats.iter_mut().for_each(|stats| stats.advance(now));
        self.pending.retain(|read| read.request.is_wanted());
        self.admit();
    }

    /// Whether the copies that have failed are due another chance, as their drive may be back.
    pub fn is_pardon_due(&mut self) -> bool {
        let is_due = self.pardon.take_if(|due| *due <= self.updated).is_some();
        if is_due {
            self.pardon_after = PARDON_AFTER[1].min(2 * self.pardon_after);
        }
        is_due
    }

    pub fn add(&mut self, request: ReadRequest) {
        self.next_id += 1;
        self.backlog.insert((request.rank, request.part.piece, self.next_id), request);
        self.admit();
    }

    /// The backlog's first read gets in unless enough are pending that are as urgent.
    fn admit(&mut self) {
        while let Some(first) = self.backlog.first_entry() {
            let (rank, _, id) = *first.key();
            if self.pending.iter().filter(|read| read.request.rank <= rank).count() >= MOST_PENDING {
                return;
            }
            match PendingRead::new(&self.catalog, id, first.remove()) {
                read if !read.request.is_wanted() => {}
                read if read.copies == 0 => {
                    let part = read.request.part;
                    read.request.reply.send((part, Err(self.catalog.absent(part)))).ok();
                }
                read => self.pending.push(read),
            }
        }
    }

    pub fn demand_guesses(&mut self) {
        let guesses = self.pending.iter_mut().filter(|read| matches!(read.request.rank, Rank::Guess(_)));
        guesses.for_each(|read| read.request.rank = Rank::Demand);
        for ((_, piece, id), request) in self.backlog.split_off(&(Rank::Guess(0), 0, 0)) {
            self.backlog.insert((Rank::Demand, piece, id), ReadRequest { rank: Rank::Demand, ..request });
        }
        self.admit();
    }

    /// Quicker than [`next`](Self::next), which may still find none.
    pub fn may_have_work(&self, drive: usize) -> bool {
        let is_on_it = |read: &PendingRead| read.left() > 0 && read.sources() & any_copy(drive) != 0;
        has_room(&self.drive_stats[drive]) && self.pending.iter().any(is_on_it)
    }

    pub fn next(&mut self, drive: usize) -> Option<Work> {
        let resting = (0..self.drive_stats.len())
            .filter(|&drive| self.drive_stats[drive].is_resting())
            .fold(0, |all, drive| all | any_copy(drive));
        let claim = |read: &PendingRead| {
            let copies = Some(read.sources() & !resting).filter(|&awake| awake != 0).unwrap_or(read.sources());
            Claim { rank: read.request.rank, copies, left: read.left(), is_misaligned: read.is_misaligned_on(drive) }
        };
        let open = self.pending.iter().enumerate().filter(|(_, read)| read.left() > 0);
        let (indexes, claims): (Vec<_>, Vec<_>) = open.map(|(index, read)| (index, claim(read))).unzip();
        let (chosen, bytes) = pick(drive, &self.drive_stats, &claims)?;
        Some(match self.pending[indexes[chosen]].take(&self.catalog, drive, bytes) {
            Ok(transfer) => Work::Read(self.begin(drive, &transfer), transfer),
            Err(allocation) => Work::Allocate(allocation),
        })
    }

    pub fn allocated(&mut self, id: u64, slab: Result<Slab>) {
        let Some(read) = self.pending.iter().position(|read| read.id == id) else { return };
        match slab {
            Ok(slab) => self.pending[read].allocated(slab),
            Err(error) => self.deliver(read, Err(error)),
        }
    }

    fn begin(&mut self, drive: usize, transfer: &Transfer) -> u64 {
        let (stats, bytes) = (&mut self.drive_stats[drive], transfer.bytes.len());
        stats.begin(bytes as u64);
        let due = Duration::from_secs_f64((stats.in_flight as f64 / stats.speed()).min(10.0));
        self.next_id += 1;
        self.reading.push(Reading {
            id: self.next_id,
            copy: transfer.copy,
            buffer: transfer.buffer.clone(),
            bytes,
            started: self.updated,
            due,
            has_landed: false,
        });
        self.next_id
    }

    /// `None` for a transfer into a buffer that its run has given up.
    fn pending_of(&self, reading: &Reading) -> Option<usize> {
        self.pending
            .iter()
            .position(|read| read.buffer.as_ref().is_some_and(|buffer| Arc::ptr_eq(buffer, &reading.buffer)))
    }

    /// Frees the drive for another read. False if this one had been given up as stalled.
    pub fn land(&mut self, id: u64, arrived: bool) -> bool {
        let Some(reading) = self.reading.iter_mut().find(|reading| reading.id == id) else { return false };
        reading.has_landed = true;
        let took = arrived.then(|| self.updated - reading.started);
        self.drive_stats[drive_of(reading.copy)].end(reading.bytes as u64, took);
        true
    }

    /// Of a read that has landed.
    pub fn end(&mut self, id: u64, result: Result<Sample>) {
        let Some(index) = self.reading.iter().position(|reading| reading.id == id) else { return };
        let reading = self.reading.swap_remove(index);
        let Some(read) = self.pending_of(&reading) else { return };
        let Reading { copy, bytes, .. } = reading;
        match result.map_or_else(
            |error| Verdict::Faulty(copy, error),
            |sample| self.pending[read].arrive(&self.catalog, bytes, sample),
        ) {
            Verdict::Pending => {}
            Verdict::Sound(bytes) => {
                self.drive_stats[drive_of(copy)].forgive();
                self.deliver(read, Ok(bytes));
            }
            Verdict::Faulty(copy, error) => self.fail(read, copy, error),
        }
    }

    fn deliver(&mut self, read: usize, result: Result<deltafin_kernels::Bytes>) {
        let ReadRequest { part, reply, .. } = self.pending.remove(read).request;
        // A send fails only when nobody waits for it any more.
        reply.send((part, result)).ok();
        self.admit();
    }

    fn fail(&mut self, read: usize, copy: Copies, error: StorageError) {
        self.drive_stats[drive_of(copy)].strike(1);
        self.pending[read].restart(copy);
        match self.pending[read].copies {
            0 => self.deliver(read, Err(error)),
            _ => {
                self.catalog.pass_over(self.pending[read].request.part, copy, &error);
                self.pardon.get_or_insert(self.updated + self.pardon_after);
            }
        }
    }

    fn stalled(&self, part: Part, copy: Copies) -> StorageError {
        let cause = io::Error::new(io::ErrorKind::TimedOut, "the drive has stalled; check it and its cable");
        self.catalog.unreadable(part, copy, 0, cause)
    }

    /// Gives up a read that has taken too long, if there is one, and returns its drive.
    pub fn give_up_stalled(&mut self) -> Option<usize> {
        let is_late = |reading: &Reading| {
            let is_only = self.pending_of(reading).is_some_and(|read| self.pending[read].copies == reading.copy);
            !reading.has_landed && self.updated - reading.started > PATIENCE[usize::from(is_only)] + 10 * reading.due
        };
        let reading = self.reading.swap_remove(self.reading.iter().position(is_late)?);
        let stats = &mut self.drive_stats[drive_of(reading.copy)];
        stats.end(reading.bytes as u64, None);
        stats.strike(STRIKES);
        if let Some(read) = self.pending_of(&reading) {
            self.fail(read, reading.copy, self.stalled(self.pending[read].request.part, reading.copy));
        }
        Some(drive_of(reading.copy))
    }

    /// For a drive that has no thread left to read it.
    pub fn give_up_drive(&mut self, drive: usize) {
        let copy_there = |read: &PendingRead| each_copy(read.copies & any_copy(drive)).next();
        while let Some((read, copy)) =
            self.pending.iter().enumerate().find_map(|(index, read)| Some((index, copy_there(read)?)))
        {
            self.fail(read, copy, self.stalled(self.pending[read].request.part, copy));
        }
    }
}
