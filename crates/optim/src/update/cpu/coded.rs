//! 8-bit AdamW. A tile's moments are decoded, go through the usual formula in the first-level cache, and are encoded.

use std::ops::Range;

use shardline_cpu::Isa;
use shardline_cpu::buffer::{Output, read};
use shardline_cpu::simd::dispatch;

use super::rules::{self, Tile};
use super::step::{Buffers, TILE, update_tile};
use crate::update::Update;
use crate::update::codes::{BLOCK, Codes, Edges};

/// `positions` are whole blocks, counted from the start of the shard's first.
///
/// # Safety
/// Nothing else uses those blocks of the update's weight and state during the call.
pub unsafe fn update_blocks(isa: Isa, update: &Update, edges: &Edges, positions: Range<usize>) {
    let (Some(formula), slots) = (&update.formula, &update.state.slots) else { return };
    let (mut buffers, mut first, mut second) = (Buffers::new(), [0.0; TILE], [0.0; TILE]);
    for start in positions.clone().step_by(TILE) {
        let end = positions.end.min(start + TILE);
        // SAFETY: these are the caller's blocks, and each slot is taken once.
        let [(first_codes, first_scales), (second_codes, second_scales)] = [0, 2].map(|slot| unsafe {
            let words = Output::<u32>::of(&slots[slot]).slice(start / 4..end / 4);
            let scales = Output::<f32>::of(&slots[slot + 1]).slice(start / BLOCK..end / BLOCK);
            (bytemuck::cast_slice_mut::<u32, u8>(words).as_chunks_mut::<BLOCK>().0, scales)
        });
        let (first, second) = (&mut first[..end - start], &mut second[..end - start]);
        if update.initial_state.is_some() {
            first.fill(0.0);
            second.fill(0.0);
        } else {
            dispatch!(isa, _V => {
                decode::<true>(first_codes, first_scales, first);
                decode::<false>(second_codes, second_scales, second);
            });
        }

        let [from, to] = [edges.lead, edges.lead + update.length].map(|position| position.clamp(start, end));
        let own = from - start..to - start;
        let moments = [&mut first[own.clone()], &mut second[own.clone()], &mut [], &mut []];
        // SAFETY: these weights lie in the caller's blocks.
        unsafe { update_tile(isa, update, from - edges.lead..to - edges.lead, moments, &mut buffers) };
        for (others, at) in [(0..own.start, 0), (own.end..end - start, BLOCK + to % BLOCK)] {
            if others.is_empty() {
                continue;
            }
            // The moments do not depend on the weights, so any will do.
            let (weights, zeros) = (&mut [0.0; BLOCK][..others.len()], [0.0; BLOCK]);
            let gradients = &edges.gradients.as_ref().map_or(&zeros[..], |given| &read(given)[at..])[..others.len()];
            let slots = [&mut first[others.clone()], &mut second[others], &mut [], &mut []];
            let factor = update.factor.signum() as f32;
            rules::run(isa, formula, Tile { weights, slots, gradients, factor, bound: update.bound });
        }

        dispatch!(isa, _V => {
            encode::<true>(first, first_codes, first_scales);
            encode::<false>(second, second_codes, second_scales);
        });
    }
}

#[inline(always)]
fn decode<const SIGNED: bool>(codes: &[[u8; BLOCK]], scales: &[f32], values: &mut [f32]) {
    for ((codes, &scale), values) in codes.iter().zip(scales).zip(values.as_chunks_mut().0) {
        Codes::<SIGNED>::decode(codes, scale, values);
    }
}

#[inline(always)]
fn encode<const SIGNED: bool>(values: &[f32], codes: &mut [[u8; BLOCK]], scales: &mut [f32]) {
    for ((codes, scale), values) in codes.iter_mut().zip(scales).zip(values.as_chunks().0) {
        *scale = Codes::<SIGNED>::encode(values, codes);
    }
}
