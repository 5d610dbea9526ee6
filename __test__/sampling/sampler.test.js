// How a sampler spends its passes and its memory, how turns end, and what it refuses.
import { setImmediate, setTimeout } from 'node:timers/promises';
import ava from 'ava';
import {
  generateMany,
  loadDecoder,
  Mesh,
  memoryUse,
  ops,
  resetPeakMemory,
  Sampler,
  scope,
  setFullTensor,
  shardDecoder,
  world,
} from '../../dist/index.js';
import { Passes } from '../../dist/models/generation/passes.js';
import { Scheduler } from '../../dist/models/generation/scheduler.js';
import { useMetaDevice } from '../../dist/tensor/meta.js';
import { assertNear, expectedOf, fixturePath, logitsOf, open, packed, variantOf } from '../models/support.js';
import { range } from '../support/arrays.js';
import { episodesOf, REQUESTS, rowsOfPasses, total } from './support.js';

// Live memory is counted for the whole process.
const test = ava.serial;

const PROMPT = expectedOf('llama').documents[1];
const [HOT, ON] = [{ seed: 0, temperature: 1 }, { stopTokens: [] }];

async function answer(sampler, prompt, options) {
  const sequence = sampler.open(prompt, { ...HOT, key: [], ...options });
  return await sequence.turn(ON).finally(() => sequence[Symbol.dispose]());
}

test('sequences that run alone have a pass each, and the same passes when they are computed again', async (t) => {
  const decoder = await open(t, fixturePath('llama'));
  const [rows, scheduler] = [rowsOfPasses(decoder), new Scheduler(new Passes(decoder), { runsAlone: true })];
  const sequences = [0, 1].map((key) => scheduler.open(range(5), { ...HOT, key: [key], maxTokens: 20 }));
  const passesOfTurn = (some, tokens) => {
    for (const sequence of some) {
      let count = 0;
      sequence.turn({ ...ON, onToken: () => ++count === tokens });
    }
    while (scheduler.hasWork) scheduler.step();
    return rows.splice(0);
  };
  t.deepEqual(passesOfTurn(sequences, 2), [4, 1, 1, 1, 1]);
  for (const sequence of sequences) sequence.append([1, 2]);
  t.deepEqual(passesOfTurn([sequences[0]], 1), [3]);
  scheduler.clear();
  t.deepEqual(passesOfTurn([sequences[1]], 1), [4, 1, 1, 3]);
  scheduler[Symbol.dispose]();
});

test('sequences run alone only on the GPUs of a reproducible mesh', async (t) => {
  const mostRows = async (device, reproducible) => {
    const decoder = await loadDecoder(fixturePath('llama'), { fromScratch: true, dtype: 'f32' });
    const meta = useMetaDevice(device);
    try {
      const model = shardDecoder(decoder, new Mesh(world(), { reproducible }), { device });
      const rows = rowsOfPasses(decoder);
      new Sampler(model).rehearse({ prompts: 1, samples: 3, promptTokens: 1, maxTokens: 2 });
      return Math.max(...rows);
    } finally {
      decoder.dispose();
      meta[Symbol.dispose]();
    }
  };
  t.deepEqual([await mostRows('cuda', true), await mostRows('cuda', false), await mostRows('cpu', true)], [1, 3, 3]);
});

for (const name of ['llama', 'lfm2']) {
  test(`${name}: a prompt is computed once for all its samples, and one that ends gives its place to the next`, async (t) => {
    const decoder = await open(t, fixturePath(name));
    const [rows, lengths] = [rowsOfPasses(decoder), [6, 1, 2, 3]];
    const sampler = new Sampler(decoder, { maxSequences: 2, passTokens: 4 });
    const sample = (maxTokens, key) => answer(sampler, range(11), { key: [key], maxTokens });
    await sampler.serve(() => Promise.all(lengths.map(sample)));
    t.deepEqual(rows, [4, 4, 2, 2, 2, 2, 2, 2, 2]);
  });
}

