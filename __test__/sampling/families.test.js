// What a sequence gets depends on nothing around it and has the training pass's bits, and groups change no result.
import ava from 'ava';
import {
  addAdapter,
  backward,
  generate,
  loadDecoder,
  memoryUse,
  nn,
  ops,
  quantizeBase,
  Sampler,
  scope,
  setFullTensor,
} from '../../dist/index.js';
import { defaultDevice } from '../../dist/tensor/device.js';
import { assertNear, CASES, fixturePath, logitsOf, open, packed, variantOf } from '../models/support.js';
import { SWEEPS } from '../support/sweeps.js';
import { episodesOf, inTraining, REQUESTS, rowsOfPasses, total } from './support.js';

// Live memory is counted for the whole process.
const test = ava.serial;
const IS_CPU = defaultDevice() === 'cpu';

/** Between them they have each kind of mixer and of position. */
const QUICK = ['gemma4_text-layers', 'qwen3_5_moe_text', 'phi3-longrope'];
const ON_GPU = [...QUICK, 'gpt_oss', 'deepseek_v3', 'lfm2'];
const NAMES = IS_CPU ? (SWEEPS ? CASES : QUICK) : SWEEPS ? ON_GPU : ['mixtral'];

async function assertSamplesAlike(t, decoder, requests, allLimits) {
  // On a GPU, the first pass moves weights together.
  logitsOf(decoder, [[1]]);
  const { live } = memoryUse();
  const sample = (limits) => episodesOf(new Sampler(decoder, { ...limits, recordsExperts: true }), requests);
  const together = await sample({});
  t.true(new Set(together.map(({ tokens }) => String(tokens))).size > requests.length / 2);
  for (const episode of together) {
    if (IS_CPU) t.deepEqual(episode.logProbabilities, inTraining(decoder, episode));
    else assertNear(t, episode.logProbabilities, inTraining(decoder, episode), 'log-probabilities', 1e-3);
  }
  for (const limits of IS_CPU ? allLimits : []) t.deepEqual(await sample(limits), together, JSON.stringify(limits));
  t.is(memoryUse().live, live);
}

const TIGHT = [{ cacheTokens: 27, passTokens: 3 }, ...(SWEEPS ? [{ maxSequences: 1 }] : [])];

for (const name of NAMES) {
  for (const dtype of SWEEPS && IS_CPU ? ['f32', 'bf16'] : ['f32']) {
    test(`${name} in ${dtype}: samples depend on no neighbour and no limit`, async (t) => {
      const requests = IS_CPU ? REQUESTS : REQUESTS.slice(1, 4);
      await assertSamplesAlike(t, await open(t, fixturePath(name), { dtype }), requests, TIGHT);
    });
  }
}

const WIDE = { hidden_size: 96, head_dim: 64, sliding_window: 70, vocab_size: 1300, max_position_embeddings: 256 };

for (const dtype of IS_CPU ? ['f32', 'bf16'] : []) {
  test(`in ${dtype}, so do those that span several tiles of keys`, async (t) => {
    const folder = variantOf(t, 'mistral', WIDE, { weights: false });
    const prompt = Array.from({ length: 185 }, (_, at) => (at * at) % 1300);
    const requests = REQUESTS.slice(0, 3).map((request) => ({ ...request, prompt, maxTokens: 14 }));
    await assertSamplesAlike(t, await open(t, folder, { dtype, fromScratch: true }), requests, [{ passTokens: 50 }]);
  });
}

test('so do those with an adapter on a quantized base and on the head, which is widened once', async (t) => {
  const decoder = await loadDecoder(fixturePath('llama-biases'));
  t.teardown(() => decoder.dispose());
  addAdapter(decoder, { rank: 2, dropout: 0.5, targets: ['q_proj', 'v_proj', 'lm_head'] });
  quantizeBase(decoder);
  for (const { b } of decoder.modules().flatMap(({ lora }) => lora ?? [])) b.reset({ initializer: nn.normal(0.3) });
  await assertSamplesAlike(t, decoder.initialize().train(false), REQUESTS.slice(0, 4), TIGHT);

  const { lora } = decoder.head;
  let [copies, { widenWeight }] = [0, lora];
  lora.widenWeight = (weight) => ++copies && widenWeight.call(lora, weight);
  const tokens = generate(decoder, [1, 2], { maxNewTokens: 5 });
  const first = [tokens.next(), tokens.next()];
  t.is(copies, 1);
  scope(() => setFullTensor(lora.b, ops.neg(lora.b.value)));
  t.is([...first, ...tokens].length, 5);
  t.is(copies, 2, 'again after a step');
});

const START = [3, 9, 4, 1, 7];
/** A pair; a document alone; and a group with a longer match, a repeat, a start of another, and an empty one. */
const DOCUMENTS = [
  ...[
    [...START, 2, 2],
    [...START, 8],
  ],
  [...START, 2],
  ...[[5, 6, 1, 1], [5, 2, 3, 3], [5, 2, 3, 9, 10, 11, 12, 13, 14, 15], [5, 6, 1, 1], [5, 2], []],
];
const GROUPS = [2, 1, 0, 6];

/** A loss in which every row, and every router's probabilities, count in a way of their own. */
function resultsOf(decoder, groups) {
  return scope(() => {
    const batch = packed(DOCUMENTS);
    const { hidden, routings } = decoder.call({ ...batch, groups });
    const weights = ops.sin(ops.arange(0, hidden.size, { dtype: 'f32' })).reshape(hidden.shape);
    const balance =
      routings.length > 0
        ? ops.balancingLoss(
            routings,
            batch.boundaries,
            DOCUMENTS.map((_, at) => at),
          )
        : 0;
    const forward = { hidden: hidden.toArray(), counts: routings.map(({ counts }) => counts.read()) };
    const gradients = backward(ops.add(ops.sum(ops.mul(hidden, weights)), balance));
    return { forward, gradients: decoder.parameters().flatMap((one) => gradients.get(one)?.toArray() ?? []) };
  });
}

for (const name of NAMES) {
  test(`${name}: groups save the rows that documents start with in common, and change no result`, async (t) => {
    const decoder = (await open(t, fixturePath(name), { dtype: 'f32' })).train(false);
    logitsOf(decoder, [[1]]);
    const [{ live }, rows, apart] = [memoryUse(), rowsOfPasses(decoder), resultsOf(decoder)];
    for (const recomputes of [false, true]) {
      for (const layer of decoder.layers) layer.recomputes = recomputes;
      const shared = resultsOf(decoder, GROUPS);
      if (IS_CPU) t.deepEqual(shared.forward, apart.forward);
      else assertNear(t, shared.forward.hidden, apart.forward.hidden, 'the hidden state');
      assertNear(t, shared.gradients, apart.gradients, 'gradients');
    }
    const all = total(DOCUMENTS.map(({ length }) => length));
    // Under LongRoPE the two longest documents turn by another table, and share nothing.
    const saved = decoder.differsBetween(4, 10) ? 7 : 15;
    t.deepEqual(rows, [all, all - saved, all - saved]);
    t.is(memoryUse().live, live);
  });
}
