import { checkOptions, native, type WantedGradients } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { tensor } from '../../from-values.js';
import { Tensor } from '../../tensor.js';
import * as ops from '../general.js';
import { embedding } from '../layers/embedding.js';
import { handleOf } from '../support/arguments.js';
import { hostNumbers, multiply, sumRows } from '../support/gemm.js';
import { summedLoss, tensorsOf } from '../support/head-loss.js';

/** Options of `linearCrossEntropy` and `linearCrossEntropyRows`. */
export interface CrossEntropyOptions {
  /** Rows with this label (by default -100) have no loss, and are not projected. */
  ignoreIndex?: number;
  /** The share of each target that is spread evenly over the vocabulary. */
  labelSmoothing?: number;
  /** Turns each logit z into `softcap · tanh(z / softcap)`. */
  softcap?: number;
  /** Divides the logits, after any cap; 1 by default. */
  temperature?: number;
}

/** @internal */
export type UntemperedOptions = Omit<CrossEntropyOptions, 'temperature'>;

const OPTIONS = ['ignoreIndex', 'labelSmoothing', 'softcap', 'temperature'] as const;
const NO_GRADIENTS = { hidden: false, weight: false };

/** Binds the labels. The function that it returns gives the losses, and the f32 gradients that are wanted. */
function against(op: string, labels: ArrayLike<number>, options: CrossEntropyOptions) {
  checkOptions(op, options, OPTIONS);
  const { ignoreIndex = -100, labelSmoothing = 0, softcap, temperature = 1 } = options;
  const settings = { labels: hostNumbers(op, 'labels', labels), ignoreIndex, labelSmoothing, temperature };
  return (hidden: Tensor, weight: Tensor, wanted: WantedGradients, lossWeights?: Tensor) => {
    const projection = { hidden: hidden.handle, weight: weight.handle, softcap };
    return tensorsOf(native.linearCrossEntropy({ ...settings, projection, wanted, lossWeights: lossWeights?.handle }));
  };
}

/** @internal `linearCrossEntropy` with the `earlySum` of `summedLoss`. */
export function summedCrossEntropy(
  hidden: Tensor,
  weight: Tensor,
  labels: ArrayLike<number>,
  options: CrossEntropyOptions,
  earlySum?: Tensor,
): { sum: Tensor; count: number } {
  const compute = against('linearCrossEntropy', labels, options);
  return summedLoss('linearCrossEntropy', [hidden, weight], (wanted) => compute(hidden, weight, wanted), earlySum);
}

/**
 * The cross-entropy of the logits `hidden [tokens, width] · weight [vocabulary, width]ᵀ` against one label per row: its
 * f32 sum, and the number of rows that count. The logits exist only a chunk at a time. The gradients are computed at once,
 * so the backward pass does not need the weight.
 */
export function linearCrossEntropy(
  hidden: Tensor,
  weight: Tensor,
  labels: ArrayLike<number>,
  options: CrossEntropyOptions = {},
): { sum: Tensor; count: number } {
  return summedCrossEntropy(hidden, weight, labels, options);
}

/**
 * Like `linearCrossEntropy`, but gives each row's loss (f32 `[tokens]`, 0 where ignored). If the weight needs a gradient,
 * the backward pass forms the logits again.
 */
export function linearCrossEntropyRows(
  hidden: Tensor,
  weight: Tensor,
  labels: ArrayLike<number>,
  options: CrossEntropyOptions = {},
): Tensor {
  const compute = against('linearCrossEntropyRows', labels, options);
  return withGradient<Tensor, { hidden?: Tensor; weight?: Tensor; dRows?: Tensor }>({
    name: 'linearCrossEntropyRows',
    inputs: [hidden, weight],
    forward: ([wantsHidden, wantsWeight]) => {
      if (wantsWeight || !wantsHidden)
        return { output: compute(hidden, weight, NO_GRADIENTS).losses, saved: { hidden, weight } };
      // A hidden row reaches only its own loss, so its gradient is known now, up to that loss's factor.
      const ones = ops.full([labels.length], 1, { device: hidden.device });
      const { losses, gradients } = compute(hidden, weight, { hidden: true, weight: false }, ones);
      return { output: losses, saved: { dRows: gradients.dHidden } };
    },
    backward: ({ grad, saved, target }) => {
      if (!saved.hidden || !saved.weight) return [saved.dRows && scaledRows(saved.dRows, grad)];
      const existing = target(1)?.dtype === 'f32' ? target(1)?.existing : undefined;
      const wanted = { hidden: target(0) !== undefined, weight: true, addWeightTo: existing?.handle };
      const { dHidden, dWeight } = compute(saved.hidden, saved.weight, wanted, grad).gradients;
      return [dHidden, existing ?? dWeight];
    },
  });
}

