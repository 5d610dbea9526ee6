import type { DecoderConfig } from '../decoder-config.js';
import { llama, mistral, qwen2, qwen3 } from './dense.js';
import { graniteMoe, mixtral, olmoe, qwen2Moe, qwen3Moe } from './experts.js';
import type { Family } from './family.js';
import { gpt2 } from './gpt2.js';
import { listOf, type Settings, TEXT } from './settings.js';

const FAMILIES: Readonly<Record<string, Family>> = {
  llama,
  mistral,
  qwen2,
  qwen3,
  gpt2,
  mixtral,
  qwen2_moe: qwen2Moe,
  qwen3_moe: qwen3Moe,
  olmoe,
  granitemoe: graniteMoe,
};

/** A base model's class will do too, since a tied head needs no tensor of its own. */
function checkArchitecture(settings: Settings, { architecture }: Family): void {
  const accepted = [architecture, architecture.replace(/ForCausalLM|LMHeadModel/, 'Model')].map((name) =>
    name.toLowerCase(),
  );
  const given = settings.optional('architectures', listOf(TEXT)) ?? [];
  if (given.length > 0 && !given.some((name) => accepted.includes(name.toLowerCase()))) {
    throw settings.unsupported('architectures', `For this model_type it supports ${architecture}`);
  }
}

/** Finds the family of a config.json, and the mathematics that the config asks for. */
export function readConfig(settings: Settings): { family: Family; config: DecoderConfig } {
  const family = settings.choice('model_type', FAMILIES);
  checkArchitecture(settings, family);
  settings.requireOff('quantization_config', null, 'Use the model in f32, bf16 or f16');
  settings.requireOff('add_cross_attention', false, 'Use a decoder-only model');
  settings.requireOff('is_causal', true, 'Use a causal model');
  settings.requireOff('pruned_heads', {}, 'Use the model with all its heads');
  settings.requireOff('per_layer_config', {}, 'Use a model whose layers share their settings');
  return { family, config: family.configure(settings.withDefaults(family.defaults)) };
}
