// A block's arithmetic on one row of logits.
#pragma once
#include "aligned.cuh"
#include "fold.cuh"

DEVICE Span pack_at(Array, i64 start, i64 column, i64 classes) { return {start + column, pack_count(column, classes)}; }
DEVICE Span pack_at(Aligned<BF16>, i64 start, i64 column, i64) { return {start + column, PACK}; }

// The quick function's error vanishes beside that of logits in bf16.
DEVICE float power(Array, float x) { return expf(x); }
DEVICE float power(Aligned<BF16>, float x) { return quick_exp2(x * LOG2_E); }

// A cap of 0 is none. The slope is the cap's, where it gives `logit`.
DEVICE float capped(float raw, float cap) { return cap > 0 ? cap * tanhf(raw / cap) : raw; }
DEVICE float cap_slope(float logit, float cap) { return cap > 0 ? 1 - (logit / cap) * (logit / cap) : 1; }

// What turns the row's capped logits into probabilities. `sharpness` is one over the temperature.
struct Softmax {
  float greatest, sharpness;
  // The sum of all powers.
  double total;
  // This thread's part of the sum of the logits.
  float own_sum;
  DEVICE float exponent(float logit) const { return (logit - greatest) * sharpness; }
};

// One pass finds both the greatest logit and the sum.
template <class Logits> DEVICE Softmax softmax_of(Logits logits, i64 start, i64 classes, float cap, float sharpness) {
  float own_greatest = -FLOAT_MAX, own_total = 0, own_sum = 0;
  EACH_PACK(column, classes) {
    const Span span = pack_at(logits, start, column, classes);
    Pack<float> values = load_pack<float>(logits, span);
    if (cap > 0)
      EACH(i, PACK) values[i] = capped(values[i], cap);
    float greatest = own_greatest, total = 0;
    EACH(i, PACK) {
      own_sum += values[i];
      if (i >= span.count) values[i] = -infinity();
      greatest = fmaxf(greatest, values[i]);
    }
    EACH(i, PACK) total += power(logits, (values[i] - greatest) * sharpness);
    own_total = fmaf(own_total, power(logits, (own_greatest - greatest) * sharpness), total);
    own_greatest = greatest;
  }
  const float greatest = block_fold(own_greatest, Greatest());
  const double total = block_fold((double)own_total * expf((own_greatest - greatest) * sharpness), Sum());
  return {greatest, sharpness, total, own_sum};
}
