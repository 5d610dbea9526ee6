//! One block of an update. Half weights and f64 gradients pass through tiles that stay in the first-level cache, so
//! memory is crossed once and the formulas exist for f32 alone.

use std::ops::Range;

use shardline_core::{DType, Tensor};
use shardline_cpu::Isa;
use shardline_cpu::buffer::{Output, read};
use shardline_cpu::simd::{copy_to_f32, dispatch, update_f32, write_f32};

use super::rules::{self, MAX_SLOTS, Tile};
use crate::update::Update;

pub const TILE: usize = 1024;

/// Room for a tile of gradients and of weights that are not f32.
pub struct Buffers {
    gradients: [f32; TILE],
    weights: [f32; TILE],
}

impl Buffers {
    pub fn new() -> Self {
        Self { gradients: [0.0; TILE], weights: [0.0; TILE] }
    }
}

/// # Safety
/// Nothing else uses that range while the result lives.
#[allow(clippy::mut_from_ref, reason = "a tensor is a shared handle to its memory")]
unsafe fn part(tensor: &Tensor, range: Range<usize>) -> &mut [f32] {
    // SAFETY: the caller says so.
    unsafe { Output::<f32>::of(tensor).slice(range) }
}

/// Fills the state that lies as the weight does, before a first step.
///
/// # Safety
/// Nothing else uses `block` of the update's weight and state during the call.
pub unsafe fn initialize_block(isa: Isa, update: &Update, block: Range<usize>) {
    let (&Update { weight, state, .. }, Some(initial)) = (update, update.initial_state) else { return };
    let live = block.start..update.length.clamp(block.start, block.end);
    // SAFETY: it is only called for parts of the block, and no two slices of one tensor are in use at once.
    let part = |tensor, range| unsafe { part(tensor, range) };
    update.plain_slots().iter().chain(&state.master).for_each(|tensor| part(tensor, live.end..block.end).fill(0.0));
    update.plain_slots().iter().for_each(|slot| part(slot, live.clone()).fill(initial));
    if let Some(master) = &state.master {
        copy_to_f32(isa, weight, live.start, part(master, live));
    }
}

/// `block` has no padding.
///
/// # Safety
/// Nothing else uses `block` of the update's weight and state during the call.
pub unsafe fn update_block(isa: Isa, update: &Update, block: Range<usize>) {
    let mut buffers = Buffers::new();
    for start in block.clone().step_by(TILE) {
        let range = start..block.end.min(start + TILE);
        let slots = std::array::from_fn(|index| {
            // SAFETY: the range is in the block, and each slot is taken once.
            update.state.slots.get(index).map_or(&mut [][..], |slot| unsafe { part(slot, range.clone()) })
        });
        // SAFETY: the range is in the block.
        unsafe { update_tile(isa, update, range, slots, &mut buffers) };
    }
}

/// Updates at most a tile of weights, whose state is `slots`.
///
/// # Safety
/// Nothing else uses `range` of the update's weight and master during the call.
pub unsafe fn update_tile(
    isa: Isa,
    update: &Update,
    range: Range<usize>,
    slots: [&mut [f32]; MAX_SLOTS],
    buffers: &mut Buffers,
) {
    let (&Update { weight, state, bound, .. }, Some(formula)) = (update, &update.formula) else { return };
    let (gradients, factor) = match update.gradient {
        None => (&buffers.gradients[..range.len()], 1.0),
        Some(gradient) if gradient.dtype() == DType::F32 => (&read(gradient)[range.clone()], update.factor as f32),
        Some(gradient) => (narrow(isa, gradient, range.clone(), update.factor, &mut buffers.gradients), 1.0),
    };
    let [a, b, c, d] = slots;
    let mut run = |weights: &mut [f32]| {
        let slots = [&mut *a, &mut *b, &mut *c, &mut *d];
        rules::run(isa, formula, Tile { weights, slots, gradients, factor, bound });
    };
    // SAFETY: the caller has the range to itself.
    unsafe {
        if let Some(master) = &state.master {
            let weights = part(master, range.clone());
            run(weights);
            write_f32(isa, weight, range.start, weights);
        } else {
            update_f32(isa, weight, range, &mut buffers.weights, run);
        }
    }
}

/// Scales before it rounds, because an f64 sum under a large loss scale may be beyond f32.
fn narrow<'a>(isa: Isa, gradient: &Tensor, range: Range<usize>, factor: f64, tile: &'a mut [f32]) -> &'a [f32] {
    let (tile, values) = (&mut tile[..range.len()], &read::<f64>(gradient)[range]);
    dispatch!(isa, _V => for (target, value) in tile.iter_mut().zip(values) {
        *target = (value * factor) as f32;
    });
    tile
}
