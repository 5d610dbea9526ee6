import { native } from '../../native/index.js';
import { Tensor } from '../../tensor/index.js';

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
  /** After the temperature alone. It is NaN if the logits give no distribution. */
  readonly logProbability: number;
}

/** Takes f32 [rows, vocabulary]. Only the choices leave the device. */
export function chooseTokens(logits: Tensor, draws: readonly Draw[]): Choice[] {
  const settings = draws.map(({ options, seen, uniform }) => {
    const { temperature = 0, topK = 0, topP = 1, repetitionPenalty: penalty = 1 } = options;
    return { temperature, topK, topP, penalty, seen: Float64Array.from(penalty === 1 ? [] : seen), uniform };
  });
  using chosen = new Tensor(native.sampleTokens(logits.handle, settings));
  const values = chosen.read() as Float64Array;
  return draws.map((_, row) => ({ token: values[2 * row] as number, logProbability: values[2 * row + 1] as number }));
}
