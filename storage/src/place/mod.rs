//! Spreading and replicating experts, and the streamed part of the trunk, over the drives.
//!
//! It only adds and removes loose files on drives of ours. Each step leaves a model that works, so it can be killed.

mod spread;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use crate::catalog::{Copies, Kind, any_copy, drive_of, each_copy, loose_copy};
use crate::read::Access;
use crate::residency::Home;
use crate::store::has_experts;
use crate::{
    Catalog, Progress, Residency, Result, StorageError, Store, Usage, Weights, checksums, files, legacy, records,
};
use spread::{Drives, Item};

const COPIERS: usize = 4;
/// Layers' worth of routes that a speed is estimated from.
const SAMPLES: usize = 400;

/// What a placement does to a drive.
pub struct Share {
    pub path: PathBuf,
    pub is_writable: bool,
    /// Afterwards.
    pub experts: usize,
    pub added: u64,
    pub removed: u64,
}

pub struct Placement<'a> {
    catalog: &'a Catalog,
    writable: Drives,
    /// Pieces, with what is known of each and the drives that it should be on.
    pieces: Vec<(usize, Item, Drives)>,
}

fn drives(copies: Copies) -> Drives {
    each_copy(copies).fold(0, |drives, copy| drives | 1 << drive_of(copy))
}

/// The user's own model folder, and folders of experts that another program filled, are left as they are.
fn may_write(store: &Store, drive: usize) -> bool {
    let folder = &store.drives[drive];
    folder.is_ours || drive > 0 && legacy::loose_folders(&folder.path).is_none() && !has_experts(&folder.path)
}

impl<'a> Placement<'a> {
    /// The copies as they are. `residency` says which of the trunk is read in every pass.
    pub fn present(weights: &'a Weights, usage: &Usage, residency: &Residency) -> Result<Self> {
        let catalog = &**weights.catalog()?;
        let writable = (0..catalog.store.shown())
            .filter(|&drive| may_write(&catalog.store, drive))
            .fold(0, |all, drive| all | 1 << drive);
        let uses: Vec<_> = usage.pieces().collect();
        let mut heats = Vec::new();
        for (batch, (layer, uses)) in
            catalog.layers.iter().zip(uses.chunks(weights.footprint.experts_per_layer.max(1))).enumerate()
        {
            // An expert that has not been used yet still may be.
            let all: f64 = uses.iter().map(|&(_, uses)| uses as f64 + 0.5).sum();
            heats.extend(
                uses.iter()
                    .map(|&(piece, uses)| (piece, batch, (layer.per_row as f64 * (uses as f64 + 0.5) / all).min(1.0))),
            );
        }
        let streamed =
            weights.groups.iter().zip(&residency.homes).enumerate().filter(|(_, (_, home))| **home == Home::Drives);
        heats.extend(streamed.flat_map(|(group, (members, _))| {
            members.iter().map(move |member| (member.piece, catalog.layers.len() + group, 1.0))
        }));

        let is_movable = |piece: usize| {
            catalog.whole_copies(piece) != 0 && !matches!(catalog.pieces[piece].kind, Kind::Table { .. })
        };
        let describe = |(piece, batch, heat): (usize, usize, f64)| {
            let copies = catalog.whole_copies(piece);
            let ours = each_copy(copies)
                .filter(|&copy| copy == loose_copy(drive_of(copy)) && writable >> drive_of(copy) & 1 == 1);
            // An only copy stays where it is.
            let movable = ours
                .clone()
                .skip(usize::from(ours.count() as u32 == copies.count_ones()))
                .fold(0, |all, copy| all | copy);
            let item = Item {
                bytes: catalog.pieces[piece].len(),
                heat,
                batch,
                fixed: drives(copies & !movable),
                movable: drives(movable) & !drives(copies & !movable),
            };
            (piece, item, drives(copies))
        };
        Ok(Self {
            catalog,
            writable,
            pieces: heats.into_iter().filter(|heat| is_movable(heat.0)).map(describe).collect(),
        })
    }

