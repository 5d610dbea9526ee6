import type { Tensor } from '../../tensor/index.js';
import { indexSelect } from '../../tensor/ops/general.js';
import { attentionWithLogSumExp } from '../../tensor/ops/layers.js';
import { Dropout } from '../layers/dropout.js';
import { dividedAttention, sideBySide } from './divided.js';
import { type Documents, Mixer } from './mixer.js';

/** Which keys a query sees, and how their scores become weights. */
export interface ScoreOptions {
  /** Multiplies the scores; by default 1/√headSize. */
  readonly scale?: number;
  /** Turns each scaled score s into `softcap · tanh(s / softcap)`. */
  readonly softcap?: number;
  /** True by default. If false, a token sees those after it too, as in an encoder. */
  readonly causal?: boolean;
  /** A token sees itself and the `window - 1` before it, and as many after it if not causal. */
  readonly window?: number;
  /** On the attention probabilities; 0 by default. */
  readonly dropout?: number;
}

export const SCORE_OPTIONS = ['scale', 'softcap', 'causal', 'window', 'dropout'] as const;

/** What every kind of attention shares. A subclass makes queries, keys and values in its own way. */
export abstract class AttentionMixer<
  Options extends ScoreOptions = ScoreOptions,
  Result = Tensor,
> extends Mixer<Result> {
  /** On the attention probabilities. */
  readonly dropout: Dropout;

  constructor(
    /** What it was made with. */
    readonly options: Options,
  ) {
    super();
    this.dropout = new Dropout(options.dropout ?? 0);
  }

  /** @internal */
  override get isCausal(): boolean {
    return this.options.causal ?? true;
  }

  /**
   * In generation, keeps these keys and values, and returns them after the earlier ones. Otherwise it returns just them.
   * In a class that `batches`, the results are only for `attend`, in this layer or a later one.
   */
  protected withEarlier(key: Tensor, value: Tensor, documents: Documents): readonly [key: Tensor, value: Tensor] {
    const { state, whole } = documents;
    if (whole?.cache) return whole.cache.store(this, whole.places, key, value);
    const own = state?.of(this);
    return own ? [own.append('keys', key), own.append('values', value)] : [key, value];
  }

  /** @internal Where each document's keys start, and then their number. */
  protected keyBoundaries(key: Tensor, { boundaries, state, whole, divided }: Documents): readonly number[] {
    return divided?.reached ?? whole?.boundaries ?? (state ? [0, key.dim(0)] : boundaries);
  }

  /** Takes [tokens, heads, size], with keys and values from `withEarlier`. Gives the heads side by side, and their log-sums. */
  protected attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents,
  ): readonly [mixed: Tensor, logSumExp: Tensor] {
    const [{ scale, softcap, causal, window }, { boundaries, keys, whole, divided }] = [this.options, documents];
    const keyBoundaries = this.keyBoundaries(key, documents);
    const options = { boundaries, keyBoundaries, scale, softcap, causal, window, dropout: this.dropout.mask(keys) };
    if (divided) return dividedAttention([query, key, value], options, divided);
    const [heads, logSumExp] =
      whole && !whole.cache
        ? attentionWithLogSumExp(query, indexSelect(key, 0, whole.rows), indexSelect(value, 0, whole.rows), options)
        : attentionWithLogSumExp(query, key, value, { ...options, cacheRows: whole?.rows });
    return [sideBySide(heads), logSumExp];
  }
}

/** [tokens, heads × headSize] as [tokens, heads, headSize]. */
export const inHeads = (x: Tensor, headSize: number): Tensor => x.reshape([x.dim(0), x.dim(1) / headSize, headSize]);
