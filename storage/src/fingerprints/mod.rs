//! Noticing changes in a folder of the user's own, whose weights have no checksums: between runs, between its copies,
//! against those that `place` made, and under a running model.

mod sample;
mod survey;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::catalog::{Copies, Kind, Part, is_loose};
use crate::records::Record;
use crate::{Catalog, Result, StorageError, files};
use sample::Print;
pub use sample::Stamp;

/// What was last seen of a folder.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Seen {
    /// By piece, for each of its spans.
    prints: BTreeMap<Box<str>, Vec<Print>>,
    /// The files that had those prints, by path.
    files: BTreeMap<String, Stamp>,
    /// The pieces whose prints were held to their placed copies. Their drive may be absent at another start.
    placed: BTreeSet<usize>,
}

impl Record for Seen {
    const NAME: &str = "fingerprints.json";
}

/// A copy, and its shard or else its piece.
type FileId = (Copies, usize);

#[derive(Default)]
pub struct Fingerprints {
    seen: Seen,
    is_saved: bool,
    reads_whole: bool,
    /// As they were when the model was opened.
    stamps: HashMap<FileId, Stamp>,
    /// Later stamps under which a piece's span was still the same.
    confirmed: Mutex<HashMap<(Copies, usize, usize), Stamp>>,
    /// Files and what is wrong with them, though the model can be run.
    conflicts: Vec<(PathBuf, String)>,
    /// A file that is still to be written, and its text.
    claim: Option<(PathBuf, String)>,
}

impl Catalog {
    fn file_id(&self, span: Part, copy: Copies) -> FileId {
        (copy, if is_loose(copy) { span.piece } else { self.pieces[span.piece].spans[span.run].shard })
    }

    /// Weights with the sizes and times of others would resume those others' states. So an `identity` of sizes and
    /// times belongs to the first weights that were seen with it, and any others get one of their own.
    pub(crate) fn own_identity(&mut self, identity: [u8; 32]) -> [u8; 32] {
        let prints = &self.fingerprints.seen.prints;
        let Some(all) = self.store.records().and_then(|own| own.parent()).filter(|_| !prints.is_empty()) else {
            return identity;
        };
        let digest = blake3::hash(&serde_json::to_vec(prints).unwrap_or_default());
        let path = all.join("identities").join(hex::encode(identity));
        let claim = format!("1 {digest}\n");
        match std::fs::read(&path) {
            Ok(first) if first == claim.as_bytes() => identity,
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
                self.fingerprints.claim = Some((path, claim));
                identity
            }
            _ => blake3::keyed_hash(&identity, digest.as_bytes()).into(),
        }
    }

    /// Where they can't be written, neither can states nor copies.
    pub(crate) fn save_fingerprints(&self) {
        let Fingerprints { seen, is_saved, claim, .. } = &self.fingerprints;
        if let Some(own) = self.store.records().filter(|_| !is_saved && !seen.prints.is_empty()) {
            seen.save(own).ok();
        }
        claim.iter().for_each(|(path, text)| drop(files::write(path, &[text])));
    }

    pub(crate) fn conflicts(&self) -> impl Iterator<Item = StorageError> {
        self.fingerprints.conflicts.iter().map(|(path, problem)| StorageError::file(path, problem))
    }

    /// Whether a read that ended with the file at this `stamp` may be trusted. If not, the file has been touched but
    /// has the same weights, and the read must be made again.
    pub(crate) fn is_unchanged(&self, part: Part, copy: Copies, stamp: Stamp) -> Result<bool> {
        let Fingerprints { seen, stamps, confirmed, reads_whole, .. } = &self.fingerprints;
        let piece = &self.pieces[part.piece];
        let span = if matches!(piece.kind, Kind::Table { .. }) { Part { run: 0, ..part } } else { part };
        if piece.sums.get().is_some() || stamps.get(&self.file_id(span, copy)).is_none_or(|&first| first == stamp) {
            return Ok(true);
        }
        let confirmed = || confirmed.lock().unwrap_or_else(PoisonError::into_inner);
        if confirmed().get(&(copy, span.piece, span.run)) == Some(&stamp) {
            return Ok(true);
        }
        let first = seen.prints.get(&piece.name).map_or(Print::UNUSABLE, |prints| prints[span.run]);
        let now = sample::print(self, span, copy, *reads_whole);
        // An expert that is unsound, then or now, is refused as it is read, and so is in no state.
        let is_or_was_refused = piece.is_expert() && (!first.is_sound() || now == Print::ZEROS);
        if now != first && !is_or_was_refused {
            return Err(self.changed(part, copy));
        }
        confirmed().insert((copy, span.piece, span.run), stamp);
        Ok(false)
    }

    pub(crate) fn changed(&self, part: Part, copy: Copies) -> StorageError {
        let tensor = self.tensor_at(part, 0);
        StorageError::file(
            &self.locate(part, copy).0,
            format_args!(
                "tensor `{tensor}` has changed since the model was loaded; restore the file, or start again to use it as it is"
            ),
        )
    }
}
