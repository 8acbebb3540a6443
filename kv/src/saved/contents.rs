//! What the files hold. A *page* file has a whole page of every cache, and serves all prefixes that contain it. A
//! *prefix* file has the rest: the rows after the last whole page, and the recurrent state.

use std::io;
use std::sync::Arc;

use deltafin_kernels::{Buffer, Device, KdaState, PAGE_ROWS};

use super::files::{DrafterShape, Sink, Source, damaged};
use crate::sequence::LayerState;
use crate::{RowCache, Sequence};

/// Far above any real drafter's.
const LARGEST_DRAFTER: DrafterShape = [4096, 1 << 16];

pub fn drafter_shape(sequence: &Sequence) -> DrafterShape {
    match (sequence.drafter(), sequence.drafter_rows.layers.as_slice()) {
        (Some(_), layers @ [first, ..]) => [layers.len() as u32, first.width as u32],
        _ => [0; 2],
    }
}

/// The first `rows` rows of page `page` of every cache.
pub fn put_rows(sink: &mut Sink, device: &dyn Device, sequence: &Sequence, page: usize, rows: usize) -> io::Result<()> {
    let drafter = sequence.drafter_rows.layers.iter().filter(|_| sequence.drafter().is_some());
    for cache in sequence.caches().chain(drafter).filter(|_| rows > 0) {
        let values = device.download(&cache.pages[page]).map_err(io::Error::other)?;
        values.chunks(PAGE_ROWS * cache.width).try_for_each(|group| sink.put(&group[..rows * cache.width]))?;
    }
    Ok(())
}

/// Adds a page to every cache.
pub fn take_rows(source: &mut Source, device: &dyn Device, sequence: &mut Sequence, rows: usize) -> io::Result<()> {
    let [layers, width] = source.drafter;
    if layers > LARGEST_DRAFTER[0] || width > LARGEST_DRAFTER[1] || (layers > 0) != (width > 0) {
        return Err(damaged("its header is damaged"));
    }
    let Sequence { layers: states, drafter_rows, .. } = sequence;
    drafter_rows.layers.resize(layers as usize, RowCache::new(1, width as usize));
    let caches =
        states.iter_mut().filter_map(|state| if let LayerState::Attention(cache) = state { Some(cache) } else { None });
    for cache in caches.chain(&mut drafter_rows.layers).filter(|_| rows > 0) {
        let mut values = Vec::with_capacity(cache.groups * PAGE_ROWS * cache.width);
        for group in 1..=cache.groups {
            values.extend(source.take::<f32>(rows * cache.width)?);
            values.resize(group * PAGE_ROWS * cache.width, 0.0);
        }
        cache.pages.push(Arc::new(device.upload(&values, cache.width).map_err(io::Error::other)?));
    }
    Ok(())
}

pub fn put_kda(sink: &mut Sink, device: &dyn Device, state: &KdaState) -> io::Result<()> {
    state.history.iter().chain([&state.memory]).try_for_each(|buffer| put_buffer(sink, device, buffer))
}

/// `like` gives the shapes.
pub fn take_kda(source: &mut Source, device: &dyn Device, like: &KdaState) -> io::Result<Arc<KdaState>> {
    let mut take = |like: &Buffer| take_buffer(source, device, like.rows(), like.width());
    let history = [take(&like.history[0])?, take(&like.history[1])?, take(&like.history[2])?];
    Ok(Arc::new(KdaState { history, memory: take(&like.memory)? }))
}

pub fn put_buffer(sink: &mut Sink, device: &dyn Device, buffer: &Buffer) -> io::Result<()> {
    sink.put(&device.download(buffer).map_err(io::Error::other)?)
}

pub fn take_buffer(source: &mut Source, device: &dyn Device, rows: usize, width: usize) -> io::Result<Buffer> {
    device.upload(&source.take(rows * width)?, width).map_err(io::Error::other)
}

pub fn put_recurrent(sink: &mut Sink, device: &dyn Device, sequence: &Sequence) -> io::Result<()> {
    for layer in &sequence.layers {
        let LayerState::Kda(state) = layer else { continue };
        put_kda(sink, device, state)?;
    }
    Ok(())
}

pub fn take_recurrent(source: &mut Source, device: &dyn Device, sequence: &mut Sequence) -> io::Result<()> {
    for layer in &mut sequence.layers {
        let LayerState::Kda(state) = layer else { continue };
        *state = take_kda(source, device, state)?;
    }
    Ok(())
}
