// Panels of 16-bit elements in shared memory, and their MMAs on tensor cores.
//
// Note: fragments. A warp holds a 16 × 8 block of sums as four floats in each lane. Element `e` lies in row
// `lane / 4 + 8 (e / 2)` and column `2 (lane % 4) + e % 2`.
#pragma once
#include "ptx.cuh"

DEVICE int fragment_row(int element) { return lane_index() / 4 + element / 2 * 8; }
DEVICE int fragment_column(int element) { return lane_index() % 4 * 2 + element % 2; }

// A panel is made of bricks of 8 rows and 64 columns. In a brick, each row's 16-byte pieces are permuted by the row's
// number, so that eight rows of one piece lie in different banks. Hopper's MMAs read this same layout.
template <int WIDTH> struct Panel {
  u16* data;

  DEVICE u16* at(int row, int column) const {
    return data + (row & ~7) * WIDTH + (column & ~63) * 8 + (row & 7) * 64 + ((column & 63) ^ (row & 7) << 3);
  }
  // `rows` is a multiple of 8.
  DEVICE Panel below(int rows) const { return {data + rows * WIDTH}; }
  // `columns` is a multiple of 64.
  DEVICE Panel beyond(int columns) const { return {data + columns * 8}; }

  // Starts to fill the panel from a matrix of `rows` × `columns`, and with zeros beyond it. If `SCATTERED`, the
  // matrix has these `places` among the rows of `source`.
  template <int ROWS, int THREADS, bool SCATTERED = false>
  DEVICE void fetch(const u16* source, i64 stride, int rows, int columns = WIDTH, const int* places = nullptr) const {
    // The threads cover STEP × SPAN elements at a time.
    constexpr int SPAN = WIDTH % 128 ? 64 : 128, PIECES = SPAN / 8, STEP = THREADS / PIECES;
    const int first = threadIdx.x / PIECES, first_column = threadIdx.x % PIECES * 8;
    if (STEP > ROWS && first >= ROWS) return;
    const u16* own = source + (first * stride + first_column);
    EACH(i, (ROWS + STEP - 1) / STEP) {
      if (SCATTERED && first < rows - i * STEP) own = source + (places[first + i * STEP] * stride + first_column);
      EACH(j, WIDTH / SPAN) {
        const bool present = first < rows - i * STEP && first_column + j * SPAN < columns;
        u16* target = at(first, first_column) + i * STEP * WIDTH + j * SPAN * 8;
        copy_async<16>(target, present ? own + j * SPAN : source, present);
      }
      own += STEP * stride;
    }
  }

  // The left operand for the 16 × 16 block at `m`, `k`, from a panel that is [m, k], or else [k, m].
  template <bool DEPTH_LAST> DEVICE void left(u32 (&a)[4], int m, int k) const {
    if constexpr (DEPTH_LAST)
      load_matrices<false>(a, down_first(m, k));
    else
      load_matrices<true>(a, across_first(k, m));
  }

  // The right operands for two blocks of 8 columns from `n` on, from a panel that is [n, k], or else [k, n].
  template <bool DEPTH_LAST> DEVICE void right(u32 (&b)[4], int n, int k) const {
    if constexpr (DEPTH_LAST)
      load_matrices<false>(b, across_first(n, k));
    else
      load_matrices<true>(b, down_first(k, n));
  }

  // What tells Hopper's MMAs of the part from `row` and `column` on: its address, the distances between bricks
  // across and down, all in units of 16 bytes, and the kind of permutation. `row` is a multiple of 8.
  DEVICE u64 descriptor(int row, int column) const {
    const u32 start = (shared_address(data) & 0x3ffff) / 16 + (row * WIDTH + (column & ~63) * 8 + (column & 63)) / 8;
    return (start + (64 << 16)) | (u64)WIDTH << 32 | 1ull << 62;
  }

  // This lane's row address, for the two orders in which a 16 × 16 block's quarters are taken.
  DEVICE const u16* down_first(int row, int column) const {
    return at(lane_index() % 16, column + lane_index() / 16 * 8) + row * WIDTH;
  }
  DEVICE const u16* across_first(int row, int column) const {
    return at(lane_index() / 16 * 8 + lane_index() % 8, column + (lane_index() & 8)) + row * WIDTH;
  }
};

// A warp's block of 16 M × 8 N sums.
template <int M, int N> struct Sums {
  float at[M][N][4];

  DEVICE void clear() {
    EACH(m, M)
      EACH(n, N)
        EACH(e, 4) at[m][n][e] = 0;
  }

  // Adds the MMA of the left operands and the 16 rows of depth from `k` on, of the columns from `first` on.
  template <Type T, bool DEPTH_LAST, int WIDTH>
  DEVICE void add(const u32 (&a)[M][4], Panel<WIDTH> panel, int first, int k) {
    EACH(pair, N / 2) {
      u32 b[4];
      panel.template right<DEPTH_LAST>(b, first + 16 * pair, k);
      EACH(m, M) {
        multiply_add<T>(at[m][2 * pair], a[m], b[0], b[1]);
        multiply_add<T>(at[m][2 * pair + 1], a[m], b[2], b[3]);
      }
    }
  }
};
