// PEFT's adapter_config.json.
import { join } from 'node:path';
import { z } from 'zod';
import { messageOf, ShardlineError } from '../../native/index.js';
import type { LoraOptions } from '../../nn/adapters/lora.js';
import { Linear } from '../../nn/layers/linear.js';
import { isFile, isFolder, readJsonObject } from '../../support/files.js';
import {
  choice,
  count,
  flag,
  listOf,
  notSupported,
  number,
  objectOf,
  off,
  parseConfig,
  probability,
  size,
  text,
} from '../config-file.js';
import { SCORE_MODULE } from '../score-head.js';
import { type AnyTarget, endsIn, ownerOf, shortNames } from './names.js';

export const ADAPTER_CONFIG_FILE = 'adapter_config.json';
export const ADAPTER_WEIGHTS_FILE = 'adapter_model.safetensors';
/** Starts the name of every tensor in the weights file. */
export const TENSOR_PREFIX = 'base_model.model.';

const without = (value: unknown, name: string) =>
  off(value, `Use plain LoRA without ${name}, or merge the adapter in PEFT`);

/** The others, such as PiSSA and LoftQ, change the base weights too. */
const PLAIN_STARTS: readonly unknown[] = [true, false, 'gaussian', 'eva', 'orthogonal'];

const TASKS: readonly unknown[] = ['CAUSAL_LM', 'SEQ_CLS'];

const matcherOf = (pattern: string): RegExp => new RegExp(`^(.*\\.)?(${pattern})$`);

/** Values for the layers whose names match each key. */
const byPattern = (value: z.ZodNumber) =>
  objectOf(value)
    .superRefine((patterns, context) => {
      try {
        for (const pattern of Object.keys(patterns)) matcherOf(pattern);
      } catch (error) {
        context.addIssue(`must hold regular expressions (${messageOf(error)})`);
      }
    })
    .nullish();

const matching = (patterns: Record<string, number> | null | undefined, key: string): number | undefined =>
  Object.entries(patterns ?? {}).find(([pattern]) => matcherOf(pattern).test(key))?.[1];

const rowIds = listOf(count).refine((ids) => new Set(ids).size === ids.length, { error: 'must not repeat an id' });

const SCHEMA = z.object({
  peft_type: choice({ LORA: true }),
  task_type: z
    .unknown()
    .refine((task) => TASKS.includes(task ?? 'CAUSAL_LM'), notSupported('Use an adapter for CAUSAL_LM or SEQ_CLS'))
    .optional(),
  use_dora: without(false, 'DoRA'),
  use_qalora: without(false, 'QA-LoRA'),
  use_bdlora: without(false, 'BD-LoRA'),
  bias: without('none', 'trained biases'),
  lora_bias: without(false, 'a bias on B'),
  layer_replication: without([], 'replicated layers'),
  alora_invocation_tokens: without([], 'activated LoRA'),
  arrow_config: without(null, 'Arrow routing'),
  kasa_config: without(null, 'KaSA'),
  monteclora_config: without(null, 'MonteCLoRA'),
  megatron_config: without(null, 'Megatron layers'),
  init_lora_weights: z
    .unknown()
    .refine(
      (start) => PLAIN_STARTS.includes(start ?? true),
      notSupported('Convert the adapter to plain LoRA, or merge it in PEFT'),
    )
    .optional(),
  r: size.default(8),
  lora_alpha: number.default(8),
  rank_pattern: byPattern(size),
  alpha_pattern: byPattern(number),
  use_rslora: flag(),
  lora_dropout: probability.nullish(),
  modules_to_save: listOf(text).nullish(),
  ensure_weight_tying: flag(),
  trainable_token_indices: z
    .union([rowIds, objectOf(rowIds)], { error: 'must be a list of token ids, or one for each module' })
    .nullish(),
  // PEFT takes these in several forms.
  target_modules: z.unknown().optional(),
  target_parameters: z.unknown().optional(),
  exclude_modules: z.unknown().optional(),
  layers_to_transform: z.unknown().optional(),
});

export class AdapterConfig {
  readonly #path: string;
  readonly #fields: z.output<typeof SCHEMA>;

  constructor(folder: string) {
    const path = join(folder, ADAPTER_CONFIG_FILE);
    if (!isFolder(folder)) throw new ShardlineError('input', `there is no adapter folder ${folder}`);
    if (!isFile(path)) {
      throw new ShardlineError(
        'input',
        `${folder} has no ${ADAPTER_CONFIG_FILE}, so it is not an adapter in PEFT's format`,
      );
    }
    this.#path = path;
    this.#fields = parseConfig(path, readJsonObject(path), SCHEMA);
  }

  get trainedModules(): string[] {
    const { modules_to_save: listed, task_type: task } = this.#fields;
    return [...(listed ?? []), ...(task === 'SEQ_CLS' ? [SCORE_MODULE] : [])];
  }

  /** Whether it has a reward model's head. */
  get scores(): boolean {
    return this.trainedModules.includes(SCORE_MODULE);
  }

  /** Without this, PEFT gives a trained embedding or head a copy of a tied weight. */
  get keepsTies(): boolean {
    return this.#fields.ensure_weight_tying;
  }

