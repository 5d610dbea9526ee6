//! Moments in 8 bits, as in Dettmers et al. (2022) and with bitsandbytes' codes.
//!
//! A block's scale is its greatest magnitude, and a code stands for a share of that. Beside 0 and 1, the shares fill
//! seven decades: each is cut into twice as many equal parts as the one below, and has a level in the middle of each.
//!
//! A second moment above 0 never gets the code of 0. Its first moment, whose range is far wider for the same gradients,
//! would survive, and the next small gradient would then give a huge step.

use shardline_core::{DType, Tensor};

/// Elements that have one scale. Blocks are counted in the logical parameter.
pub const BLOCK: usize = 256;

/// The slots of 8-bit AdamW, each with its type and its values for a block. A word holds four codes.
pub const SLOTS: [(&str, DType, usize); 4] = [
    ("exp_avg_codes", DType::I32, BLOCK / 4),
    ("exp_avg_scale", DType::F32, 1),
    ("exp_avg_sq_codes", DType::I32, BLOCK / 4),
    ("exp_avg_sq_scale", DType::F32, 1),
];

/// Where a shard lies among the blocks. A rank keeps and computes the moments of every block that it has a part of.
#[derive(Clone, Debug, Default)]
pub struct Edges {
    /// How many elements of the first block come before the shard.
    pub lead: usize,
    /// f32 `[2, BLOCK]`: the scaled gradients of the first block and of the last, where other ranks have the weights.
    /// `None` stands for zeros.
    pub gradients: Option<Tensor>,
}

impl Edges {
    /// The blocks that a shard of `length` elements reaches into.
    pub fn blocks(&self, length: usize) -> usize {
        if length == 0 { 0 } else { (self.lead + length).div_ceil(BLOCK) }
    }
}

const DECADES: usize = 7;
const DECADE_ENDS: [f32; DECADES] = [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0];

/// The codes of one moment. Without a sign, each decade has twice the levels.
pub struct Codes<const SIGNED: bool>;

impl<const SIGNED: bool> Codes<SIGNED> {
    const SPARE_BITS: usize = if SIGNED { 0 } else { 1 };
    /// The code of 0. Those below it mirror those above, so there is none for -1.
    const ZERO: usize = if SIGNED { 127 } else { 0 };

    /// What each code stands for.
    const LEVELS: [f32; 256] = {
        let (mut levels, mut code) = ([0.0; 256], 0usize);
        while code < 256 {
            let magnitude = Self::magnitude(code.abs_diff(Self::ZERO));
            levels[code] = if code < Self::ZERO { -magnitude } else { magnitude };
            code += 1;
        }
        levels
    };

    /// Above each, the nearest level lies in that decade or a later one. Above the last it is 1.
    const THRESHOLDS: [f32; DECADES + 1] = {
        let (mut thresholds, mut decade) = ([0.0; DECADES + 1], 0);
        while decade <= DECADES {
            let first = Self::parts(decade) - Self::SPARE_BITS;
            thresholds[decade] = (Self::magnitude(first - 1) + Self::magnitude(first)) / 2.0;
            decade += 1;
        }
        thresholds
    };

    const fn parts(decade: usize) -> usize {
        1 << (decade + Self::SPARE_BITS)
    }

    /// The level that is `index` codes above 0.
    const fn magnitude(index: usize) -> f32 {
        if index == 0 {
            return 0.0;
        }
        let place = index + Self::SPARE_BITS;
        let decade = place.ilog2() as usize - Self::SPARE_BITS;
        if decade == DECADES {
            return 1.0;
        }
        let parts = Self::parts(decade);
        DECADE_ENDS[decade] * (0.1 + 0.9 * ((place - parts) as f32 + 0.5) / parts as f32)
    }

    /// The code of the nearest level. It has no branch and no table, so that loops over it are vectorized.
    #[inline(always)]
    fn nearest(share: f32) -> u8 {
        /// Adding this leaves the nearest whole number in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        let slope_in = |decade: usize| Self::parts(decade) as f32 / (0.9 * DECADE_ENDS[decade]);
        let (magnitude, mut parts, mut slope) = (share.abs(), Self::parts(0) as f32, slope_in(0));
        for decade in 1..DECADES {
            let is_reached = magnitude > Self::THRESHOLDS[decade];
            parts = if is_reached { Self::parts(decade) as f32 } else { parts };
            slope = if is_reached { slope_in(decade) } else { slope };
        }
        let part = magnitude * slope - (parts * (1.0 / 9.0) + 0.5);
        let part = if part > 0.0 { part } else { 0.0 };
        let part = if part < parts - 1.0 { part } else { parts - 1.0 };
        let index = ((part + ROUNDER) - ROUNDER) + (parts - Self::SPARE_BITS as f32);
        let index = if magnitude > if SIGNED { Self::THRESHOLDS[0] } else { 0.0 } { index } else { 0.0 };
        let index = if share > Self::THRESHOLDS[DECADES] { index + 1.0 } else { index };
        (index.copysign(share) + (Self::ZERO as f32 + ROUNDER)).to_bits() as u8
    }

    #[inline(always)]
    pub fn decode(codes: &[u8; BLOCK], scale: f32, values: &mut [f32; BLOCK]) {
        let levels = &Self::LEVELS;
        for (value, &code) in values.iter_mut().zip(codes) {
            *value = levels[usize::from(code)] * scale;
        }
    }

    /// Returns the scale, which stays finite even if a square has overflowed.
    #[inline(always)]
    pub fn encode(values: &[f32; BLOCK], codes: &mut [u8; BLOCK]) -> f32 {
        let mut greatest = 0;
        for value in values {
            greatest = greatest.max(value.abs().to_bits());
        }
        let scale = f32::from_bits(greatest).min(f32::MAX);
        let reciprocal = 1.0 / scale.max(f32::MIN_POSITIVE);
        for (code, value) in codes.iter_mut().zip(values) {
            *code = Self::nearest(value * reciprocal);
        }
        scale
    }
}

#[cfg(test)]
mod tests {
    use super::Codes;

    fn check<const SIGNED: bool>() {
        let levels = Codes::<SIGNED>::LEVELS;
        assert_eq!((Codes::<SIGNED>::nearest(1.0), levels[255]), (255, 1.0));
        for (code, pair) in levels.windows(2).enumerate() {
            for (way, expected) in [(0.0, code), (0.499, code), (0.501, code + 1)] {
                let share = pair[0] + way * (pair[1] - pair[0]);
                let least = usize::from(!SIGNED && share > 0.0);
                assert_eq!(usize::from(Codes::<SIGNED>::nearest(share)), expected.max(least), "{share}");
            }
        }
    }

    #[test]
    fn a_share_gets_the_code_of_the_nearest_level() {
        check::<true>();
        check::<false>();
        assert_eq!(Codes::<true>::nearest(-1.0), 0);
    }
}
