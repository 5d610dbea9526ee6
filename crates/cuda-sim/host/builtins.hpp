// What NVRTC gives a kernel without any header, as far as the kernels use it.
#pragma once
#include <math.h>

#include "runtime.hpp"

#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// Only a declaration of dynamic shared memory compiles. A static array would quietly be each thread's own.
#define __shared__ __attribute__((weak, visibility("hidden")))
// The stand-in for NVRTC finds the kernels by this mark.
#define __launch_bounds__(threads, ...) __attribute__((sim_kernel(threads)))

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

inline void __syncthreads() { sim::pause(sim::AT_BLOCK_BARRIER); }
inline void __syncwarp() { sim::pause(sim::AT_WARP_BARRIER); }

template <class T> UNCHECKED __attribute__((noinline)) T __shfl_xor_sync(unsigned mask, T value, int distance) {
  const auto& lanes = sim::exchange(mask, value);
  __builtin_memcpy(&value, lanes[threadIdx.x % 32 ^ distance], sizeof value);
  return value;
}
