import { allOrNone } from '../distributed/job/all-or-none.js';
import type { Group } from '../distributed/job/group.js';
import { checkOptions, ShardlineError } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import { Accumulator } from '../optim/accumulator.js';
import { Optimizer, type ParameterState, Schedule } from '../optim/index.js';
import { layoutOf } from '../optim/slot-layout.js';
import { Gradients, scope, type Tensor } from '../tensor/index.js';
import { loadState } from './caller-state.js';
import { readTensors } from './caller-tensors.js';
import {
  checkFrozenBase,
  checkOptimizer,
  checkSameRecord,
  checkSchedule,
  type Pair,
  pairParameters,
} from './compare.js';
import { checkPlaced, type HasParameters, parametersByPath } from './contents.js';
import { buffersOf, type StoredBuffer } from './format/buffers.js';
import type { Manifest } from './format/manifest.js';
import { StoredRecord } from './format/stored-record.js';
import { canKeepUnreduced, readPending } from './pending.js';

/** The callbacks run in the order in which they are listed. Leave one out to skip that part of the record. */
export interface RestoreOptions<Model, State, O, S> {
  /** All ranks that hold a part of the model. Their number and layout need not be those of the capture. */
  readonly group?: Group;
  /** Makes this rank's state from all that were saved, if they differ and the number of ranks has changed. */
  readonly mergeStates?: (byRank: unknown[]) => unknown;
  /** Checks the caller's state and gives it its type. */
  readonly state?: (stored: unknown) => State;
  /** Builds the model, and shards or initializes it. Its values and storage types are then replaced. */
  readonly model: (state: State) => Model | Promise<Model>;
  /** Its groups get their state, and their learning rates, from the record. */
  readonly optimizer?: (model: Model, state: State) => O;
  /** It gets its position from the record. */
  readonly schedule?: (state: State) => S;
  /** False leaves the pending gradients unread. */
  readonly window?: boolean;
  /** False leaves your own tensors unread, whole and sharded. */
  readonly tensors?: boolean;
  /** What may differ from the record: the optimizer's options, clipping and rates, the schedule, the frozen base. */
  readonly acceptChanged?: readonly ('optimizer' | 'schedule' | 'base')[];
}

/** What the callbacks of `restore` made, in the record's state. The caller disposes of them. */
export interface Restored<Model, State, O, S> {
  /** With the record's values. */
  readonly model: Model;
  /** The caller's own. */
  readonly state: State;
  /** Undefined without its callback. */
  readonly optimizer: O;
  /** Undefined without its callback. */
  readonly schedule: S;
  /** As it was at the capture, over all of the model's parameters. */
  readonly window: Accumulator | undefined;
  /** Your own whole tensors, on the default device. */
  readonly tensors: Record<string, Tensor>;
  /** Your own sharded tensors. Each is laid out like its parameter's `shard` now, and on the same device. */
  readonly shardedTensors: Record<string, Map<Parameter, Tensor>>;
}

interface Shards {
  readonly weights: Map<Parameter, Tensor>;
  readonly gradients: Map<Parameter, ReturnType<typeof readPending>>;
  readonly states: Map<Parameter, ParameterState>;
}

interface Wanted {
  readonly states: boolean;
  readonly gradients: boolean;
  /** The file whose unreduced gradients stay this rank's own, if all ranks can keep theirs. */
  readonly ownFile?: number;
}

/** Reads into new tensors, so that a damaged record changes nothing. */
function readShards(record: StoredRecord, pairs: readonly Pair[], wanted: Wanted): Shards {
  const shards: Shards = { weights: new Map(), gradients: new Map(), states: new Map() };
  for (const [parameter, stored] of pairs) {
    if (stored.fingerprint !== undefined) continue;
    const buffers = buffersOf(stored);
    const { weight, master, slots: named } = buffers;
    shards.weights.set(parameter, record.readShard(weight, parameter));
    if (wanted.gradients) shards.gradients.set(parameter, readPending(record, buffers, parameter, wanted.ownFile));
    if (!wanted.states || !stored.state) continue;
    const readSlot = (slot: string, buffer: StoredBuffer): Tensor => {
      const { held, capacity } = layoutOf(parameter, stored.state?.blocks, slot);
      return record.readRange(buffer, { ...held, device: parameter.shard.device }, capacity);
    };
    shards.states.set(parameter, {
      step: stored.state.step,
      slots: Object.fromEntries([...named].map(([slot, buffer]) => [slot, readSlot(slot, buffer)])),
      master: master && record.readShard(master, parameter),
    });
  }
  return shards;
}

/** Puts the weights in place, and the old ones back if `body` throws. */
function withWeights<T>(weights: Shards['weights'], body: () => T): T {
  const before = new Map([...weights.keys()].map((parameter) => [parameter, parameter.shard.detach()]));
  for (const [parameter, shard] of weights) parameter.replaceShard(shard);
  try {
    return body();
  } catch (error) {
    for (const [parameter, shard] of before) parameter.replaceShard(shard);
    throw error;
  }
}

