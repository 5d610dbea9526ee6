// On the CPU, a token's log-probability has the same bits alone, in any microbatch, and in decoding.
import test from 'ava';
import { noGrad, ops, scope } from '../../dist/index.js';
import { GenerationState } from '../../dist/nn/mixers/generation-state.js';
import { SWEEPS } from '../support/sweeps.js';
import { CASES, fixturePath, open, packed, variantOf } from './support.js';

const textOf = (length, seed, { config }) =>
  Array.from({ length }, (_, at) => (Math.imul(at + seed, 0x9e3779b1) >>> 8) % config.vocabularySize);

/** Of each token's successor. Every document ends with one that is not given to the model. */
function logProbabilities(decoder, documents, input, score = asInTraining) {
  const labels = documents.flatMap((tokens) => tokens.slice(1));
  return scope(() => {
    const { hidden } = decoder.call({ ...packed(documents.map((tokens) => tokens.slice(0, -1))), ...input });
    return score(decoder.head, hidden, labels).toArray();
  });
}

const temperature = 0.7;

const asInTraining = (head, hidden, labels) =>
  head.project(hidden, (rows, weight) =>
    ops.neg(ops.linearCrossEntropyRows(rows, weight, labels, { softcap: head.softcap, temperature })),
  );

const asInDecoding = (head, hidden, labels) =>
  ops.tokenLogProbabilities(head.exactLogits(hidden), labels, { temperature });

function assertSameBits(t, decoder, length) {
  const [text, before, after] = [length + 1, 6, 19].map((tokens, seed) => textOf(tokens, 100 * seed, decoder));
  const alone = logProbabilities(decoder, [text]);
  t.true(alone.every(Number.isFinite) && new Set(alone).size > length / 2);
  t.deepEqual(logProbabilities(decoder, [before, text, after]).slice(5, 5 + length), alone, 'among others');

  const state = new GenerationState();
  t.teardown(() => state.dispose());
  const starts = [0, ...Array.from({ length: length - 7 }, (_, at) => at + 7), length];
  const decoded = starts.slice(1).flatMap((end, at) => {
    const past = [{ state, length: starts[at] }];
    return noGrad(() => logProbabilities(decoder, [text.slice(starts[at], end + 1)], { past }, asInDecoding));
  });
  t.deepEqual(decoded, alone, 'in decoding');
}

/** Wide and long enough for several tiles of every kernel. */
const WIDE = { hidden_size: 160, head_dim: 40, intermediate_size: 700, vocab_size: 1030, max_position_embeddings: 256 };

for (const [turn, dtype] of ['f32', 'bf16'].entries()) {
  // In `npm test` the types take turns.
  const inTurn = (cases) => cases.filter((_, at) => SWEEPS || at % 2 === turn);
  for (const name of inTurn(CASES.filter((one) => !one.endsWith('-stacked')))) {
    test(`${name} in ${dtype}`, async (t) => assertSameBits(t, await open(t, fixturePath(name), { dtype }), 20));
  }
  for (const [name, fields] of inTurn(
    Object.entries({
      mistral: { sliding_window: 70 },
      qwen3_5_text: { linear_key_head_dim: 40, linear_value_head_dim: 72 },
      gpt_oss: { sliding_window: 70, intermediate_size: 300 },
      qwen3_moe: { moe_intermediate_size: 72 },
    }),
  )) {
    test(`a wider ${name} in ${dtype}`, async (t) => {
      const folder = variantOf(t, name, { ...WIDE, ...fields }, { weights: false });
      assertSameBits(t, await open(t, folder, { dtype, fromScratch: true }), 120);
    });
  }
}
