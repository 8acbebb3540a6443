//! Fetching, ahead of need, the most used experts that no drive has.

use std::cmp::Reverse;

use crate::hub::Waiting;
use crate::{Catalog, Progress, Result, Usage, files};

pub struct Warming<'a> {
    catalog: &'a Catalog,
    pieces: Vec<usize>,
    pub bytes: u64,
}

impl<'a> Warming<'a> {
    /// Experts that were never used are taken only if `unused_too`.
    pub fn new(catalog: &'a Catalog, usage: &Usage, most_bytes: u64, unused_too: bool) -> Self {
        let mut missing: Vec<_> =
            usage.pieces().filter(|&(piece, uses)| (uses > 0 || unused_too) && !catalog.is_local(piece)).collect();
        missing.sort_by_key(|&(_, uses)| Reverse(uses));
        let mut warming = Self { catalog, pieces: Vec::new(), bytes: 0 };
        for (piece, _) in missing {
            if warming.bytes + catalog.pieces[piece].len() <= most_bytes {
                warming.bytes += catalog.pieces[piece].len();
                warming.pieces.push(piece);
            }
        }
        warming
    }

    pub fn experts(&self) -> usize {
        self.pieces.len()
    }

    pub fn run(&self, workers: usize, progress: Progress) -> Result<()> {
        let catalog = self.catalog;
        let fetch = |&piece: &usize| {
            catalog.keep_runs(piece, catalog.drive_for(piece)?, &catalog.fetch_expert(piece, Waiting::Here)?)?;
            progress(catalog.pieces[piece].len());
            Ok(())
        };
        files::in_parallel(&self.pieces, workers, fetch).map(drop)
    }
}
