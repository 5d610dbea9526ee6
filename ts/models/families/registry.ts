import { z } from 'zod';
import { checkOptions, option, ShardlineError } from '../../native/index.js';
import { choice, listOf, objectOf, off, parseConfig, text, unsupported } from '../config-file.js';
import { deepseekV3 } from './deepseek/deepseek.js';
import { glm4Moe, glm4MoeLite } from './deepseek/glm.js';
import type { Family } from './family.js';
import { gemma2, gemma3, gemma3Text } from './gemma/gemma.js';
import { gemma4, gemma4Text, gemma4Unified, gemma4UnifiedText } from './gemma/gemma4.js';
import { gptOss } from './gpt/gpt-oss.js';
import { gpt2 } from './gpt/gpt2.js';
import { granite, granite4, graniteMoe } from './granite.js';
import { lfm2 } from './lfm2.js';
import { llama } from './llama.js';
import { ministral3, mistral3 } from './mistral/ministral.js';
import { mistral, mixtral } from './mistral/mistral.js';
import { type Multimodal, nestingOf } from './multimodal.js';
import { olmo3 } from './olmo/olmo3.js';
import { olmoe } from './olmo/olmoe.js';
import { phi3 } from './phi.js';
import { qwen2, qwen3 } from './qwen/qwen.js';
import { qwen2Moe, qwen3Moe } from './qwen/qwen-moe.js';
import { qwen35, qwen35Moe, qwen35MoeText, qwen35Text } from './qwen/qwen3-5.js';
import { smollm3 } from './smollm.js';

/** `npm run options` writes the manual's table from these two lists. */
export const BUILT_IN: Family[] = [
  llama,
  mistral,
  qwen2,
  qwen3,
  qwen35Text,
  gpt2,
  gemma2,
  gemma3Text,
  gemma4Text,
  gemma4UnifiedText,
  phi3,
  ministral3,
  smollm3,
  lfm2,
  olmo3,
  granite,
  granite4,
  mixtral,
  qwen2Moe,
  qwen3Moe,
  qwen35MoeText,
  olmoe,
  graniteMoe,
  deepseekV3,
  glm4Moe,
  glm4MoeLite,
  gptOss,
];
export const MULTIMODAL: Multimodal[] = [gemma3, gemma4, gemma4Unified, mistral3, qwen35, qwen35Moe];
const families = new Map(BUILT_IN.map((family) => [family.modelType, family]));

/** Makes this process load models of a family, in place of any other with its `modelType`. */
export function registerFamily<Config>(family: Family<Config>): void {
  const required = ['modelType', 'architecture', 'schema', 'build', 'names'] as const;
  checkOptions('registerFamily', family, [
    ...required,
    'otherNames',
    'base',
    'buffers',
    'passesThrough',
    'savedFields',
  ]);
  const missing = required.find((name) => family?.[name] === undefined);
  if (missing) throw new ShardlineError('argument', `registerFamily: the family has no ${missing}`);
  if (typeof family.schema?.safeParse !== 'function') {
    throw new ShardlineError('argument', 'registerFamily: the schema must be one of zod, such as z.object({ ... })');
  }
  families.set(family.modelType, family);
}

/** Whether this process has its family of that name from `registerFamily`. */
export function isRegistered(modelType: string): boolean {
  const family = families.get(modelType);
  return family !== undefined && !BUILT_IN.includes(family);
}

const ANOTHER_FAMILY = `. For a family of your own, give ${option('import')} the module that calls registerFamily`;

/** What no family supports. */
const ANY_CONFIG = z.object({
  architectures: listOf(text).nullish(),
  add_cross_attention: off(false, 'Use a decoder-only model'),
  is_causal: off(true, 'Use a causal model'),
  pruned_heads: off({}, 'Use the model with all its heads'),
});

const SAME_LAYERS = z.object({ per_layer_config: off({}, 'Use a model whose layers share their settings') });

