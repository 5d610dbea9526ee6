// A tiny model with experts, dropout and a tokenizer of bytes, and pairs of answers for it.
import { cpSync, existsSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { world } from '../../dist/index.js';
import { BYTE_TOKENIZER, writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { logitsOf } from '../models/support.js';
import { scratchFolder } from '../support/scratch.js';
import { writeModel, writeRows } from '../trainer/support.js';

export const EXAMPLE = fileURLToPath(new URL('../../build/examples/objective.js', import.meta.url));
export const IN_PROCESS = { inProcess: true };
/** A checkpoint after every wave. */
export const SAVE_ALWAYS = { saveMinutes: 1e-9, keep: 1000 };

export const PAIRS = Array.from({ length: 7 }, (_, at) => ({
  prompt: `${at}+${at}=`,
  chosen: `${2 * at}${'!'.repeat(at % 3)}`,
  rejected: `no ${at}`,
  ...(at % 2 === 1 && { margin: at / 4 }),
}));

/** In such a run each pair is a microbatch. */
export async function pairRun(t, extra) {
  const folder = scratchFolder(t);
  const at = (...names) => join(folder, ...names);
  writeByteTokenizer(at('base'));
  const model = await writeModel(at('base'), 1, { vocab_size: BYTE_TOKENIZER.vocabularySize });
  const data = writeRows(at('pairs.jsonl'), PAIRS);
  const options = { model, data, out: at('run'), precision: 'f32', batchSize: 4, microBatchTokens: 24, lr: 0.01 };
  return { at, options: { ...options, shuffle: false, ...extra } };
}

/** A run's folder as a kill just after that checkpoint would have left it. */
export function stoppedAt(checkpoint, from, to) {
  for (const part of [join('checkpoints', checkpoint), 'metrics.jsonl', 'eval.jsonl', 'samples.jsonl'])
    if (existsSync(join(from, part))) cpSync(join(from, part), join(to, part), { recursive: true });
  return { out: to, resume: true };
}

/** Collective. Like `stoppedAt`, for ranks that would otherwise all copy at once. */
export function stoppedOnRanks(checkpoint, from, to) {
  if (world().rank === 0) stoppedAt(checkpoint, from, to);
  world().barrier();
  return { out: to, resume: true };
}

/** The log-probability of each token of an answer and of its end, from the logits, in JavaScript. */
export function answerLogProbabilities(decoder, prompt, answer) {
  const tokens = [...decoder.tokenizer().encode(prompt + answer), BYTE_TOKENIZER.eosId];
  const [logits, size] = [logitsOf(decoder, [tokens]), BYTE_TOKENIZER.vocabularySize];
  const all = tokens.slice(1).map((next, at) => {
    const row = logits.slice(at * size, (at + 1) * size);
    return row[next] - Math.log(row.reduce((total, logit) => total + Math.exp(logit), 0));
  });
  return all.slice(-answer.length - 1);
}

export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const mean = (values) => sum(values) / values.length;
