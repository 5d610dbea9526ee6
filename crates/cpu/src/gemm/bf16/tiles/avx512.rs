//! AVX512-BF16: each of a register's 16 sums takes a pair of products. Eight rows of two registers make 16 independent
//! chains, where a Zen core needs 12.

use super::{EDGE, PAIR_ROW, Tile, fused_step};
use crate::gemm::ahead::Ahead;

const LANES: usize = 16;
const ROWS: usize = 8;
/// The pairs in a round of the loop. A core that runs two threads has few instructions to spare for addresses.
const UNROLLED: usize = 8;
const _: () = assert!(EDGE.is_multiple_of(2 * UNROLLED));
/// So that the four passes of a whole tile take the turns that it is due.
const ROUNDS_PER_TURN: usize = EDGE * EDGE / ROWS / (2 * UNROLLED);

/// Sixteen sums, or sixteen pairs. Loads and stores are safe where their bytes are in bounds.
pub trait Register: Copy {
    fn zero() -> Self;
    unsafe fn load(from: *const u8) -> Self;
    /// One pair in every lane.
    unsafe fn splat(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut u8);
    fn dot(self, left: Self, right: Self) -> Self;
}

/// # Safety
/// The tile is in bounds.
#[inline(always)]
pub unsafe fn multiply<R: Register>(tile: Tile, ahead: &mut Ahead) {
    for row in (0..tile.rows).step_by(ROWS) {
        // SAFETY: the caller's promise.
        unsafe {
            match tile.rows - row > ROWS / 2 {
                true => multiply_rows::<R, ROWS>(tile, row, ahead),
                false => multiply_rows::<R, { ROWS / 2 }>(tile, row, ahead),
            }
        }
    }
}

/// # Safety
/// The tile is in bounds, and `HEIGHT` rows from `first` on are among its `EDGE`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn multiply_rows<R: Register, const HEIGHT: usize>(tile: Tile, first: usize, ahead: &mut Ahead) {
    // SAFETY: the caller's promise.
    unsafe {
        let place = |row: usize, half: usize| tile.sums.add((first + row) * tile.sums_stride + half * LANES).cast();
        let mut sums = [[R::zero(); 2]; HEIGHT];
        if tile.carries_on {
            for row in 0..HEIGHT {
                sums[row] = [R::load(place(row, 0)), R::load(place(row, 1))];
            }
        }
        let (mut left, mut right) = (tile.left.add(first * tile.left_stride), tile.right);
        for round in 0..tile.depth / (2 * UNROLLED) {
            if round.is_multiple_of(ROUNDS_PER_TURN) {
                ahead.take_turn();
            }
            for pair in 0..UNROLLED {
                let factors = [R::load(right.cast()), R::load(right.add(2 * LANES).cast())];
                for row in 0..HEIGHT {
                    let value = R::splat(left.add(row * tile.left_stride + 2 * pair).cast());
                    sums[row] = [sums[row][0].dot(value, factors[0]), sums[row][1].dot(value, factors[1])];
                }
                right = right.add(PAIR_ROW);
            }
            left = left.add(2 * UNROLLED);
        }
        for row in 0..HEIGHT {
            sums[row][0].store(place(row, 0));
            sums[row][1].store(place(row, 1));
        }
    }
}

#[derive(Clone, Copy)]
pub struct Portable([u32; LANES]);

impl Register for Portable {
    fn zero() -> Self {
        Self([0; LANES])
    }

    unsafe fn load(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    unsafe fn splat(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        Self([unsafe { from.cast::<u32>().read_unaligned() }; LANES])
    }

    unsafe fn store(self, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    /// Two fused steps, of which the odd one comes first.
    #[inline(never)]
    fn dot(self, left: Self, right: Self) -> Self {
        Self(std::array::from_fn(|lane| {
            let pairs = [left.0[lane], right.0[lane]];
            fused_step(fused_step(f32::from_bits(self.0[lane]), pairs, 1), pairs, 0).to_bits()
        }))
    }
}

#[cfg(target_arch = "x86_64")]
pub mod native {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Ahead, Register, Tile};

    pub fn is_amd() -> bool {
        #[allow(unused_unsafe)]
        // SAFETY: every x86-64 processor has the instruction.
        let vendor = unsafe { __cpuid(0) };
        [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
    }

    /// # Safety
    /// The tile is in bounds, and the processor has the instructions.
    #[target_feature(enable = "avx512f,avx512bf16")]
    pub unsafe fn multiply(tile: Tile, ahead: &mut Ahead) {
        // SAFETY: the caller's promise.
        unsafe { super::multiply::<Native>(tile, ahead) }
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    pub fn spin() -> usize {
        4 * super::LANES * super::super::spin(Native::zero(), |sums, factor| sums.dot(factor, factor))
    }

    #[derive(Clone, Copy)]
    struct Native(__m512);

    impl Register for Native {
        #[inline(always)]
        fn zero() -> Self {
            // SAFETY: only those two name this type.
            Self(unsafe { _mm512_setzero_ps() })
        }

        #[inline(always)]
        unsafe fn load(from: *const u8) -> Self {
            // SAFETY: the caller's promise.
            Self(unsafe { _mm512_loadu_ps(from.cast()) })
        }

        #[inline(always)]
        unsafe fn splat(from: *const u8) -> Self {
            // SAFETY: the caller's promise.
            Self(unsafe { _mm512_set1_ps(from.cast::<f32>().read_unaligned()) })
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut u8) {
            // SAFETY: the caller's promise.
            unsafe { _mm512_storeu_ps(to.cast(), self.0) }
        }

        #[inline(always)]
        fn dot(self, left: Self, right: Self) -> Self {
            // SAFETY: only those two name this type, and any bits are valid pairs.
            unsafe {
                let [left, right] = transmute::<[Self; 2], [__m512bh; 2]>([left, right]);
                Self(_mm512_dpbf16_ps(self.0, left, right))
            }
        }
    }
}
