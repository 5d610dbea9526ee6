use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Vector, intrinsics, operators, register_of, store_register};

#[derive(Clone, Copy)]
pub struct Floats(pub(super) __m256);

operators!(_mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

impl Vector for Floats {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    type Mask = __m256;

    #[inline(always)]
    unsafe fn load_unchecked(source: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self(unsafe { _mm256_loadu_ps(source) })
    }

    #[inline(always)]
    unsafe fn store_unchecked(self, target: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_storeu_ps(target, self.0) }
    }

    #[inline(always)]
    fn load_partial(source: &[f32], fill: f32) -> Self {
        if source.len() >= Self::LANES {
            return Self::load(source);
        }
        let mask = Self::first_lanes(source.len());
        // SAFETY: the mask covers only the slice.
        let loaded = unsafe { _mm256_maskload_ps(source.as_ptr(), _mm256_castps_si256(mask)) };
        Self::select(mask, Self(loaded), Self::splat(fill))
    }

    #[inline(always)]
    fn store_partial(self, target: &mut [f32]) {
        if target.len() >= Self::LANES {
            return self.store(target);
        }
        // SAFETY: the mask covers only the slice.
        unsafe {
            _mm256_maskstore_ps(target.as_mut_ptr(), _mm256_castps_si256(Self::first_lanes(target.len())), self.0)
        }
    }

    intrinsics! {
        fn load_bf16(source: &[bf16]) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(register_of(source)))))
        }
        fn load_f16(source: &[f16]) -> Self { Self(_mm256_cvtph_ps(register_of(source))) }
        fn store_bf16(self, target: &mut [bf16]) {
            let bits = _mm256_castps_si256(self.0);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
            let quiet_nan = _mm256_or_si256(bits, _mm256_set1_epi32(0x40_0000));
            let wide = _mm256_srli_epi32::<16>(_mm256_blendv_epi8(quiet_nan, rounded, _mm256_castps_si256(self.eq(self))));
            store_register(_mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256::<1>(wide)), target)
        }
        fn store_f16(self, target: &mut [f16]) {
            store_register(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0), target)
        }
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(self.0, other.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn lt(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0) }
        fn le(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0) }
        fn eq(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0) }
        fn select(mask: __m256, if_true: Self, if_false: Self) -> Self {
            Self(_mm256_blendv_ps(if_false.0, if_true.0, mask))
        }
        fn reduce_sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn reduce_max(self) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn and_bits(self, other: Self) -> Self { Self(_mm256_and_ps(self.0, other.0)) }
        fn xor_bits(self, other: Self) -> Self { Self(_mm256_xor_ps(self.0, other.0)) }
        fn shift_into_exponent(self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))))
        }
        fn biased_exponent(self) -> Self {
            Self(_mm256_cvtepi32_ps(_mm256_srli_epi32::<23>(_mm256_castps_si256(self.0))))
        }
    }
}
