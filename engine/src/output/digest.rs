//! BLAKE3 of a reply's logits, in a form that can be stored in mid-reply, which the library's own hasher can't.

use blake3::hazmat::{ChainingValue, HasherExt, Mode, merge_subtrees_non_root, merge_subtrees_root};
use serde::{Deserialize, Serialize};

/// A subtree of this size fills the widest SIMD registers.
const BLOCK: usize = 16 * blake3::CHUNK_LEN;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Digest {
    /// One subtree for each set bit of `blocks`, the largest first.
    subtrees: Vec<ChainingValue>,
    blocks: u64,
    /// The last block waits, since only the end tells whether it is the root.
    tail: Vec<u8>,
}

impl Digest {
    fn tail_subtree(&self) -> ChainingValue {
        blake3::Hasher::new().set_input_offset(self.blocks * BLOCK as u64).update(&self.tail).finalize_non_root()
    }

    pub fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.tail.len() == BLOCK {
                let complete = self.subtrees.len() - self.blocks.trailing_ones() as usize;
                let last = self.tail_subtree();
                let merge = |right, left| merge_subtrees_non_root(&left, &right, Mode::Hash);
                let merged = self.subtrees.drain(complete..).rfold(last, merge);
                self.subtrees.push(merged);
                self.blocks += 1;
                self.tail.clear();
            }
            let (now, later) = bytes.split_at(bytes.len().min(BLOCK - self.tail.len()));
            self.tail.extend_from_slice(now);
            bytes = later;
        }
    }

    pub fn finalize(&self) -> blake3::Hash {
        let Some((first, others)) = self.subtrees.split_first() else { return blake3::hash(&self.tail) };
        let merge = |right, left| merge_subtrees_non_root(left, &right, Mode::Hash);
        merge_subtrees_root(first, &others.iter().rfold(self.tail_subtree(), merge), Mode::Hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_blake3_however_the_bytes_are_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes = Vec::from_iter((0..20 * BLOCK).map(|_| random.u8(..)));
        let edges = (0..=18).flat_map(|blocks| [0, 1, BLOCK - 1].map(|more| blocks * BLOCK + more));
        for len in edges {
            let mut digest = Digest::default();
            bytes[..len].chunks(random.usize(1..3 * BLOCK)).for_each(|piece| digest.update(piece));
            assert_eq!(digest.finalize(), blake3::hash(&bytes[..len]), "{len}");
        }
    }
}