test('sequences that rest are computed again when nothing else could run', async (t) => {
  const decoder = await open(t, fixturePath('lfm2'));
  const run = async (limits) => {
    const sampler = new Sampler(decoder, limits);
    const sequences = range(4).map((key) => sampler.open([1, 2, key % 2, 4], { ...HOT, key: [key], maxTokens: 6 }));
    const turns = () => Promise.all(sequences.map((sequence) => sequence.turn({ ...ON, onToken: () => true })));
    return await sampler.serve(async () => [await turns(), await turns(), await turns()]);
  };
  t.deepEqual(await run({ cacheTokens: 10 }), await run({}));
});

test('the cache stays within its budget, and a rehearsal on the meta device counts it', async (t) => {
  const sizes = {
    hidden_size: 16,
    head_dim: 256,
    num_hidden_layers: 6,
    num_attention_heads: 1,
    num_key_value_heads: 1,
  };
  const folder = variantOf(t, 'llama', { ...sizes, max_position_embeddings: 99 }, { weights: false });
  const [tokenBytes, limits] = [6 * 2 * 256 * 4, { cacheTokens: 160, passTokens: 8 }];
  const decoder = await open(t, folder, { fromScratch: true, dtype: 'f32' });
  const { live } = memoryUse();
  let held = 0;
  resetPeakMemory();
  const sampler = new Sampler(decoder, limits);
  const sample = async (key) => {
    await answer(sampler, [key >> 1, ...range(9)], { key: [key], maxTokens: 30 });
    held = Math.max(held, memoryUse().live - live);
  };
  await sampler.serve(() => Promise.all(range(8).map(sample)));
  const peak = memoryUse().peak - live;
  t.true(held <= 160 * tokenBytes && held > 120 * tokenBytes, `${held / tokenBytes} tokens`);

  const unplaced = await loadDecoder(folder, { fromScratch: true, dtype: 'f32' });
  const meta = useMetaDevice('cpu');
  t.teardown(() => meta[Symbol.dispose]());
  const planned = unplaced.initialize();
  const before = memoryUse().live;
  resetPeakMemory();
  new Sampler(planned, limits).rehearse({ prompts: 4, samples: 2, promptTokens: 10, maxTokens: 30 });
  assertNear(t, [memoryUse().peak - before], [peak], 'the peak', 0.1);
  t.is(memoryUse().live, before);
  planned.dispose();
});

test('a turn ends by a stop token, by its caller or by its length, which spans all turns', async (t) => {
  const [decoder, { greedy }] = [await open(t, fixturePath('llama')), expectedOf('llama')];
  const sampler = new Sampler(decoder);
  const start = () => sampler.open(PROMPT, { seed: 0, key: [], maxTokens: 6 });
  const brief = async (turn) => ({ ...(await turn), logProbabilities: undefined });
  await sampler.serve(async () => {
    const [sequence, seen] = [start(), []];
    const first = await brief(sequence.turn({ stopTokens: [greedy[0]], onToken: (token) => seen.push(token) }));
    t.like(first, { tokens: greedy.slice(0, 1), ended: 'stop' });
    t.deepEqual(seen, []);
    t.like(await sequence.turn({ ...ON, onToken: () => true }), { tokens: greedy.slice(1, 2), ended: 'caller' });
    sequence.append(greedy.slice(2, 4));
    t.like(await sequence.turn(ON), { tokens: greedy.slice(4, 6), ended: 'length' });
    sequence.append(Array(1000).fill(1));
    t.deepEqual(await sequence.turn(ON), { tokens: [], logProbabilities: [], ended: 'length' });

    const left = start();
    const turn = left.turn(ON);
    await t.throwsAsync(left.turn(ON), { code: 'state', message: /in a turn/ });
    left[Symbol.dispose]();
    t.like(await turn, { ended: 'caller' });
    t.throws(() => left.append([1]), { code: 'state', message: /disposed/ });
  });
});