  /** The ids whose rows are trained in each of these modules. A plain list is for the first. */
  trainedRows(modules: readonly string[]): (number[] | undefined)[] {
    const given = this.#fields.trainable_token_indices ?? [];
    const unlessEmpty = (ids?: number[]): number[] | undefined => (ids?.length ? ids : undefined);
    if (Array.isArray(given)) return [unlessEmpty(given)];
    const other = Object.keys(given).find((name) => !modules.some((module) => endsIn(module, name)));
    if (other !== undefined) {
      const problem = `${this.#path}: trainable_token_indices has ${other}, which Shardline does not support`;
      throw new ShardlineError(
        'unsupported',
        `${problem}. It trains rows of ${modules.join(' and ')}; merge the adapter in PEFT`,
      );
    }
    return modules.map((module) => unlessEmpty(Object.entries(given).find(([name]) => endsIn(module, name))?.[1]));
  }

  optionsFor({ key }: AnyTarget): LoraOptions {
    const fields = this.#fields;
    return {
      rank: matching(fields.rank_pattern, key) ?? fields.r,
      alpha: matching(fields.alpha_pattern, key) ?? fields.lora_alpha,
      rslora: fields.use_rslora,
      dropout: fields.lora_dropout ?? undefined,
    };
  }

  /** Whether the config plainly lists a layer. Where it selects in other ways, the tensors alone tell. */
  lists({ key, kind }: AnyTarget): boolean {
    const fields = this.#fields;
    const narrowed = [fields.layers_to_transform ?? [], fields.exclude_modules ?? []].flat().length > 0;
    const names = fields[kind === 'linear' ? 'target_modules' : 'target_parameters'];
    return !narrowed && Array.isArray(names) && names.some((name) => endsIn(key, String(name)));
  }
}

/** What a config says about the base model, besides its layers. */
export interface BaseDescription {
  readonly name: string;
  readonly revision: string | undefined;
  /** Transformers' names of all parameters, and of those that are trained in full. */
  readonly parameters: readonly string[];
  readonly trained: readonly string[];
  readonly trainsTiedWeight: boolean;
  readonly isRewardModel: boolean;
  /** The ids of the trained rows: the embedding's, or by module. */
  readonly trainedRows?: readonly number[] | Readonly<Record<string, readonly number[]>>;
}

const ownersOf = (name: string): string[] => (name.includes('.') ? [ownerOf(name), ...ownersOf(ownerOf(name))] : []);

/** The text of a config from which PEFT builds the same adapters. */
export function describeAdapter(targets: readonly AnyTarget[], base: BaseDescription): string {
  const adapted = targets.flatMap(({ layer: { lora }, ...target }) => (lora ? { ...target, lora } : []));
  const first = adapted[0]?.lora;
  if (!first) throw new ShardlineError('state', 'this model has no adapter to save; use saveDecoder');
  if (adapted.some(({ lora }) => lora.rslora !== first.rslora)) {
    throw new ShardlineError('unsupported', "PEFT's format cannot hold adapters of which only some are rslora");
  }
  const keys = (linear: boolean): string[] =>
    adapted.filter(({ kind }) => (kind === 'linear') === linear).map(({ key }) => key);
  const exceptions = (field: 'rank' | 'alpha'): Record<string, number> =>
    Object.fromEntries(
      adapted.filter(({ lora }) => lora[field] !== first[field]).map(({ key, lora }) => [key, lora[field]]),
    );
  // PEFT matches every module, such as a tower's `q_proj` that wraps the layer with the weight.
  const modules = [...new Set(base.parameters.flatMap(ownersOf))];
  const hasExperts = targets.some(({ kind }) => kind === 'experts');
  const config = {
    peft_type: 'LORA',
    task_type: base.isRewardModel ? 'SEQ_CLS' : 'CAUSAL_LM',
    base_model_name_or_path: base.name,
    revision: base.revision ?? null,
    inference_mode: true,
    r: first.rank,
    lora_alpha: first.alpha,
    rank_pattern: exceptions('rank'),
    alpha_pattern: exceptions('alpha'),
    use_rslora: first.rslora,
    // PEFT refuses dropout together with adapters on parameters, so the extras keep it.
    lora_dropout: keys(false).length > 0 ? 0 : first.dropout.probability,
    // PEFT asks experts for their layout, and refuses this together with adapters on parameters.
    fan_in_fan_out: targets.some(({ layer }) => layer instanceof Linear && layer.weightLayout === 'in-out'),
    bias: 'none',
    // PEFT would take a bare `up_proj` or `down_proj` to mean the experts too.
    target_modules: shortNames(keys(true), modules, hasExperts ? 2 : 1),
    ...(keys(false).length > 0 && { target_parameters: shortNames(keys(false), base.parameters, 2) }),
    modules_to_save: base.trained.length > 0 ? shortNames(base.trained.map(ownerOf), modules) : null,
    trainable_token_indices: base.trainedRows,
    ...(base.trainsTiedWeight && { ensure_weight_tying: true }),
  };
  return `${JSON.stringify(config, null, 2)}\n`;
}
