// Which element of a matrix each lane holds, as the PTX manual gives it for `mma.m16n8k16` and `ldmatrix`. A test
// compares these with CUTLASS's layouts.
#pragma once

namespace sim {

struct Position {
  int row, column;
};

// Elements count from the low half of the first register.
__attribute__((always_inline)) constexpr Position in_a(int lane, int element) {
  return {lane / 4 + (element & 2) * 4, lane % 4 * 2 + (element & 1) + (element & 4) * 2};
}
__attribute__((always_inline)) constexpr Position in_b(int lane, int element) {
  return {lane % 4 * 2 + (element & 1) + (element & 2) * 4, lane / 4};
}
__attribute__((always_inline)) constexpr Position in_c(int lane, int element) {
  return {lane / 4 + (element & 2) * 4, lane % 4 * 2 + (element & 1)};
}

// The row is the lane that gave its address.
__attribute__((always_inline)) constexpr Position in_loaded(int lane, int element, bool transposed) {
  const int first = element / 2 * 8, down = lane / 4, across = lane % 4 * 2 + element % 2;
  return transposed ? Position{first + across, down} : Position{first + down, across};
}

}  // namespace sim
