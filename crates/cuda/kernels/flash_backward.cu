// Flash attention's backward pass. It runs twice, so that no sum needs atomics: once with blocks that own 64 queries
// while the keys pass by, and once with blocks that own 64 keys while the queries of all their heads pass by.
#include "attention.cuh"
#include "panel.cuh"

constexpr int THREADS = 128, ROWS = 64;
constexpr float LOG2_E = 1.4426950409f;

// The rows that give scores (q or k), and those that give the gradients of probabilities (dout or v).
template <int SIZE> struct Side {
  Panel<SIZE> scoring, valued;

  DEVICE Side(int number) : scoring{shared<u16>() + number * 2 * ROWS * SIZE}, valued{scoring.below(ROWS)} {}

  DEVICE void fetch(Array first, Array second, i64 row, int heads, int rows) const {
    scoring.template fetch<ROWS, THREADS>(&at<u16>(first, row * SIZE), (i64)heads * SIZE, rows);
    valued.template fetch<ROWS, THREADS>(&at<u16>(second, row * SIZE), (i64)heads * SIZE, rows);
  }
};

template <Type T, int SIZE, bool DROPS, bool OWNS_KEYS> DEVICE void backward(const Attention& a, const Gradients& g) {
  // With heads of 128, the keys' two gradients leave registers for only some of the passing rows at a time.
  constexpr int STEP = OWNS_KEYS && SIZE == 128 ? (DROPS ? 16 : 32) : 64;
  const int heads = OWNS_KEYS ? a.key_heads : a.heads, head = blockIdx.x % heads, own = threadIdx.x / 32 * 16;
  const Tile tile = a.tiles[blockIdx.x / heads];
  const auto range = OWNS_KEYS ? a.queries_of(tile, tile.first, ROWS) : a.keys_of(tile, tile.first, ROWS);
  const int turns_per_head = most(0, range.end - range.start + ROWS - 1) / ROWS;
  const int turns = turns_per_head * (OWNS_KEYS ? a.group() : 1);
  const auto first_of = [&](int turn) { return range.start + (OWNS_KEYS ? turn % turns_per_head : turn) * ROWS; };
  const auto query_head_of = [&](int turn) { return OWNS_KEYS ? head * a.group() + turn / turns_per_head : head; };

  // Shared memory holds the own side, two passing sides, and two sets of the queries' log sums and deltas.
  const auto statistics = [](int turn) {
    return shared<float>(6 * ROWS * SIZE * 2) + (OWNS_KEYS ? turn % 2 : 0) * 2 * ROWS;
  };
  const auto fetch_queries = [&](Side<SIZE> side, int turn, int first, int end) {
    const i64 row = a.query_row(tile, first, query_head_of(turn));
    side.fetch(a.q, g.dout, row, a.heads, end - first);
    const int query = threadIdx.x % ROWS;
    const bool present = first + query < end;
    const float* source = (threadIdx.x < ROWS ? g.log_sums : g.deltas) + row + (present ? (i64)query * a.heads : 0);
    copy_async<4>(statistics(turn) + threadIdx.x, source, present);
  };
  const auto fetch_keys = [&](Side<SIZE> side, int first, int end) {
    side.fetch(a.k, a.v, a.key_row(tile, first, OWNS_KEYS ? head : head / a.group()), a.key_heads, end - first);
  };
  const auto fetch_passing = [&](int turn) {
    if (turn < turns && OWNS_KEYS) fetch_queries(1 + turn % 2, turn, first_of(turn), range.end);
    if (turn < turns && !OWNS_KEYS) fetch_keys(1 + turn % 2, first_of(turn), range.end);
    commit_copies();
  };
  const Side<SIZE> mine(0);
  if (OWNS_KEYS)
    fetch_keys(mine, tile.first, tile.keys);
  else
    fetch_queries(mine, 0, tile.first, tile.queries);
  fetch_passing(0);

  Sums<1, SIZE / 8> scoring_gradient, value_gradient;
  for (int turn = 0; turn < turns; turn++) {
    await_copies<0>();
    __syncthreads();
    fetch_passing(turn + 1);
    const Side<SIZE> passing(1 + turn % 2);
    _Pragma("unroll 1") for (int part = 0; part < ROWS; part += STEP) {
      Sums<1, STEP / 8> weights, slopes;
      weights.template add_dots<T>(mine.scoring.below(own), passing.scoring.below(part));
      slopes.template add_dots<T>(mine.valued.below(own), passing.valued.below(part));
      const int first_query = OWNS_KEYS ? first_of(turn) : tile.first,
                first_key = OWNS_KEYS ? tile.first : first_of(turn);
      const int position = first_query + tile.offset();
      const bool is_edge = !a.sees(position, first_key + ROWS - 1) || !a.sees(position + ROWS - 1, first_key);
      EACH(n, STEP / 8)
        EACH(e, 4) {
          const int row = own + fragment_row(e), column = part + 8 * n + fragment_column(e);
          const int query = OWNS_KEYS ? column : row, key = first_key + (OWNS_KEYS ? row : column);
          float &weight = weights.at[0][n][e], &slope = slopes.at[0][n][e];
          weight = quick_exp2(fmaf(weight, a.scale * LOG2_E, statistics(turn)[query] * -LOG2_E));
          if (is_edge && !a.sees(position + query, key)) weight = 0;
          const float kept = DROPS ? a.kept(tile, first_query + query, query_head_of(turn), key) : 1;
          slope = weight * (slope * kept - statistics(turn)[ROWS + query]);
          if (kept == 0) weight = 0;
        }
      if (OWNS_KEYS) value_gradient.template add_weighted<T>(weights, passing.valued.below(part));
      scoring_gradient.template add_weighted<T>(slopes, passing.scoring.below(part));
    }
  }

  // Keys that no query sees take no turn, and their copies are still under way.
  await_copies<0>();
  __syncthreads();
  const i64 start =
      (OWNS_KEYS ? a.key_row(tile, tile.first + own, head) : a.query_row(tile, tile.first + own, head)) * SIZE;
  const int rows = (OWNS_KEYS ? tile.keys : tile.queries) - tile.first - own;
  u16* target = (u16*)(OWNS_KEYS ? g.dk : g.dq).data + start;
  scoring_gradient.template store<T>(mine.scoring.below(own), target, (i64)heads * SIZE, rows, a.scale);
  if (!OWNS_KEYS) return;
  target = (u16*)g.dv.data + start;
  value_gradient.template store<T>(mine.valued.below(own), target, (i64)heads * SIZE, rows,
                                   DROPS ? a.dropout.scale : 1);
}

#define BACKWARD(name, T, SIZE, DROPS) \
  KERNEL(THREADS) flash_queries_##name(Attention a, Gradients g) { backward<T, SIZE, DROPS, false>(a, g); } \
  KERNEL(THREADS) flash_keys_##name(Attention a, Gradients g) { backward<T, SIZE, DROPS, true>(a, g); }
FOR_FLASH_VARIANTS(BACKWARD)
