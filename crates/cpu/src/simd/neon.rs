use std::arch::aarch64::*;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Vector, intrinsics, operators, register_of, store_register};

#[derive(Clone, Copy)]
pub struct Floats(float32x4_t);

operators!(vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

impl Floats {
    intrinsics! {
        fn bits(self) -> uint32x4_t { vreinterpretq_u32_f32(self.0) }
        fn from_bits(bits: uint32x4_t) -> Self { Self(vreinterpretq_f32_u32(bits)) }
    }
}

impl Vector for Floats {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    type Mask = uint32x4_t;

    #[inline(always)]
    unsafe fn load_unchecked(source: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self(unsafe { vld1q_f32(source) })
    }

    #[inline(always)]
    unsafe fn store_unchecked(self, target: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { vst1q_f32(target, self.0) }
    }

    #[inline(always)]
    fn load_f16(source: &[f16]) -> Self {
        let mut lanes = [0.0; 4];
        source[..4].convert_to_f32_slice(&mut lanes);
        Self::load(&lanes)
    }

    #[inline(always)]
    fn store_f16(self, target: &mut [f16]) {
        let mut lanes = [0.0; 4];
        self.store(&mut lanes);
        target[..4].convert_from_f32_slice(&lanes);
    }

    intrinsics! {
        fn load_bf16(source: &[bf16]) -> Self { Self::from_bits(vshll_n_u16::<16>(vcreate_u16(register_of(source)))) }
        fn store_bf16(self, target: &mut [bf16]) {
            let odd = vandq_u32(vshrq_n_u32::<16>(self.bits()), vdupq_n_u32(1));
            let rounded = vaddq_u32(self.bits(), vaddq_u32(odd, vdupq_n_u32(0x7fff)));
            let quiet_nan = vorrq_u32(self.bits(), vdupq_n_u32(0x40_0000));
            let narrow = vshrn_n_u32::<16>(vbslq_u32(self.eq(self), rounded, quiet_nan));
            store_register(vget_lane_u64::<0>(vreinterpret_u64_u16(narrow)), target)
        }
        fn splat(value: f32) -> Self { Self(vdupq_n_f32(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn min(self, other: Self) -> Self { Self::select(self.lt(other), self, other) }
        fn max(self, other: Self) -> Self { Self::select(self.gt(other), self, other) }
        fn lt(self, other: Self) -> uint32x4_t { vcltq_f32(self.0, other.0) }
        fn le(self, other: Self) -> uint32x4_t { vcleq_f32(self.0, other.0) }
        fn eq(self, other: Self) -> uint32x4_t { vceqq_f32(self.0, other.0) }
        fn select(mask: uint32x4_t, if_true: Self, if_false: Self) -> Self { Self(vbslq_f32(mask, if_true.0, if_false.0)) }
        fn reduce_sum(self) -> f32 { vaddv_f32(vadd_f32(vget_low_f32(self.0), vget_high_f32(self.0))) }
        fn reduce_max(self) -> f32 { vmaxvq_f32(self.0) }
        fn and_bits(self, other: Self) -> Self { Self::from_bits(vandq_u32(self.bits(), other.bits())) }
        fn xor_bits(self, other: Self) -> Self { Self::from_bits(veorq_u32(self.bits(), other.bits())) }
        fn shift_into_exponent(self) -> Self { Self::from_bits(vshlq_n_u32::<23>(self.bits())) }
        fn biased_exponent(self) -> Self { Self(vcvtq_f32_u32(vshrq_n_u32::<23>(self.bits()))) }
    }
}
