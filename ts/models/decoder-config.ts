import type { AttentionOptions } from '../nn/attention.js';
import type { MixtureOptions } from '../nn/experts.js';
import type { FeedForwardOptions } from '../nn/feed-forward.js';
import type { NormOptions } from '../nn/norm.js';

export interface LayerConfig {
  readonly attention: AttentionOptions;
  readonly feedForward: FeedForwardOptions | MixtureOptions;
}

export type PositionConfig =
  | { readonly kind: 'learned' }
  | {
      readonly kind: 'rotary';
      /** One per pair of a head's elements, with any context scaling applied. */
      readonly inverseFrequencies: readonly number[];
      /** Multiplies the cosines and sines. */
      readonly scale: number;
    };

/** The mathematics of a decoder, whichever family it comes from. */
export interface DecoderConfig {
  readonly vocabularySize: number;
  readonly hiddenSize: number;
  /** The longest document that the model was made for. */
  readonly maxPositions: number;
  readonly positions: PositionConfig;
  readonly norm: NormOptions;
  readonly layers: readonly LayerConfig[];
  /** Whether the head is the token embedding. */
  readonly tied: boolean;
  readonly paddingIndex?: number;
  readonly weightLayout?: 'out-in' | 'in-out';
  readonly embeddingDropout?: number;
  /** On each branch, before it joins the residual stream. */
  readonly residualDropout?: number;
  /** Factors on the embedding, on each branch, and on the logits. */
  readonly multipliers?: { readonly embedding: number; readonly residual: number; readonly logits: number };
  /** The standard deviation of weights that start from scratch. */
  readonly initializerRange: number;
  /** The usual coefficient of the balancing loss. */
  readonly routerAuxLoss?: number;
}
