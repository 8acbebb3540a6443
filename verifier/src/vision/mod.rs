//! K3's vision tower and projector: from an image's patches to the rows that take the place of token embeddings.
//!
//! An image goes through a block at a time, so other requests can run in between. Each step reads its own weights and
//! lets go of them again.

mod block;
mod config;
mod grid;

use std::ops::Range;

use deltafin_kernels::{Buffer, Device, Gelu, Matrix, PAGE_ROWS};
use deltafin_kv::{Activations, Segment};
use deltafin_storage::{Config, Manifest, Occasional};

use crate::{Module, Ops, Result};
use block::Block;
use config::Dims;
use grid::{Grid, MERGED};

/// Moonshot's code leaves it to PyTorch, which takes F32's own.
const EPSILON: f32 = f32::EPSILON;
/// Patches that an operation takes at once: whole pages, and whole tokens.
const TILE_PATCHES: usize = 8 * PAGE_ROWS;

/// Appends the values of the patch at a row and a column: by channel, then y, then x.
pub type PatchReader<'a> = &'a dyn Fn([usize; 2], &mut Vec<f32>);

/// What the rest of the engine needs to know of a tower.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TowerShape {
    /// Pixels on a side.
    pub patch: usize,
    /// The bytes of all its weights.
    pub weights: u64,
    /// The bytes of one step's weights, of each patch, and further of each patch of a tile.
    step_weights: u64,
    per_patch: u64,
    per_tile_patch: u64,
}

impl TowerShape {
    /// The most memory that an image of so many tokens takes in the tower.
    pub fn bytes(&self, tokens: usize) -> u64 {
        let patches = (MERGED * tokens).next_multiple_of(PAGE_ROWS) as u64;
        self.step_weights + patches * self.per_patch + patches.min(TILE_PATCHES as u64) * self.per_tile_patch
    }
}

/// An image on its way through the tower.
pub struct ImagePass {
    grid: Grid,
    /// The one that it takes next.
    block: usize,
    /// Each `[patches, width]`.
    tiles: Vec<Buffer>,
}

impl ImagePass {
    /// What it holds between steps.
    pub fn bytes(&self) -> u64 {
        self.tiles.iter().map(|tile| (4 * tile.rows() * tile.width()) as u64).sum()
    }
}

pub struct Tower {
    dims: Dims,
    /// The patches' projection, and the table of positions.
    embedding: [Occasional; 2],
    blocks: Vec<Block>,
    /// The tower's last norm, the projector's two matrices, and its norm.
    projector: [Occasional; 4],
}

fn tiles(grid: Grid) -> impl Iterator<Item = Range<usize>> {
    (0..grid.len()).step_by(TILE_PATCHES).map(move |first| first..grid.len().min(first + TILE_PATCHES))
}

fn read<const N: usize>(ops: Ops, weights: [Occasional; N]) -> Result<[Matrix; N]> {
    let mut matrices = ops.trunk.read(weights)?;
    for matrix in &mut matrices {
        *matrix = ops.device.settle(matrix.clone(), true)?;
    }
    Ok(matrices)
}

impl Tower {
    pub fn declare(config: &Config, hidden: usize, manifest: &mut Manifest) -> Result<Self> {
        let dims = Dims::read(&config.section("vision_config")?, hidden)?;
        let (width, merged) = (dims.width, MERGED * dims.width);
        let mut root = Module::root(manifest);
        let embedding = [
            root.occasional("vision_tower.patch_embed.proj", &[width, 3, dims.patch, dims.patch])?,
            root.occasional("vision_tower.patch_embed.pos_emb", &[dims.table[0], dims.table[1], width])?,
        ];
        let block = |index| Block::declare(&mut root.child(&format!("vision_tower.encoder.blocks.{index}")), &dims);
        let blocks = (0..dims.blocks).map(block).collect::<Result<_>>()?;
        let projector = [
            root.occasional("vision_tower.encoder.final_layernorm", &[width])?,
            root.occasional("mm_projector.proj.0", &[merged, merged])?,
            root.occasional("mm_projector.proj.2", &[hidden, merged])?,
            root.occasional("mm_projector.post_norm", &[hidden])?,
        ];
        manifest.refuse_undeclared(|name| name.starts_with("vision_tower.") || name.starts_with("mm_projector."))?;
        Ok(Self { dims, embedding, blocks, projector })
    }

