// Turns the objects of a training run into a manifest, and the tensors that this rank writes.
import { shareResults } from '../distributed/all-or-none.js';
import type { Group } from '../distributed/group.js';
import { native, ShardlineError } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import type { Accumulator } from '../optim/accumulator.js';
import type { Optimizer, ParameterGroup, Schedule } from '../optim/index.js';
import { Tensor } from '../tensor/index.js';
import { buffersOf, type StoredBuffer } from './buffers.js';
import { fingerprintOf, type Holding, holdingOf, piecesOf } from './holdings.js';
import type { Manifest, StoredGroup, StoredParameter } from './manifest.js';
import { firstDifference, toJson } from './plain-data.js';

/** A module, or a sharded model. */
export interface HasParameters {
  /** All of them, each once. */
  parameters(): Parameter[];
}

/** What a record holds. Only the model is required. */
export interface RecordContents<State = unknown> {
  /** Its parameters are stored by their paths. */
  readonly model: HasParameters;
  /** Its groups' options and state. */
  readonly optimizer?: Optimizer;
  /** Its position and definition. */
  readonly schedule?: Schedule;
  /** Its pending gradients and totals. */
  readonly window?: Accumulator;
  /** Plain data, with bigints if you like. The first rank's is stored. */
  readonly state?: State;
}

/** Options of `capture` and `captureAsync`. */
export interface CaptureOptions {
  /** All ranks that hold a part of the model. Each of them makes the same calls. */
  readonly group?: Group;
  /** With 'fingerprint', frozen parameters are not stored, and `restore` checks that it is given the same ones. */
  readonly frozen?: 'store' | 'fingerprint';
}

export type Contents = Omit<Manifest, 'files'>;

const ONE_MODULE = 'put all parameters in one module, and initialize or shard that';

export function parametersByPath(model: HasParameters): Map<string, Parameter> {
  if (typeof model?.parameters !== 'function') {
    throw new ShardlineError('argument', `a record needs a module or a sharded model, but was given ${model}`);
  }
  const byPath = new Map<string, Parameter>();
  for (const parameter of model.parameters()) {
    if (byPath.has(parameter.path)) {
      throw new ShardlineError('argument', `two parameters are at "${parameter.path}"; ${ONE_MODULE}`);
    }
    byPath.set(parameter.path, parameter);
  }
  return byPath;
}

export function checkPlaced(model: HasParameters): void {
  const empty = [...parametersByPath(model).values()].find(({ placed }) => !placed);
  if (empty) throw new ShardlineError('argument', `${empty} has no values; ${ONE_MODULE}`);
}

export function describeGroup({ algorithm, parameters, lr, clip, masterWeights }: ParameterGroup): StoredGroup {
  const settings = toJson({ options: algorithm.options, slots: algorithm.slots, clip, masterWeights }, algorithm.name);
  const paths = parameters.map(({ path }) => path);
  return { algorithm: algorithm.name, parameters: paths, lr, settings: settings as StoredGroup['settings'] };
}

/** All that must be the same on every rank. */
function describeShared({ optimizer, schedule, window }: RecordContents, parameters: readonly Parameter[]): Contents {
  const states = optimizer?.heldStates();
  return {
    optimizer: optimizer?.groups.map(describeGroup),
    schedule: schedule && { position: schedule.position, definition: toJson(schedule.definition, 'the schedule') },
    window: window && {
      weighted: window.weighted,
      lossScale: window.lossScale,
      precision: window.precision,
      microbatches: window.microbatches,
      count: String(window.count),
      weight: window.weight,
    },
    parameters: parameters.map((parameter) => {
      const { path, shape, dtype, trainable } = parameter;
      const held = states?.get(parameter);
      const state = held && { step: held.step, slots: Object.keys(held.slots), master: held.master !== undefined };
      return { path, shape: [...shape], dtype, trainable, pieces: [], state };
    }),
  };
}

function checkBelongs({ optimizer, window }: RecordContents, parameters: readonly Parameter[]): void {
  const [known, leaves] = [new Set(parameters), new Set(parameters.map(({ leaf }) => leaf))];
  const stray = optimizer?.groups.flatMap((group) => group.parameters).find((parameter) => !known.has(parameter));
  if (stray) throw new ShardlineError('argument', `capture: the optimizer has ${stray}, which is not the model's`);
  if ([...(window?.pending()?.sums.keys() ?? [])].every((leaf) => leaves.has(leaf))) return;
  throw new ShardlineError('argument', "capture: the window has a gradient of a parameter that is not the model's");
}

