// Adds adapters to a decoder, quantizes its base, and merges both away again.

import { abandonOnError } from '../../distributed/job/failure.js';
import type { Group } from '../../distributed/job/group.js';
import { unshard } from '../../distributed/sharding/unshard.js';
import { checkOptions, ShardlineError } from '../../native/index.js';
import { LORA_OPTION_NAMES, type LoraOptions } from '../../nn/adapters/lora.js';
import { hasCodes, Nf4Weight } from '../../nn/adapters/quantized.js';
import { Projection } from '../../nn/layers/linear.js';
import { assignPaths, INTERCEPTOR } from '../../nn/module.js';
import type { Parameter } from '../../nn/parameter.js';
import type { DType, Tensor } from '../../tensor/index.js';
import { cast } from '../../tensor/ops/general.js';
import { torchDType } from '../load.js';
import type { PretrainedDecoder } from '../pretrained.js';
import { isRewardModel } from '../score-head.js';
import { trainRows } from '../vocabulary/tables.js';
import { MOST_ROUNDING_LOSS, mergingLoss } from '../weights/rounding.js';
import {
  type AnyTarget,
  allTargetsOf,
  baseParameters,
  endsIn,
  liesIn,
  ownerOf,
  type Target,
  targetsOf,
} from './names.js';
import { addTableLora, mergeTables, partTables, tableLayers } from './tables.js';

/** Options of `addAdapter`. */
export interface AdapterOptions extends LoraOptions {
  /** Endings of transformers' names, such as `q_proj`, `mlp.down_proj` or `lm_head`. Default: all linear layers of the blocks. */
  readonly targets?: readonly string[];
  /** Modules to train in full beside the adapters, such as `lm_head` or `norm`. */
  readonly trainModules?: readonly string[];
}

/** What experts' matrices are called where each expert is stored by itself. */
const UNSTACKED_NAMES: Readonly<Record<string, readonly (readonly string[])[]>> = {
  gate_up_proj: [['gate_proj', 'up_proj'], ['w1', 'w3'], ['input_linear']],
  down_proj: [['w2'], ['output_linear']],
};

const lastPart = (name: string): string => name.slice(name.lastIndexOf('.') + 1);
const choices = (names: readonly string[]): string => [...new Set(names.map(lastPart))].join(', ');

/** Those of `names` that select a target. */
function namesFor({ key, module, kind }: AnyTarget, names: readonly string[]): string[] {
  const selecting = (full: string): string[] => names.filter((name) => endsIn(full, name));
  const direct = [...selecting(key), ...selecting(module)];
  const others = (kind === 'experts' ? (UNSTACKED_NAMES[lastPart(key)] ?? []) : []).flatMap((halves) => {
    const found = halves.map((half) => selecting(`${module}.${half}`));
    if (direct.length > 0 || found.every(({ length }) => length > 0) || found.flat().length === 0) return found.flat();
    throw new ShardlineError(
      'argument',
      `the experts keep ${halves.join(' and ')} in one matrix; target both or neither`,
    );
  });
  return [...direct, ...others];
}

/** The layers that `names` select. Every name must select one. */
export function selectTargets(all: readonly AnyTarget[], names: readonly string[] = ['all-linear']): AnyTarget[] {
  if (names.includes('all-linear'))
    return all.filter(
      (target) =>
        (target.layer instanceof Projection && target.layer.isDefaultTarget) || namesFor(target, names).length > 0,
    );
  const used = new Set(all.flatMap((target) => namesFor(target, names)));
  const unused = names.find((name) => !used.has(name));
  if (unused === undefined) return all.filter((target) => namesFor(target, names).length > 0);
  const known = choices(all.map(({ key, module, kind }) => (kind === 'router' ? module : key)));
  const others = 'Other modules can only be trained in full';
  throw new ShardlineError(
    'argument',
    `the LoRA target ${unused} is not among this model's linear layers and tables, which have ${known}. ${others}`,
  );
}

/** The base model's parameters in the modules that `names` select. Every name must select one. */
export function selectModules(decoder: PretrainedDecoder, names: readonly string[]): Set<Parameter> {
  const parameters = [...baseParameters(decoder)];
  return new Set(
    names.flatMap((name) => {
      const found = parameters.filter(([full]) => liesIn(full, name));
      if (found.length > 0) return found.map(([, parameter]) => parameter);
      const known = choices(parameters.map(([full]) => ownerOf(full)));
      throw new ShardlineError('argument', `there is no module ${name} to train; this model has ${known}`);
    }),
  );
}

export const hasAdapter = (decoder: PretrainedDecoder): boolean =>
  allTargetsOf(decoder).some(({ layer }) => layer.lora);

export const isQuantized = (decoder: PretrainedDecoder): boolean =>
  decoder.parameters().some((parameter) => parameter instanceof Nf4Weight);

export function checkAdaptable(decoder: PretrainedDecoder): void {
  if (hasAdapter(decoder)) throw new ShardlineError('state', 'this model has an adapter already; merge it first');
  if (decoder.modules().some((module) => module[INTERCEPTOR])) {
    throw new ShardlineError('state', 'this model is sharded already; add the adapter before sharding it');
  }
}

