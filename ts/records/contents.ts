// What a caller hands to `capture`.
import type { Group } from '../distributed/job/group.js';
import { ShardlineError } from '../native/index.js';
import type { Parameter } from '../nn/parameter.js';
import type { Accumulator } from '../optim/accumulator.js';
import type { Optimizer, ParameterGroup, Schedule } from '../optim/index.js';
import type { Tensor } from '../tensor/index.js';
import type { StoredGroup } from './format/manifest.js';
import { toJson } from './format/plain-data.js';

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
  /** Plain data, with bigints if you like. Each rank keeps its own, unless only the first rank gives one. */
  readonly state?: State;
  /** Whole tensors of your own, by name. They must be the same on every rank. */
  readonly tensors?: Readonly<Record<string, Tensor>>;
  /** By name, a tensor for each of some parameters that is laid out like its `shard`. They load on any layout. */
  readonly shardedTensors?: Readonly<Record<string, ReadonlyMap<Parameter, Tensor>>>;
}

/** Options of `capture` and `captureAsync`. */
export interface CaptureOptions {
  /** All ranks that hold a part of the model. Each of them makes the same calls. */
  readonly group?: Group;
  /** With 'fingerprint', frozen parameters are not stored, and `restore` checks that it is given the same ones. */
  readonly frozen?: 'store' | 'fingerprint';
}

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
  const { name, options, slots, blocks } = algorithm;
  const settings = toJson({ options, slots, blocks, clip, masterWeights }, name);
  const paths = parameters.map(({ path }) => path);
  return { algorithm: name, parameters: paths, lr, settings: settings as StoredGroup['settings'] };
}
