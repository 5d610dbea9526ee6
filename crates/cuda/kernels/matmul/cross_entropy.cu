// Cross-entropy of logits, with a block for each row.
#include "logit_row.cuh"

// With `weights`, it writes the gradient of the weighted losses, which may take the place of the logits.
template <class Logits> DEVICE void row_loss(Logits logits, i64 classes, const i64* labels, double smoothing, float cap,
                                             float sharpness, const float* weights, float* losses, Logits gradient) {
  const i64 start = blockIdx.x * classes, label = labels[blockIdx.x];
  const float chosen = capped(load<float>(logits, start + label), cap);
  const Softmax softmax = softmax_of(logits, start, classes, cap, sharpness);
  const double share = smoothing / classes;
  // Without smoothing, a logit of minus infinity elsewhere must not turn the loss into NaN.
  const double expected =
      smoothing > 0 ? (1 - smoothing) * chosen + share * block_fold((double)softmax.own_sum, Sum()) : chosen;
  if (threadIdx.x == 0) losses[blockIdx.x] = (float)((softmax.greatest - expected) * sharpness + log(softmax.total));
  if (!weights) return;

  // Every thread has read the chosen logit before any overwrites it.
  __syncthreads();
  const double weight = (double)weights[blockIdx.x] * sharpness;
  const float scale = (float)(weight / softmax.total), shift = (float)(-weight * share);
  const float at_label = (float)(weight * (expf(softmax.exponent(chosen)) / softmax.total - share - (1 - smoothing)));
  // From the end, which the cache is likeliest still to hold.
  const i64 stride = blockDim.x * PACK;
  for (i64 column = (classes - 1) / stride * stride + threadIdx.x * PACK; column >= 0; column -= stride) {
    if (column >= classes) continue;
    const Span span = pack_at(logits, start, column, classes);
    Pack<float> values = load_pack<float>(logits, span);
    EACH(i, PACK) {
      const float logit = capped(values[i], cap);
      const float slope = column + i == label ? at_label : fmaf(power(logits, softmax.exponent(logit)), scale, shift);
      values[i] = slope * cap_slope(logit, cap);
    }
    store_pack(gradient, span, values);
  }
}

#define CROSS_ENTROPY(name, Logits, resident) \
  KERNEL(512, resident) \
  name(Logits logits, i64 classes, const i64* labels, double smoothing, float cap, float sharpness, \
       const float* weights, float* losses, Logits gradient) { \
    row_loss(logits, classes, labels, smoothing, cap, sharpness, weights, losses, gradient); \
  }
CROSS_ENTROPY(cross_entropy, Array, 2)
CROSS_ENTROPY(aligned_cross_entropy, Aligned<BF16>, 3)
