//! Taking the prints as a model is opened, and holding them against each other.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use super::sample::{self, Print, Stamp};
use super::{FileId, Fingerprints, Seen};
use crate::catalog::{Copies, Part, drive_of, each_copy, is_loose};
use crate::read::Access;
use crate::records::Record;
use crate::{Catalog, Result, StorageError, files};

const SAMPLERS: usize = 16;
/// Of the pieces that seem to have changed since `place`, so many are read whole to make sure.
const CONFIRMATIONS: usize = 4;

/// A file of weights that we didn't write.
struct OwnFile {
    id: FileId,
    path: PathBuf,
    /// The same from any working folder.
    key: String,
    stamp: Option<Stamp>,
    prints: Vec<(Part, Print)>,
}

/// By piece and span.
type Agreed = BTreeMap<usize, Vec<Print>>;

impl Catalog {
    /// `never_zero` are the pieces of the trunk that no trained model has all zeros in.
    pub(crate) fn take_fingerprints(&mut self, never_zero: &[usize]) -> Result<()> {
        let Some(own) = self.store.records().filter(|_| self.store.install.is_none()) else { return Ok(()) };
        let before = Seen::load(own).ok().flatten().unwrap_or_default();
        let reads_whole = sample::reads_whole(self);
        let files = self.own_files(&before, reads_whole)?;
        let mut agreed = self.first_sound_prints(&files);
        let mut conflicts = self.leave_out_other_weights(&files, &agreed);
        conflicts.extend(self.hold_to_placed_copies(&mut agreed, &before, reads_whole)?);
        conflicts.extend(self.blank_tensors(&agreed, never_zero));

        let agrees = |file: &&OwnFile| {
            file.prints.iter().all(|&(span, print)| print != Print::UNUSABLE && print == agreed[&span.piece][span.run])
        };
        let seen = Seen {
            files: files.iter().filter(agrees).filter_map(|file| Some((file.key.clone(), file.stamp?))).collect(),
            placed: agreed.keys().copied().filter(|&piece| self.placed_copy(piece).is_some()).collect(),
            prints: agreed.into_iter().map(|(piece, prints)| (self.pieces[piece].name.clone(), prints)).collect(),
        };
        self.fingerprints = Fingerprints {
            is_saved: seen == before,
            seen,
            reads_whole,
            stamps: files.iter().filter_map(|file| Some((file.id, file.stamp?))).collect(),
            conflicts,
            ..Fingerprints::default()
        };
        Ok(())
    }

    fn is_ours(&self, copy: Copies) -> bool {
        is_loose(copy) && self.store.drives[drive_of(copy)].is_ours
    }

    fn placed_copy(&self, piece: usize) -> Option<Copies> {
        let is_summed = self.pieces[piece].sums.get().is_some();
        each_copy(self.whole_copies(piece)).find(|&copy| is_summed && self.is_ours(copy))
    }

    /// In the order of the drives. Only those that have been touched since they were last seen are read.
    fn own_files(&self, before: &Seen, reads_whole: bool) -> Result<Vec<OwnFile>> {
        let mut spans = BTreeMap::<FileId, Vec<Part>>::new();
        for (piece, about) in self.pieces.iter().enumerate() {
            for span in (0..about.spans.len()).map(|run| Part { piece, run }) {
                for copy in each_copy(self.copies_of(piece, about.spans[span.run])).filter(|&copy| !self.is_ours(copy))
                {
                    spans.entry(self.file_id(span, copy)).or_default().push(span);
                }
            }
        }
        let look = |(id, spans): &(FileId, Vec<Part>)| {
            let path = self.locate(spans[0], id.0).0;
            let key = std::path::absolute(&path).unwrap_or_default().to_string_lossy().into_owned();
            let stamp = path.metadata().ok().map(Stamp::from);
            let is_untouched = stamp.is_some() && before.files.get(&key) == stamp.as_ref();
            let print = |&span: &Part| {
                let known = before.prints.get(&self.pieces[span.piece].name).and_then(|prints| prints.get(span.run));
                let known = known.copied().filter(|_| is_untouched);
                (span, known.unwrap_or_else(|| sample::print(self, span, id.0, reads_whole)))
            };
            Ok(OwnFile { id: *id, prints: spans.iter().map(print).collect(), path, key, stamp })
        };
        files::in_parallel(&Vec::from_iter(spans), SAMPLERS, look)
    }

    fn first_sound_prints(&self, files: &[OwnFile]) -> Agreed {
        let mut agreed = Agreed::new();
        for &(span, print) in files.iter().flat_map(|file| &file.prints) {
            let none = || vec![Print::UNUSABLE; self.pieces[span.piece].spans.len()];
            let known = &mut agreed.entry(span.piece).or_insert_with(none)[span.run];
            if !known.is_sound() && print != Print::UNUSABLE {
                *known = print;
            }
        }
        agreed
    }

