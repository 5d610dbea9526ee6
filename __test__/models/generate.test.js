import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import { generate, loadDecoder, memoryUse, scope, tensor } from '../../dist/index.js';
import { GenerationState } from '../../dist/nn/mixers/generation-state.js';
import { assertNear, CASES, expectedOf, fixturePath, logitsOf, open, variantOf } from './support.js';

// Live memory is counted for the whole process.
const test = ava.serial;

const [TEXT, PROMPT] = expectedOf('llama').documents;
const sample = (decoder, options) => [...generate(decoder, PROMPT, { maxNewTokens: 10, ...options })];

for (const name of CASES) {
  test(`${name}: greedy tokens equal transformers', and the cache gives the logits of a full pass`, async (t) => {
    const [decoder, { greedy, logits }] = [await open(t, fixturePath(name)), expectedOf(name)];
    const state = new GenerationState();
    // LongRoPE outdates the cache of a text that outgrows its short table.
    const isKept = (start) => !decoder.differsBetween(start, TEXT.length);
    const starts = [0, ...[3, 4, 5, 9, 10].filter(isKept)];
    const inPieces = starts.flatMap((length, at) =>
      logitsOf(decoder, [TEXT.slice(length, starts[at + 1])], { past: [{ state, length }] }),
    );
    state.dispose();
    assertNear(t, inPieces, logits.slice(0, TEXT.length * decoder.config.vocabularySize), 'logits');

    // Dropout must be off while generating, and on again afterwards.
    t.deepEqual(sample(decoder.train()), greedy);
    t.true(decoder.modules().every(({ training }) => training));
  });
}

test('the cache moves its rows only when it doubles', (t) => {
  const [state, layer, storages] = [new GenerationState(), {}, []];
  const append = (row) => [
    state.of(layer).append('keys', tensor([[[row, row]]])),
    state.of(layer).append('values', tensor([[[-row - 1, 0]]])),
  ];
  for (let row = 0; row < 32; row++) storages.push(scope(() => append(row)[0].storage));
  const moves = storages.flatMap((storage, row) => (storage === storages[row - 1] ? [] : row));
  t.deepEqual(moves, [0, 1, 2, 4, 8, 16]);
  const rows = Array.from({ length: 33 }, (_, row) => row);
  t.deepEqual(
    scope(() => append(32).map((all) => all.toArray())),
    [rows.flatMap((row) => [row, row]), rows.flatMap((row) => [-row - 1, 0])],
  );
  state.dispose();
  t.throws(() => scope(() => append(0)), { code: 'freed' });
});

test('a text ends before an EOS or stop token, or when the positions are full', async (t) => {
  const { greedy } = expectedOf('mistral');
  const stop = greedy.find((token) => token !== greedy[0]);
  const before = greedy.slice(0, greedy.indexOf(stop));
  const decoder = await open(t, fixturePath('mistral'));
  t.deepEqual(sample(decoder, { stopTokens: [stop] }), before);
  t.deepEqual(sample(await open(t, variantOf(t, 'mistral', { eos_token_id: stop }))), before);
  const folder = variantOf(t, 'mistral');
  writeFileSync(join(folder, 'generation_config.json'), JSON.stringify({ eos_token_id: [99, stop] }));
  t.deepEqual(sample(await open(t, folder)), before);
  t.deepEqual(sample(decoder, { maxNewTokens: 0 }), []);
  t.is(sample(await open(t, fixturePath('gpt2')), { maxNewTokens: Infinity }).length, 32 - PROMPT.length);
});

test('a sample depends on its seed, and each token has a draw of its own', async (t) => {
  const decoder = await open(t, fixturePath('llama'));
  const hot = (seed) => sample(decoder, { temperature: 1e6, maxNewTokens: 40, seed });
  t.deepEqual(hot(1), hot(1));
  t.notDeepEqual(hot(1), hot(2));
  t.true(new Set(hot(1)).size > 12);
  t.deepEqual(sample(decoder, { temperature: 5, topK: 1 }), expectedOf('llama').greedy);
});

test('a seed gives the sample that it gave in the first release', async (t) => {
  const decoder = await open(t, fixturePath('llama'));
  const options = { temperature: 1.5, topK: 12, topP: 0.9, repetitionPenalty: 1.2, seed: 7 };
  t.deepEqual(sample(decoder, options), [19, 10, 8, 0, 8, 8, 0, 22, 1, 15]);
});

test('no native memory is left after a whole, a stopped or a failed generation', async (t) => {
  const decoder = await open(t, fixturePath('qwen2_moe'));
  const { live } = memoryUse();
  sample(decoder, { temperature: 1 });
  t.is(memoryUse().live, live);

  const stopped = generate(decoder, PROMPT);
  // The cache outlives the scope in which the first token is asked for.
  const tokens = [scope(() => stopped.next().value), stopped.next().value];
  t.deepEqual(tokens, expectedOf('qwen2_moe').greedy.slice(0, 2));
  t.true(memoryUse().live > live);
  stopped.return();
  t.is(memoryUse().live, live);

  const failing = generate(decoder, PROMPT);
  failing.next();
  decoder.layers[1].forward = () => {
    throw new Error('from a layer');
  };
  t.throws(() => failing.next(), { message: 'from a layer' });
  t.is(memoryUse().live, live);
});

test('bad arguments are refused at the call', async (t) => {
  const decoder = await open(t, fixturePath('gpt2'));
  const bad = { maxNewTokens: -1, temperature: NaN, topK: 1.5, topP: 0, seed: -1, stopTokens: 2 };
  for (const [name, value] of Object.entries(bad)) {
    t.throws(() => generate(decoder, PROMPT, { [name]: value }), { code: 'argument', message: new RegExp(name) });
  }
  t.throws(() => generate(decoder, []), { code: 'argument', message: /has 0 tokens/ });
  t.throws(() => generate(decoder, Array(33).fill(1)), { code: 'argument', message: /from 1 to 32/ });
  t.throws(() => generate(decoder, [1, 24]), { code: 'index', message: /24 at 1/ });
  t.throws(() => generate(decoder, '12'), { code: 'index' });
  const empty = await loadDecoder(fixturePath('gpt2'));
  t.throws(() => sample(empty), { code: 'state', message: /initialize\(\)/ });
});
