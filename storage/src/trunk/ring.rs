//! The part of the trunk that doesn't fit in memory. A pass uses it in a known order, so it is read ahead, tensor by
//! tensor, as far as the ring has room.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use deltafin_kernels::{Device, Matrix};

use super::Member;
use crate::Result;
use crate::catalog::Part;
use crate::read::{Arrival, CancelToken, Rank, Readers, Slabs, slab_len, wait};

struct Coming {
    place: usize,
    arrival: Receiver<Arrival>,
    matrix: Option<Matrix>,
    _cancel_token: CancelToken,
}

pub struct Ring {
    readers: Arc<Readers>,
    /// The streamed tensors, each with its group.
    cycle: Vec<(usize, Member)>,
    capacity: u64,
    slabs: Slabs,
    coming: VecDeque<Coming>,
    /// The place in the cycle to read next, counted on through every lap.
    next: usize,
    group_in_use: Option<usize>,
    pub waited: Duration,
}

impl Ring {
    /// `capacity` holds the largest group, and less than all.
    pub fn new(device: &Arc<dyn Device>, readers: Arc<Readers>, cycle: Vec<(usize, Member)>, capacity: u64) -> Self {
        Self {
            readers,
            cycle,
            capacity,
            slabs: Slabs::new(capacity).pinned_for(device),
            coming: VecDeque::new(),
            next: 0,
            group_in_use: None,
            waited: Duration::ZERO,
        }
    }

    /// A group's first use is the end of the one before it.
    pub fn enter(&mut self, group: usize) {
        let before = self.group_in_use.replace(group);
        if before == Some(group) {
            return;
        }
        let first = self.cycle.iter().position(|entry| entry.0 == group);
        let is_spent = |coming: &mut Coming| {
            first.map_or(Some(self.cycle[coming.place].0) == before, |first| coming.place != first)
        };
        while self.coming.pop_front_if(is_spent).is_some() {}
        if let Some(first) = first.filter(|_| self.coming.is_empty()) {
            self.next = self.next.next_multiple_of(self.cycle.len()) + first;
        }
        self.read_ahead();
    }

    fn read_ahead(&mut self) {
        let bytes = |place: usize| slab_len(self.readers.catalog().pieces[self.cycle[place].1.piece].len()) as u64;
        let mut held: u64 = self.coming.iter().map(|coming| bytes(coming.place)).sum();
        while held + bytes(self.next % self.cycle.len()) <= self.capacity {
            let (place, cancel_token, (reply, arrival)) =
                (self.next % self.cycle.len(), CancelToken::default(), channel());
            let part = Part { piece: self.cycle[place].1.piece, run: 0 };
            self.readers.submit([(part, Rank::Ahead(self.next as u64), &cancel_token)], &self.slabs, &reply);
            self.coming.push_back(Coming { place, arrival, matrix: None, _cancel_token: cancel_token });
            (held, self.next) = (held + bytes(place), self.next + 1);
        }
    }

    pub fn lease(&mut self, place: usize) -> Result<Matrix> {
        let coming =
            self.coming.iter_mut().find(|coming| coming.place == place).expect("the group in use fits in the ring");
        if let Some(matrix) = &coming.matrix {
            return Ok(matrix.clone());
        }
        let (start, arrival) = (Instant::now(), wait(&coming.arrival));
        self.waited += start.elapsed();
        match arrival.and_then(|(_, bytes)| bytes) {
            Ok(bytes) => Ok(coming.matrix.insert(self.cycle[place].1.stored.matrix(&[bytes])).clone()),
            // The next pass starts afresh, as the cause may be gone by then.
            Err(error) => {
                self.coming.clear();
                self.group_in_use = None;
                Err(error)
            }
        }
    }
}
