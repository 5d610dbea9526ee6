//! The innermost kernel: a tile of the product, held in registers.
//!
//! # Note: every element is one chain of multiply-adds
//! An element starts from zero, takes its terms in order of depth, and is then added to its base. No lanes are summed
//! across, so its bits do not depend on the tile that it falls in, nor on the other rows and columns.

use std::marker::PhantomData;

use super::matrix::{Lines, Matrix, Values};
use super::pack::Layout;
use crate::Isa;
use crate::simd::prefetch;
use crate::simd::{Vector, dispatch};

pub const TILE_ROWS: usize = 6;

/// A tile has as many vectors in a row as leave registers for one row of the right side and one broadcast value.
#[inline(always)]
pub const fn panel_width<V: Vector>() -> usize {
    V::LANES * V::REGISTERS / 8
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub enum Base<'a> {
    Zero,
    /// What the target holds already.
    Target,
    /// The same values in every row.
    Row(&'a [f32]),
}

/// A strided f32 matrix that receives a product.
pub struct Target<'a> {
    start: *mut f32,
    shape: [usize; 2],
    stride: usize,
    /// Null for no base.
    base: *const f32,
    base_stride: usize,
    memory: PhantomData<&'a mut [f32]>,
}

impl<'a> Target<'a> {
    pub fn new(values: &'a mut [f32], [rows, columns]: [usize; 2], stride: usize, base: Base<'a>) -> Self {
        assert!(rows == 0 || (rows - 1) * stride + columns <= values.len());
        // SAFETY: just checked, and the slice is borrowed.
        unsafe { Self::from_raw(values.as_mut_ptr(), [rows, columns], stride, base) }
    }

    /// # Safety
    /// The matrix is in bounds, and nothing else uses its elements during `'a`.
    pub unsafe fn from_raw(start: *mut f32, shape: [usize; 2], stride: usize, base: Base<'a>) -> Self {
        let (base, base_stride) = match base {
            Base::Zero => (std::ptr::null(), 0),
            Base::Target => (start.cast_const(), stride),
            Base::Row(values) => (values[..shape[1]].as_ptr(), 0),
        };
        Self { start, shape, stride, base, base_stride, memory: PhantomData }
    }

    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Writes `sums` plus the base to a row, from `column` on and no further than the last column.
    ///
    /// # Safety
    /// `row` and `column` are within the shape.
    #[inline(always)]
    pub unsafe fn finish<V: Vector>(&self, row: usize, column: usize, mut sums: V, whole: bool) {
        let count = if whole { V::LANES } else { self.shape[1] - column };
        // SAFETY: the slices end with the row, and the base is read before the target is borrowed.
        unsafe {
            if !self.base.is_null() {
                let base = std::slice::from_raw_parts(self.base.add(row * self.base_stride + column), count);
                sums = sums + V::load_partial(base, 0.0);
            }
            sums.store_partial(std::slice::from_raw_parts_mut(self.start.add(row * self.stride + column), count));
        }
    }
}

struct Operands {
    left: *const f32,
    left_steps: [usize; 2],
    right: *const f32,
    right_step: usize,
    depth: usize,
}

/// Writes `left` · `right` to the target. `left` holds f32, and `right` is laid out as `pack` does it.
pub fn multiply_packed(isa: Isa, left: &Matrix, right: &[f32], layout: Layout, target: Target) {
    let Values::F32(values) = left.values else { unreachable!("the left side is converted first") };
    assert_eq!(left.rows, target.shape[0]);
    dispatch!(isa, V => multiply_tiles::<V>(Lines::new(values, left).as_ptr(), left, right, layout, &target));
}

#[inline(always)]
fn multiply_tiles<V: Vector>(start: *const f32, left: &Matrix, right: &[f32], layout: Layout, target: &Target) {
    let ([rows, columns], depth, width) = (target.shape, left.columns, panel_width::<V>());
    let (left_steps, [right_step, panel_step]) = (left.steps(), layout.steps(depth, width));
    let right = right[..layout.extent([depth, columns], V::LANES, width)].as_ptr();
    for row in (0..rows).step_by(TILE_ROWS) {
        for column in (0..columns).step_by(width) {
            let (left, right) =
                (start.wrapping_add(row * left_steps[0]), right.wrapping_add(column / width * panel_step));
            let operands = Operands { left, left_steps, right, right_step, depth };
            // SAFETY: both sides were checked to be in bounds, and each tile stays within the rows and padded columns.
            unsafe {
                match (columns - column).min(width).div_ceil(V::LANES) {
                    1 => tile_of_width::<V, 1>(&operands, target, row, column),
                    2 => tile_of_width::<V, 2>(&operands, target, row, column),
                    3 => tile_of_width::<V, 3>(&operands, target, row, column),
                    _ => tile_of_width::<V, 4>(&operands, target, row, column),
                }
            }
        }
    }
}

/// # Safety
/// As for [`tile`], with as many rows as the target has left.
#[inline(always)]
unsafe fn tile_of_width<V: Vector, const VECTORS: usize>(from: &Operands, to: &Target, row: usize, column: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match to.shape[0] - row {
            1 => tile::<V, 1, VECTORS>(from, to, row, column),
            2 => tile::<V, 2, VECTORS>(from, to, row, column),
            3 => tile::<V, 3, VECTORS>(from, to, row, column),
            4 => tile::<V, 4, VECTORS>(from, to, row, column),
            5 => tile::<V, 5, VECTORS>(from, to, row, column),
            _ => tile::<V, TILE_ROWS, VECTORS>(from, to, row, column),
        }
    }
}

/// # Safety
/// The operands hold `ROWS` rows and `VECTORS` vectors of columns, each of which starts within the target.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize>(
    operands: &Operands,
    target: &Target,
    first_row: usize,
    first_column: usize,
) {
    let Operands { mut left, left_steps: [down, along], mut right, right_step, depth } = *operands;
    for row in 0..ROWS {
        for column in (0..VECTORS * V::LANES).step_by(16) {
            prefetch(target.start.wrapping_add((first_row + row) * target.stride + first_column + column));
        }
    }
    let mut sums = [[V::zero(); VECTORS]; ROWS];
    for _ in 0..depth {
        let mut factors = [V::zero(); VECTORS];
        for vector in 0..VECTORS {
            // SAFETY: the caller's promise.
            factors[vector] = unsafe { V::load_unchecked(right.add(vector * V::LANES)) };
        }
        for row in 0..ROWS {
            // SAFETY: the caller's promise.
            let value = V::splat(unsafe { *left.add(row * down) });
            for vector in 0..VECTORS {
                sums[row][vector] = value.mul_add(factors[vector], sums[row][vector]);
            }
        }
        (left, right) = (left.wrapping_add(along), right.wrapping_add(right_step));
    }
    let whole = first_column + VECTORS * V::LANES <= target.shape[1];
    if whole {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                // SAFETY: the caller's promise, and the tile ends within the target.
                unsafe { target.finish(first_row + row, first_column + vector * V::LANES, sums[row][vector], true) };
            }
        }
    } else {
        let spilled = sums;
        // SAFETY: the caller's promise.
        unsafe { finish_edge(target, std::hint::black_box(spilled.as_flattened()), VECTORS, first_row, first_column) };
    }
}

/// # Safety
/// Each of the sums starts within the target.
#[inline(always)]
unsafe fn finish_edge<V: Vector>(target: &Target, sums: &[V], vectors: usize, first_row: usize, first_column: usize) {
    for (index, &sum) in sums.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { target.finish(first_row + index / vectors, first_column + index % vectors * V::LANES, sum, false) };
    }
}
