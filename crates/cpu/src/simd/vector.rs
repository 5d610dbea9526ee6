use std::ops::{Add, Div, Mul, Neg, Sub};

use half::{bf16, f16};

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;

/// `LANES` values of f32. Methods that take a slice panic when it is shorter than that, except the partial ones.
pub trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> + Neg<Output = Self>
{
    const LANES: usize;
    /// How many vectors fit in the processor's registers.
    const REGISTERS: usize;
    /// One truth value per lane.
    type Mask: Copy;

    fn splat(value: f32) -> Self;

    /// # Safety
    /// `LANES` values can be read at `source`, which need not be aligned to the vector.
    unsafe fn load_unchecked(source: *const f32) -> Self;

    /// # Safety
    /// `LANES` values can be written at `target`, which need not be aligned to the vector.
    unsafe fn store_unchecked(self, target: *mut f32);

    fn load_bf16(source: &[bf16]) -> Self;
    fn load_f16(source: &[f16]) -> Self;
    /// Rounds to the nearest value, and ties to even.
    fn store_bf16(self, target: &mut [bf16]);
    /// Rounds to the nearest value, and ties to even.
    fn store_f16(self, target: &mut [f16]);

    /// `self * factor + addend`, rounded once by every instruction set but the portable one.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    /// Gives `other` where either is NaN, so `limit.min(x)` keeps a NaN in `x`.
    fn min(self, other: Self) -> Self;
    /// Gives `other` where either is NaN, so `limit.max(x)` keeps a NaN in `x`.
    fn max(self, other: Self) -> Self;

    /// Comparisons are false where either side is NaN.
    fn lt(self, other: Self) -> Self::Mask;
    fn le(self, other: Self) -> Self::Mask;
    fn eq(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self;

    /// Adds the upper half of the lanes to the lower half until one lane is left.
    fn reduce_sum(self) -> f32;
    /// The greatest lane. A NaN may or may not be passed on.
    fn reduce_max(self) -> f32;

    fn and_bits(self, other: Self) -> Self;
    fn xor_bits(self, other: Self) -> Self;
    /// Shifts each lane's bits left by 23, so that its lowest bits become the exponent.
    fn shift_into_exponent(self) -> Self;
    /// The number that each lane's bits make when shifted right by 23: the biased exponent of a positive value.
    fn biased_exponent(self) -> Self;

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn load(source: &[f32]) -> Self {
        // SAFETY: the slicing checks the length.
        unsafe { Self::load_unchecked(source[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn store(self, target: &mut [f32]) {
        // SAFETY: the slicing checks the length.
        unsafe { self.store_unchecked(target[..Self::LANES].as_mut_ptr()) }
    }

    /// Loads up to `LANES` values from a slice of any length. Lanes past its end hold `fill`.
    #[inline(always)]
    fn load_partial(source: &[f32], fill: f32) -> Self {
        if source.len() >= Self::LANES {
            return Self::load(source);
        }
        let mut lanes = [fill; MAX_LANES];
        lanes[..source.len()].copy_from_slice(source);
        Self::load(&lanes)
    }

    /// Stores as many lanes as fit in a slice of any length.
    #[inline(always)]
    fn store_partial(self, target: &mut [f32]) {
        if target.len() >= Self::LANES {
            return self.store(target);
        }
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes);
        target.copy_from_slice(&lanes[..target.len()]);
    }

    /// True in the lanes below `count`.
    #[inline(always)]
    fn first_lanes(count: usize) -> Self::Mask {
        const NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        Self::load(&NUMBERS).lt(Self::splat(count.min(MAX_LANES) as f32))
    }

    #[inline(always)]
    fn gt(self, other: Self) -> Self::Mask {
        other.lt(self)
    }

    #[inline(always)]
    fn ge(self, other: Self) -> Self::Mask {
        other.le(self)
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.and_bits(Self::splat(f32::from_bits(0x7fff_ffff)))
    }

    /// Negates the lanes in which `other` has its sign bit set.
    #[inline(always)]
    fn times_sign_of(self, other: Self) -> Self {
        self.xor_bits(other.and_bits(Self::splat(-0.0)))
    }
}
