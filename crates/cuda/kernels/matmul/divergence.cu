// The divergence of a student's logits from a teacher's, with a block for each row. The op's file has the formulas.
#include "logit_row.cuh"

struct Terms {
  float loss, pull;
};

// A probability of zero adds nothing, whatever its logarithm.
DEVICE float weighted(float probability, float value) { return probability == 0 ? 0 : probability * value; }

DEVICE Terms terms_of(float log_p, float log_q, double beta) {
  if (beta == 0) {
    const float q = expf(log_q);
    return {weighted(q, log_q - log_p), -q};
  }
  const float p = expf(log_p);
  if (beta == 1) {
    const float pull = weighted(p, log_p - log_q);
    return {pull, pull};
  }
  const float own = p * (float)(1 - beta), taught = expf(log_q) * (float)beta, log_m = logf(own + taught);
  const float pull = weighted(own, log_p - log_m);
  return {pull + weighted(taught, log_q - log_m), pull};
}

// With `slopes`, it writes the gradient of the student's logits, which may take their place.
KERNEL(512)
divergence(Array student, Array teacher, i64 classes, float student_cap, float teacher_cap, float sharpness,
           double beta, float* losses, Array slopes) {
  const i64 start = blockIdx.x * classes;
  const Softmax own = softmax_of(student, start, classes, student_cap, sharpness);
  const Softmax taught = softmax_of(teacher, start, classes, teacher_cap, sharpness);
  const float own_log_total = (float)log(own.total), taught_log_total = (float)log(taught.total);
  float own_loss = 0, own_pulls = 0;
  EACH_PACK(column, classes) {
    const Span span = pack_at(student, start, column, classes);
    const Pack<float> raw = load_pack<float>(student, span);
    // The pulls take the place of the teacher's logits.
    Pack<float> values = load_pack<float>(teacher, span);
    EACH(i, PACK) {
      if (i >= span.count) continue;
      const Terms terms = terms_of(own.exponent(capped(raw[i], student_cap)) - own_log_total,
                                   taught.exponent(capped(values[i], teacher_cap)) - taught_log_total, beta);
      own_loss += terms.loss;
      own_pulls += terms.pull;
      values[i] = terms.pull;
    }
    if (slopes.data) store_pack(teacher, span, values);
  }
  const double loss = block_fold((double)own_loss, Sum());
  if (threadIdx.x == 0) losses[blockIdx.x] = (float)loss;
  if (!slopes.data) return;

  const float all_pulls = (float)block_fold((double)own_pulls, Sum());
  EACH_PACK(column, classes) {
    const Span span = pack_at(student, start, column, classes);
    const Pack<float> pulls = load_pack<float>(teacher, span);
    Pack<float> values = load_pack<float>(student, span);
    EACH(i, PACK) {
      const float logit = capped(values[i], student_cap), p = expf(own.exponent(logit) - own_log_total);
      values[i] = (pulls[i] - p * all_pulls) * sharpness * cap_slope(logit, student_cap);
    }
    store_pack(slopes, span, values);
  }
}