    /// Chooses anew. A drive's budget is for the loose files on it: by default, nine tenths of the room that it has.
    pub fn improve(mut self, speeds: &[f64], budget: Option<u64>) -> Result<Self> {
        let store = &self.catalog.store;
        let spaces = store.folders().iter().map(|folder| files::free_space(folder)).collect::<Result<Vec<_>>>()?;
        let is_writable = |drive: usize| self.writable >> drive & 1 == 1;
        let room = |drive: usize| {
            let sharers = (0..spaces.len())
                .filter(|&other| is_writable(other) && spaces[other].0 == spaces[drive].0)
                .count() as u64;
            let movable: u64 = self
                .pieces
                .iter()
                .filter(|(_, item, _)| item.movable >> drive & 1 == 1)
                .map(|(_, item, _)| item.bytes)
                .sum();
            let is_loose = |piece: &&crate::catalog::Piece| piece.loose.load(Relaxed) & loose_copy(drive) != 0;
            let unmoved = self.catalog.pieces.iter().filter(is_loose).map(|piece| piece.len()).sum::<u64>() - movable;
            let available = (spaces[drive].1 / sharers + movable) / 10 * 9;
            budget.map_or(available.max(movable), |budget| budget.saturating_sub(unmoved).min(available.max(movable)))
        };
        let rooms = (0..spaces.len()).map(|drive| if is_writable(drive) { room(drive) } else { 0 }).collect();
        let (pieces, items): (Vec<_>, Vec<_>) = self.pieces.drain(..).map(|(piece, item, _)| (piece, item)).unzip();
        let wanted = spread::spread(&items, speeds, rooms);
        self.pieces =
            pieces.into_iter().zip(items).zip(wanted).map(|((piece, item), wanted)| (piece, item, wanted)).collect();
        Ok(self)
    }

    /// The bytes a second at which a token's experts are read, and the streamed trunk.
    pub fn speeds(&self, speeds: &[f64]) -> [f64; 2] {
        // Our own folder under the model root has no speed of its own.
        let speeds: Vec<_> =
            (0..self.catalog.store.drives.len()).map(|drive| speeds.get(drive).copied().unwrap_or(speeds[0])).collect();
        let batches: Vec<_> = self.pieces.chunk_by(|a, b| a.1.batch == b.1.batch).collect();
        let (experts, trunk) =
            batches.split_at(batches.partition_point(|batch| batch[0].1.batch < self.catalog.layers.len()));
        let mut dice = blake3::Hasher::new().finalize_xof();
        let mut is_routed_to = |item: &Item| {
            let mut bytes = [0; 2];
            dice.fill(&mut bytes);
            f64::from(u16::from_le_bytes(bytes)) < item.heat * 65536.0
        };
        [experts.iter().cycle().take(SAMPLES).collect::<Vec<_>>(), trunk.iter().collect()].map(|batches| {
            let (mut bytes, mut seconds) = (0.0, 0.0);
            for batch in batches {
                let reads: Vec<_> = batch
                    .iter()
                    .filter(|(_, item, _)| is_routed_to(item))
                    .map(|(_, item, drives)| (item.bytes as f64, *drives))
                    .collect();
                (bytes, seconds) =
                    (bytes + reads.iter().map(|read| read.0).sum::<f64>(), seconds + spread::seconds(&reads, &speeds));
            }
            if seconds > 0.0 { bytes / seconds } else { speeds[0] }
        })
    }

    /// The pieces and drives to add, or else to remove, the hottest first.
    fn changes(&self, adding: bool) -> Vec<(usize, usize)> {
        let mut pieces: Vec<_> = self.pieces.iter().collect();
        pieces.sort_by(|a, b| b.1.heat.total_cmp(&a.1.heat));
        let changed = |&&(piece, ref item, wanted): &&(usize, Item, Drives)| {
            let drives = if adding { wanted & !item.fixed & !item.movable } else { item.movable & !wanted };
            (0..self.catalog.store.shown())
                .filter(move |drive| drives >> drive & 1 == 1)
                .map(move |drive| (piece, drive))
        };
        pieces.iter().flat_map(changed).collect()
    }

    pub fn shares(&self) -> Vec<Share> {
        let [added, removed] = [true, false].map(|adding| self.changes(adding));
        let share = |(drive, path): (usize, &&std::path::Path)| {
            let bytes = |changes: &[(usize, usize)]| {
                changes
                    .iter()
                    .filter(|change| change.1 == drive)
                    .map(|change| self.catalog.pieces[change.0].len())
                    .sum()
            };
            let experts = self
                .pieces
                .iter()
                .filter(|(piece, _, wanted)| self.catalog.pieces[*piece].is_expert() && wanted >> drive & 1 == 1)
                .count();
            Share {
                path: path.into(),
                is_writable: self.writable >> drive & 1 == 1,
                experts,
                added: bytes(&added),
                removed: bytes(&removed),
            }
        };
        self.catalog.store.folders().iter().enumerate().map(share).collect()
    }

