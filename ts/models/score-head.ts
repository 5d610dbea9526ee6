// A reward model's head, and how it takes the place of a decoder's own.
import { ALL_TOKENS } from '../distributed/context/divided-tokens.js';
import { ShardlineError } from '../native/index.js';
import { normal } from '../nn/initializers.js';
import type { Norm } from '../nn/layers/norm.js';
import { assignPaths } from '../nn/module.js';
import { Parameter } from '../nn/parameter.js';
import type { Tensor } from '../tensor/index.js';
import * as ops from '../tensor/ops/general.js';
import type { Decoder, DecoderInput } from './decoder.js';
import type { DecoderConfig } from './decoder-parts.js';
import { Head } from './head.js';
import type { PretrainedDecoder } from './pretrained.js';

export const SCORE_MODULE = 'score';

const NO_TOKENS = 'is a reward model, which scores texts and cannot predict tokens';

/** One column on the last norm. As in transformers, the family's scale and cap on logits do not apply to it. */
export class ScoreHead extends Head {
  override readonly tensorName: string = `${SCORE_MODULE}.weight`;

  constructor(
    config: DecoderConfig,
    norm: Norm,
    dtype: Parameter['dtype'],
    /** The config's `pad_token_id`. */
    readonly paddingId: number | undefined,
  ) {
    const weight = new Parameter([1, config.hiddenSize], normal(config.initializerRange), { dtype });
    super({ ...config, tied: true }, { norm }, weight);
  }

  /**
   * f32 [documents]. Transformers reads the last token that is not the padding id, even where that id is the end token.
   * An adapter cannot change its base's config, so only the same rule gives the same score there.
   */
  scores(
    hidden: Tensor,
    { tokens, boundaries }: Pick<DecoderInput, 'tokens' | 'boundaries'>,
    share = ALL_TOKENS,
  ): Tensor {
    const rows = Int32Array.from(boundaries.slice(1), (end, document) => {
      const start = boundaries[document] as number;
      if (start === end) throw new ShardlineError('argument', 'a sequence without tokens has no score');
      const last = tokens.subarray(start, end).findLastIndex((token) => token !== this.paddingId);
      return start + Math.max(0, last);
    });
    return this.project(share.whole(hidden, rows), (normed, weight) =>
      ops.sum(ops.mul(ops.cast(normed, 'f32'), ops.cast(weight, 'f32')), 1),
    );
  }

  override crossEntropy(): never {
    throw new ShardlineError('argument', `this ${NO_TOKENS}; use the model that it was trained from`);
  }

  override exactLogits(): never {
    return this.crossEntropy();
  }
}

export const isRewardModel = ({ head }: Decoder): boolean => head instanceof ScoreHead;

/** `name` and `fix` are for the error. */
export function checkPredictsTokens(decoder: Decoder, name: string, fix: string): void {
  if (isRewardModel(decoder)) throw new ShardlineError('input', `${name} ${NO_TOKENS}; ${fix}`);
}

export function scoreHeadOf({ head }: Decoder, fix = 'load a reward model'): ScoreHead {
  if (head instanceof ScoreHead) return head;
  throw new ShardlineError('input', `this model predicts tokens, and has no head that gives scores; ${fix}`);
}

/** A config without the field has its family's default. */
function paddingIdOf({ textFields: { pad_token_id: given }, config }: PretrainedDecoder): number | undefined {
  if (given === undefined) return config.paddingIndex;
  return typeof given === 'number' ? given : undefined;
}

/** Gives a decoder without values a new score head, unless it has one. What this returns puts the old head back. */
export function useScoreHead(decoder: PretrainedDecoder): () => void {
  const { head, config, names, tiedInFiles } = decoder;
  const undo = (): void => void Object.assign(decoder, { head, config, names, tiedInFiles });
  if (isRewardModel(decoder)) return undo;
  if (head.weight.placed)
    throw new ShardlineError('state', 'this model has values already; make it a reward model before initialize()');
  const score = new ScoreHead(config, head.norm, head.weight.dtype, paddingIdOf(decoder)).train(head.training);
  const parts = new Map(names.parts);
  if (config.tied) parts.set(head.weight, [{ name: names.tables.embedding, shape: head.weight.shape, start: 0 }]);
  else parts.delete(head.weight);
  parts.set(score.weight, [{ name: score.tensorName, shape: score.weight.shape, start: 0 }]);
  const changes = { config: { ...config, tied: false }, names: { ...names, parts }, tiedInFiles: false };
  assignPaths(Object.assign(decoder, { head: score, ...changes }));
  return undo;
}
