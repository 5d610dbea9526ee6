// A tiny model that samples short answers of differing lengths, and rewards for it.
import { writeFileSync } from 'node:fs';
import { Trainer } from '../../dist/index.js';
import { metricsOf, writeRows } from '../trainer/support.js';
import { IN_PROCESS, pairRun } from './support.js';

/** A sixth of the bytes, none of which the prompts have. */
export const END_TOKENS = Array.from({ length: 43 }, (_, at) => 200 + at);

/** Writes a module that exports these functions. */
export function writeRewards(path, rewards) {
  const exports = Object.entries(rewards).map(([name, reward]) => `export const ${name} = ${reward};\n`);
  writeFileSync(path, exports.join(''));
  return path;
}

export const REWARDS = {
  letters: ({ completion }) => completion.replace(/[^a-z]/gi, '').length,
  bonus: ({ row }) => row.bonus,
};

/** The model has experts and dropout. A microbatch has room for two samples of the longest kind. */
export async function grpoRun(t, extra) {
  const { at, options } = await pairRun(t);
  writeFileSync(
    at('base', 'generation_config.json'),
    JSON.stringify({ eos_token_id: END_TOKENS, do_sample: true, top_k: 1, repetition_penalty: 9, temperature: 0.1 }),
  );
  const rows = Array.from({ length: 6 }, (_, row) => ({ prompt: `${row}+${row}=`, bonus: row / 4 }));
  const files = { data: writeRows(at('prompts.jsonl'), rows), reward: writeRewards(at('reward.mjs'), REWARDS) };
  const sizes = { batchSize: 3, samples: 4, maxNewTokens: 6, microBatchTokens: 20, steps: 2 };
  return { at, options: { ...options, objective: 'grpo', ...files, ...sizes, ...extra } };
}

export const train = (options, how = IN_PROCESS, callbacks = {}) =>
  new Trainer(options, { onWarning() {}, ...callbacks }).run(how);

export const samplesOf = (out) => metricsOf(out, 'samples.jsonl');