/** Transformers takes `per_layer_config` for any model, so it is refused unless the family reads it. */
function configOf(file: string, fields: Fields, family: Family): unknown {
  const config = parseConfig(file, fields, family.schema);
  if (!('per_layer_config' in Object(config))) parseConfig(file, fields, SAME_LAYERS);
  return config;
}

const CLASSIFIER = 'ForSequenceClassification';

const classOf = ({ architecture }: Family | Multimodal, ending: string): string =>
  architecture.replace(/(ForCausalLM|ForConditionalGeneration|LMHeadModel)?$/, ending);

/** The class of a reward model, by transformers' way of naming it. */
export const classifierOf = (kind: Family | Multimodal): string =>
  classOf(kind, `${kind.modelType.endsWith('_text') ? 'Text' : ''}${CLASSIFIER}`);

/** Transformers counts the labels' names, and has two by default. */
const ONE_LABEL = z
  .object({ id2label: objectOf(z.unknown()).nullish(), num_labels: z.unknown().optional() })
  .superRefine(({ id2label, num_labels }, context) => {
    const labels = num_labels ?? (id2label ? Object.keys(id2label).length : 2);
    if (labels !== 1)
      unsupported(context, 'architectures', `It has ${labels} labels; use a reward model, which has one label`);
  });

/** Whether a config that `readConfig` has accepted is that of a reward model. */
export function describesRewardModel(file: string, fields: Fields): boolean {
  const isClassifier = parseConfig(file, fields, ANY_CONFIG).architectures?.some((name) => name.endsWith(CLASSIFIER));
  if (isClassifier) parseConfig(file, fields, ONE_LABEL);
  return isClassifier ?? false;
}

/** A base model's class will do too, since a tied head needs no tensor of its own. */
function anyConfigOf(kind: Family | Multimodal) {
  const { architecture } = kind;
  const classes = [architecture, classOf(kind, 'Model'), classOf(kind, CLASSIFIER), classifierOf(kind)];
  const isAccepted = (name: string): boolean => classes.some((one) => one.toLowerCase() === name.toLowerCase());
  return ANY_CONFIG.superRefine(({ architectures }, context) => {
    if (architectures?.length && !architectures.some(isAccepted))
      unsupported(
        context,
        'architectures',
        `For this model_type it supports ${architecture} and ${classifierOf(kind)}`,
      );
  });
}

type Fields = Readonly<Record<string, unknown>>;

/** What a config.json comes to. */
export interface ModelSettings {
  /** That of the text model. */
  readonly family: Family;
  /** What the family's schema made of `textFields`. */
  readonly config: unknown;
  /** The whole config, or its `text_config`. */
  readonly textFields: Fields;
  readonly multimodal?: Multimodal;
}

function readNested(file: string, fields: Fields, multimodal: Multimodal): ModelSettings {
  const { textTypes, overrides } = multimodal;
  const { text_config, tie_word_embeddings } = parseConfig(file, fields, nestingOf(multimodal));
  const textFields = { model_type: textTypes[0], ...text_config, tie_word_embeddings, ...overrides };
  const fitting = [...families].filter(([type]) => textTypes.includes(type));
  const [section, known] = [
    `${file}, text_config`,
    ANY_CONFIG.extend({ model_type: choice(Object.fromEntries(fitting)) }),
  ];
  const family = parseConfig(section, textFields, known).model_type;
  return { family, config: configOf(section, textFields, family), textFields, multimodal };
}

/** Finds the family of a config.json, and checks the fields with its schema. */
export function readConfig(file: string, fields: Fields): ModelSettings {
  const nested = MULTIMODAL.map((one) => [one.modelType, one] as const).filter(([type]) => !families.has(type));
  const kinds = Object.fromEntries<Family | Multimodal>([...families, ...nested]);
  const kind = parseConfig(file, fields, z.object({ model_type: choice(kinds, ANOTHER_FAMILY) })).model_type;
  parseConfig(file, fields, anyConfigOf(kind));
  if (!('build' in kind)) return readNested(file, fields, kind);
  return { family: kind, config: configOf(file, fields, kind), textFields: fields };
}
