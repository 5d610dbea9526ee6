//! Plain arrays, which the compiler maps to the target's baseline vectors.

use half::{bf16, f16};

use super::{Vector, intrinsics, operators, register_of, store_register};

type Lanes = [f32; 4];

#[derive(Clone, Copy)]
pub struct Floats(Lanes);

#[inline(always)]
fn pairwise<T>(a: Lanes, b: Lanes, combine: impl Fn(f32, f32) -> T) -> [T; 4] {
    [combine(a[0], b[0]), combine(a[1], b[1]), combine(a[2], b[2]), combine(a[3], b[3])]
}

intrinsics! {
    fn add(a: Lanes, b: Lanes) -> Lanes { pairwise(a, b, |a, b| a + b) }
    fn sub(a: Lanes, b: Lanes) -> Lanes { pairwise(a, b, |a, b| a - b) }
    fn mul(a: Lanes, b: Lanes) -> Lanes { pairwise(a, b, |a, b| a * b) }
    fn div(a: Lanes, b: Lanes) -> Lanes { pairwise(a, b, |a, b| a / b) }
}

operators!(add, sub, mul, div);

impl Vector for Floats {
    const LANES: usize = 4;
    const REGISTERS: usize = 16;
    type Mask = [bool; 4];

    #[inline(always)]
    unsafe fn load_unchecked(source: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self(unsafe { source.cast::<Lanes>().read() })
    }

    #[inline(always)]
    unsafe fn store_unchecked(self, target: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { target.cast::<Lanes>().write(self.0) }
    }

    intrinsics! {
        fn load_bf16(source: &[bf16]) -> Self { Self(register_of::<_, [bf16; 4]>(source).map(bf16::to_f32)) }
        fn load_f16(source: &[f16]) -> Self { Self(register_of::<_, [f16; 4]>(source).map(f16::to_f32)) }
        fn store_bf16(self, target: &mut [bf16]) { store_register(self.0.map(bf16::from_f32), target) }
        fn store_f16(self, target: &mut [f16]) { store_register(self.0.map(f16::from_f32), target) }
        fn splat(value: f32) -> Self { Self([value; 4]) }
        // A fused product would be emulated on the processors that get this far, at many times the cost.
        fn mul_add(self, factor: Self, addend: Self) -> Self { self * factor + addend }
        fn sqrt(self) -> Self { Self(self.0.map(f32::sqrt)) }
        fn min(self, other: Self) -> Self { Self(pairwise(self.0, other.0, |a, b| if a < b { a } else { b })) }
        fn max(self, other: Self) -> Self { Self(pairwise(self.0, other.0, |a, b| if a > b { a } else { b })) }
        fn lt(self, other: Self) -> [bool; 4] { pairwise(self.0, other.0, |a, b| a < b) }
        fn le(self, other: Self) -> [bool; 4] { pairwise(self.0, other.0, |a, b| a <= b) }
        fn eq(self, other: Self) -> [bool; 4] { pairwise(self.0, other.0, |a, b| a == b) }
        fn select(mask: [bool; 4], if_true: Self, if_false: Self) -> Self {
            Self(std::array::from_fn(|lane| if mask[lane] { if_true.0[lane] } else { if_false.0[lane] }))
        }
        fn reduce_sum(self) -> f32 { (self.0[0] + self.0[2]) + (self.0[1] + self.0[3]) }
        fn reduce_max(self) -> f32 { self.0[0].max(self.0[2]).max(self.0[1].max(self.0[3])) }
        fn and_bits(self, other: Self) -> Self {
            Self(pairwise(self.0, other.0, |a, b| f32::from_bits(a.to_bits() & b.to_bits())))
        }
        fn xor_bits(self, other: Self) -> Self {
            Self(pairwise(self.0, other.0, |a, b| f32::from_bits(a.to_bits() ^ b.to_bits())))
        }
        fn shift_into_exponent(self) -> Self { Self(self.0.map(|lane| f32::from_bits(lane.to_bits() << 23))) }
        fn biased_exponent(self) -> Self { Self(self.0.map(|lane| (lane.to_bits() >> 23) as f32)) }
    }
}