interface Report {
  readonly shared: Contents;
  readonly holdings: readonly (Holding & { readonly hasGradient: boolean })[];
}

function checkAlike(reports: readonly Report[], group: Group | undefined): void {
  for (const [rank, { shared }] of reports.entries()) {
    const found = firstDifference(reports[0]?.shared, shared);
    if (!found) continue;
    const index = /^\.parameters\[(\d+)]/.exec(found.path)?.[1];
    const field = found.path.slice(1) + (index ? ` (${shared.parameters[Number(index)]?.path})` : '');
    const values = `${found.a} on rank ${group?.ranks[0]}, but ${found.b} on rank ${group?.ranks[rank]}`;
    throw new ShardlineError('collective', `capture: ${field} is ${values}; all ranks must be at the same point`);
  }
}

/** Agrees with the other ranks on who writes what. It changes nothing. */
export function planContents(training: RecordContents, { group, frozen = 'store' }: CaptureOptions): Contents {
  const isLeftOut = ({ trainable }: Parameter): boolean => frozen === 'fingerprint' && !trainable;
  let state: unknown;
  training.window?.gatherReplicas();
  const reports = shareResults(group, 'capture: contents', (): Report => {
    if (frozen !== 'store' && frozen !== 'fingerprint') {
      throw new ShardlineError('argument', `capture: frozen is ${frozen}; use 'store' or 'fingerprint'`);
    }
    checkPlaced(training.model);
    const parameters = training.model.parameters();
    checkBelongs(training, parameters);
    const trained = parameters.find((one) => isLeftOut(one) && training.optimizer?.heldStates().has(one));
    if (trained) {
      throw new ShardlineError('argument', `capture: ${trained} was trained before it was frozen; use frozen: 'store'`);
    }
    if (training.state !== undefined) state = toJson(training.state, 'state');
    const pending = training.window?.pending();
    return {
      shared: describeShared(training, parameters),
      holdings: parameters.map((parameter) => ({
        ...holdingOf(parameter, isLeftOut(parameter)),
        hasGradient: pending?.has(parameter) ?? false,
      })),
    };
  });
  checkAlike(reports, group);
  const { parameters: described, ...shared } = (reports[0] as Report).shared;
  const parameters = training.model.parameters().map((parameter, index): StoredParameter => {
    const [stored, byRank] = [described[index] as StoredParameter, reports.flatMap((of) => of.holdings[index] ?? [])];
    if (isLeftOut(parameter)) return { ...stored, fingerprint: fingerprintOf(parameter, byRank) };
    const pieces = piecesOf(parameter, byRank);
    const pending = pieces.filter(([rank]) => byRank[rank]?.hasGradient);
    const dtype = training.window?.precision === 'f64' || parameter.dtype === 'f64' ? 'f64' : 'f32';
    return { ...stored, pieces, gradient: pending.length > 0 ? { dtype, pieces: pending } : undefined };
  });
  return { ...shared, state, parameters };
}

/** Views of what a rank writes, by name. With `copyGradients`, the next backward pass may run while they are read. */
export function tensorsToWrite(
  { model, optimizer, window }: RecordContents,
  contents: Contents,
  rank: number,
  copyGradients: boolean,
): Map<string, Tensor> {
  const [states, pending] = [optimizer?.heldStates(), window?.pending()];
  const tensors = new Map<string, Tensor>();
  const add = (buffer: StoredBuffer | undefined, held: Tensor | undefined, copy = false): void => {
    const [, , length] = buffer?.pieces.find(([file]) => file === rank) ?? [];
    if (!buffer || !held || length === undefined) return;
    const values = held.view(0, [length]);
    tensors.set(buffer.name, copy ? new Tensor(native.cast(values.handle, values.dtype)) : values);
  };
  const parameters = model.parameters();
  const buffers = contents.parameters.map(buffersOf);
  // The copies go last, so that the tensors which the next optimizer step changes are written first.
  for (const [index, parameter] of parameters.entries()) {
    const [stored, state] = [buffers[index], states?.get(parameter)];
    add(stored?.weight, parameter.shard);
    add(stored?.master, state?.master);
    for (const [slot, buffer] of stored?.slots ?? []) add(buffer, state?.slots[slot]);
  }
  for (const [index, parameter] of parameters.entries()) {
    add(buffers[index]?.gradient, pending?.unscaled(parameter), copyGradients);
  }
  return tensors;
}
