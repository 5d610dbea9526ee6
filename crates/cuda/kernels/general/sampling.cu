// Choosing each row's next token, with a block for each row. Cuts and the draw are found by halving, so nothing is
// sorted.
#include "logit_row.cuh"

struct Draw {
  double top_p, uniform;
  i64 seen_start, seen_end;
  float sharpness, penalty;
  int top_k, is_greedy;
};

// Whole numbers in the order of the floats that they stand for.
DEVICE u32 rank_of(float value) {
  const u32 bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE float of_rank(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

struct Row {
  const float* scores;
  int classes;
  Softmax softmax;
  // Tokens with a lower score have been cut.
  float least_score;

  // Of the tokens from `start` to `end` that have at least `bar`: their number, or the sum of their powers.
  DEVICE double measure(bool counts, float bar, int start, int end) const {
    float own = 0;
    for (int token = start + threadIdx.x; token < end; token += blockDim.x)
      if (scores[token] >= bar) own += counts ? 1 : expf(softmax.exponent(scores[token]));
    return block_fold((double)own, Sum());
  }

  DEVICE double mass(int start, int end) const { return measure(false, least_score, start, end); }

  // Keeps the fewest best tokens whose measure reaches `needed`.
  DEVICE void cut(bool counts, double needed) {
    u32 low = rank_of(least_score), high = rank_of(softmax.greatest);
    while (low < high) {
      const u32 middle = high - (high - low) / 2;
      if (measure(counts, of_rank(middle), 0, classes) >= needed)
        low = middle;
      else
        high = middle - 1;
    }
    least_score = of_rank(low);
  }

  // The range that is left always has some mass, whatever the sums' rounding.
  DEVICE int token_at(double target) const {
    int start = 0, end = classes;
    while (end - start > 1) {
      const int middle = (start + end) / 2;
      const double before = mass(start, middle);
      if (target < before || mass(middle, end) == 0)
        end = middle;
      else
        start = middle, target -= before;
    }
    return start;
  }

  DEVICE int likeliest() const {
    int first = classes - 1;
    for (int token = threadIdx.x; token < classes; token += blockDim.x)
      if (scores[token] == softmax.greatest) first = least(first, token);
    return block_fold(first, Least());
  }
};

// `scores` is a copy of the logits if any row has seen tokens, and otherwise the logits themselves.
KERNEL(512, 2) sample_tokens(Array logits, Array scores, i64 classes, const Draw* draws, const u32* seen, double* out) {
  const Draw draw = draws[blockIdx.x];
  const i64 start = blockIdx.x * classes;
  const Softmax plain = softmax_of(logits, start, classes, 0, draw.sharpness);
  float* own = &at<float>(scores, start);
  Row row = {own, (int)classes, plain, -FLOAT_MAX};
  if (draw.seen_start < draw.seen_end) {
    for (i64 index = draw.seen_start + threadIdx.x; index < draw.seen_end; index += blockDim.x) {
      float& score = own[seen[index]];
      score = score < 0 ? score * draw.penalty : score / draw.penalty;
    }
    __syncthreads();
    row.softmax = softmax_of(scores, start, classes, 0, draw.sharpness);
  }
  const bool is_drawn = !draw.is_greedy && row.softmax.total > 0;
  if (is_drawn && draw.top_k > 0) row.cut(true, draw.top_k);
  if (is_drawn && draw.top_p < 1) row.cut(false, draw.top_p * row.mass(0, row.classes));
  const int token = is_drawn ? row.token_at(draw.uniform * row.mass(0, row.classes)) : row.likeliest();
  if (threadIdx.x > 0) return;
  const double exponent = ((double)load<float>(logits, start + token) - plain.greatest) * plain.sharpness;
  out[2 * blockIdx.x] = token;
  out[2 * blockIdx.x + 1] = plain.total > 0 ? (float)(exponent - log(plain.total)) : __uint_as_float(0x7fc00000);
}