    /// Tries the copies in turn, until one is sound.
    fn with_sound_copy<T>(&self, piece: usize, but: Copies, mut read: impl FnMut(Copies) -> Result<T>) -> Result<T> {
        let mut result = Err(self.catalog.absent(crate::catalog::Part { piece, run: 0 }));
        for (index, copy) in each_copy(self.catalog.whole_copies(piece) & !but).enumerate() {
            match &result {
                Ok(_) => break,
                Err(error) if index > 0 => tracing::warn!("{error}. Using another copy"),
                Err(_) => {}
            }
            result = read(copy);
        }
        result
    }

    pub fn carry_out(&self, progress: Progress) -> Result<()> {
        let (catalog, store, accesses) = (self.catalog, &self.catalog.store, self.catalog.accesses());
        let _lock = records::lock(&store.drives[store.claim_own()?].path)?;
        let writable: Vec<_> = (0..store.shown()).filter(|drive| self.writable >> drive & 1 == 1).collect();
        for drive in writable.iter().map(|&drive| &store.drives[drive]) {
            checksums::claim_drive(&drive.path, &store.config)?;
        }
        store.remove_unfinished();
        catalog.save_fingerprints();
        self.tie_to_the_trunk(&writable, &accesses)?;
        store.remember(0..store.shown())?;

        let check =
            |piece: usize, copy: Copies| catalog.read_copy(piece, copy, &accesses[drive_of(copy)], &mut |_| Ok(()));
        for (piece, drive) in self.changes(false) {
            let path = catalog.loose_path(piece, drive);
            match self.with_sound_copy(piece, any_copy(drive), |copy| check(piece, copy)) {
                Ok(_) => {
                    catalog.pieces[piece].loose.fetch_and(!loose_copy(drive), Relaxed);
                    std::fs::remove_file(&path).map_err(StorageError::unwritable(&path))?;
                }
                Err(error) => tracing::warn!("{error}. Keeping {}, which may be the only sound copy", path.display()),
            }
        }
        let copy_to = |&(piece, drive): &(usize, usize)| {
            let write = |path: &std::path::Path, copy: Copies| {
                let mut sums = Box::default();
                files::write_with(path, |file| {
                    let mut put = |bytes: &[u8]| file.write_all(bytes).map_err(StorageError::unwritable(path));
                    catalog.read_copy(piece, copy, &accesses[drive_of(copy)], &mut put).map(|found| sums = found)
                })?;
                Ok(sums)
            };
            catalog
                .keep(piece, drive, |path| self.with_sound_copy(piece, any_copy(drive), |copy| write(path, copy)))?;
            progress(catalog.pieces[piece].len());
            Ok(())
        };
        files::in_parallel(&self.changes(true), COPIERS, copy_to).map(drop)
    }

    /// Gives each drive the checksums of the whole trunk, so that its experts can never pass for those of other weights.
    fn tie_to_the_trunk(&self, writable: &[usize], accesses: &[Access]) -> Result<()> {
        let catalog = self.catalog;
        let trunk: Vec<_> = (0..catalog.pieces.len())
            .filter(|&piece| matches!(catalog.pieces[piece].kind, Kind::Tensor | Kind::Table { .. }))
            .collect();
        let sum = |&piece: &usize| match catalog.pieces[piece].sums.get() {
            Some(sums) => Ok(sums.clone()),
            None => self.with_sound_copy(piece, 0, |copy| {
                catalog.read_copy(piece, copy, &accesses[drive_of(copy)], &mut |_| Ok(()))
            }),
        };
        let sums = files::in_parallel(&trunk, COPIERS, sum)?;
        for path in writable.iter().map(|&drive| &catalog.store.drives[drive].path) {
            let mut known = checksums::Sums::new();
            checksums::load(path, &catalog.store.config, &mut known)?;
            let entries = trunk.iter().zip(&sums).map(|(&piece, sums)| (&*catalog.pieces[piece].name, &**sums));
            checksums::append(path, entries.filter(|(name, _)| !known.contains_key(*name)))?;
        }
        Ok(())
    }
}