/** Freezes a decoder and gives it new adapters, which change nothing at first. Then initialize or shard it. */
export function addAdapter(decoder: PretrainedDecoder, options: AdapterOptions): void {
  checkOptions('addAdapter', options, [...LORA_OPTION_NAMES, 'targets', 'trainModules']);
  checkAdaptable(decoder);
  const { targets: names, trainModules = [], ...lora } = options;
  const trained = selectModules(decoder, trainModules);
  const targets = selectTargets(allTargetsOf(decoder), names).filter(({ layer }) => !trained.has(layer.weight));
  if (targets.length === 0) {
    throw new ShardlineError('argument', 'no layer is left for an adapter; target one that is not trained in full');
  }
  for (const { layer } of targets) {
    if (layer instanceof Projection) layer.addLora(lora);
    else addTableLora(layer, lora);
  }
  trainOnly(decoder, trained);
}

/** Freezes the base model but for `trained`, the rows of added tokens, and a reward model's head. */
export function trainOnly(decoder: PretrainedDecoder, trained: ReadonlySet<Parameter>): void {
  for (const parameter of baseParameters(decoder).values()) parameter.trainable = trained.has(parameter);
  if (isRewardModel(decoder)) decoder.head.weight.trainable = true;
  trainRows(decoder, { embedding: decoder.addedIds, head: decoder.addedIds });
}

/** Of a model that bitsandbytes saved, only those that it has in NF4. A plan's model knows them from its config. */
function isToBeQuantized({ fileQuantization: files, fromScratch }: PretrainedDecoder, target: Target): boolean {
  const { kind, layer, module } = target;
  if (kind === 'router' || layer.weight.trainable) return false;
  if (files?.format !== 'nf4' || layer.weight instanceof Nf4Weight) return true;
  if (!fromScratch) return hasCodes(layer.weight);
  return (kind === 'linear' || files.hasExperts) && !files.skipped.some((name) => liesIn(`${module}.`, name));
}

/** Keeps the frozen layers that the model's files have in NF4 packed. Other models stay as they are. */
export function keepStoredCodes(decoder: PretrainedDecoder): void {
  if (decoder.fileQuantization?.format !== 'nf4') return;
  for (const target of targetsOf(decoder)) if (isToBeQuantized(decoder, target)) target.layer.quantize();
}

/**
 * Stores the blocks' frozen linear layers and experts as NF4; routers stay as they are. Call this after adding an adapter
 * or `freeze()`, and before the decoder is initialized or sharded. A model that bitsandbytes saved keeps its own codes,
 * and what it skipped stays plain.
 */
export function quantizeBase(decoder: PretrainedDecoder): void {
  const frozen = targetsOf(decoder).filter((target) => isToBeQuantized(decoder, target));
  if (frozen.length === 0) {
    throw new ShardlineError('state', 'only frozen layers can be quantized; add an adapter or call freeze() first');
  }
  for (const { layer } of frozen) layer.quantize();
}

/** All of a small parameter, on every rank. */
function gatherWhole(parameter: Parameter, group: Group | undefined): Tensor {
  const { shard, region, shape, path } = parameter;
  if (!group || group.size === 1) {
    if (region.length === parameter.size) return shard.view(0, shape);
    throw new ShardlineError('argument', `${parameter} is sharded; pass the group of all ranks that hold the model`);
  }
  return unshard(shard, parameter, group, `merge ${path}`);
}

/**
 * Turns an initialized or sharded decoder into a plain one with the same logits, which `saveDecoder` writes. Every rank of
 * `group` calls this. A sharded decoder can be saved afterwards, but no longer run. One in a half type becomes f32 if it
 * would round away more than 5% of the adapter's change, unless `dtype` gives the merged weights' type.
 */
export function mergeAdapter(decoder: PretrainedDecoder, options: { group?: Group; dtype?: DType } = {}): void {
  checkOptions('mergeAdapter', options, ['group', 'dtype']);
  const { group, dtype } = options;
  if (dtype !== undefined) torchDType(dtype);
  const layers = targetsOf(decoder).map(({ layer }) => layer);
  const whole = (parameter: Parameter): Tensor => gatherWhole(parameter, group);
  const convert = (type: DType): void => {
    for (const parameter of baseParameters(decoder).values()) {
      const own = parameter.typeIn(type);
      if (parameter.dtype !== own) parameter.replaceShard(cast(parameter.shard, own), 'merging an adapter');
    }
  };
  const merge = (): void => {
    for (const layer of layers) if (layer.weight instanceof Nf4Weight) layer.weight = layer.weight.unpack();
    partTables(decoder);
    const loss = (): number => mergingLoss([...layers, ...tableLayers(decoder)], whole, group);
    const widens = dtype ? dtype !== decoder.head.weight.dtype : loss() > MOST_ROUNDING_LOSS;
    if (widens) convert('f32');
    for (const layer of layers) layer.merge(whole);
    mergeTables(decoder, whole);
    if (dtype) convert(dtype);
  };
  if (group) abandonOnError(group, merge);
  else merge();
  assignPaths(decoder);
  for (const parameter of baseParameters(decoder).values()) parameter.trainable = true;
}
