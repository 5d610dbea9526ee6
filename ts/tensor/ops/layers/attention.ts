import { type AttentionCall, checkOptions, type Handle, native, ShardlineError } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { scope } from '../../ownership.js';
import { Tensor } from '../../tensor.js';
import { full } from '../general/create.js';
import { hostNumbers } from '../support/gemm.js';
import { DROPOUT_OPTIONS, type DropoutOptions } from './random.js';

/** Options of `attention` and `attentionWithLogSumExp`. */
export interface AttentionOptions {
  /** Where each document starts, and then the number of tokens: `[0, ..., tokens]`. Documents may be empty. */
  boundaries: ArrayLike<number>;
  /**
   * The same for `k` and `v`, when they hold earlier positions too. A document's queries are its last positions. With
   * `causal: false` and no window, it may have any number of keys.
   */
  keyBoundaries?: ArrayLike<number>;
  /** @internal i32 `[keys]`: each key's row in `k` and `v`, which are then a cache. There is no gradient. */
  cacheRows?: Tensor;
  /** What the scores are multiplied by; by default 1 / √size. */
  scale?: number;
  /** Turns each scaled score s into `softcap · tanh(s / softcap)`, as Gemma 2 does. */
  softcap?: number;
  /** True by default. If false, a query sees the positions after its own too. */
  causal?: boolean;
  /** A query sees itself and the `window - 1` positions before it, and as many after it if not causal. By default, all. */
  window?: number;
  /** Drops attention probabilities. `rowKeys` has one key for each query. */
  dropout?: DropoutOptions;
}

const OPTIONS = [
  'boundaries',
  'keyBoundaries',
  'cacheRows',
  'scale',
  'softcap',
  'causal',
  'window',
  'dropout',
] as const;

/**
 * Attention within each of the packed documents, causal by default. `q` is `[tokens, heads, size]`, `k` is
 * `[keys, keyValueHeads, size]`, `v` is `[keys, keyValueHeads, valueSize]`, and the result is `[tokens, heads, valueSize]`.
 * Each head of `k` and `v` serves a run of query heads. Memory is linear in the tokens.
 */
export function attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions): Tensor {
  return scope(() => attentionWithLogSumExp(q, k, v, options)[0]);
}

/**
 * `attention`, and log Σ exp(score) over the keys that each query sees, as f32 `[tokens, heads]`. Both have gradients.
 * Dropout does not change the second. A query without keys gets zeros and -Infinity.
 */
export function attentionWithLogSumExp(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options: AttentionOptions,
): readonly [output: Tensor, logSumExp: Tensor] {
  checkOptions('attention', options, OPTIONS);
  checkOptions("attention's dropout", options?.dropout, DROPOUT_OPTIONS);
  const boundaries = hostNumbers('attention', 'boundaries', options?.boundaries);
  const keyBoundaries = hostNumbers('attention', 'keyBoundaries', options.keyBoundaries ?? boundaries);
  const { scale = 1 / Math.sqrt(q.shape.at(-1) ?? 1), softcap, causal = true, window } = options;
  if (typeof causal !== 'boolean') {
    throw new ShardlineError('argument', `attention: causal is ${causal}, but must be true or false`);
  }
  const dropout = options.dropout?.probability === 0 ? undefined : options.dropout;
  const inputs = { q, k, v, rowKeys: dropout?.rowKeys };
  const callWith = ({ q, k, v, rowKeys }: typeof inputs): AttentionCall => ({
    q: q.handle,
    k: k.handle,
    v: v.handle,
    boundaries,
    keyBoundaries,
    cacheRows: options.cacheRows?.handle,
    scale,
    softcap,
    causal,
    window,
    dropout: dropout && { ...dropout, rowKeys: rowKeys?.handle as Handle },
  });
  return withGradient({
    name: 'attention',
    inputs: [q, k, v],
    forward: () => {
      const handles = native.attention(callWith(inputs));
      const [out, logSums] = [new Tensor(handles.out), new Tensor(handles.logSums)];
      return { output: [out, logSums] as const, saved: { q, k, v, rowKeys: inputs.rowKeys, out, logSums } };
    },
    backward: ({ grad: [outGrad, logSumsGrad], saved }) => {
      const { out, logSums } = saved;
      const dout = outGrad ?? full(out.shape, 0, out);
      const [dq, dk, dv] = native
        .attentionBackward(callWith(saved), out.handle, logSums.handle, dout.handle, logSumsGrad?.handle)
        .map((handle) => new Tensor(handle));
      return [dq, dk, outGrad && dv]; // The log-sums do not depend on the values.
    },
  });
}