    pub fn shape(&self) -> TowerShape {
        let dims = &self.dims;
        let steps = self.blocks.iter().map(Block::weights).chain([&self.embedding[..], &self.projector]);
        let steps = steps.map(|weights| weights.iter().map(Occasional::bytes).sum::<u64>());
        let table = 8 * (dims.table[0] * dims.table[1] * dims.width) as u64;
        let widest = (3 * dims.all_heads()).max(dims.inner).max(dims.patch_values()).max(dims.hidden);
        TowerShape {
            patch: dims.patch,
            weights: steps.clone().sum(),
            step_weights: steps.max().unwrap_or(0).max(table),
            // The running sums before and after a block, and the queries, keys and values.
            per_patch: 4 * (2 * dims.width + 3 * dims.all_heads()) as u64,
            per_tile_patch: 4 * (widest + 2 * dims.width) as u64,
        }
    }

    pub fn begin(&self, ops: Ops, [rows, cols]: [usize; 2], read_patch: PatchReader) -> Result<ImagePass> {
        assert!(rows > 0 && cols > 0 && rows.is_multiple_of(2) && cols.is_multiple_of(2));
        let (device, dims, grid) = (ops.device, &self.dims, Grid { rows, cols });
        let [projection, table] = read(ops, self.embedding)?;
        let table = device.download(&device.embed(&table, &Vec::from_iter(0..table.rows() as u32))?)?;
        let embed = |patches: Range<usize>| -> Result<Buffer> {
            let mut values = Vec::with_capacity(patches.len() * dims.patch_values());
            patches.clone().for_each(|patch| read_patch(grid.place(patch), &mut values));
            let mut tile = device.linear(&projection, &device.upload(&values, dims.patch_values())?)?;
            device.add(&mut tile, &device.upload(&grid.positions(dims, &table, patches), dims.width)?, 1.0)?;
            Ok(tile)
        };
        Ok(ImagePass { grid, block: 0, tiles: tiles(grid).map(embed).collect::<Result<_>>()? })
    }

    /// False if the image has been through all the blocks already.
    pub fn advance(&self, ops: Ops, image: &mut ImagePass) -> Result<bool> {
        let Some(block) = self.blocks.get(image.block) else { return Ok(false) };
        image.tiles = block.forward(ops, &self.dims, image)?;
        image.block += 1;
        Ok(true)
    }

    /// Gives a segment those rows that it has of an image whose first token is at position `start`.
    pub fn project(&self, ops: Ops, image: &ImagePass, start: usize, segment: &mut Segment) -> Result<()> {
        let device = ops.device;
        let [final_norm, inward, outward, norm] = read(ops, self.projector)?;
        let wanted = segment.positions();
        for (tile, patches) in image.tiles.iter().zip(tiles(image.grid)) {
            let first = start + patches.start / MERGED;
            let positions = first.max(wanted.start)..(start + patches.end / MERGED).min(wanted.end);
            if positions.is_empty() {
                continue;
            }
            let normed = device.rms_norm(tile, &final_norm, EPSILON)?;
            let mut corners = Vec::new();
            for corner in 0..MERGED {
                let patches = positions.clone().map(|position| (MERGED * (position - first) + corner) as u32);
                corners.push(device.gather(&normed, &Vec::from_iter(patches))?);
            }
            let mut inner = device.linear(&inward, &device.join(&Vec::from_iter(&corners), 1)?)?;
            device.gelu(&mut inner, Gelu::Exact)?;
            let rows = device.rms_norm(&device.linear(&outward, &inner)?, &norm, self.dims.projector_epsilon)?;
            replace_embeddings(device, segment, positions.start - wanted.start, &rows)?;
        }
        Ok(())
    }
}

/// From the segment's row `first` on.
fn replace_embeddings(device: &dyn Device, segment: &mut Segment, first: usize, rows: &Buffer) -> Result<()> {
    for tile in &mut segment.tiles {
        let Range { start, end } = tile.rows;
        let replaced = start.max(first)..end.min(first + rows.rows());
        if replaced.is_empty() {
            continue;
        }
        let old = tile.streams[0].load(device)?;
        let parts = [
            (&*old, 0..replaced.start - start),
            (rows, replaced.start - first..replaced.end - first),
            (&*old, replaced.end - start..end - start),
        ];
        let mut pieces = Vec::new();
        for (source, rows) in parts.into_iter().filter(|(_, rows)| !rows.is_empty()) {
            pieces.push(device.rows(source, rows)?);
        }
        tile.streams[0] = Activations::new(device, device.stack(&pieces)?, segment.offloads)?;
    }
    Ok(())
}
