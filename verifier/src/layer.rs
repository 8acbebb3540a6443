//! Taking segments through one layer together.
//!
//! Their tiles are stacked, as many as an operation takes at once, and each part of the layer goes over all the stacks
//! before the next begins. So every weight is read once, however many rows there are. The segments change only at the
//! end, and a layer that fails can be run again.

use std::borrow::Cow;

use deltafin_kernels::{Buffer, Device, Matrix, Routes};
use deltafin_kv::{Activations, Segment, Sequence, Tile};
use deltafin_storage::{Experts, Fetch, Weight};

use crate::architecture::{Architecture, Attended, Dense};
use crate::clock::{Clock, Stage};
use crate::routed::Routed;
use crate::stack::{Guessing, Span, Stack, stacked};
use crate::{Ops, Result};

/// The most rows whose experts are guessed one by one.
const MOST_GUESSED_ROWS: usize = 16;

pub struct LayerStep<'a> {
    pub architecture: &'a dyn Architecture,
    pub ops: Ops<'a>,
    pub layer: usize,
    pub tile_rows: usize,
    pub is_tapped: bool,
}

/// The tiles of one stack.
#[derive(Default)]
struct Layout {
    spans: Vec<Span>,
    rows: usize,
    offloads: bool,
}

/// A stack's rows between attention and the feed-forward part.
struct AfterAttention {
    running: Activations,
    x: Activations,
}

/// A stack's rows while the experts run.
struct AfterDense {
    running: Activations,
    dense: Option<Activations>,
}

/// One stream of some tiles, stacked.
fn stream<'a>(device: &dyn Device, tiles: &[&'a Tile], index: usize) -> Result<Cow<'a, Buffer>> {
    if let [tile] = tiles {
        return Ok(tile.streams[index].load(device)?);
    }
    let mut parts = Vec::new();
    for tile in tiles {
        parts.push(tile.streams[index].load(device)?.into_owned());
    }
    stacked(device, parts).map(Cow::Owned)
}

/// Gives a segment its first stream: all of its tiles, or after an error none.
pub fn embed(architecture: &dyn Architecture, ops: Ops, segment: &mut Segment, tokens: &[u32]) -> Result<()> {
    let mut streams = Vec::new();
    for tile in &segment.tiles {
        let rows = architecture.embed(ops, &tokens[tile.rows.clone()])?;
        streams.push(Activations::new(ops.device, rows, segment.offloads)?);
    }
    segment.tiles.iter_mut().zip(streams).for_each(|(tile, stream)| tile.streams = vec![stream]);
    Ok(())
}

