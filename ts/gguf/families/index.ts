import type { PretrainedDecoder } from '../../models/pretrained.js';
import { isRewardModel } from '../../models/score-head.js';
import { option, ShardlineError } from '../../native/index.js';
import type { Metadata } from '../file.js';
import { type Architecture, windowsOf } from './architecture.js';
import { DEEPSEEK_CONVERSIONS } from './deepseek.js';
import { GEMMA_CONVERSIONS } from './gemma.js';
import { GPT_CONVERSIONS } from './gpt.js';
import { LLAMA_CONVERSIONS } from './llama.js';
import { OLMO_CONVERSIONS } from './olmo.js';
import { QWEN_CONVERSIONS } from './qwen.js';

const CONVERSIONS = [
  ...LLAMA_CONVERSIONS,
  ...QWEN_CONVERSIONS,
  ...GEMMA_CONVERSIONS,
  ...DEEPSEEK_CONVERSIONS,
  ...GPT_CONVERSIONS,
  ...OLMO_CONVERSIONS,
];

export const notForLlamaCpp = (cause: string): ShardlineError =>
  new ShardlineError(
    'unsupported',
    `${cause}. Use the model as safetensors, which an export writes without ${option('format')}`,
  );

/** Refuses a model of which llama.cpp would compute something else. */
export function architectureOf(decoder: PretrainedDecoder): Architecture {
  const { modelType } = decoder.family;
  if (isRewardModel(decoder)) throw notForLlamaCpp('a reward model cannot be written as GGUF');
  const found = CONVERSIONS.find(({ family }) => family === decoder.family)?.describe(decoder);
  if (!found) throw notForLlamaCpp(`llama.cpp does not have the family ${modelType} that your program registered`);
  const lacking = Object.entries({ ...found.lacks, ...found.rotary?.lacks }).filter(([, isNeeded]) => isNeeded);
  if (lacking.length === 0) return found;
  throw notForLlamaCpp(
    `llama.cpp cannot run a ${modelType} model with ${lacking.map(([what]) => what).join(', or with ')}`,
  );
}

/** The context ends where llama.cpp would start to compute something else. */
export function modelSettings(
  decoder: PretrainedDecoder,
  { name, settings, rotary }: Architecture,
  warn: (message: string) => void,
): Metadata {
  const { maxPositions, hiddenSize, vocabularySize } = decoder.config;
  const windows = 'attention.sliding_window' in settings ? [] : windowsOf(decoder);
  const windowed = Math.min(maxPositions, ...windows.map((window) => window ?? Infinity));
  const context = Math.min(windowed, rotary?.shortContext ?? Infinity);
  const limited = `so the file limits the context to ${context} tokens`;
  if (context < windowed) {
    const longer = `For longer texts only, give llama.cpp --override-kv ${name}.context_length=int:${windowed}`;
    warn(`llama.cpp chooses LongRoPE's factors by the context's size, not the text's, ${limited}. ${longer}`);
  } else if (context < maxPositions) warn(`llama.cpp has no sliding window for this family, ${limited}`);
  if (rotary?.warning) warn(rotary.warning);
  const all = {
    block_count: decoder.layers.length,
    context_length: context,
    embedding_length: hiddenSize,
    vocab_size: vocabularySize,
    ...settings,
    ...rotary?.settings,
  };
  return Object.fromEntries(Object.entries(all).map(([key, value]) => [`${name}.${key}`, value]));
}