    /// A copy that differs from an earlier drive's is not read. Gives the first such file of each drive.
    fn leave_out_other_weights(&mut self, files: &[OwnFile], agreed: &Agreed) -> Vec<(PathBuf, String)> {
        let mut first = HashMap::new();
        for file in files {
            for &(span, print) in &file.prints {
                let piece = &mut self.pieces[span.piece];
                if print.is_sound() && print != agreed[&span.piece][span.run] && piece.sums.get().is_none() {
                    piece.foreign |= file.id.0;
                    first.entry(drive_of(file.id.0)).or_insert((&file.path, span));
                }
            }
        }
        let describe = |(path, span): (&PathBuf, Part)| {
            let tensor = self.tensor_at(span, 0);
            (path.clone(), format!("tensor `{tensor}` differs from an earlier drive's copy, so this one is not used"))
        };
        first.into_values().map(describe).collect()
    }

    /// If what was placed has changed in the folder, the placed copies still make the old model, unless the rest has
    /// changed too.
    fn hold_to_placed_copies(
        &self,
        agreed: &mut Agreed,
        before: &Seen,
        reads_whole: bool,
    ) -> Result<Option<(PathBuf, String)>> {
        let (summed, unsummed): (Vec<usize>, Vec<_>) =
            agreed.keys().partition(|&&piece| self.pieces[piece].sums.get().is_some());
        let recorded = |piece: usize| {
            let about = &self.pieces[piece];
            before.prints.get(&about.name).filter(|prints| prints.len() == about.spans.len())
        };
        let as_placed = |&piece: &usize| {
            let unseen = self.placed_copy(piece).filter(|_| !before.placed.contains(&piece));
            let spans = (0..self.pieces[piece].spans.len()).map(|run| Part { piece, run });
            let sampled = unseen.map(|copy| spans.map(|span| sample::print(self, span, copy, reads_whole)).collect());
            let sound = sampled.filter(|prints: &Vec<Print>| prints.iter().all(|print| print.is_sound()));
            Ok(sound.or_else(|| recorded(piece).cloned()).filter(|prints| *prints != agreed[&piece]))
        };
        let earlier = files::in_parallel(&summed, SAMPLERS, as_placed)?;
        let changed =
            Vec::from_iter(summed.into_iter().zip(earlier).filter_map(|(piece, prints)| Some((piece, prints?))));

        let is_replaced = |piece: &usize| agreed[piece].iter().all(|print| print.is_sound());
        let confirm = |piece: usize| {
            let copy = each_copy(self.whole_copies(piece)).find(|&copy| !self.is_ours(copy))?;
            self.read_copy(piece, copy, &Access::default(), &mut |_| Ok(())).is_err().then_some((piece, copy))
        };
        let replaced =
            changed.iter().map(|(piece, _)| *piece).filter(is_replaced).take(CONFIRMATIONS).find_map(confirm);
        // A start without the drive leaves a record of the new weights, which says nothing of the old.
        let is_forgotten = changed.iter().any(|(piece, prints)| recorded(*piece).is_some_and(|known| known != prints));
        let is_mixed = is_forgotten || unsummed.iter().any(|piece| recorded(*piece) != Some(&agreed[piece]));
        let stays = |(piece, _): &(usize, _)| replaced.is_some() || !is_replaced(piece);
        agreed.extend(Vec::from_iter(changed.into_iter().filter(stays)));

        let Some((piece, copy)) = replaced else { return Ok(None) };
        let span = Part { piece, run: 0 };
        let drives = self.store.drives[1..self.store.shown()].iter().filter(|drive| drive.is_ours);
        let problem = format!(
            "tensor `{}` has changed since `deltafin place` copied the model, and doesn't match the checksum taken then; \
             restore the file, or to use the new weights, empty {} and place them again",
            self.tensor_at(span, 0),
            Vec::from_iter(drives.map(|drive| drive.path.display().to_string())).join(" and ")
        );
        let path = self.locate(span, copy).0;
        if is_mixed { Err(StorageError::File { path, problem }) } else { Ok(Some((path, problem))) }
    }

    fn blank_tensors(&self, agreed: &Agreed, never_zero: &[usize]) -> Option<(PathBuf, String)> {
        let is_blank = |piece: &&usize| agreed.get(piece).is_some_and(|prints| prints[0].has_holes());
        let blank = Vec::from_iter(never_zero.iter().filter(is_blank).copied());
        let (&piece, others) = blank.split_last()?;
        let path = self.locate(Part { piece, run: 0 }, each_copy(self.whole_copies(piece)).next()?).0;
        let others = if others.is_empty() { String::new() } else { format!(", and so are {} others", others.len()) };
        let part = if agreed[&piece][0] == Print::ZEROS { "all" } else { "in large part" };
        let problem = format!(
            "tensor `{}` is {part} zeros{others}. An unfinished download leaves that, and the text will be nonsense; \
             download the file again",
            self.pieces[piece].name
        );
        Some((path, problem))
    }
}
