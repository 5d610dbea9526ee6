// Flash attention's forward pass (Dao, 2023) for half types. Each of a block's four warps owns 16 M queries, and the
// keys pass by 64 at a time.
#include "attention.cuh"
#include "fold.cuh"
#include "panel.cuh"

constexpr int THREADS = 128, KEYS = 64;
constexpr float LOG2_E = 1.4426950409f, LN_2 = 0.6931471806f;

template <Type T, int SIZE, int M, bool DROPS> DEVICE void forward(const Attention& a, u16* out, float* log_sums) {
  constexpr int QUERIES = 64 * M;
  const Tile tile = a.tiles[blockIdx.x / a.heads];
  const int head = blockIdx.x % a.heads, own = threadIdx.x / 32 * 16 * M, offset = tile.offset();
  const Panel<SIZE> q = {shared<u16>()}, k = q.below(QUERIES), v = k.below(KEYS);
  const i64 stride = (i64)a.heads * SIZE, first_row = a.query_row(tile, tile.first, head);
  const auto range = a.keys_of(tile, tile.first, QUERIES);
  const auto fetch = [&](Panel<SIZE> panel, Array rows, int first) {
    const u16* source = &at<u16>(rows, a.key_row(tile, first, head / a.group()) * SIZE);
    panel.template fetch<KEYS, THREADS>(source, (i64)a.key_heads * SIZE, range.end - first);
    commit_copies();
  };
  q.template fetch<QUERIES, THREADS>(&at<u16>(a.q, first_row * SIZE), stride, tile.queries - tile.first);
  fetch(k, a.k, range.start);

  // Scores are in units of ln 2. Each lane keeps its own share of a row's total.
  Sums<M, SIZE / 8> sums;
  float greatest[M][2], totals[M][2];
  EACH(m, M)
    EACH(half, 2) greatest[m][half] = -FLOAT_MAX, totals[m][half] = 0;
  for (int first = range.start; first < range.end; first += KEYS) {
    await_copies<0>();
    __syncthreads();
    fetch(v, a.v, first);
    Sums<M, KEYS / 8> scores;
    scores.template add_dots<T>(q.below(own), k);
    await_copies<0>();
    __syncthreads();
    if (first + KEYS < range.end) fetch(k, a.k, first + KEYS);

    const int position = tile.first + own + offset;
    EACH(m, M)
      EACH(n, KEYS / 8)
        EACH(e, 4) scores.at[m][n][e] *= a.scale * LOG2_E;
    if (!a.sees(position, first + KEYS - 1) || !a.sees(position + 16 * M - 1, first)) {
      EACH(m, M)
        EACH(n, KEYS / 8)
          EACH(e, 4) {
            if (!a.sees(position + 16 * m + fragment_row(e), first + 8 * n + fragment_column(e)))
              scores.at[m][n][e] = -infinity();
          }
    }
    EACH(m, M)
      EACH(half, 2) {
        float raised = greatest[m][half];
        EACH(n, KEYS / 8)
          EACH(e, 2) raised = fmaxf(raised, scores.at[m][n][2 * half + e]);
        raised = warp_fold<4>(raised, [](float x, float y) { return fmaxf(x, y); });
        const float keep = quick_exp2(greatest[m][half] - raised);
        greatest[m][half] = raised, totals[m][half] *= keep;
        EACH(n, SIZE / 8)
          EACH(e, 2) sums.at[m][n][2 * half + e] *= keep;
        EACH(n, KEYS / 8)
          EACH(e, 2) {
            float& score = scores.at[m][n][2 * half + e];
            totals[m][half] += score = quick_exp2(score - raised);
            // Dropout's scale comes last, so that it adds no rounding to the weights.
            const int query = tile.first + own + 16 * m + fragment_row(2 * half);
            if (DROPS && a.kept(tile, query, head, first + 8 * n + fragment_column(e)) == 0) score = 0;
          }
      }
    sums.template add_weighted<T>(scores, v);
  }

  const int rows = tile.queries - tile.first - own;
  EACH(m, M)
    EACH(half, 2) {
      const float total = warp_fold<4>(totals[m][half], Sum()), reciprocal = (DROPS ? a.dropout.scale : 1) / total;
      EACH(n, SIZE / 8)
        EACH(e, 2) sums.at[m][n][2 * half + e] *= reciprocal;
      const int row = 16 * m + fragment_row(2 * half);
      if (row < rows && lane_index() % 4 == 0)
        log_sums[first_row + (i64)(own + row) * a.heads] = greatest[m][half] * LN_2 + logf(total);
    }
  sums.template store<T>(q.below(own), out + first_row * SIZE + own * stride, stride, rows);
}

// With heads of 128 or with dropout, two blocks of queries for each warp would not fit in registers.
#define FORWARD(name, T, SIZE, DROPS) \
  KERNEL(THREADS) flash_forward_##name(Attention a, u16* out, float* log_sums) { \
    forward<T, SIZE, SIZE == 64 && !DROPS ? 2 : 1, DROPS>(a, out, log_sums); \
  }
FOR_FLASH_VARIANTS(FORWARD)
