use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Vector, avx2, intrinsics, operators, register_of, store_register};

#[derive(Clone, Copy)]
pub struct Floats(__m512);

operators!(_mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

impl Floats {
    intrinsics! {
        fn halves(self) -> [avx2::Floats; 2] {
            [avx2::Floats(_mm512_castps512_ps256(self.0)), avx2::Floats(_mm512_extractf32x8_ps::<1>(self.0))]
        }
        fn bf16_bits(self) -> __m256i {
            let bits = _mm512_castps_si512(self.0);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
            let quiet_nan = _mm512_or_si512(bits, _mm512_set1_epi32(0x40_0000));
            _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(_mm512_mask_blend_epi32(self.eq(self), quiet_nan, rounded)))
        }
    }
}

impl Vector for Floats {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    type Mask = __mmask16;

    #[inline(always)]
    unsafe fn load_unchecked(source: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self(unsafe { _mm512_loadu_ps(source) })
    }

    #[inline(always)]
    unsafe fn store_unchecked(self, target: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_storeu_ps(target, self.0) }
    }

    #[inline(always)]
    fn load_partial(source: &[f32], fill: f32) -> Self {
        if source.len() >= Self::LANES {
            return Self::load(source);
        }
        // SAFETY: the mask covers only the slice.
        Self(unsafe { _mm512_mask_loadu_ps(_mm512_set1_ps(fill), Self::first_lanes(source.len()), source.as_ptr()) })
    }

    #[inline(always)]
    fn store_partial(self, target: &mut [f32]) {
        if target.len() >= Self::LANES {
            return self.store(target);
        }
        // SAFETY: the mask covers only the slice.
        unsafe { _mm512_mask_storeu_ps(target.as_mut_ptr(), Self::first_lanes(target.len()), self.0) }
    }

    #[inline(always)]
    fn first_lanes(count: usize) -> __mmask16 {
        ((1u32 << count.min(Self::LANES)) - 1) as __mmask16
    }

    intrinsics! {
        fn load_bf16(source: &[bf16]) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(register_of(source)))))
        }
        fn load_f16(source: &[f16]) -> Self { Self(_mm512_cvtph_ps(register_of(source))) }
        fn store_bf16(self, target: &mut [bf16]) { store_register(self.bf16_bits(), target) }
        fn store_f16(self, target: &mut [f16]) {
            store_register(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0), target)
        }
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn lt(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0) }
        fn le(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0) }
        fn eq(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0) }
        fn select(mask: __mmask16, if_true: Self, if_false: Self) -> Self {
            Self(_mm512_mask_blend_ps(mask, if_false.0, if_true.0))
        }
        fn reduce_sum(self) -> f32 {
            let [low, high] = self.halves();
            (low + high).reduce_sum()
        }
        fn reduce_max(self) -> f32 {
            let [low, high] = self.halves();
            low.max(high).reduce_max()
        }
        fn and_bits(self, other: Self) -> Self { Self(_mm512_and_ps(self.0, other.0)) }
        fn xor_bits(self, other: Self) -> Self { Self(_mm512_xor_ps(self.0, other.0)) }
        fn shift_into_exponent(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
        }
        fn biased_exponent(self) -> Self {
            Self(_mm512_cvtepi32_ps(_mm512_srli_epi32::<23>(_mm512_castps_si512(self.0))))
        }
    }
}