function reopenWindow(
  { window }: Manifest,
  model: HasParameters,
  pending: Shards['gradients'],
): Accumulator | undefined {
  if (!window) return undefined;
  const { microbatches, count, weight, ...options } = window;
  const sums = new Gradients({ precision: options.precision });
  for (const [parameter, { shard, whole }] of pending) {
    sums.set(parameter, shard);
    if (whole) sums.unreduced.add(parameter.wholeLeaf, whole);
  }
  return new Accumulator(model.parameters(), options).reopen(sums, { microbatches, count: BigInt(count), weight });
}

function made<T>(what: 'optimizer' | 'schedule', type: abstract new (...args: never[]) => T, value: unknown): T {
  if (value instanceof type) return value;
  throw new ShardlineError('argument', `restore: the ${what} callback must return its ${type.name}, not ${value}`);
}

const CHANGEABLE: readonly unknown[] = ['optimizer', 'schedule', 'base'];

function checkRestoreOptions<Model, State, O, S>(options: RestoreOptions<Model, State, O, S>): void {
  checkOptions('restore', options, [
    'group',
    'mergeStates',
    'state',
    'model',
    'optimizer',
    'schedule',
    'window',
    'tensors',
    'acceptChanged',
  ]);
  if (typeof options?.model !== 'function') {
    throw new ShardlineError('argument', 'restore: options.model must be a function that builds the model');
  }
  const { acceptChanged = [] } = options;
  if (Array.isArray(acceptChanged) && acceptChanged.every((part) => CHANGEABLE.includes(part))) return;
  const given = JSON.stringify(acceptChanged);
  throw new ShardlineError(
    'argument',
    `restore: acceptChanged is ${given}, but must list some of ${CHANGEABLE.join(', ')}`,
  );
}

/** Runs an asynchronous callback; if it fails on any rank, this throws on all. */
async function awaitOnAll<T>(group: Group | undefined, label: string, body: () => T | Promise<T>): Promise<T> {
  const [outcome] = await Promise.allSettled([Promise.resolve().then(body)]);
  return allOrNone(group, label, () => {
    if (outcome.status === 'rejected') throw outcome.reason;
    return outcome.value;
  });
}

/**
 * Loads a record onto any ranks, each of which reads only its own ranges. It never steps or runs a backward pass. If
 * the record is damaged or does not fit, it throws on all ranks and the model keeps its values.
 */
export async function restore<
  Model extends HasParameters,
  State = unknown,
  O extends Optimizer | undefined = undefined,
  S extends Schedule | undefined = undefined,
>(folder: string, options: RestoreOptions<Model, State, O, S>): Promise<Restored<Model, State, O, S>> {
  const group = options?.group;
  using record = allOrNone(group, 'restore: manifest', () => {
    checkRestoreOptions(options);
    return new StoredRecord(folder);
  });
  checkSameRecord(record, group);
  const [{ manifest }, { acceptChanged = [] }] = [record, options];
  const wanted = {
    states: options.optimizer !== undefined,
    gradients: options.window !== false && manifest.window !== undefined,
  };
  const [state, model] = await awaitOnAll(group, 'restore: model', async () => {
    const lacking = (['optimizer', 'schedule'] as const).find((part) => options[part] && !manifest[part]);
    if (lacking) throw new ShardlineError('input', `${folder} holds no ${lacking}; restore it without that callback`);
    const stored = loadState(manifest, group, options.mergeStates);
    const typed = options.state ? options.state(stored) : (stored as State);
    return [typed, await options.model(typed)] as const;
  });
  const goesOn = wanted.states || wanted.gradients;
  const pairs = allOrNone(group, 'restore: parameters', () => {
    checkPlaced(model);
    return pairParameters(model, manifest, goesOn);
  });
  if (!acceptChanged.includes('base')) checkFrozenBase(pairs, group);
  const keepsOwnSettings = acceptChanged.includes('optimizer');
  const ownFile = wanted.gradients && canKeepUnreduced(record, model, pairs, group) ? group?.rank : undefined;

  const parts = scope(() => {
    const shards = allOrNone(group, 'restore: tensors', () => readShards(record, pairs, { ...wanted, ownFile }));
    const own = allOrNone(group, "restore: the caller's tensors", () =>
      options.tensors === false ? { tensors: {}, shardedTensors: {} } : readTensors(record, parametersByPath(model)),
    );
    return withWeights(shards.weights, () => {
      const checked = allOrNone(group, 'restore: optimizer', () => {
        const optimizer = options.optimizer && made('optimizer', Optimizer, options.optimizer(model, state));
        if (optimizer) checkOptimizer(optimizer, manifest, keepsOwnSettings);
        const schedule = options.schedule && made('schedule', Schedule, options.schedule(state));
        if (schedule && !acceptChanged.includes('schedule')) checkSchedule(schedule, manifest);
        const window = wanted.gradients ? reopenWindow(manifest, model, shards.gradients) : undefined;
        return { optimizer, schedule, window };
      });
      const { optimizer, schedule } = checked;
      optimizer?.adoptStates(shards.states);
      for (const [index, own] of keepsOwnSettings ? [] : (optimizer?.groups.entries() ?? [])) {
        own.lr = manifest.optimizer?.[index]?.lr ?? own.lr;
      }
      if (schedule) schedule.position = manifest.schedule?.position ?? 0;
      return { ...checked, ...own };
    });
  });
  return { model, state, ...parts } as Restored<Model, State, O, S>;
}
