// Small runs for comparing plans with measurements. Each shape makes other terms the largest.

import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { loadDecoder, saveDecoder } from '../../dist/index.js';
import { asFlags, messageOf } from '../../dist/native/index.js';
import { seededRandom } from '../support/seeded-random.js';
import { writeRows } from '../trainer/support.js';

const DENSE = ['llama', 'mistral', 'qwen2', 'qwen3', 'gpt2'];
const ROUTED = ['mixtral', 'qwen2_moe', 'qwen3_moe', 'olmoe', 'granitemoe'];

/** A family with a kind of mixer that the product does not have. */
const EXAMPLE_FAMILY = fileURLToPath(new URL('../../build/examples/family.js', import.meta.url));

const SHAPES = {
  wide: { hidden: 256, width: 768, layers: 4, vocabulary: 512, length: 8, examples: 1 },
  long: { hidden: 64, width: 192, layers: 4, vocabulary: 64, length: 64, examples: 16 },
  wordy: { hidden: 32, width: 64, layers: 2, vocabulary: 12000, length: 64, examples: 4 },
  embedded: { hidden: 128, width: 128, layers: 2, vocabulary: 16000, length: 8, examples: 1 },
};

function configOf(family, { hidden, width, layers, vocabulary }, tied, expertsPerToken) {
  const common = { model_type: family, vocab_size: vocabulary, tie_word_embeddings: tied, initializer_range: 0.02 };
  const ids = { bos_token_id: 0, eos_token_id: 0, pad_token_id: null };
  const sizes = { hidden_size: hidden, num_hidden_layers: layers, num_attention_heads: 4, intermediate_size: width };
  const heads = { num_key_value_heads: 2, head_dim: hidden / 4 };
  if (family === 'gpt2')
    return { ...common, ...ids, n_embd: hidden, n_layer: layers, n_head: 4, n_inner: width, n_positions: 64 };
  if (DENSE.includes(family)) return { ...common, ...ids, ...sizes, ...heads };
  // Four ranks cannot divide six experts evenly.
  const experts = {
    num_experts: 6,
    num_local_experts: 6,
    num_experts_per_tok: expertsPerToken,
    router_aux_loss_coef: 0.01,
  };
  const widths = { intermediate_size: width / 4, moe_intermediate_size: width / 4 };
  return { ...common, ...ids, ...sizes, ...heads, ...experts, ...widths, shared_expert_intermediate_size: width / 2 };
}

const ADAPTERS = [
  {},
  {},
  { loraRank: 8 },
  { loraRank: 4, loraDropout: 0.1, trainModules: ['lm_head'] },
  { loraRank: 8, quantize: 'nf4' },
];
const OPTIMIZERS = [
  ...['adamw', 'adam', 'sgd', 'adagrad', 'rmsprop', 'adan'].map((optimizer) => ({ optimizer })),
  { optimizer: 'sgd', momentum: 0.9 },
];

const FIXED = { device: 'cpu', threads: 1, steps: 2, checkpoints: false };

export function writeConfig(folder, config) {
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, 'config.json'), JSON.stringify(config));
  return folder;
}

function ownFamilyCases(folder, ranks) {
  const config = { model_type: 'attention_free', vocab_size: 64, hidden_size: 64, intermediate_size: 128 };
  const rows = Array.from({ length: 4 * ranks }, () => ({ input_ids: [...Array(64).keys()] }));
  const model = writeConfig(join(folder, 'own'), { ...config, num_hidden_layers: 2, max_position_embeddings: 64 });
  const common = { ...FIXED, import: [EXAMPLE_FAMILY], model, data: writeRows(join(folder, 'own.jsonl'), rows), ranks };
  return [{ reproducible: true }, { precision: 'bf16', recompute: true, loraRank: 4 }].map((flags, index) => ({
    title: `attention_free ${JSON.stringify(flags)}`,
    options: {
      ...common,
      ...flags,
      out: join(folder, `own-run-${index}`),
      batchSize: rows.length,
      microBatchTokens: 128,
    },
  }));
}

/**
 * Writes `count` runs on `ranks` ranks into `folder`. They go through all families and shapes; the rest is drawn.
 * Two of the example family follow. A run is `skewed` if its peak depends on its routers' choices, and then has a
 * twin whose tokens go to every expert.
 */
export async function writeCases(folder, ranks, count, seed) {
  const random = seededRandom(seed);
  const pick = (choices) => choices[Math.floor(random() * choices.length)];
  const cases = Array.from({ length: count }, (_, index) => {
    const family = [DENSE, ROUTED][index % 2][(seed + (index >> 1)) % 5];
    const [name, shape] = Object.entries(SHAPES)[(seed + index + (index >> 2)) % 4];
    const [tied, microbatches, replicas] = [pick([true, false]), pick([1, 2]), pick([1, 1, Math.min(2, ranks)])];
    const spreads = ROUTED.includes(family) ? [1, 2, 4].filter((one) => one * replicas <= ranks) : [1];
    const flags = {
      ...{ precision: pick(['f32', 'bf16']), recompute: pick([true, false]), ...pick(ADAPTERS), ...pick(OPTIMIZERS) },
      ...{
        replicas,
        expertParallel: name === 'long' ? spreads.at(-1) : pick(spreads),
      },
      ...{ batchSize: ranks * microbatches * shape.examples, microBatchTokens: shape.examples * shape.length },
    };
    const at = (file) => join(folder, String(index), file);
    const row = () => ({
      input_ids: Array.from({ length: shape.length }, () => Math.floor(random() * shape.vocabulary)),
    });
    const files = {
      model: writeConfig(at('model'), configOf(family, shape, tied, 2)),
      data: writeRows(at('data.jsonl'), Array.from({ length: flags.batchSize }, row)),
    };
    const fixed = { ...FIXED, out: at('run'), maxLength: shape.length };
    const title = `${name} ${family} ${JSON.stringify({ tied, ...flags })}`;
    const options = { ...files, ...fixed, ...flags, ranks };
    if (name !== 'long' || flags.expertParallel === 1) return { title, options };
    const model = writeConfig(at('twin'), configOf(family, shape, tied, 6));
    return [
      { title, options, skewed: true },
      { title: `balanced ${title}`, options: { ...options, model, out: at('twin-run') } },
    ];
  }).flat();
  await import(EXAMPLE_FAMILY);
  cases.push(...ownFamilyCases(folder, ranks));
  for (const { options } of cases) {
    const decoder = await loadDecoder(options.model, { fromScratch: true });
    saveDecoder(decoder.initialize({ device: 'cpu' }), options.model);
    decoder.dispose();
  }
  return cases;
}

/** Flags as a remedy spells them. */
export const optionsOf = (flags) =>
  Object.fromEntries(
    flags
      .split(/ ?--/)
      .slice(1)
      .map((flag) => flag.replace(/-(\w)/g, (_, letter) => letter.toUpperCase()).split(' '))
      .map(([name, value = true]) => [name, value]),
  );

/** The flags of each way to fit that an error names. */
export const adviceIn = (error) => asFlags(messageOf(error)).match(/(?<=with )--.*?(?= and | on | \(|, or |$)/g);