/** A row of zeros stays one whatever its factor, since an ignored row's may be anything. */
const scaledRows = (rows: Tensor, factors: Tensor): Tensor =>
  ops.where(ops.eq(rows, 0), 0, ops.mul(rows, factors.reshape([factors.size, 1])));

/**
 * The log-probability of one token in each row of f32 `logits [rows, vocabulary]`, after dividing them by `temperature`.
 * On the CPU it has the bits of `linearCrossEntropyRows`, with the other sign.
 */
export function tokenLogProbabilities(
  logits: Tensor,
  tokens: Tensor | ArrayLike<number>,
  options: { temperature?: number } = {},
): Tensor {
  const name = 'tokenLogProbabilities';
  checkOptions(name, options, ['temperature']);
  const [{ temperature = 1 }, handle] = [options, handleOf(name, logits)];
  return withGradient({
    name,
    inputs: [logits],
    forward: () => {
      const onHost = (values: ArrayLike<number>) => Array.from(hostNumbers(name, 'tokens', values));
      const ids = tokens instanceof Tensor ? tokens : tensor(onHost(tokens), { dtype: 'i64', device: logits.device });
      const losses = new Tensor(native.crossEntropyOfLogits(handle, ids.handle, temperature));
      return { output: ops.neg(losses), saved: { logits, ids } };
    },
    backward: ({ grad, saved }) => [
      new Tensor(native.crossEntropyOfLogits(saved.logits.handle, saved.ids.handle, temperature, ops.neg(grad).handle)),
    ],
  });
}

const WIDE = { dtype: 'f32', existing: undefined } as const;

/**
 * The gradient of the summed losses in the weight's rows `ids`. A target's loss tells its softmax's denominator, so
 * these rows' probabilities need no other logits than their own, the target's and the mean. Smoothing needs that
 * mean, which is not known under a cap.
 */
function gradientAtRows(
  all: { hidden: Tensor; losses: Tensor; labels: Int32Array },
  weight: Tensor,
  ids: Tensor,
  { ignoreIndex = -100, labelSmoothing = 0, softcap }: UntemperedOptions,
): Tensor {
  const onDevice = (values: Int32Array): Tensor => tensor(values, { device: weight.device });
  const counting = Int32Array.from(all.labels.keys()).filter((row) => all.labels[row] !== ignoreIndex);
  const [places, labels] = [onDevice(counting), onDevice(counting.map((row) => all.labels[row] ?? 0))];
  const column = [counting.length, 1];
  const hidden = ops.cast(ops.indexSelect(all.hidden, 0, places), 'f32');
  const logitsOf = (rows: Tensor): Tensor => multiply([hidden, false], [ops.cast(rows, 'f32'), true]);
  const cap = (logits: Tensor): Tensor => (softcap ? ops.mul(ops.tanh(ops.div(logits, softcap)), softcap) : logits);
  const atLabels = cap(ops.sum(ops.mul(hidden, ops.cast(embedding(weight, labels), 'f32')), 1).reshape(column));
  let surprise = ops.indexSelect(all.losses, 0, places).reshape(column);
  if (labelSmoothing > 0) {
    const mean = ops.div(logitsOf(sumRows(weight, WIDE)), weight.dim(0));
    surprise = ops.sub(surprise, ops.mul(ops.sub(atLabels, mean), labelSmoothing));
  }
  const isLabel = ops.eq(labels.reshape(column), ids.reshape([1, ids.size]));
  const atIds = cap(logitsOf(embedding(weight, ids)));
  const margins = ops.where(isLabel, 0, ops.sub(atIds, atLabels));
  const wanted = ops.add(ops.mul(ops.cast(isLabel, 'f32'), 1 - labelSmoothing), labelSmoothing / weight.dim(0));
  const errors = ops.sub(ops.exp(ops.sub(margins, surprise)), wanted);
  const slopes = softcap ? ops.sub(1, ops.square(ops.div(atIds, softcap))) : undefined;
  return multiply([slopes ? ops.mul(errors, slopes) : errors, true], [hidden, false]);
}

/** @internal `linearCrossEntropy` for a frozen weight whose rows `ids` hold `values`. Only these get a gradient. */
export function linearCrossEntropyAtRows(
  hidden: Tensor,
  weight: Tensor,
  { ids, values }: { ids: Tensor; values: Tensor },
  labels: Int32Array,
  options: UntemperedOptions,
): { sum: Tensor; count: number } {
  const compute = against('linearCrossEntropy', labels, options);
  return summedLoss('linearCrossEntropyAtRows', [hidden, values], (wanted) => {
    const { losses, gradients, ...result } = compute(hidden, weight, { hidden: wanted.hidden, weight: false });
    const dWeight = wanted.weight ? gradientAtRows({ hidden, losses, labels }, weight, ids, options) : undefined;
    return { ...result, gradients: { ...gradients, dWeight } };
  });
}
