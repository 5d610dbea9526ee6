import { checkOptions } from '../../native/index.js';
import { Tensor } from '../../tensor/index.js';
import { mul } from '../../tensor/ops/general.js';
import { addBeforeNorm } from '../../tensor/ops/layers/norm.js';
import type { Documents, Mixer } from '../mixers/mixer.js';
import { Module } from '../module.js';
import { Dropout, type RowKeys } from './dropout.js';
import { MixtureOfExperts, type Routing } from './experts.js';
import { FeedForward } from './feed-forward.js';
import { JoinedFeedForward } from './joined-feed-forward.js';
import type { Norm } from './norm.js';
import { inTiles } from './tiles.js';

/** What a block gives. */
export interface BlockOutput {
  /** [tokens, hidden] */
  readonly hidden: Tensor;
  /** In a block with experts, what its router decided. */
  readonly routing?: Routing;
  /** Tensors for later blocks, which find them in `documents.shared`. */
  readonly shared?: Readonly<Record<string, Tensor>>;
}

/** One layer of a decoder. It is gathered, and recomputed, as a whole. */
export abstract class Block extends Module<[hidden: Tensor, documents: Documents], BlockOutput> {
  /**
   * A subclass sets this if its rows meet only in its mixers, and it reads neither `boundaries` nor `state`. Then many
   * sequences share a pass in generation, a prompt is computed once in training, and ranks can divide the tokens.
   */
  static readonly batches: boolean = false;
}

/** What a `PreNormBlock` is made of. */
export interface PreNormParts {
  /** Comes before the mixer. */
  readonly attentionNorm: Norm;
  /** The first branch: attention, or any other mixer. */
  readonly attention: Mixer;
  /** Comes before the feed-forward part. */
  readonly feedForwardNorm: Norm;
  /** The second branch, such as a `FeedForward` or a `MixtureOfExperts`. */
  readonly feedForward: Module<[x: Tensor, keys?: RowKeys], Tensor | { output: Tensor; routing: Routing }>;
  /** On each branch's output; 0 by default. */
  readonly dropout?: number;
  /** Multiplies each branch's output; 1 by default. */
  readonly branchScale?: number;
}

/** A factor of 1 costs no pass. */
export const times = (x: Tensor, factor = 1): Tensor => (factor === 1 ? x : mul(x, factor));

/** Any other feed-forward part, even a subclass, might look at all its rows, or call a collective. */
const BY_ROWS = new Set<unknown>([FeedForward, JoinedFeedForward, MixtureOfExperts]);

/** The usual block: `h = x + attention(norm(x))`, and then `h + feedForward(norm(h))`. */
export class PreNormBlock extends Block {
  /** @internal */
  static override readonly batches: boolean = true;
  /** Comes before the mixer. */
  readonly attentionNorm: Norm;
  /** The first branch. */
  readonly attention: Mixer;
  /** On the mixer's output. */
  readonly attentionDropout: Dropout;
  /** Comes before the feed-forward part. */
  readonly feedForwardNorm: Norm;
  /** The second branch. */
  readonly feedForward: PreNormParts['feedForward'];
  /** On the feed-forward part's output. */
  readonly feedForwardDropout: Dropout;
  /** Multiplies each branch's output. */
  readonly branchScale: number | undefined;

  constructor(parts: PreNormParts) {
    const names = ['attentionNorm', 'attention', 'feedForwardNorm', 'feedForward', 'dropout', 'branchScale'] as const;
    checkOptions('PreNormBlock', parts, names);
    super();
    this.attentionNorm = parts.attentionNorm;
    this.attention = parts.attention;
    this.attentionDropout = new Dropout(parts.dropout ?? 0);
    this.feedForwardNorm = parts.feedForwardNorm;
    this.feedForward = parts.feedForward;
    this.feedForwardDropout = new Dropout(parts.dropout ?? 0);
    this.branchScale = parts.branchScale;
    this.attentionNorm.redoes = this.feedForwardNorm.redoes = true;
  }

  /** Takes [tokens, hidden]. */
  protected forward(hidden: Tensor, documents: Documents): BlockOutput {
    const { keys } = documents;
    const mixed = this.attentionDropout.call(this.attention.call(this.attentionNorm.call(hidden), documents), keys);
    if (!BY_ROWS.has(this.feedForward.constructor)) return this.#feed(hidden, mixed, keys);
    return inTiles(hidden, mixed, documents, (...tile) => this.#feed(...tile));
  }

  #feed(hidden: Tensor, mixed: Tensor, keys: RowKeys | undefined): BlockOutput {
    const [normed, residual] = this.feedForwardNorm.addAndCall(times(mixed, this.branchScale), hidden);
    const result = this.feedForward.call(normed, keys);
    const { output, routing } = result instanceof Tensor ? { output: result, routing: undefined } : result;
    const branch = times(this.feedForwardDropout.call(output, keys), this.branchScale);
    return { hidden: addBeforeNorm(residual, branch), routing };
  }
}
