// The two tables that have a row for each token, the embedding and the head, which may be one weight.
import { native } from '../../native/index.js';
import { TrainedRows } from '../../nn/adapters/trained-rows.js';
import type { Embedding } from '../../nn/layers/embedding.js';
import { type Initializer, type InitialRange, Parameter } from '../../nn/parameter.js';
import { cutIntoRuns } from '../../nn/runs.js';
import { scope, type Tensor, tensor } from '../../tensor/index.js';
import { cast, clone, concat, slice, to, zeros } from '../../tensor/ops/general.js';
import { type Shape, sizeOf } from '../../tensor/tensor.js';
import type { Head } from '../head.js';
import type { PretrainedDecoder } from '../pretrained.js';
import { isRewardModel } from '../score-head.js';
import { meanOfRows, meanOfTrained, type TableValues } from './untrained-rows.js';

export type Table = Embedding | Head;

/** A reward model's head is none. */
export const tablesOf = (decoder: PretrainedDecoder): readonly [Embedding, ...Head[]] =>
  isRewardModel(decoder) ? [decoder.input.tokens] : [decoder.input.tokens, decoder.head];

const weightsOf = (decoder: PretrainedDecoder): Parameter[] => [...new Set(tablesOf(decoder).map((one) => one.weight))];

/** A parameter's first values as they are now, whatever becomes of it. */
const valuesOf = ({ shape, initializer, path }: Parameter): TableValues => ({ shape, initializer, path });

export const readWhole = ({ initializer, shape, path }: TableValues): Tensor =>
  cast(initializer({ start: 0, length: sizeOf(shape), dtype: 'f32', device: 'cpu', seed: 0, path }), 'f32').reshape(
    shape,
  );

/** An initializer from a function that makes all of a small parameter on the CPU. */
const fromWhole =
  (make: () => Tensor): Initializer =>
  ({ start, length, device }) =>
    to(make().view(start, [length]), device);

/** The stored rows, and then zeros. */
function padded({ initializer, shape }: TableValues, range: InitialRange): Tensor {
  const values = zeros([range.length], range);
  const length = Math.min(range.length, sizeOf(shape) - range.start);
  if (length > 0) {
    const stored = to(initializer({ ...range, length }), range.device);
    native.copyInto(values.view(0, [length]).handle, stored.handle);
  }
  return values;
}

/** Which rows start anew. */
export interface FreshRows {
  /** The rows that tokens have had so far, by default all. Their mean is taken, without the untrained ones. */
  readonly inUse?: number;
  /** Besides all that are appended. One that is in use starts anew only if it was never trained. */
  readonly ids?: readonly number[];
}

/** The table is surveyed only if, and when, a range with such a row is asked for. */
function startingAtMean(
  before: TableValues,
  { inUse = Infinity, ids }: FreshRows,
  meanOf = meanOfTrained,
): Initializer {
  const [rows = 0, width = 1] = before.shape;
  const [named, known] = [new Set(ids), Math.min(inUse, rows)];
  let survey: ReturnType<typeof meanOfTrained> | undefined;
  return (range) => {
    const values = padded(before, range);
    for (const { index: id, inRun, inRange, length } of cutIntoRuns(range, width)) {
      if (id < rows && !named.has(id)) continue;
      survey ??= meanOf(before, known);
      const { mean, untrained } = survey;
      if (id < known && !untrained.has(id)) continue;
      scope(() => {
        const part = tensor(mean.subarray(inRun, inRun + length), { device: range.device });
        native.copyInto(values.view(inRange, [length]).handle, part.handle);
      });
    }
    return values;
  };
}

/** An adapter saves no rows of a side table, so they start as transformers would make them. */
const meanOfAll: typeof meanOfTrained = (table, count) => ({ mean: meanOfRows(table, count), untrained: new Set() });

/** New tokens' part of an adapter's matrix is zero, so it adds nothing to their rows. */
function resizeMatrix(matrix: Parameter | undefined, dim: number, size: number): void {
  if (!matrix) return;
  const before = valuesOf(matrix);
  const withSize = (length: number): Shape => before.shape.with(dim, length);
  const make = (): Tensor =>
    slice(concat([readWhole(before), zeros(withSize(size), { device: 'cpu' })], dim), dim, 0, size);
  matrix.resize(withSize(size), fromWhole(make));
}

