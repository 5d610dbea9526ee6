// PEFT names a model's parts as transformers does in memory, which for experts is not what the files say.
import { ShardlineError } from '../../native/index.js';
import { Embedding } from '../../nn/layers/embedding.js';
import { MixtureOfExperts } from '../../nn/layers/experts.js';
import { GroupedLinear, Projection } from '../../nn/layers/linear.js';
import { assignPaths } from '../../nn/module.js';
import type { Parameter } from '../../nn/parameter.js';
import { isInTower } from '../families/multimodal.js';
import { PretrainedDecoder } from '../pretrained.js';
import { type Table, tablesOf } from '../vocabulary/tables.js';

/** A layer that can take an adapter. */
export interface Target<Layer = Projection> {
  readonly layer: Layer;
  /** Transformers' module, such as `model.layers.0.mlp.experts`. */
  readonly module: string;
  /** What a PEFT config refers to: the module if it is a linear layer in transformers, and otherwise its parameter. */
  readonly key: string;
  readonly kind: 'linear' | 'router' | 'experts';
}

export type AnyTarget = Target<Projection | Table>;

export const ownerOf = (name: string): string => name.slice(0, Math.max(name.lastIndexOf('.'), 0));

/** PEFT's rule: a name selects whatever ends in it after a dot. */
export const endsIn = (full: string, name: string): boolean => `.${full}`.endsWith(`.${name}`);

/** Whether `name` selects a module that `full` lies in. */
export const liesIn = (full: string, name: string): boolean => `.${full}`.includes(`.${name}.`);

/** Transformers' name for each parameter of the base model. A tied weight has two, the embedding's first. */
export function baseParameters(decoder: PretrainedDecoder): Map<string, Parameter> {
  if (!(decoder instanceof PretrainedDecoder)) {
    throw new ShardlineError('argument', 'adapters need a decoder from loadDecoder; of a sharded one, its `model`');
  }
  assignPaths(decoder);
  const named = decoder.parameters().flatMap((parameter) => {
    const name = decoder.loadedNameOf(parameter.path);
    return name === undefined || parameter.path === 'head.weight' ? [] : [[name, parameter] as const];
  });
  return new Map(named).set(decoder.head.tensorName, decoder.head.weight);
}

/** @internal The towers' tensors. They end as transformers' names for them do, and an adapter's config must not select them. */
export const towerTensors = ({ names, multimodal }: PretrainedDecoder): string[] =>
  names.passed.filter((name) => isInTower(multimodal, name));

/** The blocks' linear layers, routers and experts. */
export function targetsOf(decoder: PretrainedDecoder): Target[] {
  const names = new Map([...baseParameters(decoder)].map(([name, parameter]) => [parameter, name]));
  const modules = decoder.modules();
  const routers = new Set<Projection>(
    modules.filter((one) => one instanceof MixtureOfExperts).map(({ router }) => router),
  );
  return modules
    .filter((module): module is Projection => module instanceof Projection)
    .map((layer) => {
      const weight = names.get(layer.weight) ?? '';
      const kind = layer instanceof GroupedLinear ? 'experts' : routers.has(layer) ? 'router' : 'linear';
      return { layer, kind, module: ownerOf(weight), key: kind === 'linear' ? ownerOf(weight) : weight };
    });
}

/** The embedding, and the head if it has a row for each token. */
export function tableTargetsOf(decoder: PretrainedDecoder): Target<Table>[] {
  const { input, head } = decoder;
  const [embedding = ''] = [...baseParameters(decoder)].find(([, one]) => one === input.tokens.weight) ?? [];
  return tablesOf(decoder).map((layer) => {
    const module = ownerOf(layer === head ? head.tensorName : embedding);
    return { layer, kind: 'linear', module, key: module };
  });
}

export const allTargetsOf = (decoder: PretrainedDecoder): AnyTarget[] => [
  ...targetsOf(decoder),
  ...tableTargetsOf(decoder),
];

/** What an adapter's file calls the matrices of the embedding or the head. */
export const tableMatrixNames = ({ layer, module }: Target<Table>): readonly [a: string, b: string] =>
  layer instanceof Embedding
    ? [`${module}.lora_embedding_A`, `${module}.lora_embedding_B`]
    : [`${module}.lora_A.weight`, `${module}.lora_B.weight`];

export const rowsName = ({ module }: Target<Table>): string => `${module}.token_adapter.trainable_tokens_delta`;

/**
 * What an adapter's file calls the matrices of each of these layers. PEFT wraps a module once for each parameter that it
 * adapts, so of two, the first is one level further in.
 */
export function matrixNames(adapted: readonly Target[]): Map<Target, readonly [a: string, b: string]> {
  return new Map(
    adapted.map((target, index) => {
      const wrapper = adapted[index + 1]?.module === target.module ? `${target.module}.base_layer` : target.module;
      return [target, [`${wrapper}.lora_A.weight`, `${wrapper}.lora_B.weight`]];
    }),
  );
}

/** Short endings, of at least `least` parts, that together select `chosen` and nothing else of `all`. */
export function shortNames(chosen: readonly string[], all: readonly string[], least = 1): string[] {
  const wanted = new Set(chosen);
  const others = all.filter((name) => !wanted.has(name));
  const found: string[] = [];
  for (const full of chosen) {
    if (found.some((name) => endsIn(full, name))) continue;
    const endings = full.split('.').map((_, count, parts) => parts.slice(-count - least).join('.'));
    found.push(endings.find((name) => !others.some((other) => endsIn(other, name))) ?? full);
  }
  return found;
}
