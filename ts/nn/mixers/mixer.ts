/*
 * Note: a pass may hold only the last rows of a document
 * In generation its earlier rows came in earlier passes, and in training they may be those of another document that starts
 * alike. Either way `documents.whole` says in which row of the keys each of its tokens lies, so attention needs no
 * more. A class says by `batches` that it is ready for this. Any other sees whole documents in training, and one document
 * with its `state` in generation.
 */
import { ShardlineError } from '../../native/index.js';
import { scope, Tensor } from '../../tensor/index.js';
import { concat, indexSelect, slice } from '../../tensor/ops/general.js';
import type { RowKeys } from '../layers/dropout.js';
import { type AnyModule, Module } from '../module.js';
import type { DividedDocuments } from './divided.js';
import type { GenerationState } from './generation-state.js';
import type { KeyCache } from './key-cache.js';
import type { Rotary } from './rotary.js';

/** How the rows of a packed microbatch form documents, and what else a pass has for its blocks. */
export interface Documents {
  /** Where each document starts, and then the number of rows. */
  readonly boundaries: readonly number[];
  /** From `ops.rotaryAngles`, for an `Attention` that has no `rotary` of its own. */
  readonly angles?: Tensor;
  /** Needed only for dropout in training. */
  readonly keys?: RowKeys;
  /** i32 [rows]: each row's place in its document. A decoder gives them. */
  readonly positions?: Tensor;
  /** Only in generation: the rows then go on with one document, of whose earlier rows a mixer keeps here what it needs. */
  readonly state?: GenerationState;
  /** What a decoder's embedding and earlier blocks have handed on. */
  readonly shared?: Readonly<Record<string, Tensor>>;
  /** @internal The angles at `positions`, worked out once for all mixers that share a table. */
  readonly tables?: readonly { readonly rotary: Rotary; readonly angles: Tensor }[];
  /** @internal */
  readonly whole?: WholeDocuments;
  /** @internal If ranks divide the tokens. */
  readonly divided?: DividedDocuments;
  /** @internal For a long example: how many tiles this block's feed-forward part runs in, and whether it has a router. */
  readonly tiles?: { readonly count: number; readonly routes: boolean };
}

/** @internal The documents of which a pass has the last rows. */
export interface WholeDocuments {
  /** Where each starts, and then the number of their tokens. */
  readonly boundaries: readonly number[];
  /** i32 [tokens]: each token's row in the cache, or without one in the pass. */
  readonly rows: Tensor;
  /** i32 [the pass's rows]: each one's row in the cache, or without one its token. */
  readonly places: Tensor;
  readonly cache?: KeyCache;
  /** With a cache, one for each document. */
  readonly states?: readonly GenerationState[];
}

const SEES_DOCUMENTS = ['call', 'forward', 'attend', 'withEarlier'];

/** @internal Whether a block's or a mixer's class says `batches`. One that overrides what sees the documents must say so anew. */
export function batches(module: AnyModule): boolean {
  for (let part: object | null = module; part; part = Object.getPrototypeOf(part)) {
    const { constructor: owner } = part;
    if (part === owner.prototype && Object.hasOwn(owner, 'batches')) return Reflect.get(owner, 'batches') === true;
    for (const name of SEES_DOCUMENTS) if (Object.hasOwn(part, name)) return false;
  }
  return false;
}

/**
 * The part of a block in which rows see other rows of their document, and of no other. It takes and gives [tokens, size],
 * unless its block wants more of it.
 */
export abstract class Mixer<Result = Tensor> extends Module<[x: Tensor, documents: Documents], Result> {
  /**
   * A subclass sets this if its rows meet only in `attend` and in mixers that it holds, and it reads neither `boundaries`
   * nor `state`. Then one call serves all sequences in generation, a prompt is computed once in training, and ranks can
   * divide the tokens.
   */
  static readonly batches: boolean = false;

  /** @internal Whether a row sees no later one. */
  get isCausal(): boolean {
    return true;
  }

  /** @internal */
  override call(x: Tensor, documents: Documents): Result {
    if (!documents?.whole?.states || batches(this)) return super.call(x, documents);
    return scope(() => {
      const alone = eachAlone(documents, x.dim(0));
      const results = alone.map(([rowsOf, own]) => super.call(rowsOf(x), own));
      if (results.every((result) => result instanceof Tensor)) return concat(results as Tensor[]) as Result;
      const fix = "set `static batches = true` on its class too, or take that from its block's";
      throw new ShardlineError('model', `${this.path} gives more than a tensor, in a block that batches; ${fix}`);
    });
  }
}

/** Each document of a pass in generation as if there were no other, with what takes its rows from a tensor. */
function eachAlone(documents: Documents, rows: number): [(x: Tensor) => Tensor, Documents][] {
  const { boundaries, positions, tables, shared = {}, whole } = documents;
  if (!whole?.states?.length) return [[(x) => x, { ...documents, whole: undefined }]];
  return whole.states.map((state, document) => {
    const [start = 0, end = 0] = boundaries.slice(document, document + 2);
    const rowsOf = (x: Tensor): Tensor => (x.shape[0] === rows ? slice(x, 0, start, end) : x);
    const own = {
      boundaries: [0, end - start],
      state,
      positions: positions && rowsOf(positions),
      tables: tables?.map(({ rotary, angles }) => ({ rotary, angles: rowsOf(angles) })),
      shared: Object.fromEntries(Object.entries(shared).map(([name, x]) => [name, rowsOf(x)])),
    };
    return [rowsOf, own];
  });
}

/** @internal In generation, a mixer's state of a fixed size for each document, which its op updates in place. `start` makes one. */
export function statesOf(mixer: Mixer, { state, whole }: Documents, start: () => Tensor): Tensor[] | undefined {
  return (state ? [state] : whole?.states)?.map((all) => {
    const own = all.of(mixer);
    if (!own.has('state')) own.set('state', start());
    return own.get('state') as Tensor;
  });
}

/** In training, gives a recurrence the rows that documents share once for each of them, and keeps the pass's own results. */
export function overWholeDocuments<const Inputs extends readonly Tensor[]>(
  documents: Documents,
  inputs: Inputs,
  run: (inputs: Inputs, documents: Documents) => Tensor,
): Tensor {
  const { whole } = documents;
  if (!whole || whole.cache) return run(inputs, documents);
  const repeated = inputs.map((x) => indexSelect(x, 0, whole.rows)) as readonly Tensor[] as Inputs;
  return indexSelect(run(repeated, { boundaries: whole.boundaries }), 0, whole.places);
}

/** Each row's place in its document. The rows are the last ones of the documents that `whole` bounds. */
export function positionsOf(boundaries: readonly number[], rows: number, whole = boundaries): Int32Array {
  const positions = new Int32Array(rows);
  for (const [document, start] of boundaries.slice(0, -1).entries()) {
    const end = boundaries[document + 1] ?? start;
    const first = (whole[document + 1] ?? 0) - (whole[document] ?? 0) - (end - start);
    for (let row = start; row < Math.min(end, rows); row++) positions[row] = first + row - start;
  }
  return positions;
}
