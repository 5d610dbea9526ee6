//! Optimizer updates. A [`Batch`] is checked when it is made and written later, so that ranks can vote in between.

mod algorithm;
mod batch;
mod codes;
mod cpu;
mod cuda;
pub mod formula;
mod squares;

pub use algorithm::{Algorithm, Rule, check_amount};
pub use batch::{Batch, Parameter, State};
pub use codes::Edges;
pub use squares::SquareSum;

use shardline_core::{Result, Tensor};

/// One parameter's share of a launch. All tensors are flat and, but for 8-bit moments, have the weight's size.
pub struct Update<'a> {
    pub formula: Option<formula::Formula>,
    pub weight: &'a Tensor,
    pub state: &'a State,
    /// At the first step the state's memory is dirty: its slots start from this value, the master from the weight,
    /// and their padding becomes zero.
    pub initial_state: Option<f32>,
    /// The elements from here on are padding, which no formula reads or writes.
    pub length: usize,
    /// `None` stands for zeros.
    pub gradient: Option<&'a Tensor>,
    /// The formula sees `clamp(factor · gradient, -bound, bound)`.
    pub factor: f64,
    pub bound: f32,
    /// Only if the moments are kept in 8 bits.
    pub edges: Option<&'a Edges>,
}

impl Update<'_> {
    /// The slots that lie as the weight does.
    fn plain_slots(&self) -> &[Tensor] {
        if self.edges.is_some() { &[] } else { &self.state.slots }
    }

    /// How many elements' state is computed.
    fn positions(&self) -> usize {
        let positions = self.edges.map_or(self.length, |edges| edges.blocks(self.length) * codes::BLOCK);
        self.formula.map_or(0, |_| positions)
    }
}

pub trait UpdateKernels {
    /// The sum of squares of each f32 or f64 tensor.
    fn squared_sums(&self, tensors: &[&Tensor]) -> Result<Vec<SquareSum>>;

    /// Runs all updates in one launch. It allocates no device memory, so only a broken device can make it fail.
    fn update(&self, updates: &[&Update]) -> Result<()>;
}
