// The training runs that are measured beside PyTorch.
import { existsSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { addAdapter, loadDecoder, loadExamples, PAIR_FORMS, saveAdapter } from '../../dist/index.js';
import { CHAT_MODEL, CONFIG, EXPERT_CONFIG, GEMMA_CONFIG, QWEN_CONFIG, writeModel, writeRows } from '../model.js';

const GSM8K = 'https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/train.jsonl';
const EAGER_AND_COMPILED = { eager: {}, compiled: { compiled: true } };

/** A token's multiply-adds in the mean mixer of Qwen3.5. A delta-net's state counts as in the plain recurrence. */
function hybridMixer(config, attention) {
  const { hidden_size: hidden, linear_num_value_heads: heads, linear_key_head_dim: keySize } = config;
  const [keys, values] = [config.linear_num_key_heads * keySize, heads * config.linear_value_head_dim];
  const deltaNet = hidden * (2 * keys + 3 * values + 2 * heads) + 3 * keySize * values;
  const gated = attention + hidden * config.num_attention_heads * config.head_dim;
  return deltaNet + (gated - deltaNet) / config.full_attention_interval;
}

/** The operations of a token's forward and backward products. Attention is causal, so it counts half. */
function operationsPerToken(config, length) {
  const { hidden_size: hidden, num_attention_heads: heads, head_dim: size = hidden / heads } = config;
  const width = config.num_experts
    ? config.num_experts_per_tok * config.moe_intermediate_size
    : config.intermediate_size;
  const attention = 2 * hidden * size * (heads + config.num_key_value_heads) + heads * size * length;
  const mixer = config.full_attention_interval ? hybridMixer(config, attention) : attention;
  const layer = mixer + hidden * (3 * width + (config.num_experts ?? 0));
  return 6 * (config.num_hidden_layers * layer + hidden * config.vocab_size);
}

function onRandomTokens({ scratch, steps, quick }, model, config, modes) {
  const [batchSize, length] = [4, quick ? 64 : 512];
  const data = writeRows(join(scratch, 'step.jsonl'), steps * batchSize, length, config.vocab_size);
  const operations = batchSize * length * operationsPerToken(config, length);
  const run = { model, data, batchSize, microBatchSize: 2, microBatchTokens: 2 * length };
  return { run, modes, operations, tokensOf: () => batchSize * length };
}

const dense = (setting) => onRandomTokens(setting, setting.model, CONFIG, EAGER_AND_COMPILED);

/** PyTorch keeps weights, gradients and moments in bf16, which is faster and loses small updates. We keep f32. */
const denseBesideBf16State = (setting) =>
  onRandomTokens(setting, setting.model, CONFIG, {
    eager: { bf16State: true },
    compiled: { bf16State: true, compiled: true },
  });

const shaped = (config, moreModes) => async (setting) => {
  const model = join(setting.scratch, config.model_type);
  if (!existsSync(model)) await writeModel(model, config);
  return onRandomTokens(setting, model, config, { ...EAGER_AND_COMPILED, ...moreModes });
};

const experts = shaped(EXPERT_CONFIG, { looped: { options: { experts_implementation: 'eager' } } });

export async function gsm8kRows({ gsm8k }) {
  if (gsm8k) return readFileSync(gsm8k, 'utf8');
  const response = await fetch(GSM8K).catch(() => undefined);
  if (!response?.ok) throw new Error(`cannot download ${GSM8K}; give a copy with --gsm8k FILE`);
  return await response.text();
}

/** Both sides get the same tokens, and start from the same adapter. */
async function lora(setting) {
  const { scratch, steps, quick } = setting;
  const [batchSize, source, data, adapter] = [
    quick ? 2 : 8,
    ...['gsm8k.jsonl', 'chats.jsonl', 'adapter'].map((name) => join(scratch, name)),
  ];
  writeFileSync(source, (await gsm8kRows(setting)).split('\n', steps * batchSize).join('\n'));
  const decoder = await loadDecoder(CHAT_MODEL);
  const { examples } = await loadExamples([source], {
    ...{ tokenizer: () => decoder.tokenizer(), maxLength: 1024, vocabularySize: decoder.config.vocabularySize },
    ...{ columns: { prompt: 'question', completion: 'answer' }, asChat: true },
  });
  const rows = Array.from({ length: examples.length }, (_, index) => examples.get(index));
  const lineOf = ({ tokens, labels }) => JSON.stringify({ input_ids: [...tokens], labels: [...labels] });
  writeFileSync(data, rows.map(lineOf).join('\n'));
  rmSync(adapter, { recursive: true, force: true });
  addAdapter(decoder, { rank: 16 });
  saveAdapter(decoder.initialize({ device: 'cpu' }), adapter);
  decoder.dispose();
  const tokensOf = (step) =>
    rows.slice(step * batchSize, (step + 1) * batchSize).reduce((total, { tokens }) => total + tokens.length, 0);
  const run = {
    model: decoder.folder,
    adapter,
    data,
    batchSize,
    microBatchSize: batchSize / 2,
    microBatchTokens: 1024,
  };
  const modes = {
    packed: { packed: true },
    'packed, compiled': { packed: true, compiled: true },
    padded: {},
    'padded, compiled': { compiled: true },
  };
  return { run, modes, peer: 'peers/sft.py', tokensOf };
}

/** All weights are trained. A question's own answer is chosen, and the next question's rejected. */
async function dpo(setting) {
  const [batchSize, data] = [2, join(setting.scratch, 'pairs.jsonl')];
  const rows = (await gsm8kRows(setting)).split('\n', setting.steps * batchSize + 1).map((line) => JSON.parse(line));
  const turn = (role, content) => [{ role, content }];
  const pairs = rows.slice(0, -1).map(({ question, answer }, at) => ({
    prompt: turn('user', question),
    chosen: turn('assistant', answer),
    rejected: turn('assistant', rows[at + 1].answer),
  }));
  writeFileSync(data, pairs.map((pair) => JSON.stringify(pair)).join('\n'));
  const decoder = await loadDecoder(CHAT_MODEL);
  const { examples } = await loadExamples(data, { model: decoder, rowForms: PAIR_FORMS });
  const lengths = pairs.map((_, index) => examples.lengthOf(index));
  const tokensOf = (step) => lengths.slice(step * batchSize, (step + 1) * batchSize).reduce((a, b) => a + b);
  const run = { objective: 'dpo', model: decoder.folder, data, lr: 1e-6, batchSize, microBatchSize: batchSize };
  // A pair at a time has the least padding. A pass before the steps would count the time for compiling it.
  const modes = {
    'precomputed, by the pair': { precomputed: true, microBatchSize: 1 },
    precomputed: { precomputed: true },
    'compiled, by the pair': { compiled: true, microBatchSize: 1 },
  };
  return { run, modes, peer: 'peers/dpo.py', tokensOf };
}

/**
 * All weights are trained, on 8 answers to each of 2 questions. Nearly all answers reach the limit, so the two sides'
 * own samples are as long. The reward is an answer's length in characters, so none goes without an advantage.
 */
async function grpo(setting) {
  const [batchSize, samples, maxNewTokens] = [2, 8, setting.quick ? 8 : 48];
  const [data, reward] = ['prompts.jsonl', 'reward.mjs'].map((name) => join(setting.scratch, name));
  const rows = (await gsm8kRows(setting)).split('\n', setting.steps * batchSize).map((line) => JSON.parse(line));
  const lineOf = ({ question }) => JSON.stringify({ prompt: [{ role: 'user', content: question }] });
  writeFileSync(data, rows.map(lineOf).join('\n'));
  writeFileSync(reward, 'export const characters = ({ completion }) => completion.length + Math.random();\n');
  const { folder: model } = await loadDecoder(CHAT_MODEL);
  const run = { objective: 'grpo', model, data, reward, lr: 1e-6, batchSize, microBatchSize: 1, samples, maxNewTokens };
  const modes = { 'by the group': {}, 'continuous batching': { continuous: true } };
  return { run, modes, peer: 'peers/grpo.py', tokensOf: () => batchSize * samples * maxNewTokens, drawsSamples: true };
}

/**
 * Targets are the least ratio of speeds to PyTorch's and the greatest of memory, in f32 and for each bf16 kernel. With
 * AMX the matmuls nearly vanish on both sides, and with them much of the room for a lead. A large one meets the peer's
 * modes one at a time, to fit in 24 GiB.
 */
export const WORKLOADS = {
  dense: { prepare: dense, ranks: 1, targets: { f32: [1.2, 0.75], avx512: [1.8, 0.75], amx: [1.3, 0.75] } },
  'dense-bf16-state': { prepare: denseBesideBf16State, ranks: 1, only: 'bf16', targets: { avx512: [1.5], amx: [1.3] } },
  'dense-2': { prepare: dense, ranks: 2, targets: { f32: [1.25, 0.6], avx512: [2.4, 0.5], amx: [1.3, 0.5] } },
  experts: { prepare: experts, ranks: 1, targets: { f32: [1.4, 0.65], avx512: [4, 0.7], amx: [1.3, 0.7] } },
  'experts-2': { prepare: experts, ranks: 2, expertParallel: 2, targets: { f32: [2, 0.6], amx: [1.3] } },
  'qwen3.5': { prepare: shaped(QWEN_CONFIG), ranks: 1, isLarge: true, targets: { f32: [2.5, 0.7] } },
  gemma3: { prepare: shaped(GEMMA_CONFIG), ranks: 1, targets: { f32: [1.5, 0.7] } },
  dpo: { prepare: dpo, ranks: 1, targets: { f32: [2, 0.5] } },
  grpo: { prepare: grpo, ranks: 1, targets: { f32: [3] } },
  lora: { prepare: lora, ranks: 1, targets: { f32: [1.6, 0.6], avx512: [2, 0.6], amx: [1.3, 0.6] } },
};