test('a later serve samples with the weights of its time, and one that waits runs no pass', async (t) => {
  const decoder = await open(t, fixturePath('llama'));
  const sampler = new Sampler(decoder);
  const [options, once] = [
    { seed: 0, key: [], maxTokens: 5 },
    { ...ON, onToken: () => true },
  ];
  const [sequence, rows] = [sampler.open(PROMPT, options), rowsOfPasses(decoder)];
  const { tokens } = await sampler.serve(() => setTimeout(30).then(() => sequence.turn(once)));
  t.is(rows.length, 2);
  const { weight } = decoder.layers[0].attention.value;
  scope(() => setFullTensor(weight, ops.neg(weight.value)));
  const fresh = sampler.open([...PROMPT, ...tokens], options);
  const [old, anew] = await sampler.serve(() => Promise.all([sequence.turn(once), fresh.turn(once)]));
  t.deepEqual(old, anew);
});

test('a failure rejects the serve and frees all memory, and the sampler serves again', async (t) => {
  const decoder = await open(t, fixturePath('lfm2'));
  const sampler = new Sampler(decoder);
  const [{ live }, before] = [memoryUse(), await episodesOf(sampler, REQUESTS.slice(0, 2))];
  const failing = async (onToken) => {
    const open = (key) => sampler.open(PROMPT, { ...HOT, key: [key], maxTokens: 9 });
    await Promise.all([open(0).turn(ON), open(1).turn({ ...ON, onToken })]);
  };
  const refuse = () => {
    throw new Error('from the caller');
  };
  await t.throwsAsync(
    sampler.serve(() => failing(refuse)),
    { message: 'from the caller' },
  );
  t.is(memoryUse().live, live);
  t.deepEqual(await episodesOf(sampler, REQUESTS.slice(0, 2)), before);
  const { weight } = decoder.head.norm;
  scope(() => setFullTensor(weight, ops.mul(weight.value, Number.NaN)));
  await t.throwsAsync(
    sampler.serve(() => failing()),
    { code: 'model', message: /diverged/ },
  );
});

test('bad arguments are refused', async (t) => {
  const decoder = await open(t, fixturePath('mixtral'));
  const good = { seed: 0, key: [], maxTokens: 4 };
  t.throws(() => new Sampler(decoder, { maxSequences: 0 }), { code: 'argument', message: /maxSequences is 0/ });
  t.throws(() => new Sampler({}), { code: 'argument', message: /shardDecoder/ });
  const sampler = new Sampler(decoder, { cacheTokens: 8 });
  for (const [name, value] of Object.entries({ seed: undefined, key: [0.5], maxTokens: -1, topP: 0, stop: 'x' }))
    t.throws(() => sampler.open([1], { ...good, [name]: value }), { code: 'argument', message: new RegExp(name) });
  t.throws(() => sampler.open(range(5), good), { code: 'argument', message: /raise it to 9/ });
  t.throws(() => sampler.open([1], good).append([999]), { code: 'index', message: /999/ });
  sampler.dispose();
  t.throws(() => sampler.open([1], good), { code: 'state' });
  await t.throwsAsync(sampler.serve(setImmediate), { code: 'state' });

  const [{ topK, experts }, width] = [decoder.routers[0], total(decoder.routers.map(({ topK }) => topK))];
  const call = (more) => () => logitsOf(decoder, [[1], [2]], more);
  t.throws(call({ groups: [1] }), { code: 'shape', message: /its 2 documents/ });
  t.throws(call({ experts: new Int32Array(3) }), { code: 'shape', message: /has 3 experts/ });
  for (const first of [
    [experts, 0],
    [1, 1],
    [-1, 0],
  ]) {
    const given = new Int32Array(2 * width).fill(-1);
    given.set(first.slice(0, topK));
    t.throws(call({ experts: given }), { code: 'index', message: /token 0/ });
  }
  t.throws(() => generateMany(decoder, 'Hello'), { message: /list of prompts/ });
  t.throws(() => generateMany(decoder, [], { stop: ['x'] }), { message: /tokenizer/ });
  await t.throwsAsync(generateMany(decoder, ['Hello']).next(), { message: /give a tokenizer/ });
});

