// Attention in every form, type and size. A block is one warp and one row, number `blockIdx.y` of its tile. Lanes take
// a passing row each to find its weight, and then a column each to add up the weighted rows.
#include "attention.cuh"
#include "fold.cuh"

#define EACH_COLUMN(column, size) for (int column = lane_index(); column < (size); column += 32)

DEVICE float dot(int size, Array x, i64 x_row, Array y, i64 y_row) {
  float sum = 0;
  for (int column = 0; column < size; column += PACK) {
    const int count = pack_count(column, size);
    const Pack<float> left = load_pack<float>(x, {x_row * size + column, count});
    const Pack<float> right = load_pack<float>(y, {y_row * size + column, count});
    EACH(i, PACK) sum = fmaf(left[i], right[i], sum);
  }
  return sum;
}

// A query and key's score, and its derivative by their scaled product.
struct Score {
  float value, slope;
};

DEVICE Score score_of(const Attention& a, i64 row, i64 key_row) {
  const float scaled = dot(a.size, a.q, row, a.k, key_row) * a.scale;
  if (a.softcap == 0) return {scaled, 1};
  const float squashed = tanh(scaled / a.softcap);
  return {squashed * a.softcap, 1 - squashed * squashed};
}

// A weighted sum of rows. Shared memory holds 32 weights, and then such sums.
struct RowSum {
  float* sums;
  int size;

  DEVICE RowSum(int size, int offset = 0) : sums(shared<float>() + 32 + offset), size(size) {
    EACH_COLUMN(column, size) sums[column] = 0;
  }

  // sums = keep · sums + Σ lane's weight · row `row_of(lane)` of `rows`, over `count` lanes.
  template <class RowOf> DEVICE void add(float keep, float weight, Array rows, int count, RowOf row_of) const {
    __syncwarp();
    shared<float>()[lane_index()] = weight;
    __syncwarp();
    EACH_COLUMN(column, size) {
      float sum = 0;
      for (int i = 0; i < count; i++) sum = fmaf(shared<float>()[i], load<float>(rows, row_of(i) * size + column), sum);
      sums[column] = fmaf(sums[column], keep, sum);
    }
  }

  DEVICE void write(Array out, i64 row, float factor) const {
    EACH_COLUMN(column, size) store(out, row * size + column, sums[column] * factor);
  }
};

KERNEL(32) attention_forward(Attention a, Array out, float* log_sums) {
  const Tile tile = a.tiles[blockIdx.x / a.heads];
  const int head = blockIdx.x % a.heads, query = tile.first + blockIdx.y, key_head = head / a.group();
  if (query >= tile.queries) return;
  const i64 row = a.query_row(tile, query, head);
  const auto [start, end] = a.keys_of(tile, query, 1);
  const RowSum mixed(a.value_size);
  float greatest = -FLOAT_MAX, total = 0;
  for (int first = start; first < end; first += 32) {
    const int key = first + lane_index();
    const float score = key < end ? score_of(a, row, a.stored_row(tile, key, key_head)).value : -infinity();
    const float raised = fmaxf(greatest, warp_fold(score, Greatest())), keep = expf(greatest - raised);
    const float power = expf(score - raised);
    greatest = raised, total = fmaf(total, keep, power);
    const float weight = a.streams ? power * a.kept(tile, query, head, key) : power;
    mixed.add(keep, weight, a.v, least(32, end - first),
              [&](int i) { return a.stored_row(tile, first + i, key_head); });
  }
  total = warp_fold(total, Sum());
  mixed.write(out, row, start < end ? 1 / total : 0);
  if (lane_index() == 0) log_sums[row] = greatest + logf(total);
}

// Writes `count` elements, in rows of `width`, to those rows of a cache.
KERNEL(256) attention_store(Array x, i64 count, i64 width, const int* rows, Array cache) {
  const i64 index = thread_index();
  if (index < count) store(cache, rows[index / width] * width + index % width, load<float>(x, index));
}

// Copies rows of a half type into rows of another size, with zeros after them.
KERNEL(256) attention_resize(const u16* source, i64 source_size, u16* target, i64 size, i64 rows) {
  const i64 row = thread_index() / size, column = thread_index() % size;
  if (row < rows) target[thread_index()] = column < source_size ? source[row * source_size + column] : 0;
}

// One query and key's probability after dropout, and the gradient of their scaled product.
struct Pair {
  float weight, slope;
};

DEVICE Pair pair_of(const Attention& a, const Gradients& g, const Tile& tile, int query, int head, int key,
                    Statistics statistics) {
  const i64 row = a.query_row(tile, query, head), key_row = a.key_row(tile, key, head / a.group());
  const auto [log_sum, delta] = statistics;
  const Score score = score_of(a, row, key_row);
  const float probability = expf(score.value - log_sum);
  const float kept = a.streams ? a.kept(tile, query, head, key) : 1;
  return {probability * kept,
          probability * (dot(a.value_size, g.dout, row, a.v, key_row) * kept - delta) * score.slope};
}

KERNEL(32) attention_queries(Attention a, Gradients g) {
  const Tile tile = a.tiles[blockIdx.x / a.heads];
  const int head = blockIdx.x % a.heads, query = tile.first + blockIdx.y;
  if (query >= tile.queries) return;
  const auto [start, end] = a.keys_of(tile, query, 1);
  const i64 row = a.query_row(tile, query, head);
  float product = 0;
  EACH_COLUMN(column, a.value_size) {
    const i64 index = row * a.value_size + column;
    product = fmaf(load<float>(g.out, index), load<float>(g.dout, index), product);
  }
  const Statistics statistics = g.work_out(row, warp_fold(product, Sum()));
  if (lane_index() == 0) *g.of(tile, query, head) = statistics;
  const RowSum dq(a.size);
  for (int first = start; first < end; first += 32) {
    const int key = first + lane_index();
    const float slope = key < end ? pair_of(a, g, tile, query, head, key, statistics).slope : 0;
    dq.add(1, slope, a.k, least(32, end - first), [&](int i) { return a.key_row(tile, first + i, head / a.group()); });
  }
  dq.write(g.dq, row, a.scale);
}

KERNEL(32) attention_keys(Attention a, Gradients g) {
  const Tile tile = a.tiles[blockIdx.x / a.key_heads];
  const int key_head = blockIdx.x % a.key_heads, key = tile.first + blockIdx.y;
  if (key >= tile.keys) return;
  const auto [start, end] = a.queries_of(tile, key, 1);
  const RowSum dk(a.size), dv(a.value_size, a.size);
  for (int head = key_head * a.group(); head < (key_head + 1) * a.group(); head++) {
    for (int first = start; first < end; first += 32) {
      const int query = first + lane_index();
      const Pair pair = query < end ? pair_of(a, g, tile, query, head, key, *g.of(tile, query, head)) : Pair{0, 0};
      const auto row_of = [&](int i) { return a.query_row(tile, first + i, head); };
      dk.add(1, pair.slope, a.q, least(32, end - first), row_of);
      dv.add(1, pair.weight, g.dout, least(32, end - first), row_of);
    }
  }
  dk.write(g.dk, a.key_row(tile, key, key_head), a.scale);
  dv.write(g.dv, a.key_row(tile, key, key_head), 1);
}
