// Compares the simulator's fragment layouts with those that CUTLASS defines for the same instructions.
#include <cstdio>
#include <cute/tensor.hpp>
#include <cute/atom/copy_atom.hpp>
#include <cute/atom/mma_atom.hpp>

#include "fragments.hpp"

using namespace cute;

int compared = 0, wrong = 0;

template <class Ours, class Theirs> void compare(const char* name, int elements, Ours ours, Theirs theirs) {
  for (int lane = 0; lane < 32; lane++) {
    for (int element = 0; element < elements; element++, compared++) {
      if (ours(lane, element) == theirs(lane, element)) continue;
      printf("%s: lane %d, element %d differs\n", name, lane, element);
      wrong++;
    }
  }
}

// CUTLASS counts down the columns of [m, k], [n, k] and [m, n].
template <class Instruction> void compare_product() {
  using Traits = MMA_Traits<Instruction>;
  compare("a", 8, [](int l, int e) { return sim::in_a(l, e).row + 16 * sim::in_a(l, e).column; }, typename Traits::ALayout{});
  compare("b", 4, [](int l, int e) { return sim::in_b(l, e).column + 8 * sim::in_b(l, e).row; }, typename Traits::BLayout{});
  compare("c", 4, [](int l, int e) { return sim::in_c(l, e).row + 16 * sim::in_c(l, e).column; }, typename Traits::CLayout{});
}

// CUTLASS numbers the bits that a load moves.
template <class Instruction, bool TRANSPOSED> void compare_load() {
  using Traits = Copy_Traits<Instruction>;
  const auto ours = [](int lane, int element) {
    const sim::Position place = sim::in_loaded(lane, element, TRANSPOSED);
    return typename Traits::SrcLayout{}(place.row, 16 * place.column);
  };
  compare("ldmatrix", 8, ours, [](int lane, int element) { return typename Traits::DstLayout{}(lane, 16 * element); });
}

int main() {
  compare_product<SM80_16x8x16_F32BF16BF16F32_TN>();
  compare_product<SM80_16x8x16_F32F16F16F32_TN>();
  compare_load<SM75_U32x4_LDSM_N, false>();
  compare_load<SM75_U16x8_LDSM_T, true>();
  printf("%d of %d fragment elements lie where CUTLASS has them\n", compared - wrong, compared);
  return wrong > 0;
}