test("a pass takes the experts that it is given, also in groups, and a sampler records the router's", async (t) => {
  const decoder = await open(t, fixturePath('qwen2_moe'));
  const [{ tokens, experts }] = await episodesOf(new Sampler(decoder, { recordsExperts: true }), REQUESTS.slice(0, 1));
  const width = experts.length / tokens.length;
  const chosen = (documents, more) =>
    scope(() => {
      const { routings } = decoder.call({ ...packed(documents), ...more });
      return ops
        .concat(
          routings.map((routing) => routing.experts),
          1,
        )
        .toArray();
    });
  const own = chosen([tokens]);
  t.deepEqual(experts, [...own.slice(0, -width), ...Array(width).fill(-1)]);
  t.deepEqual(logitsOf(decoder, [tokens], { experts: Int32Array.from(experts) }), logitsOf(decoder, [tokens]));

  const others = own.map((expert, at) => (at < 4 * width ? expert : (expert + 1) % decoder.routers[0].experts));
  const given = { experts: Int32Array.from([...own, ...others]), groups: [2] };
  const rows = rowsOfPasses(decoder);
  t.deepEqual(chosen([tokens, tokens], given), [...own, ...others]);
  t.deepEqual(rows, [2 * tokens.length - 4]);
  t.notDeepEqual(logitsOf(decoder, [tokens], { experts: Int32Array.from(others) }), logitsOf(decoder, [tokens]));
});

test('groups share nothing under dropout', async (t) => {
  const decoder = await open(t, fixturePath('gpt2'));
  const [rows, documents] = [
    rowsOfPasses(decoder),
    [
      [1, 2, 3],
      [1, 2, 4],
    ],
  ];
  for (const training of [true, false]) logitsOf(decoder.train(training), documents, { groups: [2] });
  t.deepEqual(rows, [6, 4]);
});

/** Stands in for a tokenizer, with a letter for each token. */
const LETTERS = {
  specialTokens: [],
  encode: (text) => [...text].map((letter) => letter.charCodeAt(0) - 97),
  decodeStream: () => ({ push: (token) => String.fromCharCode(97 + token), flush: () => '' }),
};

async function textsOf(pieces) {
  const texts = {};
  for await (const { prompt, sample, text, ended } of pieces)
    texts[[prompt, sample]] = (texts[[prompt, sample]] ?? '') + text + (ended ? ` ${ended}` : '');
  return texts;
}

test('generateMany streams all answers, each up to its stop string, and leaving it frees all memory', async (t) => {
  const decoder = await open(t, variantOf(t, 'llama', { eos_token_id: null }));
  const options = { tokenizer: LETTERS, samples: 2, temperature: 3, maxNewTokens: 8 };
  const [{ live }, prompts] = [memoryUse(), ['abc', [4, 5]]];
  const whole = await textsOf(generateMany(decoder, prompts, options));
  t.true(Object.values(whole).every((text) => /^.{8} length$/.test(text)));
  t.is(new Set(Object.values(whole)).size, 4);
  const stop = whole['1,0'].slice(3, 5);
  const cut = (text) => (text.slice(0, 8).includes(stop) ? `${text.slice(0, text.indexOf(stop))} stop` : text);
  const expected = Object.fromEntries(Object.entries(whole).map(([key, text]) => [key, cut(text)]));
  t.deepEqual(await textsOf(generateMany(decoder, prompts, { ...options, stop: [stop], maxSequences: 1 })), expected);

  const rows = rowsOfPasses(decoder);
  const endless = (function* () {
    for (;;) yield [1];
  })();
  for await (const _ of generateMany(decoder, endless, options)) break;
  t.is(rows.length, 1);
  t.is(memoryUse().live, live);
});

test('generateMany waits for a slow reader', async (t) => {
  const decoder = await open(t, variantOf(t, 'llama', { eos_token_id: null }));
  const [count, rows] = [2000, rowsOfPasses(decoder)];
  for (const leaves of [true, false]) {
    const pieces = generateMany(decoder, Array(count).fill([1]), { maxNewTokens: 1, maxSequences: 256 });
    rows.length = 0;
    await pieces.next();
    // Each turn of the event loop could run a pass, and 8 would answer all.
    for (let turn = 0; turn < 30; turn++) await setImmediate();
    t.true(rows.length < 8, `${rows.length} passes`);
    let read = 1;
    if (leaves) await pieces.return();
    else for await (const _ of pieces) read++;
    t.is(read, leaves ? 1 : 2 * count);
  }
});
