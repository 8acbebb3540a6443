//! One block of the tower: every patch attends to all of its image, and then goes through an MLP.

use std::sync::Arc;

use deltafin_kernels::{Attention, Buffer, Device, Gelu, Matrix, PAGE_ROWS, Pairing};
use deltafin_storage::Occasional;

use super::config::Dims;
use super::{EPSILON, ImagePass, read, tiles};
use crate::{Module, Ops, Result};

/// The first norm, q ‖ k ‖ v and attention's output; the second norm, and the MLP's two.
pub struct Block([Occasional; 6]);

/// A head's keys and values. Heads have pages of their own, which lets a card use its matrix products.
type Pages = Vec<Arc<Buffer>>;

impl Block {
    pub fn declare(module: &mut Module, dims: &Dims) -> Result<Self> {
        Ok(Self([
            module.occasional("norm0", &[dims.width])?,
            module.occasional("wqkv", &[3 * dims.all_heads(), dims.width])?,
            module.occasional("wo", &[dims.width, dims.all_heads()])?,
            module.occasional("norm1", &[dims.width])?,
            module.occasional("mlp.fc0", &[dims.inner, dims.width])?,
            module.occasional("mlp.fc1", &[dims.width, dims.inner])?,
        ]))
    }

    pub fn weights(&self) -> &[Occasional] {
        &self.0
    }

    /// The image's tiles after this block.
    pub fn forward(&self, ops: Ops, dims: &Dims, image: &ImagePass) -> Result<Vec<Buffer>> {
        let device = ops.device;
        let [attention_norm, qkv, output, mlp_norm, up, down] = read(ops, self.0)?;
        let (queries, pages) = queries_and_pages(device, dims, image, &attention_norm, &qkv)?;
        let mut results = Vec::new();
        for (tile, queries) in image.tiles.iter().zip(queries) {
            let mut running = device.linear(&output, &attend(device, dims, queries, &pages, image.grid.len())?)?;
            device.add(&mut running, tile, 1.0)?;
            let mut inner = device.linear(&up, &device.rms_norm(&running, &mlp_norm, EPSILON)?)?;
            device.gelu(&mut inner, Gelu::Tanh)?;
            device.add(&mut running, &device.linear(&down, &inner)?, 1.0)?;
            results.push(running);
        }
        Ok(results)
    }
}

/// Each tile's queries, and each head's pages.
fn queries_and_pages(
    device: &dyn Device,
    dims: &Dims,
    image: &ImagePass,
    norm: &Matrix,
    qkv: &Matrix,
) -> Result<(Vec<Buffer>, Vec<Pages>)> {
    let (all, width) = (dims.all_heads(), dims.head_width);
    let mut queries = Vec::new();
    let mut pages = vec![Pages::new(); dims.heads];
    for (tile, patches) in image.tiles.iter().zip(tiles(image.grid)) {
        let projected = device.linear(qkv, &device.rms_norm(tile, norm, EPSILON)?)?;
        let angles = device.upload(&image.grid.angles(dims, patches), width)?;
        let turned = |columns| -> Result<Buffer> {
            let mut heads = device.columns(&projected, columns)?;
            device.rotate(&mut heads, width, &angles, Pairing::Adjacent)?;
            Ok(heads)
        };
        queries.push(turned(0..all)?);
        for (pages, first) in pages.iter_mut().zip((all..).step_by(width)) {
            let values = device.columns(&projected, all + first..all + first + width)?;
            let rows = device.join(&[&turned(first..first + width)?, &values], 1)?;
            for start in (0..rows.rows()).step_by(PAGE_ROWS) {
                let mut page = device.zeros(PAGE_ROWS, 2 * width)?;
                device.write_page(&mut page, 0, &rows, start..rows.rows().min(start + PAGE_ROWS))?;
                pages.push(Arc::new(page));
            }
        }
    }
    Ok((queries, pages))
}

/// From `queries: [patches, heads · width]` to the same shape.
fn attend(device: &dyn Device, dims: &Dims, queries: Buffer, pages: &[Pages], len: usize) -> Result<Buffer> {
    let width = dims.head_width;
    let scale = 1.0 / (width as f32).sqrt();
    let mut means = Vec::new();
    for (head, pages) in pages.iter().enumerate() {
        let attention = Attention { pages, len, key: 0..width, value: width..2 * width, scale, causal: false };
        means.push(device.attend(&device.columns(&queries, head * width..(head + 1) * width)?, &attention)?);
    }
    Ok(device.join(&Vec::from_iter(&means), 1)?)
}
