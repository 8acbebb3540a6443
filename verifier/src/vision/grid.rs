//! Where each patch lies in its image, and what the tower makes of that.
//!
//! Patches go token by token, so the four that are merged into one follow each other.

use std::ops::Range;

use deltafin_kernels::Rotation;

use super::config::Dims;

/// The patches of a token.
pub const MERGED: usize = 4;
const ROTATION_BASE: f64 = 10_000.0;

/// In patches. Both are even.
#[derive(Clone, Copy)]
pub struct Grid {
    pub rows: usize,
    pub cols: usize,
}

/// The two entries of `len` between which the centre of cell `at` of `cells` lies, and the share of the second.
fn neighbours(at: usize, cells: usize, len: usize) -> ([usize; 2], f64) {
    let place = ((at as f64 + 0.5) * len as f64 / cells as f64 - 0.5).max(0.0);
    ([place as usize, (place as usize + 1).min(len - 1)], place.fract())
}

impl Grid {
    pub fn len(self) -> usize {
        self.rows * self.cols
    }

    /// A patch's row and column.
    pub fn place(self, patch: usize) -> [usize; 2] {
        let (token, corner) = (patch / MERGED, patch % MERGED);
        [token / (self.cols / 2) * 2 + corner / 2, token % (self.cols / 2) * 2 + corner % 2]
    }

    /// `[patches, width]`, from the `table` of positions stretched over the image.
    pub fn positions(self, dims: &Dims, table: &[f32], patches: Range<usize>) -> Vec<f32> {
        let [table_rows, table_cols] = dims.table;
        let mut values = Vec::with_capacity(patches.len() * dims.width);
        for [y, x] in patches.map(|patch| self.place(patch)) {
            let (rows, down) = neighbours(y, self.rows, table_rows);
            let (cols, across) = neighbours(x, self.cols, table_cols);
            let entries = cols.map(|col| rows.map(|row| &table[(row * table_cols + col) * dims.width..][..dims.width]));
            values.extend((0..dims.width).map(|at| {
                let [left, right] =
                    entries.map(|[upper, lower]| f64::from(upper[at]) * (1.0 - down) + f64::from(lower[at]) * down);
                (left * (1.0 - across) + right * across) as f32
            }));
        }
        values
    }

    /// `[patches, head width]`: cosines and sines, for a pair that turns with the column and then one with the row.
    pub fn angles(self, dims: &Dims, patches: Range<usize>) -> Vec<f32> {
        let half = dims.head_width / 2;
        let table = Rotation::new(ROTATION_BASE, half).table(0..self.rows.max(self.cols));
        let pairs = |position: usize| table[position * half..][..half].chunks(2);
        let mut values = Vec::with_capacity(patches.len() * dims.head_width);
        for [y, x] in patches.map(|patch| self.place(patch)) {
            values.extend(pairs(x).zip(pairs(y)).flat_map(|(by_column, by_row)| by_column.iter().chain(by_row)));
        }
        values
    }
}
