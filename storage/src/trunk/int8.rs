//! `--spine int8`: the trunk's projections rounded to a byte a weight. Each is made once, and kept as a loose file of
//! its codes and then its rows' F32 scales.

use std::sync::atomic::Ordering::Relaxed;

use deltafin_kernels::Format;

use super::Member;
use crate::catalog::{Kind, LooseFiles, Piece, Span, Stored};
use crate::read::Readers;
use crate::{Result, Size, StorageError, files};

/// With the format's version. Before it stands the model's identity, so that changed weights are rounded anew.
const SUFFIX: &str = ".int8-1";
const ROWS_AT_ONCE: usize = 64;

/// If `wanted`, has the groups use rounded matrices, whose pieces it returns to be put after the others.
pub fn derive(
    wanted: bool,
    groups: &mut [Vec<Member>],
    pieces: &[Piece],
    loose_files: &mut LooseFiles,
    identity: [u8; 32],
) -> Vec<Piece> {
    let round = |(index, member): (usize, &mut Member)| {
        let stored = Stored { format: Format::Int8, ..member.stored };
        let name = format!("{}.{}{SUFFIX}", pieces[member.piece].name, hex::encode(&identity[..6]));
        *member = Member {
            piece: pieces.len() + index,
            stored,
            may_round: false,
            packing: None,
            original: Some((member.piece, member.stored)),
        };
        loose_files.piece(name, Kind::Derived, [Span { shard: 0, offset: 0, len: stored.scales().end as u64 }].into())
    };
    groups.iter_mut().flatten().filter(|member| wanted && member.may_round).enumerate().map(round).collect()
}

pub fn make_missing(readers: &Readers, groups: &[Vec<Member>]) -> Result<()> {
    let catalog = readers.catalog();
    let is_missing = |member: &&Member| catalog.pieces[member.piece].loose.load(Relaxed) == 0;
    let missing: Vec<_> =
        groups.iter().flatten().filter(is_missing).filter_map(|member| Some((member, member.original?))).collect();
    let Some((first, _)) = missing.first() else { return Ok(()) };
    let drive = catalog.store.claim_own()?;
    let folder = &catalog.store.drives[drive].tensors;

    let name = &catalog.pieces[first.piece].name;
    let ending = &name[name.len() - SUFFIX.len() - 12..];
    for outdated in files::names(folder).filter(|name| name.ends_with(SUFFIX) && !name.ends_with(ending)) {
        std::fs::remove_file(folder.join(outdated)).ok();
    }
    let (needed, free) =
        (missing.iter().map(|(member, _)| catalog.pieces[member.piece].len()).sum(), files::free_space(folder)?.1);
    if needed > free {
        return Err(StorageError::file(
            folder,
            format_args!("the int8 trunk needs {}, and {} is free", Size(needed), Size(free)),
        ));
    }
    tracing::info!("rounding the trunk to int8, once: {} in {}", Size(needed), folder.display());

    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    for (member, (piece, original)) in missing {
        let (exact, Stored { rows, cols, .. }) = (original.matrix(&readers.read_piece(piece)?), original);
        let round = |&first: &usize| {
            let mut codes = vec![0; ROWS_AT_ONCE.min(rows - first) * cols];
            let scales = codes
                .chunks_mut(cols)
                .zip(first..)
                .flat_map(|(codes, row)| exact.quantise_row(row, codes).to_le_bytes());
            Ok((scales.collect::<Vec<_>>(), codes))
        };
        catalog.keep(member.piece, drive, |path| {
            let (mut sum, mut scales) = (crc32fast::Hasher::new(), Vec::new());
            files::write_with(path, |file| {
                let mut put = |bytes: &[u8]| {
                    sum.update(bytes);
                    file.write_all(bytes).map_err(StorageError::unwritable(path))
                };
                for firsts in Vec::from_iter((0..rows).step_by(ROWS_AT_ONCE)).chunks(threads.min(64)) {
                    for (more, codes) in files::in_parallel(firsts, threads, round)? {
                        scales.extend(more);
                        put(&codes)?;
                    }
                }
                put(&scales)
            })?;
            Ok([sum.finalize()].into())
        })?;
    }
    Ok(())
}
