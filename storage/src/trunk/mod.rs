//! The weights that every pass needs: in memory, streamed through a ring, or read by row.

pub mod int8;
mod packing;
mod ring;
mod rows;

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use deltafin_kernels::{Device, Format, Matrix};

use crate::catalog::{Kind, Part, Stored};
use crate::read::{Readers, Slabs, release_heap, slab_len};
use crate::residency::Home;
use crate::{Occasional, Residency, Result, StorageError, Weight};
pub(crate) use packing::{USUAL_SAVING, sample_saving};
use ring::Ring;
pub(crate) use rows::ROW_CACHE_BYTES;
use rows::Rows;

/// A tensor of a group.
#[derive(Clone, Copy)]
pub struct Member {
    pub piece: usize,
    pub stored: Stored,
    pub may_round: bool,
    /// The share of its bytes that packing is expected to save, if it is to be packed.
    pub packing: Option<f64>,
    /// What it is the rounded form of.
    pub original: Option<(usize, Stored)>,
}

impl Member {
    pub fn may_pack(&self) -> bool {
        self.may_round
            && self.stored.format == Format::Bf16
            && self.stored.cols.is_multiple_of(32)
            && self.stored.cols >= 256
    }

    pub fn expected_saving(&self) -> u64 {
        (self.packing.unwrap_or(0.0) * self.stored.values().len() as f64) as u64
    }
}

/// The least and the most of tensors that are read while another is packed or uploaded.
const LOAD_AHEAD_BYTES: (u64, u64) = (96 << 20, 1 << 30);

/// Each member comes with whether it goes to the card. Those go first and the largest next, so that the forms in which
/// they are read are gone before memory fills. The result is by piece, with whether packing saved what
/// was expected. `spare` is memory that has no other use meanwhile.
fn load_resident(
    device: &Arc<dyn Device>,
    readers: &Readers,
    mut members: Vec<(Member, bool)>,
    spare: u64,
) -> Result<(HashMap<usize, Matrix>, bool)> {
    members.sort_by_key(|(member, on_card)| std::cmp::Reverse((*on_card, member.stored.values().len())));
    let parts = Vec::from_iter(members.iter().map(|(member, _)| Part { piece: member.piece, run: 0 }));
    let (mut matrices, mut saved) = (HashMap::new(), 0);
    let is_converted = members.iter().any(|(member, on_card)| member.packing.is_some() || *on_card);
    let ahead = if is_converted { (spare / 2).clamp(LOAD_AHEAD_BYTES.0, LOAD_AHEAD_BYTES.1) } else { u64::MAX };
    let staged = members.iter().filter(|(member, on_card)| *on_card && member.packing.is_some());
    let largest = staged.map(|(member, _)| slab_len(member.stored.values().len() as u64)).max();
    let mut staging = largest.map(|len| Slabs::new(0).pinned_for(device).take(len)).transpose()?;
    readers.read_each(&parts, ahead, &mut |index, bytes| {
        let (member, on_card) = members[index];
        let plain = member.stored.matrix(&[bytes]);
        staging.take_if(|_| !on_card);
        let packed = match (member.packing, &mut staging) {
            (None, _) => None,
            (_, Some(staging)) => device.pack_onto_card(&plain, staging.all())?,
            _ => device.pack(&plain).map(|packed| (packed.clone(), packed.bytes())),
        };
        saved += packed.as_ref().map_or(0, |(_, bytes)| plain.bytes() - bytes);
        matrices.insert(member.piece, device.settle(packed.map_or(plain, |(packed, _)| packed), on_card)?);
        Ok(())
    })?;
    let expected: u64 = members.iter().map(|(member, _)| member.expected_saving()).sum();
    Ok((matrices, saved >= expected))
}

enum Held {
    Resident(Matrix),
    /// Its place in the ring's cycle.
    Streamed(usize),
    Table(Mutex<Rows>),
}

pub struct Trunk {
    groups: Vec<Vec<Held>>,
    ring: Option<Mutex<Ring>>,
    members: Vec<Vec<Member>>,
    /// All that they share is behind their own lock.
    readers: AssertUnwindSafe<Arc<Readers>>,
    waited_for_earlier_rings: Duration,
}

impl Trunk {
    pub(crate) fn load(
        device: &Arc<dyn Device>,
        readers: Arc<Readers>,
        members: Vec<Vec<Member>>,
        residency: &Residency,
        spare: u64,
    ) -> Result<Self> {
        let unread = |member: &Member| match readers.catalog().pieces[member.piece].kind {
            Kind::Table { .. } => Held::Table(Mutex::new(Rows::new(readers.clone(), *member))),
            _ => Held::Streamed(0),
        };
        let groups = members.iter().map(|group| group.iter().map(unread).collect()).collect();
        let readers = AssertUnwindSafe(readers);
        let mut trunk = Self { groups, ring: None, members, readers, waited_for_earlier_rings: Duration::ZERO };
        if !trunk.load_staying(device, residency, spare)? {
            return Err(StorageError::Unpackable);
        }
        trunk.start_ring(device, residency.ring);
        Ok(trunk)
    }

