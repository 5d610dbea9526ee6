// Flash attention's forward pass. A block owns queries, and the keys pass by.
#include "flash.cuh"
#include "fold.cuh"

constexpr int M = ROWS / HEIGHT;
constexpr float LN_2 = 0.6931471806f;

KERNEL(THREADS, RESIDENT) flash_forward(Attention a, Array out, float* log_sums) {
  const Tile tile = a.tiles[blockIdx.x / a.heads];
  const int head = blockIdx.x % a.heads, position = tile.first + tile.offset(), rows = tile.queries - tile.first;
  const i64 first_row = a.query_row(tile, tile.first, head), first_key = a.key_row(tile, 0, head / a.group());
  const auto range = a.keys_of(tile, tile.first, ROWS);
  const Mask mask = {a, range.end};
  const Cap cap(a);

  // Shared memory holds the queries and two passing sides.
  const Scoring q(shared<u16>());
  const auto keys_in = [&](int stage) { return Side<PASSING>(q.below(ROWS).data + stage * Side<PASSING>::ELEMENTS); };
  const auto fetch = [&](int stage, int first) {
    if (first >= range.end) return;
    if constexpr (CACHED)
      keys_in(stage).gather(a.k, a.v, a.cache_rows + tile.key_start + first, head / a.group(), a.key_heads,
                            range.end - first);
    else
      keys_in(stage).fill(a.k, a.v, first_key + (i64)first * a.key_heads, a.key_heads, range.end - first);
    commit_copies();
  };
  const bool has_keys = CAUSAL || range.start < range.end;
  if (has_keys) q.fill<ROWS>(a.q, first_row, a.heads, rows);
  fetch(0, range.start);

  // A positive scale keeps the scores' order, so it can wait for the exponent's multiply-add.
  const bool scales_early = !CAPS && a.scale <= 0;
  const float early_scale = scales_early ? a.scale : 1, late_scale = (CAPS || scales_early ? 1 : a.scale) * LOG2_E;
  // The greatest scores are in units of ln 2. Each lane keeps its own part of a row's total.
  OwnSums<Valued::SHARE> sums;
  float greatest[M][2], totals[M][2];
  sums.clear();
  EACH(m, M)
    EACH(half, 2) greatest[m][half] = -FLOAT_MAX, totals[m][half] = 0;
  for (int first = range.start, stage = 0; first < range.end; first += PASSING, stage ^= 1) {
    await_panels<0, HOPPER>();
    fetch(stage ^ 1, first + PASSING);
    OwnSums<PASSING> scores;
    scores.start_dots<TYPE, Scoring::DEPTH>(q, keys_in(stage).scoring);
    scores.await();
    if (CAPS) scores.each([&](float& score, int, int, int) { score = cap.score(score); });
    if (!mask.shows_all(position, first) || scales_early) {
      scores.each([&](float& score, int m, int n, int e) {
        const bool is_seen = mask.shows(position + scores.row(m, e), first + scores.column(n, e));
        score = is_seen ? score * early_scale : -infinity();
      });
    }
    EACH(m, M)
      EACH(half, 2) {
        float highest[2] = {scores.at[m][0][2 * half], scores.at[m][0][2 * half + 1]};
        EACH(n, PASSING / 8 - 1)
          EACH(e, 2) highest[e] = fmaxf(highest[e], scores.at[m][n + 1][2 * half + e]);
        const float in_row = warp_fold<4>(fmaxf(highest[0], highest[1]), [](float x, float y) { return fmaxf(x, y); });
        const float raised = fmaxf(greatest[m][half], in_row * late_scale);
        const float keep = quick_exp2(greatest[m][half] - raised);
        greatest[m][half] = raised, totals[m][half] *= keep;
        EACH(n, Valued::SHARE / 8)
          EACH(e, 2) sums.at[m][n][2 * half + e] *= keep;
        EACH(n, PASSING / 8)
          EACH(e, 2) {
            float& score = scores.at[m][n][2 * half + e];
            totals[m][half] += score = quick_exp2(fmaf(score, late_scale, -raised));
            // Dropout's scale comes last, so that it adds no rounding to the weights.
            const int query = tile.first + scores.row(m, 2 * half);
            if (DROPS && a.kept(tile, query, head, first + scores.column(n, e)) == 0) score = 0;
          }
      }
    sums.start_weighted<TYPE>(scores, keys_in(stage).valued.share());
    sums.await();
  }

  EACH(m, M)
    EACH(half, 2) {
      const float total = warp_fold<4>(totals[m][half], Sum());
      const float reciprocal = has_keys ? (DROPS ? a.dropout.scale : 1) / total : 0;
      EACH(n, Valued::SHARE / 8)
        EACH(e, 2) sums.at[m][n][2 * half + e] *= reciprocal;
      const int row = sums.row(m, 2 * half);
      if (row < rows && lane_index() % 4 == 0 && share_index() == 0)
        log_sums[first_row + (i64)row * a.heads] = greatest[m][half] * LN_2 + logf(total);
    }
  __syncthreads();
  Valued(shared<u16>()).write(sums, out, first_row, a.heads, rows);
}
