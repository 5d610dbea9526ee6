//! Matmuls in blocks that fit the caches.

pub mod ahead;
mod batch;
pub mod bf16;
pub mod f32;
mod matmul;
pub mod matrix;
pub mod small;
pub mod transpose;

pub use batch::multiply;

/// The size of the fewest equal pieces of at most `limit` that cover `total`, rounded up to a multiple of `unit`.
fn even_piece(total: usize, limit: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(limit).max(1)).max(1).next_multiple_of(unit)
}
