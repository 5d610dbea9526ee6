// The caller's tensors in a record: whole ones, and ones that are sharded like a parameter.
import { ShardlineError } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import { defaultDevice } from '../tensor/device.js';
import { Tensor } from '../tensor/index.js';
import { formatShape, sameShape, sizeOf } from '../tensor/tensor.js';
import { type HeldBuffer, shardedBuffer, wholeBuffer } from './format/buffers.js';
import { type Manifest, TENSOR_NAME } from './format/manifest.js';
import { isPlain } from './format/plain-data.js';
import type { StoredRecord } from './format/stored-record.js';
import { type Copies, type Holding, piecesOf } from './holdings.js';

export interface CallerTensors {
  readonly tensors?: Readonly<Record<string, Tensor>>;
  readonly shardedTensors?: Readonly<Record<string, ReadonlyMap<Parameter, Tensor>>>;
}

type StoredTensors = Pick<Manifest, keyof CallerTensors>;

const refusal = (problem: string): ShardlineError => new ShardlineError('argument', `capture: ${problem}`);

/** Sorted, so that ranks need not have added them in one order. */
function byName<T>(field: keyof CallerTensors, given: Readonly<Record<string, T>>): [string, T][] {
  if (!isPlain(given)) throw refusal(`${field} must be a plain object, with a field for each name`);
  const odd = Object.keys(given).find((name) => !TENSOR_NAME.test(name));
  if (odd !== undefined) throw refusal(`${field} has the name "${odd}", but a name cannot be empty or hold a "/"`);
  return Object.entries(given).sort(([a], [b]) => (a < b ? -1 : 1));
}

/** Throws unless `values` is laid out like this rank's part of the parameter. */
export function checkLikeShard(subject: string, values: unknown, parameter: Parameter): asserts values is Tensor {
  const { shape } = parameter.shard;
  if (values instanceof Tensor && sameShape(values.shape, shape)) return;
  const wanted = `a tensor with the shape of the parameter's shard, which is ${formatShape(shape)}`;
  throw new ShardlineError(
    values instanceof Tensor ? 'shape' : 'argument',
    `${subject} is ${values}, but must be ${wanted}`,
  );
}

/** Checks the tensors, and says what must be the same on every rank. It leaves the pieces empty. */
export function describeTensors(
  { tensors, shardedTensors }: CallerTensors,
  parameters: readonly Parameter[],
): StoredTensors {
  const known = new Set(parameters);
  return {
    tensors:
      tensors &&
      byName('tensors', tensors).map(([name, values]) => {
        if (values instanceof Tensor) return { name, shape: [...values.shape], dtype: values.dtype, pieces: [] };
        throw refusal(`tensors.${name} is not a tensor; a Map from parameters to tensors goes in shardedTensors`);
      }),
    shardedTensors:
      shardedTensors &&
      byName('shardedTensors', shardedTensors).map(([name, held]) => {
        const field = `shardedTensors.${name}`;
        if (!(held instanceof Map)) throw refusal(`${field} must be a Map from parameters to tensors`);
        for (const key of held.keys()) {
          if (!known.has(key)) throw refusal(`${field} has the key ${key}, which is not one of the model's parameters`);
        }
        const parts = parameters.flatMap((parameter) => {
          if (!held.has(parameter)) return [];
          const values: unknown = held.get(parameter);
          checkLikeShard(`capture: ${field} of ${parameter}`, values, parameter);
          return { path: parameter.path, dtype: values.dtype, pieces: [] };
        });
        return { name, parts };
      }),
  };
}

export interface PlacedParameter {
  readonly parameter: Parameter;
  readonly byRank: readonly Holding[];
}

export interface TensorPlan {
  readonly stored: StoredTensors;
  readonly held: readonly HeldBuffer[];
  readonly copies: readonly Copies[];
}

/** Says which of the `ranks` writes what. The first writes the whole tensors. */
export function planTensors(
  given: CallerTensors,
  described: StoredTensors,
  byPath: ReadonlyMap<string, PlacedParameter>,
  ranks: number,
): TensorPlan {
  const held: HeldBuffer[] = [];
  const copies: Copies[] = [];
  const tensors = described.tensors?.map((whole) => {
    const [values, length] = [given.tensors?.[whole.name], sizeOf(whole.shape)];
    const stored: typeof whole = { ...whole, pieces: length > 0 ? [[0, 0, length]] : [] };
    const fix =
      "a whole tensor must be the same on all ranks. Reduce or gather it, or put a parameter's shards in shardedTensors";
    held.push({ buffer: wholeBuffer(stored), values });
    copies.push({ what: `tensors.${whole.name}`, fix, values, ranges: Array(ranks).fill({ start: 0, length }) });
    return stored;
  });
  const shardedTensors = described.shardedTensors?.map(({ name, parts }) => ({
    name,
    parts: parts.map((part) => {
      const { parameter, byRank } = byPath.get(part.path) as PlacedParameter;
      const values = given.shardedTensors?.[name]?.get(parameter);
      const stored = { ...part, pieces: piecesOf(parameter, byRank) };
      const fix = 'they hold the same part of the parameter, so they must have the same values for it';
      held.push({ buffer: shardedBuffer(name, stored), values });
      copies.push({ what: `shardedTensors.${name} of ${parameter}`, fix, values, ranges: byRank });
      return stored;
    }),
  }));
  return { stored: { tensors, shardedTensors }, held, copies };
}

/** All whole tensors, and this rank's part of the sharded ones. */
export function readTensors(record: StoredRecord, byPath: ReadonlyMap<string, Parameter>): Required<CallerTensors> {
  const { tensors = [], shardedTensors = [] } = record.manifest;
  const wholes = tensors.map((whole) => {
    const range = { start: 0, length: sizeOf(whole.shape), device: defaultDevice() };
    return [whole.name, record.readRange(wholeBuffer(whole), range).view(0, whole.shape)] as const;
  });
  const sharded = shardedTensors.map(({ name, parts }) => {
    const shards = parts.map((part) => {
      const parameter = byPath.get(part.path) as Parameter;
      return [parameter, record.readShard(shardedBuffer(name, part), parameter)] as const;
    });
    return [name, new Map(shards)] as const;
  });
  return { tensors: Object.fromEntries(wholes), shardedTensors: Object.fromEntries(sharded) };
}
