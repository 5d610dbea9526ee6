// Choosing each token's experts. A block is one warp and one token, whose rows lie in shared memory. Lane `l` owns the
// experts `l`, `l + 32` and so on.
#include "array.cuh"
#include "fold.cuh"

struct Router {
  int experts, top_k, groups, kept_groups, summed, is_sigmoid, renormalize;
  float scale, sum_floor;
};

#define EACH_OWN(expert, count) for (int expert = lane_index(); expert < (count); expert += 32)

// Brings NaN and the infinities into the finite numbers, so that minus infinity can mark what may not be chosen.
DEVICE float rank_of(float score) { return score > -FLOAT_MAX ? fminf(score, FLOAT_MAX) : -FLOAT_MAX; }

struct Best {
  int index;
  float rank;
};

// Excludes the greatest rank, the first of several.
DEVICE Best take_best(float* ranks, int count) {
  __syncwarp();
  Best own = {count, -infinity()};
  EACH_OWN(i, count)
    if (ranks[i] > own.rank) own = {i, ranks[i]};
  const float rank = warp_fold(own.rank, Greatest());
  const int index = warp_fold(own.rank == rank ? own.index : count, Least());
  if (own.index == index) ranks[index] = -infinity();
  __syncwarp();
  return {index, rank};
}

// Writes the scores, and returns what they are divided by to give probabilities.
DEVICE float score_row(const Router& router, Array logits, float* scores) {
  float shift = -infinity(), sum = 0;
  EACH_OWN(e, router.experts)
    shift = fmaxf(shift, scores[e] = load<float>(logits, (i64)blockIdx.x * router.experts + e));
  shift = warp_fold(shift, Greatest());
  EACH_OWN(e, router.experts) sum += scores[e] = router.is_sigmoid ? sigmoid(scores[e]) : expf(scores[e] - shift);
  sum = warp_fold(sum, Sum());
  if (!router.is_sigmoid)
    EACH_OWN(e, router.experts) scores[e] /= sum;
  __syncwarp();
  return router.is_sigmoid ? sum + router.sum_floor : 1;
}

DEVICE void keep_best_groups(const Router& router, float* ranks, float* spare) {
  const int size = router.experts / router.groups;
  EACH_OWN(e, router.experts) spare[e] = ranks[e];
  // A group's score overwrites a place that has been read already.
  for (int group = 0; group < router.groups; group++) {
    float score = 0;
    for (int i = 0; i < router.summed; i++) score += take_best(spare + group * size, size).rank;
    if (lane_index() == 0) spare[group] = rank_of(score);
  }
  for (int i = 0; i < router.kept_groups; i++) take_best(spare, router.groups);
  EACH_OWN(e, router.experts)
    if (spare[e / size] != -infinity()) ranks[e] = -infinity();
}

// What the scores of a token's experts are divided by.
DEVICE float weight_divisor(const Router& router, const float* scores, const int* chosen) {
  if (!router.renormalize) return 1;
  float sum = 0;
  for (int j = 0; j < router.top_k; j++) sum += scores[chosen[j]];
  return sum + router.sum_floor;
}

KERNEL(32) route(Router router, Array logits, Array bias, const int* given, int* experts, float* weights,
                 float* probabilities) {
  float *scores = shared<float>(), *ranks = scores + router.experts;
  const float total = score_row(router, logits, scores);
  EACH_OWN(e, router.experts) {
    ranks[e] = rank_of(bias.data ? scores[e] + load<float>(bias, e) : scores[e]);
    probabilities[(i64)blockIdx.x * router.experts + e] = scores[e] / total;
  }
  if (router.kept_groups < router.groups) keep_best_groups(router, ranks, ranks + router.experts);
  const i64 first = (i64)blockIdx.x * router.top_k;
  for (int j = 0; j < router.top_k; j++) {
    const int expert = take_best(ranks, router.experts).index;
    const bool is_given = given && (u32)given[first + j] < (u32)router.experts;
    if (lane_index() == 0) experts[first + j] = is_given ? given[first + j] : expert;
  }
  __syncwarp();
  const float divisor = weight_divisor(router, scores, experts + first);
  EACH_OWN(j, router.top_k) weights[first + j] = scores[experts[first + j]] / divisor * router.scale;
}

// Dividing by a sum takes away the gradient's mean under the quotients.
KERNEL(32) route_backward(Router router, Array logits, const int* experts, const float* weight_gradients,
                          const float* probability_gradients, Array out) {
  float *scores = shared<float>(), *slopes = scores + router.experts;
  const i64 row = (i64)blockIdx.x * router.experts, first = (i64)blockIdx.x * router.top_k;
  const float total = score_row(router, logits, scores);
  float mean = 0;
  if (probability_gradients)
    EACH_OWN(e, router.experts) mean += probability_gradients[row + e] * scores[e];
  mean = warp_fold(mean, Sum()) / total;
  EACH_OWN(e, router.experts) slopes[e] = probability_gradients ? (probability_gradients[row + e] - mean) / total : 0;
  if (weight_gradients) {
    const float divisor = weight_divisor(router, scores, experts + first);
    float weighted = 0;
    for (int j = 0; router.renormalize && j < router.top_k; j++)
      weighted += weight_gradients[first + j] * scores[experts[first + j]];
    for (int j = 0; j < router.top_k; j++) {
      const int expert = experts[first + j];
      if (expert % 32 == lane_index())
        slopes[expert] += (weight_gradients[first + j] - weighted / divisor) / divisor * router.scale;
    }
  }
  mean = 0;
  EACH_OWN(e, router.experts) mean += slopes[e] * scores[e];
  mean = warp_fold(mean, Sum());
  EACH_OWN(e, router.experts) {
    store(out, row + e, router.is_sigmoid ? slopes[e] * (scores[e] * (1 - scores[e])) : (slopes[e] - mean) * scores[e]);
  }
}
