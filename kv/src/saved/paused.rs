//! What a *pass* file holds: a prompt's segment between two layers, with the sequence that it continues.

use std::io;
use std::sync::Arc;

use deltafin_kernels::{Device, PAGE_ROWS};

use super::contents::{put_buffer, put_kda, put_recurrent, put_rows, take_buffer, take_kda, take_recurrent, take_rows};
use super::files::{Sink, Source, damaged};
use crate::extension::KdaChange;
use crate::sequence::LayerState;
use crate::{Activations, Extension, Keep, LayerShape, Segment, Sequence, Tile};

/// Far above any real model's.
const WIDEST: usize = 1 << 20;

/// An upper bound on the file's values, in bytes.
pub fn bytes(shapes: &[LayerShape], sequence: &Sequence, segment: &Segment, hidden: usize) -> u64 {
    let recurrent: u64 = shapes.iter().map(|shape| shape.fixed_bytes()).sum();
    let drafter: usize = sequence.drafter_rows.layers.iter().map(|cache| 4 * cache.width).sum();
    let per_token = shapes.iter().map(|shape| shape.bytes_per_token()).sum::<u64>() + drafter as u64;
    let tile = |tile: &Tile| 4 * tile.rows.len() * hidden * (tile.streams.len() + tile.taps.len());
    let activations: usize = segment.tiles.iter().map(tile).sum();
    let states = 2 + segment.marks() as u64;
    states * recurrent + (segment.positions().end + 2 * PAGE_ROWS) as u64 * per_token + activations as u64
}

fn put_list(sink: &mut Sink, numbers: impl IntoIterator<Item = usize>) -> io::Result<()> {
    let numbers = Vec::from_iter(numbers.into_iter().map(|number| number as u32));
    sink.put(&[numbers.len() as u32])?;
    sink.put(&numbers)
}

fn take_list(source: &mut Source) -> io::Result<Vec<usize>> {
    let len = source.take::<u32>(1)?[0];
    Ok(source.take::<u32>(len as usize)?.into_iter().map(|number| number as usize).collect())
}

pub fn put(
    sink: &mut Sink,
    device: &dyn Device,
    sequence: &Sequence,
    segment: &Segment,
    hidden: usize,
) -> io::Result<()> {
    let Extension { start, marks, changes, .. } = &segment.extension;
    let Tile { streams, taps, .. } = &segment.tiles[0];
    put_list(sink, [*start, segment.layer, hidden, streams.len(), taps.len()])?;
    put_list(sink, marks.iter().map(|mark| mark.len))?;
    put_list(sink, segment.tiles.iter().map(|tile| tile.rows.end))?;

    for page in 0..start.div_ceil(PAGE_ROWS) {
        put_rows(sink, device, sequence, page, PAGE_ROWS.min(start - page * PAGE_ROWS))?;
    }
    if *start > 0 {
        put_recurrent(sink, device, sequence)?;
    }
    for (layer, state) in sequence.layers.iter().enumerate().take(segment.layer) {
        if let LayerState::Attention(cache) = state {
            cache.pages[start / PAGE_ROWS..].iter().try_for_each(|page| put_buffer(sink, device, page))?;
        }
        if let Some(KdaChange::Replayed(state)) = &changes[layer] {
            put_kda(sink, device, state)?;
        }
        for mark in marks {
            if let Some(LayerState::Kda(state)) = mark.layers[layer].get() {
                put_kda(sink, device, state)?;
            }
        }
    }
    for rows in segment.tiles.iter().flat_map(|tile| tile.streams.iter().chain(&tile.taps)) {
        put_buffer(sink, device, &*rows.load(device).map_err(io::Error::other)?)?;
    }
    Ok(())
}

/// `sequence` is a new one, and `tokens` run to the segment's end.
pub fn take(
    source: &mut Source,
    device: &dyn Device,
    sequence: &mut Sequence,
    tokens: &[u32],
    offloads: bool,
) -> io::Result<Segment> {
    let [start, layer, hidden, streams, taps] = take_list(source)?[..] else { return Err(damaged("it is no pass")) };
    let marks = take_list(source)?;
    let edges = [vec![0], take_list(source)?].concat();
    let rises = |list: &[usize]| list.is_sorted_by(|a, b| a < b);
    let is_sound = start < tokens.len()
        && layer <= sequence.layers.len()
        && (1..=WIDEST).contains(&hidden)
        && rises(&[&[start], &marks[..], &[tokens.len() + 1]].concat())
        && rises(&edges)
        && edges.last() == Some(&(tokens.len() - start));
    if !is_sound {
        return Err(damaged("its header is damaged"));
    }

    for page in 0..start.div_ceil(PAGE_ROWS) {
        take_rows(source, device, sequence, PAGE_ROWS.min(start - page * PAGE_ROWS))?;
    }
    if start > 0 {
        take_recurrent(source, device, sequence)?;
    }
    sequence.tokens = tokens[..start].to_vec();
    let mut extension = Extension::new(sequence, &tokens[start..], Keep::Marking(&marks));
    for (layer, state) in sequence.layers.iter_mut().enumerate().take(layer) {
        match state {
            LayerState::Attention(cache) => {
                cache.pages.truncate(start / PAGE_ROWS);
                while cache.pages.len() < tokens.len().div_ceil(PAGE_ROWS) {
                    cache.pages.push(Arc::new(take_buffer(source, device, cache.groups * PAGE_ROWS, cache.width)?));
                }
                extension.marks.iter().for_each(|mark| mark.fill(layer, LayerState::Attention(cache.clone())));
            }
            LayerState::Kda(like) => {
                extension.changes[layer] = Some(KdaChange::Replayed(take_kda(source, device, like)?));
                for mark in &extension.marks {
                    mark.fill(layer, LayerState::Kda(take_kda(source, device, like)?));
                }
            }
        }
    }
    let mut tiles = Vec::new();
    for rows in edges.windows(2).map(|pair| pair[0]..pair[1]) {
        let mut take_one = |_| {
            let buffer = take_buffer(source, device, rows.len(), hidden)?;
            Activations::new(device, buffer, offloads).map_err(io::Error::other)
        };
        let streams = (0..streams).map(&mut take_one).collect::<io::Result<_>>()?;
        let taps = (0..taps).map(&mut take_one).collect::<io::Result<_>>()?;
        tiles.push(Tile { rows, streams, taps });
    }
    Ok(Segment { layer, tiles, offloads, extension })
}
