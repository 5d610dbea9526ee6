// Optimizer updates and gradient norms. A launch covers several parameters, whose table travels in its arguments, so
// that a step needs no device memory.
#include "array.cuh"
#include "fold.cuh"

constexpr int SLOTS = 4;

template <class Entry> struct Table {
  // As many as fit in a kernel's 4 KiB of arguments, beside a pointer.
  static constexpr int CAPACITY = (4096 - sizeof(void*)) / (sizeof(Entry) + sizeof(u32));
  static_assert(CAPACITY <= 256, "the search starts with a step of 128");
  Entry entries[CAPACITY];
  // The first block of each entry. Unused entries start beyond the grid.
  u32 first_blocks[CAPACITY];

  DEVICE int locate() const {
    int index = 0;
    for (int step = 128; step > 0; step /= 2)
      if (index + step < CAPACITY && first_blocks[index + step] <= blockIdx.x) index += step;
    return index;
  }
  DEVICE i64 first_element(int index) const { return (i64)(blockIdx.x - first_blocks[index]) * Entry::PER_BLOCK; }
};

struct Summed {
  static constexpr int PER_BLOCK = 1 << 16;
  Array values;
  i64 length;
};

// `shardline_optim::update::SquareSum`, which explains the bins. A block's counts fit in 64 bits.
struct SquareSum {
  static constexpr i64 BIN_WIDTH = 46, INFINITE_BIN = 44, NAN_BIN = 45, INFINITE_BITS = 0x7ffll << 52;
  i64 bin = 0, high = 0, low = 0;

  static DEVICE i64 bin_of(u64 square_bits) {
    return square_bits > INFINITE_BITS ? NAN_BIN : (int)(square_bits >> 52) / (int)BIN_WIDTH;
  }
  static DEVICE double rounder(i64 bin) {
    return __longlong_as_double((BIN_WIDTH * least(bin, INFINITE_BIN - 1) + 53) << 52 | 1ll << 51);
  }
  static DEVICE i64 units(double rounded, double rounder) {
    return minus(__double_as_longlong(rounded), __double_as_longlong(rounder));
  }

  DEVICE void raise_to(i64 top) {
    if (top <= bin) return;
    low = top == bin + 1 ? high : 0;
    high = 0, bin = top;
  }
  DEVICE void add_squares(Pack<double> values) {
    u64 largest = 0;
    EACH(i, PACK) values[i] *= values[i], largest = most<u64>(largest, __double_as_longlong(values[i]));
    raise_to(bin_of(largest));
    const double coarse = rounder(bin), fine = rounder(bin - 1);
    EACH(i, PACK) {
      const double rounded = values[i] + coarse;
      high = plus(high, units(rounded, coarse));
      low = plus(low, units(values[i] - (rounded - coarse) + fine, fine));
    }
  }
};

