import { checkOptions, ShardlineError } from '../../native/index.js';
import type { Tensor } from '../../tensor/index.js';
import { splitColumns } from '../../tensor/ops/layers/columns.js';
import { rotary } from '../../tensor/ops/layers.js';
import type { RowKeys } from '../layers/dropout.js';
import { callJoined, callLinears, widthsOf } from '../layers/joined.js';
import { Linear, type LinearStyle } from '../layers/linear.js';
import { AttentionMixer, inHeads, SCORE_OPTIONS, type ScoreOptions } from './attention-mixer.js';
import type { Documents } from './mixer.js';
import { Rotary } from './rotary.js';

/** Options of `Attention`. */
export interface AttentionOptions extends ScoreOptions {
  /** The number of query heads. */
  readonly heads: number;
  /** Fewer than `heads`, which is the default, makes groups of query heads share one. */
  readonly keyValueHeads?: number;
  /** By default the layer's size over `heads`. */
  readonly headSize?: number;
  /** Rotates queries and keys. */
  readonly rotary?: Rotary;
  /** Whether queries, keys and values have a bias; false by default. */
  readonly inputBias?: boolean;
  /** Whether the output has one; false by default. */
  readonly outputBias?: boolean;
}

const OPTIONS = ['heads', 'keyValueHeads', 'headSize', 'rotary', 'inputBias', 'outputBias', ...SCORE_OPTIONS] as const;

/** What `rowsOf` gives serves as documents too. */
const ROW_FIELDS = ['tokens', 'targets', 'targetCounts'] as const;
type DocumentsOrRows = Documents & Partial<Record<(typeof ROW_FIELDS)[number], unknown>>;
const FIELDS = [
  'boundaries',
  'angles',
  'keys',
  'positions',
  'state',
  'shared',
  'tables',
  'whole',
  'divided',
  'tiles',
  ...ROW_FIELDS,
] as const;

type Heads = readonly [query: Tensor, key: Tensor, value: Tensor];

/** Grouped-query self-attention over packed documents, causal by default. */
export class Attention extends AttentionMixer<
  AttentionOptions & { readonly keyValueHeads: number; readonly headSize: number }
> {
  /** @internal */
  static override readonly batches: boolean = true;
  /** The queries' projection. */
  readonly query: Linear;
  /** The keys' projection. */
  readonly key: Linear;
  /** The values' projection. */
  readonly value: Linear;
  /** From the heads back to the layer's size. */
  readonly output: Linear;

  constructor(size: number, options: AttentionOptions, style: LinearStyle = (bias) => ({ bias })) {
    checkOptions('Attention', options, OPTIONS);
    const { heads, keyValueHeads = heads, headSize = size / heads, inputBias = false, outputBias = false } = options;
    if (!Number.isInteger(headSize)) {
      throw new ShardlineError('shape', `attention of size ${size} cannot have ${heads} equal heads; give a headSize`);
    }
    super({ ...options, keyValueHeads, headSize });
    this.query = new Linear(size, heads * headSize, style(inputBias));
    this.key = new Linear(size, keyValueHeads * headSize, style(inputBias));
    this.value = new Linear(size, keyValueHeads * headSize, style(inputBias));
    this.output = new Linear(heads * headSize, size, style(outputBias));
  }

  /** Queries, keys and values before any rotation, as [tokens, heads, headSize]. A subclass may go on from these. */
  protected project(x: Tensor, keys?: RowKeys): readonly [query: Tensor, key: Tensor, value: Tensor] {
    return this.#inHeads(callLinears([this.query, this.key, this.value], x, keys));
  }

  /** Takes and gives [tokens, size]. */
  protected forward(x: Tensor, documents: Documents): Tensor {
    checkOptions("Attention's call", documents as DocumentsOrRows, FIELDS);
    const [query, key, value] = this.#rotatedInOnePass(x, documents) ?? this.#rotated(x, documents);
    const [mixed] = this.attend(query, ...this.withEarlier(key, value, documents), documents);
    return this.output.call(mixed, documents.keys);
  }

  #rotated(x: Tensor, documents: Documents): Heads {
    const { angles, keys } = documents;
    const rotated = (heads: Tensor): Tensor =>
      this.options.rotary?.rotate(heads, documents) ?? (angles ? rotary(heads, angles) : heads);
    const [query, key, value] = this.project(x, keys);
    return [rotated(query), rotated(key), value];
  }

  /** The pass that parts a joined product can rotate too, unless a subclass has something of its own in between. */
  #rotatedInOnePass(x: Tensor, documents: Documents): Heads | undefined {
    const { rotary: table, headSize } = this.options;
    if (this.project !== Attention.prototype.project || (table && table.rotate !== Rotary.prototype.rotate)) return;
    const angles = table ? table.anglesIn(documents) : documents.angles;
    if (angles?.shape[1] !== headSize || angles.needsGradient) return;
    const layers = [this.query, this.key, this.value];
    using joined = callJoined(layers, x, documents.keys);
    return joined && this.#inHeads(splitColumns(joined, widthsOf(layers), { angles, parts: 2 }));
  }

  #inHeads(parts: readonly Tensor[]): Heads {
    return parts.map((part) => inHeads(part, this.options.headSize)) as [Tensor, Tensor, Tensor];
  }
}
