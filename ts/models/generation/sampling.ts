import { ShardlineError } from '../../native/index.js';
import type { Tensor } from '../../tensor/index.js';
import { div, logSoftmax } from '../../tensor/ops/general.js';

/** How the next token is chosen from its logits. */
export interface SamplingOptions {
  /** Divides the logits. 0, the default, always takes the likeliest token. */
  readonly temperature?: number;
  /** Keeps only this many of the likeliest tokens. 0, the default, keeps all. */
  readonly topK?: number;
  /** Then keeps the fewest likeliest tokens whose probabilities add up to this. Default: 1. */
  readonly topP?: number;
  /** Divides the positive logits of tokens that have occurred, and multiplies the negative ones. Default: 1. */
  readonly repetitionPenalty?: number;
}

const total = (weights: Float64Array): number => weights.reduce((sum, weight) => sum + weight, 0);

/** The least weight that top-k and top-p keep. Tokens that tie with it stay too. */
function cutoff(weights: Float64Array, topK: number, topP: number): number {
  if (topK === 0 && topP === 1) return 0;
  const best = weights.toSorted().subarray(-topK).reverse();
  let needed = topP * total(best);
  for (const weight of best) {
    needed -= weight;
    if (needed <= 0) return weight;
  }
  return best.at(-1) ?? 0;
}

export function penalized(logits: Float32Array, seen: Iterable<number>, penalty = 1): Float32Array {
  for (const token of seen) {
    const logit = logits[token] ?? 0;
    logits[token] = logit < 0 ? logit * penalty : logit / penalty;
  }
  return logits;
}

/** Picks a token from its logits. `draw` is uniform in [0, 1). */
export function pickToken(logits: Float32Array, options: SamplingOptions, draw: number): number {
  const { temperature = 0, topK = 0, topP = 1 } = options;
  const highest = logits.reduce((most, logit) => Math.max(most, logit), -Infinity);
  if (!Number.isFinite(highest)) {
    throw new ShardlineError('model', `the model's logits include ${highest}, so its weights have probably diverged`);
  }
  if (temperature === 0) return logits.indexOf(highest);
  const weights = new Float64Array(logits).map((logit) => Math.exp((logit - highest) / temperature));
  const least = cutoff(weights, topK, topP);
  const kept = weights.map((weight) => (weight >= least ? weight : 0));
  let left = draw * total(kept);
  const token = kept.findIndex((weight) => {
    left -= weight;
    return left < 0;
  });
  return token >= 0 ? token : logits.indexOf(highest);
}

/** How one row's token is chosen. */
export interface Draw {
  readonly options: SamplingOptions;
  /** The tokens that a penalty applies to. */
  readonly seen: readonly number[];
  /** In [0, 1). */
  readonly uniform: number;
}

export interface Choice {
  readonly token: number;
  readonly logProbability: number;
}

export function chooseTokens(logits: Tensor, draws: readonly Draw[]): Choice[] {
  return draws.map(({ options, seen, uniform }, row) => {
    const own = logits.view(row * logits.dim(1), [logits.dim(1)]);
    const values = own.read() as Float32Array;
    if (!values.every((logit) => logit < Infinity)) return { token: 0, logProbability: Number.NaN };
    const token = pickToken(penalized(values, new Set(seen), options.repetitionPenalty), options, uniform);
    return {
      token,
      logProbability: logSoftmax(div(own, options.temperature || 1), 0)
        .view(token, [])
        .item(),
    };
  });
}