KERNEL(256) squared_sums(const __grid_constant__ Table<Summed> table, SquareSum* sums) {
  const int index = table.locate();
  const Summed entry = table.entries[index];
  const i64 first = table.first_element(index), count = least<i64>(Summed::PER_BLOCK, entry.length - first);
  SquareSum sum;
  EACH_PACK(column, count) {
    sum.add_squares(load_pack<double>(entry.values, {first + column, pack_count(column, count)}));
  }
  sum.raise_to(block_fold(sum.bin, Greatest()));
  sum.high = block_fold(sum.high, Sum());
  sum.low = block_fold(sum.low, Sum());
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

struct Average {
  float keep, take;
  DEVICE float operator()(float old, float value) const { return fmaf(old, keep, value * take); }
};

// The union of the formulas in `shardline_optim::update::formula`, which says what each constant means.
struct Formula {
  enum : int { ADAM, SGD, RMS_PROP, ADAN } rule;
  enum : int { AMSGRAD = 1, CAUTIOUS = 2, MOMENTUM = 4, NESTEROV = 8, CENTERED = 16, HAS_PREVIOUS = 32 };
  int options;
  Average first, second, change;
  float lr, change_lr, correction, eps, l2, shrink;
};

// With `eps = 0`, a weight whose gradient has always been zero stays where it is, rather than becoming NaN.
DEVICE float quotient(float dividend, float divisor) { return divisor == 0 ? 0.0f : dividend / divisor; }

// Each rule updates the state and returns the new weight.
DEVICE float adam(const Formula& f, float weight, float plain, float (&state)[SLOTS]) {
  float gradient = fmaf(weight, f.l2, plain), shrunk = weight * f.shrink;
  if (f.options & Formula::CAUTIOUS) {
    // An L2 term is part of the moment, so the signs are compared without it.
    const float moment = f.first(state[0], plain);
    if (__float_as_uint(weight) >> 31 ? moment > 0 : moment < 0) gradient = plain, shrunk = weight;
  }
  state[0] = f.first(state[0], gradient);
  float second = state[1] = f.second(state[1], gradient * gradient);
  if (f.options & Formula::AMSGRAD) second = state[2] = most(state[2], second);
  return fmaf(quotient(state[0], fmaf(sqrtf(second), f.correction, f.eps)), -f.lr, shrunk);
}

DEVICE float sgd(const Formula& f, float weight, float gradient, float (&state)[SLOTS]) {
  float direction = fmaf(weight, f.l2, gradient);
  if (f.options & Formula::MOMENTUM) {
    state[0] = f.first(state[0], direction);
    direction = f.options & Formula::NESTEROV ? fmaf(state[0], f.first.keep, direction) : state[0];
  }
  return fmaf(direction, -f.lr, weight);
}

DEVICE float rms_prop(const Formula& f, float weight, float plain, float (&state)[SLOTS]) {
  const float gradient = fmaf(weight, f.l2, plain);
  float variance = state[0] = f.second(state[0], gradient * gradient);
  if (f.options & Formula::CENTERED) {
    // Under a steady gradient, rounding can make this difference negative.
    state[1] = f.second(state[1], gradient);
    variance = most(0.0f, fmaf(state[1], -state[1], variance));
  }
  float direction = quotient(gradient, sqrtf(variance) + f.eps);
  if (f.options & Formula::MOMENTUM) {
    if (f.options & Formula::CENTERED)
      direction = state[2] = f.first(state[2], direction);
    else
      direction = state[1] = f.first(state[1], direction);
  }
  return fmaf(direction, -f.lr, weight);
}

DEVICE float adan(const Formula& f, float weight, float gradient, float (&state)[SLOTS]) {
  const float difference = f.options & Formula::HAS_PREVIOUS ? gradient - state[3] : 0.0f;
  const float ahead = fmaf(difference, f.change.keep, gradient);
  state[0] = f.first(state[0], gradient), state[1] = f.change(state[1], difference);
  state[2] = f.second(state[2], ahead * ahead), state[3] = gradient;
  const float dividend = fmaf(state[1], f.change_lr, state[0] * f.lr);
  return fmaf(weight, f.shrink, -quotient(dividend, fmaf(sqrtf(state[2]), f.correction, f.eps)));
}

struct Update {
  static constexpr int PER_BLOCK = 1 << 14;
  Array weight, gradient;
  float *master, *slots[SLOTS];
  i64 length;
  double factor;
  float bound;
  Formula formula;
};

DEVICE Pack<float> scaled_gradient(const Update& entry, Span span) {
  Pack<float> gradient = splat(0.0f);
  if (!entry.gradient.data) return gradient;
  if (entry.gradient.type == F32) {
    gradient = load_pack<float>({entry.gradient.data, F32}, span);
    EACH(i, PACK) gradient[i] *= (float)entry.factor;
  } else {
    // Scaled before it is rounded, because an f64 sum under a large loss scale may be beyond f32.
    const Pack<double> wide = load_pack<double>({entry.gradient.data, F64}, span);
    EACH(i, PACK) gradient[i] = (float)(wide[i] * entry.factor);
  }
  EACH(i, PACK) gradient[i] = most(-entry.bound, least(entry.bound, gradient[i]));
  return gradient;
}

KERNEL(256) update(const __grid_constant__ Table<Update> table) {
  const int index = table.locate();
  const Update& entry = table.entries[index];
  const Formula& formula = entry.formula;
  const i64 first = table.first_element(index), count = least<i64>(Update::PER_BLOCK, entry.length - first);
  const Array exact = entry.master ? Array{(u8*)entry.master, F32} : entry.weight;
  EACH_PACK(column, count) {
    const Span span = {first + column, pack_count(column, count)};
    Pack<float> slots[SLOTS];
    EACH(s, SLOTS) slots[s] = entry.slots[s] ? load_pack<float>({(u8*)entry.slots[s], F32}, span) : splat(0.0f);
    Pack<float> weights = load_pack<float>(exact, span);
    const Pack<float> gradient = scaled_gradient(entry, span);
#define APPLY(rule) \
  EACH(i, PACK) { \
    float state[SLOTS] = {slots[0][i], slots[1][i], slots[2][i], slots[3][i]}; \
    weights[i] = rule(formula, weights[i], gradient[i], state); \
    EACH(s, SLOTS) slots[s][i] = state[s]; \
  } \
  break
    switch (formula.rule) {
      case Formula::ADAM: APPLY(adam);
      case Formula::SGD: APPLY(sgd);
      case Formula::RMS_PROP: APPLY(rms_prop);
      default: APPLY(adan);
    }
    EACH(s, SLOTS)
      if (entry.slots[s]) store_pack({(u8*)entry.slots[s], F32}, span, slots[s]);
    if (entry.master) store_pack(exact, span, weights);
    store_pack(entry.weight, span, weights);
  }
}

// `shardline_optim::update::codes`, which explains the levels.
template <bool SIGNED> struct Codes {
  static constexpr int DECADES = 7, SPARE_BITS = SIGNED ? 0 : 1, ZERO = SIGNED ? 127 : 0;

  static DEVICE int parts(int decade) { return 1 << (decade + SPARE_BITS); }
  static DEVICE float decade_end(int decade) {
    if (decade < 3) return decade == 0 ? 1e-6f : decade == 1 ? 1e-5f : 1e-4f;
    return decade == 3 ? 1e-3f : decade == 4 ? 1e-2f : decade == 5 ? 1e-1f : 1.0f;
  }
  static DEVICE float level(int decade, int part) {
    // The reciprocal of a power of two, which is exact.
    const float width = __uint_as_float((u32)(127 - decade - SPARE_BITS) << 23);
    return decade == DECADES ? 1.0f : decade_end(decade) * (0.1f + 0.9f * (part + 0.5f) * width);
  }
  static DEVICE float threshold(int decade) {
    return ((decade == 0 ? 0.0f : level(decade - 1, parts(decade - 1) - 1)) + level(decade, 0)) / 2;
  }

  static DEVICE float value_of(int code) {
    if (code == ZERO) return 0.0f;
    const int place = (code < ZERO ? ZERO - code : code - ZERO) + SPARE_BITS;
    const int decade = (int)(__float_as_uint((float)place) >> 23) - 127 - SPARE_BITS;
    const float magnitude = level(decade, place - parts(decade));
    return code < ZERO ? -magnitude : magnitude;
  }
  static DEVICE u32 nearest(float share) {
    const float magnitude = fabsf(share);
    if (!(magnitude > (SIGNED ? threshold(0) : 0.0f))) return ZERO;
    if (share > threshold(DECADES)) return 255;
    float count = parts(0), slope = 0;
    EACH(decade, DECADES)
      if (magnitude > threshold(decade)) count = parts(decade), slope = parts(decade) / (0.9f * decade_end(decade));
    const float part = least(most(magnitude * slope - count * (1.0f / 9), 0.0f), count - 1);
    const int index = (int)part + (int)count - SPARE_BITS;
    return share < 0 ? ZERO - index : ZERO + index;
  }

  static DEVICE Pack<float> decode(const u32* words, float scale) {
    const u32 codes[2] = {words[0], words[1]};
    Pack<float> values;
    EACH(i, PACK) values[i] = value_of(codes[i / 4] >> i % 4 * 8 & 255) * scale;
    return values;
  }
  // A whole warp calls this, for one block.
  static DEVICE void encode(const Pack<float>& values, u32* words, float* scale) {
    float greatest = 0;
    EACH(i, PACK) greatest = most(greatest, fabsf(values[i]));
    greatest = least(warp_fold(greatest, Greatest()), FLOAT_MAX);
    const float reciprocal = 1 / most(greatest, 1.17549435e-38f);
    u32 codes[2] = {0, 0};
    EACH(i, PACK) codes[i / 4] |= nearest(values[i] * reciprocal) << i % 4 * 8;
    words[0] = codes[0], words[1] = codes[1];
    if (lane_index() == 0) *scale = greatest;
  }
};

// The slots are the codes and the scales of one moment, and then of the other.
struct CodedUpdate {
  static constexpr int PER_BLOCK = Update::PER_BLOCK, CODES = 32 * PACK;
  Update update;
  const float* edges;
  i64 lead;

  // The gradient of an element that is not this rank's.
  DEVICE float edge(i64 position) const {
    const float value = edges ? edges[(position < lead ? 0 : CODES) + position % CODES] : 0.0f;
    return __double_as_longlong(update.factor) < 0 ? -value : value;
  }
};

// 8-bit AdamW. A warp takes the elements that have one scale, some of which may be other ranks'.
KERNEL(256) update_coded(const __grid_constant__ Table<CodedUpdate> table) {
  constexpr int CODES = CodedUpdate::CODES;
  const int index = table.locate();
  const CodedUpdate& coded = table.entries[index];
  const Update& entry = coded.update;
  const i64 first = table.first_element(index), end = (coded.lead + entry.length + CODES - 1) / CODES * CODES;
  const Array exact = entry.master ? Array{(u8*)entry.master, F32} : entry.weight;
  EACH_PACK(column, least<i64>(CodedUpdate::PER_BLOCK, end - first)) {
    const i64 position = first + column, own = position - coded.lead;
    u32 *first_codes = (u32*)entry.slots[0] + position / 4, *second_codes = (u32*)entry.slots[2] + position / 4;
    float *first_scale = entry.slots[1] + position / CODES, *second_scale = entry.slots[3] + position / CODES;
    Pack<float> firsts = Codes<true>::decode(first_codes, *first_scale);
    Pack<float> seconds = Codes<false>::decode(second_codes, *second_scale);
    // Every lane has read the scales before one writes them.
    __syncwarp();

    const bool is_whole = own >= 0 && own + PACK <= entry.length;
    Pack<float> weights, gradient;
    if (is_whole) {
      weights = load_pack<float>(exact, {own, PACK}), gradient = scaled_gradient(entry, {own, PACK});
    } else {
      EACH(i, PACK) {
        const bool is_own = own + i >= 0 && own + i < entry.length;
        weights[i] = is_own ? load<float>(exact, own + i) : 0.0f;
        gradient[i] = is_own ? scaled_gradient(entry, {own + i, 1})[0] : coded.edge(position + i);
      }
    }
    EACH(i, PACK) {
      float state[SLOTS] = {firsts[i], seconds[i], 0, 0};
      weights[i] = adam(entry.formula, weights[i], gradient[i], state);
      firsts[i] = state[0], seconds[i] = state[1];
    }
    if (is_whole) {
      if (entry.master) store_pack(exact, {own, PACK}, weights);
      store_pack(entry.weight, {own, PACK}, weights);
    } else {
      EACH(i, PACK) {
        if (own + i < 0 || own + i >= entry.length) continue;
        if (entry.master) store(exact, own + i, weights[i]);
        store(entry.weight, own + i, weights[i]);
      }
    }
    Codes<true>::encode(firsts, first_codes, first_scale);
    Codes<false>::encode(seconds, second_codes, second_scale);
  }
}
