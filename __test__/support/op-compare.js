// How the op table compares results with a reference. Each function returns a sentence, or nothing if all is well.

/** Relative to the size of a value plus the typical size of its tensor's values. Other types must be exact. */
const TOLERANCES = { f64: 1e-12, f32: 1e-5, f16: 2e-3, bf16: 1.6e-2 };
const SMALLEST_F16 = 2 ** -24;
const STEP = 2 ** -20;
/** The error of a finite difference, relative to the outputs that it is taken from. */
const DIFFERENCE_NOISE = 2e-8;
/** A gradient with more elements than this is sampled, and checked as a whole along random directions. */
const MOST_PROBES = 12;

function rootMeanSquare(values) {
  let sum = 0;
  for (const value of values) if (Number.isFinite(value)) sum += value * value;
  return Math.sqrt(sum / Math.max(1, values.length));
}

/** The coarsest type that takes part decides. */
function allowance({ factor, dtypes }) {
  const relative = factor * Math.max(0, ...dtypes.map((dtype) => TOLERANCES[dtype] ?? 0));
  return (size) => relative * size + (dtypes.includes('f16') ? factor * SMALLEST_F16 : 0);
}

export function valueProblem(what, found, expected, precision) {
  const [foundType, expectedType] = [found, expected].map(({ dtype, shape }) => `${dtype}[${shape}]`);
  if (foundType !== expectedType) return `${what} is ${foundType}, not ${expectedType}`;
  const allowed = found.dtype in TOLERANCES ? allowance(precision) : () => 0;
  const typical = rootMeanSquare(expected.data);
  for (let i = 0; i < found.data.length; i++) {
    const [value, exact] = [Number(found.data[i]), Number(expected.data[i])];
    const close = Number.isFinite(exact) && Math.abs(value - exact) <= allowed(Math.abs(exact) + typical);
    if (!close && !Object.is(value, exact)) return `element ${i} of ${what} is ${value}, not ${exact}`;
  }
}

/** The central difference of the weighted outputs along `direction`, and a bound on its rounding error. */
function slope(name, direction, { inputs, reference, weights }) {
  const [above, below] = [STEP, -STEP].map((step) => {
    const data = inputs[name].data.slice();
    for (let i = 0; i < data.length; i++) data[i] += step * direction[i];
    return reference({ [name]: { ...inputs[name], data } });
  });
  let [rise, magnitude] = [0, 0];
  for (const [output, weight] of weights.entries()) {
    const [high, low] = [above[output].data, below[output].data];
    for (let i = 0; weight && i < high.length; i++) {
      if (high[i] === low[i]) continue;
      rise += weight.data[i] * (high[i] - low[i]);
      magnitude += high[i] ** 2;
    }
  }
  return { value: rise / (2 * STEP), noise: DIFFERENCE_NOISE * (1 + Math.sqrt(magnitude)) };
}

function* directions(length, random) {
  const unit = (index) => [`at element ${index}`, new Float64Array(length).fill(1, index, index + 1)];
  if (length <= MOST_PROBES) {
    for (let index = 0; index < length; index++) yield unit(index);
    return;
  }
  for (const index of [0, length - 1, Math.floor(random() * length)]) yield unit(index);
  for (let i = 0; i < 2; i++) yield ['along a random direction', new Float64Array(length).map(() => 2 * random() - 1)];
}

/** An absent gradient counts as zero. */
export function gradientProblem(name, gradient, prepared, precision, random) {
  const { length } = prepared.inputs[name].data;
  const found = gradient ?? new Float64Array(length);
  const broken = found.findIndex((value) => !Number.isFinite(value));
  if (broken >= 0) return `element ${broken} of the gradient of ${name} is ${found[broken]}`;
  const [allowed, typical] = [allowance(precision), rootMeanSquare(found)];
  for (const [where, direction] of directions(length, random)) {
    // Rounding errors are independent of the direction, so they add up as squares.
    let [projected, squares] = [0, 0];
    for (let i = 0; i < length; i++) {
      projected += found[i] * direction[i];
      squares += (allowed(Math.abs(found[i]) + typical) * direction[i]) ** 2;
    }
    const { value, noise } = slope(name, direction, prepared);
    const close = Math.abs(projected - value) <= Math.sqrt(squares) + noise;
    if (!close) return `the gradient of ${name} ${where} is ${projected}, not ${value}`;
  }
}
