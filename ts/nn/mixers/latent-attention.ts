import { checkOptions } from '../../native/index.js';
import type { Tensor } from '../../tensor/index.js';
import { broadcastTo, concat, split, transpose } from '../../tensor/ops/general.js';
import { callLinears } from '../layers/joined.js';
import { Linear, type LinearStyle } from '../layers/linear.js';
import { Norm } from '../layers/norm.js';
import { AttentionMixer, inHeads, SCORE_OPTIONS, type ScoreOptions } from './attention-mixer.js';
import type { Documents } from './mixer.js';
import type { Rotary } from './rotary.js';

/** Options of `LatentAttention`. */
export interface LatentAttentionOptions extends ScoreOptions {
  /** The number of heads. */
  readonly heads: number;
  /** The size of the latent that queries are made from. Without it, they are made from the input. */
  readonly queryRank?: number;
  /** The size of the latent that keys and values are made from. */
  readonly keyValueRank: number;
  /** The part of a query or a key that is not rotated. */
  readonly contentSize: number;
  /** Rotates the other part, which has two elements for each of its frequencies. */
  readonly rotary: Rotary;
  /** Whether neighbours in that part rotate together, rather than its two halves; false by default. */
  readonly interleaved?: boolean;
  /** The size of a head's value. */
  readonly valueSize: number;
  /** Of the latents' norms; 1e-6 by default. */
  readonly eps?: number;
  /** Whether the projections to the latents, and the output, have a bias; false by default. */
  readonly bias?: boolean;
}

const SIZES = ['heads', 'queryRank', 'keyValueRank', 'contentSize', 'valueSize'] as const;
const OPTIONS = [...SIZES, 'rotary', 'interleaved', 'eps', 'bias', ...SCORE_OPTIONS] as const;

/** Each head's even elements, and then its odd ones. Scores do not change if queries and keys are both put so. */
const inHalves = (x: Tensor): Tensor => transpose(x.reshape([x.dim(0) * x.dim(1), x.dim(2) / 2, 2])).reshape(x.shape);

/**
 * Multi-head latent attention, from DeepSeek-V2. Generation keeps each head's keys and values rather than the latent,
 * since folding `keyValueUp` into the queries would round otherwise than training does.
 */
export class LatentAttention extends AttentionMixer<LatentAttentionOptions> {
  /** @internal */
  static override readonly batches: boolean = true;
  /** To each head's query: its content, and then its rotary part. With a `queryRank`, the next three take its place. */
  readonly query: Linear | undefined;
  /** To the queries' latent. */
  readonly queryDown: Linear | undefined;
  /** On that latent. */
  readonly queryNorm: Norm | undefined;
  /** From it to each head's query. */
  readonly queryUp: Linear | undefined;
  /** To the latent of keys and values, and then the one rotary key that all heads share. */
  readonly keyValueDown: Linear;
  /** On that latent. */
  readonly keyValueNorm: Norm;
  /** From it to each head's key content, and then its value. */
  readonly keyValueUp: Linear;
  /** From the heads back to the layer's size. */
  readonly output: Linear;
  readonly #rotarySize: number;

  constructor(size: number, options: LatentAttentionOptions, style: LinearStyle = (bias) => ({ bias })) {
    checkOptions('LatentAttention', options, OPTIONS);
    super(options);
    const { heads, queryRank, keyValueRank, contentSize, valueSize, eps = 1e-6, bias = false } = options;
    this.#rotarySize = 2 * options.rotary.inverseFrequencies.length;
    const queries = heads * (contentSize + this.#rotarySize);
    if (queryRank === undefined) this.query = new Linear(size, queries, style(false));
    else {
      this.queryDown = new Linear(size, queryRank, style(bias));
      this.queryNorm = new Norm(queryRank, { eps });
      this.queryUp = new Linear(queryRank, queries, style(false));
    }
    this.keyValueDown = new Linear(size, keyValueRank + this.#rotarySize, style(bias));
    this.keyValueNorm = new Norm(keyValueRank, { eps });
    this.keyValueUp = new Linear(keyValueRank, heads * (contentSize + valueSize), style(false));
    this.output = new Linear(heads * valueSize, size, style(bias));
  }

  /** Takes and gives [tokens, size]. */
  protected forward(x: Tensor, documents: Documents): Tensor {
    const first = (this.query ?? this.queryDown) as Linear;
    const [forQueries, forKeys] = callLinears([first, this.keyValueDown], x, documents.keys);
    const query = this.#queries(forQueries, documents);
    const [key, value] = this.#keysAndValues(forKeys, documents);
    const [mixed] = this.attend(query, ...this.withEarlier(key, value, documents), documents);
    return this.output.call(mixed, documents.keys);
  }

  #queries(projected: Tensor, documents: Documents): Tensor {
    const { contentSize } = this.options;
    const expanded = this.queryNorm && this.queryUp?.call(this.queryNorm.call(projected), documents.keys);
    const heads = inHeads(expanded ?? projected, contentSize + this.#rotarySize);
    const [content, position] = split(heads, [contentSize, this.#rotarySize], -1);
    return concat([content, this.#rotate(position, documents)], -1);
  }

  #keysAndValues(projected: Tensor, documents: Documents): readonly [key: Tensor, value: Tensor] {
    const { heads, keyValueRank, contentSize, valueSize } = this.options;
    const [latent, position] = split(projected, [keyValueRank, this.#rotarySize], -1);
    const both = inHeads(this.keyValueUp.call(this.keyValueNorm.call(latent), documents.keys), contentSize + valueSize);
    const [content, value] = split(both, [contentSize, valueSize], -1);
    const shared = this.#rotate(inHeads(position, this.#rotarySize), documents);
    return [concat([content, broadcastTo(shared, [shared.dim(0), heads, this.#rotarySize])], -1), value];
  }

  #rotate(x: Tensor, documents: Documents): Tensor {
    return this.options.rotary.rotate(this.options.interleaved ? inHalves(x) : x, documents);
  }
}