impl LayerStep<'_> {
    pub fn run(
        &self,
        segments: &mut [(&mut Segment, &mut Sequence)],
        experts: &mut Experts,
        clock: &mut Clock,
    ) -> Result<()> {
        if self.layer == 0 {
            for (segment, _) in segments.iter_mut().filter(|(segment, _)| segment.tiles[0].streams.is_empty()) {
                let tokens = segment.tokens().to_vec();
                embed(self.architecture, self.ops, segment, &tokens)?;
            }
        }
        let layouts = self.lay_out(segments);
        let (attended, routes) = self.attention(&layouts, segments, experts, clock)?;

        let expert_layer = self.architecture.experts(self.layer).zip(routes);
        let fetch = expert_layer.as_ref().map(|(layer, routes)| experts.fetch(layer.index, routes)).transpose()?;
        fetch.iter().try_for_each(|fetch| self.prefetch(fetch))?;
        clock.lap(Stage::Routing, self.ops.trunk);
        let (waiting, expert_inputs) = self.dense(&layouts, attended)?;
        clock.lap(Stage::Dense, self.ops.trunk);
        let routed = match expert_layer.zip(fetch) {
            Some(((layer, routes), fetch)) => {
                let routed = Routed::new(self.ops, &routes, layer.activation);
                Some(self.experts(&routed, routes.per_row, fetch, clock, expert_inputs)?)
            }
            None => None,
        };
        let results = self.merge(&layouts, segments, waiting, routed)?;
        clock.lap(Stage::Dense, self.ops.trunk);

        for (span, (running, tap)) in layouts.iter().flat_map(|layout| &layout.spans).zip(results) {
            let tile = &mut segments[span.segment].0.tiles[span.tile];
            if !self.architecture.starts_block(self.layer) {
                tile.streams.pop();
            }
            tile.streams.push(running);
            tile.taps.extend(tap);
        }
        segments.iter_mut().for_each(|(segment, _)| segment.layer += 1);
        Ok(())
    }

    /// While the drives read, the bus can carry the trunk that follows the experts. The processor can work on the rest
    /// meanwhile.
    fn prefetch(&self, fetch: &Fetch) -> Result<()> {
        if !self.ops.device.has_card() {
            return Ok(());
        }
        let resident = |weights: Vec<Weight>| weights.into_iter().filter_map(|weight| self.ops.trunk.resident(weight));
        let upcoming = Vec::from_iter(resident(self.architecture.upcoming_weights(self.layer)));
        let dense: u64 = resident(self.architecture.dense_weights(self.layer)).map(Matrix::bytes).sum();
        Ok(self.ops.device.prefetch(&upcoming, dense + fetch.bytes_in_memory(), fetch.seconds_left())?)
    }

    /// In the segments' order, which a branch relies on.
    fn lay_out(&self, segments: &[(&mut Segment, &mut Sequence)]) -> Vec<Layout> {
        let mut layouts = Vec::new();
        let mut open = Layout::default();
        for (index, (segment, _)) in segments.iter().enumerate() {
            for (tile, Tile { rows, .. }) in segment.tiles.iter().enumerate() {
                if open.rows > 0 && open.rows + rows.len() > self.tile_rows {
                    layouts.push(std::mem::take(&mut open));
                }
                open.spans.push(Span {
                    segment: index,
                    tile,
                    first: rows.start,
                    rows: open.rows..open.rows + rows.len(),
                });
                open.rows += rows.len();
                open.offloads |= segment.offloads;
            }
        }
        layouts.push(open);
        layouts
    }

    /// Also gives the routes of all the rows.
    fn attention(
        &self,
        layouts: &[Layout],
        segments: &mut [(&mut Segment, &mut Sequence)],
        experts: &mut Experts,
        clock: &mut Clock,
    ) -> Result<(Vec<AfterAttention>, Option<Routes>)> {
        let Self { ops, layer, .. } = *self;
        let rows: usize = layouts.iter().map(|layout| layout.rows).sum();
        let are_decoding = segments.iter().all(|(segment, _)| segment.is_verify_block());
        // A machine with no room for a cache streams its trunk, which leaves a prompt's drives no time for guesses.
        let may_guess = are_decoding || experts.has_cache();
        let are_few = may_guess && rows <= MOST_GUESSED_ROWS.min(self.tile_rows);
        let mut next_guessing = if are_few { Guessing::ByRow } else { Guessing::Union };
        let (tiles, mut states): (Vec<_>, Vec<_>) = segments
            .iter_mut()
            .map(|(Segment { tiles, extension, .. }, sequence)| (&*tiles, (extension, &mut **sequence)))
            .unzip();

        let mut attended = Vec::new();
        let mut all_routes: Option<Routes> = None;
        for Layout { spans, offloads, .. } in layouts {
            let tiles = Vec::from_iter(spans.iter().map(|span| &tiles[span.segment][span.tile]));
            let streams = (0..tiles[0].streams.len()).map(|index| stream(ops.device, &tiles, index));
            let streams = streams.collect::<Result<Vec<_>>>()?;
            let guessing = std::mem::replace(&mut next_guessing, Guessing::None);
            let mut stack = Stack { ops, layer, experts, clock, guessing, spans, states: &mut states };
            let Attended { running, x, routes } =
                self.architecture.attention(&mut stack, &Vec::from_iter(streams.iter().map(|stream| &**stream)))?;
            attended.push(AfterAttention {
                running: Activations::new(ops.device, running, *offloads)?,
                x: Activations::new(ops.device, x, *offloads)?,
            });
            match (&mut all_routes, routes) {
                (Some(all), Some(routes)) => {
                    all.experts.extend(routes.experts);
                    all.weights.extend(routes.weights);
                }
                (all, routes) => *all = routes,
            }
            clock.lap(Stage::Routing, ops.trunk);
        }
        Ok((attended, all_routes))
    }

    /// Also gives each stack's input to the experts.
    fn dense(&self, layouts: &[Layout], attended: Vec<AfterAttention>) -> Result<(Vec<AfterDense>, Vec<Activations>)> {
        let device = self.ops.device;
        let mut waiting = Vec::new();
        let mut expert_inputs = Vec::new();
        for (layout, AfterAttention { running, x }) in layouts.iter().zip(attended) {
            let hold =
                |rows: Option<Buffer>| rows.map(|rows| Activations::new(device, rows, layout.offloads)).transpose();
            let Dense { output, expert_input } =
                self.architecture.dense(self.ops, self.layer, x.into_buffer(device)?)?;
            waiting.push(AfterDense { running, dense: hold(output)? });
            expert_inputs.extend(hold(expert_input)?);
        }
        Ok((waiting, expert_inputs))
    }

    fn experts(
        &self,
        routed: &Routed,
        per_row: usize,
        fetch: Fetch,
        clock: &mut Clock,
        inputs: Vec<Activations>,
    ) -> Result<Buffer> {
        let device = self.ops.device;
        let mut parts = Vec::new();
        for input in inputs {
            parts.push(input.into_buffer(device)?);
        }
        match parts.len() {
            1 => routed.as_they_arrive(fetch, clock, &parts[0]),
            // Their inputs and results then take what one stack's results would.
            _ => routed.in_order(fetch, clock, &stacked(device, parts)?, (self.tile_rows * per_row).div_ceil(2)),
        }
    }

    /// Each tile's new running sum, and a copy if the layer is tapped.
    fn merge(
        &self,
        layouts: &[Layout],
        segments: &[(&mut Segment, &mut Sequence)],
        waiting: Vec<AfterDense>,
        mut routed: Option<Buffer>,
    ) -> Result<Vec<(Activations, Option<Activations>)>> {
        let device = self.ops.device;
        let mut results = Vec::new();
        let mut first = 0;
        for (layout, AfterDense { running, dense }) in layouts.iter().zip(waiting) {
            let own = match layouts.len() {
                1 => routed.take(),
                _ => routed.as_ref().map(|all| device.rows(all, first..first + layout.rows)).transpose()?,
            };
            first += layout.rows;
            let mut running = running.into_buffer(device)?;
            let dense = dense.map(|dense| dense.into_buffer(device)).transpose()?;
            self.architecture.merge(self.ops, self.layer, &mut running, dense, own)?;

            let by_tile = match &layout.spans[..] {
                [_] => vec![running],
                spans => {
                    spans.iter().map(|span| Ok(device.rows(&running, span.rows.clone())?)).collect::<Result<_>>()?
                }
            };
            for (span, running) in layout.spans.iter().zip(by_tile) {
                let hold = |rows| Activations::new(device, rows, segments[span.segment].0.offloads);
                let tap = self.is_tapped.then(|| hold(running.clone())).transpose()?;
                results.push((hold(running)?, tap));
            }
        }
        Ok(results)
    }
}