    /// Moves groups between memory and the drives, so that their memory can be lent and taken back. After an error, the
    /// groups that were to be read are still streamed.
    pub fn rearrange(&mut self, device: &Arc<dyn Device>, residency: &Residency) -> Result<()> {
        self.waited_for_earlier_rings = self.waited();
        self.ring = None;
        let leaving = self.groups.iter_mut().zip(&residency.homes).filter(|(_, home)| **home == Home::Drives);
        for held in leaving.flat_map(|(group, _)| group).filter(|held| matches!(held, Held::Resident(_))) {
            *held = Held::Streamed(0);
        }
        release_heap();
        let loaded = self.load_staying(device, residency, 0);
        self.start_ring(device, residency.ring);
        loaded.map(drop)
    }

    /// Reads what is to stay and isn't here yet. Says whether packing saved what was expected.
    fn load_staying(&mut self, device: &Arc<dyn Device>, residency: &Residency, spare: u64) -> Result<bool> {
        let mut unread = Vec::new();
        for ((group, members), &home) in self.groups.iter().zip(&self.members).zip(&residency.homes) {
            let is_unread = |(held, _): &(&Held, _)| home != Home::Drives && matches!(held, Held::Streamed(_));
            unread.extend(group.iter().zip(members).filter(is_unread).map(|(_, &member)| (member, home == Home::Card)));
        }
        let (mut matrices, is_packed_enough) = load_resident(device, &self.readers, unread, spare)?;
        for (held, member) in self.groups.iter_mut().flatten().zip(self.members.iter().flatten()) {
            if let Some(matrix) = matrices.remove(&member.piece) {
                *held = Held::Resident(matrix);
            }
        }
        Ok(is_packed_enough)
    }

    /// Gives each streamed tensor its place in the cycle.
    fn start_ring(&mut self, device: &Arc<dyn Device>, mut capacity: u64) {
        let mut cycle = Vec::new();
        for (index, (group, members)) in self.groups.iter_mut().zip(&self.members).enumerate() {
            let mut bytes = 0;
            for (held, member) in group.iter_mut().zip(members) {
                if let Held::Streamed(place) = held {
                    *place = cycle.len();
                    cycle.push((index, *member));
                    bytes += slab_len(self.readers.catalog().pieces[member.piece].len()) as u64;
                }
            }
            capacity = capacity.max(bytes);
        }
        self.ring = (!cycle.is_empty()).then(|| Mutex::new(Ring::new(device, self.readers.clone(), cycle, capacity)));
    }

    /// Lends a weight until the matrix is dropped. Hold it no longer than its group is in use.
    ///
    /// # Panics
    /// If the weight is a [table](crate::Manifest::table).
    pub fn lease(&self, weight: Weight) -> Result<Matrix> {
        let mut ring = self.ring.as_ref().map(|ring| ring.lock().unwrap_or_else(PoisonError::into_inner));
        ring.iter_mut().for_each(|ring| ring.enter(weight.group));
        match (&self.groups[weight.group][weight.index], ring) {
            (Held::Resident(matrix), _) => Ok(matrix.clone()),
            (&Held::Streamed(place), Some(mut ring)) => ring.lease(place),
            _ => panic!("a table is lent only by the row"),
        }
    }

    /// Reads them from the drives.
    pub fn read<const N: usize>(&self, tensors: [Occasional; N]) -> Result<[Matrix; N]> {
        let bytes = self.readers.read(&tensors.map(|tensor| Part { piece: tensor.piece, run: 0 }))?;
        Ok(std::array::from_fn(|index| tensors[index].stored.matrix(&bytes[index..=index])))
    }

    /// A weight that is neither streamed nor a table. Unlike a lease, it may be looked at out of turn.
    pub fn resident(&self, weight: Weight) -> Option<&Matrix> {
        if let Held::Resident(matrix) = &self.groups[weight.group][weight.index] { Some(matrix) } else { None }
    }

    /// Whether a lease is free of side effects, so that any weight may be leased out of turn.
    pub fn is_resident(&self) -> bool {
        self.ring.is_none()
    }

    /// In all, for tensors that were still being read.
    pub fn waited(&self) -> Duration {
        let waited = self.ring.as_ref().map(|ring| ring.lock().unwrap_or_else(PoisonError::into_inner).waited);
        self.waited_for_earlier_rings + waited.unwrap_or_default()
    }

    /// A matrix that has these rows of a weight, and where it has each.
    pub fn rows(&self, weight: Weight, ids: &[u32]) -> Result<(Matrix, Vec<u32>)> {
        match &self.groups[weight.group][weight.index] {
            Held::Table(rows) => rows.lock().unwrap_or_else(PoisonError::into_inner).gather(ids),
            _ => Ok((self.lease(weight)?, ids.to_vec())),
        }
    }
}