/** Gives the tables `size` rows. The fresh ones start at the mean, or at random like the rest in a model from scratch. */
export function resizeTables(decoder: PretrainedDecoder, size: number, fresh: FreshRows = {}): void {
  const { config, names, input, head, fromScratch } = decoder;
  const parts = new Map(names.parts);
  const resize = (weight: Parameter, initializer: Initializer): void => {
    const shape = weight.shape.with(0, size);
    weight.resize(shape, fromScratch ? weight.initializer : initializer);
    parts.set(weight, parts.get(weight)?.map((part) => ({ ...part, shape })) ?? []);
  };
  for (const weight of weightsOf(decoder)) resize(weight, startingAtMean(valuesOf(weight), fresh));
  for (const { weight } of input.sideTables)
    if (size > (weight.shape[0] ?? 0)) resize(weight, startingAtMean(valuesOf(weight), {}, meanOfAll));
  if (size === config.vocabularySize) return;
  resizeMatrix(input.tokens.lora?.a, 1, size);
  resizeMatrix(head.lora?.b, 0, size);
  Object.assign(decoder, { config: { ...config, vocabularySize: size }, names: { ...names, parts } });
}

/** Gives the head a weight of its own, which starts as the embedding's. */
export function untieHead(decoder: PretrainedDecoder): void {
  const { config, names, head } = decoder;
  const tied = head.weight;
  const { shape, dtype, initializer, path, trainable } = tied;
  const weight = new Parameter(shape, (range) => initializer({ ...range, path }), { dtype, trainable });
  if (tied.placed) {
    // What a rank has of the one is what it needs of the other.
    weight.place(tied.placement);
    weight.replaceShard(clone(tied.shard));
  }
  const parts = new Map(names.parts)
    .set(tied, [{ name: names.tables.embedding, shape, start: 0 }])
    .set(weight, [{ name: names.tables.head, shape, start: 0 }]);
  Object.assign(head, { weight });
  Object.assign(decoder, { config: { ...config, tied: false }, names: { ...names, parts } });
}

/** What gives some of a matrix's rows, end to end in f32: its present values, or without any, those of `initializer`. */
function rowsOf(matrix: Parameter, ids: readonly number[], initializer = matrix.initializer): () => Tensor {
  const [{ path, placed }, [, length = 0]] = [matrix, matrix.shape];
  const rowOf = (start: number): Tensor =>
    placed
      ? to(matrix.shard.view(start, [length]), 'cpu')
      : initializer({ start, length, dtype: 'f32', device: 'cpu', seed: 0, path });
  const read = (): Tensor => concat(ids.map((id) => cast(rowOf(id * length), 'f32')));
  if (!placed) return read;
  const values = scope(() => read().read());
  return () => tensor(values, { device: 'cpu' });
}

/** A table's trained rows, with those of `ids` added. */
function withRows({ weight, trainedRows: before }: Table, ids: readonly number[], atMean: boolean) {
  const known = new Set(before?.ids);
  const more = [...new Set(ids)].filter((id) => !known.has(id));
  if (more.length === 0 || weight.trainable) return before;
  const added = rowsOf(weight, more, atMean ? startingAtMean(valuesOf(weight), { ids: more }) : undefined);
  const parts = before ? [rowsOf(before, [...before.ids.keys()]), added] : [added];
  const make = (): Tensor => concat(parts.map((read) => read()));
  return new TrainedRows([...known, ...more], weight.shape[1] ?? 0, fromWhole(make));
}

/** The tokens whose rows are trained in each table, while the rest of it is frozen. */
export interface RowIds {
  readonly embedding: readonly number[];
  readonly head: readonly number[];
}

export const trainedRowIds = ({ input, head }: PretrainedDecoder): RowIds => ({
  embedding: input.tokens.trainedRows?.ids ?? [],
  head: head.trainedRows?.ids ?? [],
});

/**
 * Trains these rows too, in the tables that are frozen. Tied tables share theirs. They start as they are, or `atMean`
 * like new ones if they were never trained.
 */
export function trainRows(decoder: PretrainedDecoder, ids: RowIds, atMean = false): void {
  const [embedding, head] = tablesOf(decoder);
  const shares = decoder.config.tied && embedding.trainedRows === head?.trainedRows;
  const before = [embedding.trainedRows, head?.trainedRows];
  embedding.trainedRows = withRows(embedding, shares ? [...ids.embedding, ...ids.head] : ids.embedding, atMean);
  if (head) head.trainedRows = shares ? embedding.trainedRows : withRows(head, ids.head, atMean);
  for (const rows of before) if (rows !== embedding.trainedRows && rows !== head?.trainedRows) rows?.dispose();
}
