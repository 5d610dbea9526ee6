// Rows for added tokens, and for tokens that a model has never learnt.
import { appendFileSync, cpSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import ava from 'ava';
import * as sl from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { generateText } from '../../dist/jobs/sampling/generate.js';
import { untrainedRows } from '../../dist/models/vocabulary/untrained-rows.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { scratchFolder } from '../support/scratch.js';
import { seededRandom } from '../support/seeded-random.js';
import { SWEEPS } from '../support/sweeps.js';
import { distance, hashesOf, metricsOf, outcomeOf, writeModel, writeRows } from '../trainer/support.js';
import { assertNear, fixturePath, floatsOf, readJson, storedTensors } from './support.js';

const test = ava.serial;
const WIDTH = 16;
const SIZES = { hidden_size: WIDTH, attention_dropout: 0, eos_token_id: 256, max_position_embeddings: 128 };
const [EMBEDDING, HEAD] = ['model.embed_tokens', 'lm_head'];
const CHATML = { chatTemplate: 'chatml', addTokens: ['<|im_start|>', '<|im_end|>'] };
const chat = (question, answer) => ({
  messages: [
    { role: 'user', content: question },
    { role: 'assistant', content: answer },
  ],
});

const rowsIn = (values) =>
  Array.from({ length: values.length / WIDTH }, (_, id) => values.slice(id * WIDTH, (id + 1) * WIDTH));
const tableIn = (folder, module) => rowsIn(floatsOf(storedTensors(folder)[`${module}.weight`]));
const meanOf = (rows) => rows[0].map((_, column) => rows.reduce((sum, row) => sum + row[column], 0) / rows.length);
const trainedIdsIn = (folder) => readJson(folder, 'adapter_config.json').trainable_token_indices;

/** Overwrites rows of a table in a model's file. */
function setRows(folder, module, rows) {
  const path = join(folder, 'model.safetensors');
  const file = readFileSync(path);
  const data = 8 + Number(file.readBigUInt64LE());
  const [start] = JSON.parse(file.toString('utf8', 8, data))[`${module}.weight`].data_offsets;
  for (const [id, row] of rows) file.set(Buffer.from(Float32Array.from(row).buffer), data + start + 4 * WIDTH * id);
  writeFileSync(path, file);
}

/** A model with the byte tokenizer, whose ids end at 257, and a run on a few chats. */
async function setUp(t, fields, extra) {
  const folder = scratchFolder(t);
  const at = (...names) => join(folder, ...names);
  const model = await writeModel(at('base'), 1, { ...SIZES, vocab_size: 258, ...fields });
  writeByteTokenizer(model);
  const data = writeRows(
    at('chats.jsonl'),
    ['a', 'b', 'c', 'd'].map((question) => chat(question, 'ok')),
  );
  const steps = { steps: 2, batchSize: 4, microBatchTokens: 32, lr: 0.01, schedule: 'constant', routerAuxLoss: 0 };
  return { at, options: { model, data, out: at('run'), precision: 'f32', threads: 1, ...steps, ...extra } };
}

/** Gives the notes of the run. */
async function run(options) {
  const notes = [];
  await train(options, { inProcess: !options.ranks, onEvent: ({ message }) => notes.push(message) });
  return notes.join('\n');
}

const lossOf = async (options) => (await sl.evaluate({ precision: 'f32', ...options }, { inProcess: true })).loss;

async function answerOf(options) {
  let text = '';
  for await (const piece of generateText({ prompt: 'a', maxNewTokens: 8, precision: 'f32', ...options })) text += piece;
  return text;
}

test('new and spare rows start at the mean of the trained ones, and a trained row keeps its values', async (t) => {
  const { options } = await setUp(t, { vocab_size: 259 });
  const twins = [200, 201, 202].map((id) => [id, Array(WIDTH).fill(1)]);
  setRows(options.model, HEAD, twins);
  const addTokens = ['<a>', '<|start|>', '<b>', String.fromCharCode(200)];
  const decoder = (await sl.loadDecoder(options.model, { addTokens })).initialize();
  t.teardown(() => decoder.dispose());
  t.deepEqual([...decoder.tokenizer().encode('<a><|start|><b>')], [258, 257, 259]);
  for (const [module, { weight }, untrained] of [
    [EMBEDDING, decoder.input.tokens, []],
    [HEAD, decoder.head, [200, 201, 202]],
  ]) {
    const stored = tableIn(options.model, module).slice(0, 258);
    const mean = meanOf(stored.filter((_, id) => !untrained.includes(id)));
    const expected = [...(untrained.length > 0 ? stored.with(200, mean) : stored), mean, mean];
    assertNear(t, weight.value.toArray(), expected.flat(), module, 1e-7);
  }
});

const TIED = { tie_word_embeddings: true };
const VARIANTS = {
  'in full, untied': [{}, {}],
  'LoRA, tied, on spare rows': [{ ...TIED, vocab_size: 264 }, { loraRank: 2 }],
  'QLoRA, untied, in bf16': [{}, { loraRank: 2, quantize: 'nf4', precision: 'bf16', labelSmoothing: 0.1 }],
  ...(SWEEPS && {
    'LoRA with the head in full': [{}, { loraRank: 2, trainModules: ['lm_head'] }],
    'LoRA on the tables, tied': [TIED, { loraRank: 2, loraDropout: 0.1, loraTargets: ['lm_head', 'embed_tokens'] }],
    'from scratch': [TIED, { fromScratch: true }],
  }),
};

for (const [name, [fields, flags]] of Object.entries(VARIANTS)) {
  test(`added tokens are trained, resumed and exported: ${name}`, async (t) => {
    const { at, options } = await setUp(t, fields, { ...CHATML, ...flags, reproducible: true });
    const { model, data, out, loraRank } = options;
    await run({ ...options, saveMinutes: 1e-9, keep: 100 });
    const stop = join('checkpoints', 'step-000001-microbatch-1');
    for (const part of [stop, 'metrics.jsonl']) cpSync(join(out, part), at('copy', part), { recursive: true });
    const ranks = SWEEPS ? 3 : undefined;
    await run({ ...options, out: at('copy'), resume: true, ranks });
    t.deepEqual(outcomeOf(at('copy')), outcomeOf(out));
    if (SWEEPS) {
      await run({ ...options, out: at('ranks'), ranks: 4, expertParallel: 2, recompute: true });
      t.deepEqual(outcomeOf(at('ranks')), outcomeOf(out));
    }

    await sl.exportCheckpoint(out, { out: at('again') });
    t.deepEqual(hashesOf(at('again')), outcomeOf(out).files);
    await sl.exportCheckpoint(out, { out: at('model'), merge: Boolean(loraRank), exportDtype: 'f32' });
    t.is(readJson(at('model', 'config.json')).vocab_size, fields.vocab_size ?? 260);
    const [before, after] = [model, at('model')].map((folder) => tableIn(folder, EMBEDDING));
    const mean = meanOf(before.slice(0, 258));
    t.true(after[258].every((value, column) => Math.abs(value - mean[column]) > 1e-5));
    if (!loraRank) return t.true((await lossOf({ model: at('model'), data })) < metricsOf(out)[0].loss);
    if (!flags.loraTargets && !flags.precision) t.deepEqual(after.slice(0, 258), before.slice(0, 258));
    const loss = await lossOf({ model, adapter: join(out, 'adapter'), data });
    t.true(loss < metricsOf(out)[0].loss);
    await sl.exportCheckpoint(join(out, 'adapter'), { out: at('folder'), merge: true });
    for (const merged of flags.precision ? ['folder'] : ['model', 'folder'])
      assertNear(t, [await lossOf({ model: at(merged), data })], [loss], merged, 1e-6);
  });
}

test('an adapter trains only the added rows, as `plan` counts, and takes more tokens later', async (t) => {
  const { at, options } = await setUp(t, {}, { ...CHATML, loraRank: 2, loraTargets: ['q_proj'] });
  const { model, data, out } = options;
  const trained = 2 * 2 * (WIDTH + 8) + 2 * 2 * WIDTH;
  t.is((await plan(options)).trained, trained);
  t.regex(await run({ ...options, evalData: data }), new RegExp(`training ${trained} parameters`));
  t.deepEqual(trainedIdsIn(join(out, 'best')), { embed_tokens: [258, 259], lm_head: [258, 259] });
  assertNear(t, [await lossOf({ model, data, ...CHATML })], [metricsOf(out)[0].loss], 'the first loss', 1e-6);

  const more = { ...options, chatTemplate: undefined, adapter: join(out, 'best') };
  for (const [name, flags, ids] of [
    ['more', { addTokens: ['<x>', '<|im_end|>'] }, { embed_tokens: [258, 259, 260], lm_head: [258, 259, 260] }],
    ['whole', { addTokens: undefined, trainModules: ['lm_head'] }, [258, 259]],
  ]) {
    await run({ ...more, ...flags, out: at(name), steps: 1 });
    t.deepEqual(trainedIdsIn(at(name, 'adapter')), ids);
    const start = await lossOf({ model, data, adapter: more.adapter, addTokens: flags.addTokens });
    assertNear(t, [metricsOf(at(name))[0].loss], [start], name, 1e-6);
  }
  const changed = {
    ...options,
    resume: true,
    allowChanges: true,
    steps: 3,
    addTokens: [...CHATML.addTokens].reverse(),
  };
  await t.throwsAsync(run(changed), { code: 'input', message: /--add-tokens was .* cannot change within a run/ });
});

test('new rows learn faster than the adapter, up to two logits a step', async (t) => {
  const { at, options } = await setUp(t, {}, { ...CHATML, loraRank: 2, loraTargets: ['q_proj'], steps: 1 });
  const start = meanOf(tableIn(options.model, HEAD));
  // Adam's first step moves every value by the learning rate.
  for (const [lr, ofRows] of [
    [1e-4, 16e-4],
    [0.05, 2 / WIDTH],
    [0.5, 0.5],
  ]) {
    await run({ ...options, lr, out: at(`${lr}`) });
    const saved = Object.entries(storedTensors(at(`${lr}`, 'adapter'), ''));
    const valuesOf = (pattern) => floatsOf(saved.find(([name]) => pattern.test(name))[1]);
    const moved = rowsIn(valuesOf(/lm_head/))[1].map((value, column) => Math.abs(value - start[column]));
    const farthest = [Math.max(...moved) / ofRows, Math.max(...valuesOf(/lora_B/).map(Math.abs)) / lr];
    assertNear(t, farthest, [1, 1], `at ${lr}`, 1e-3);
  }
});

test("an adapter's own tokenizer is used, also without a template, or if it only lists its added tokens", async (t) => {
  const { at, options } = await setUp(t, {}, { ...CHATML, loraRank: 2, steps: 1 });
  const [adapter, { model }] = [join(options.out, 'adapter'), options];
  await run(options);
  const idsWith = async (loading = {}, adding = {}) => {
    const decoder = await sl.loadDecoder(model, loading);
    sl.loadAdapter(decoder, adapter, adding);
    return [decoder.config.vocabularySize, ...decoder.tokenizer().encode('<|im_end|><x>')];
  };
  const plain = [260, 259, ...Buffer.from('<x>')];
  t.deepEqual(await idsWith(), plain);
  t.deepEqual(await idsWith({ addTokens: CHATML.addTokens }), plain);
  await t.throwsAsync(idsWith({ addTokens: ['<x>'] }), { code: 'state', message: /give addTokens to loadAdapter/ });
  t.deepEqual(await idsWith({}, { addTokens: ['<x>'] }), [261, 259, 260]);
  cpSync(adapter, at('fast'), { recursive: true });
  rmSync(join(adapter, 'chat_template.jinja'));
  writeFileSync(join(adapter, 'tokenizer_config.json'), '{"eos_token": "<|end|>"}');
  const bare = { model, adapter, data: options.data };
  t.is(await lossOf(bare), await lossOf({ ...bare, chatTemplate: join(model, 'chat_template.jinja') }));
  for (const name of ['tokenizer.json', 'tokenizer_config.json']) rmSync(join(adapter, name));
  writeFileSync(join(adapter, 'added_tokens.json'), '{"<|im_end|>": 259, "<|im_start|>": 258}');
  t.deepEqual(await idsWith(), plain);
  writeFileSync(join(adapter, 'added_tokens.json'), '{"<|im_end|>": 257}');
  await t.throwsAsync(idsWith(), { code: 'input', message: /other tokens than the model, and no tokenizer.json/ });
  for (const name of ['tokenizer.json', 'tokenizer_config.json']) cpSync(at('fast', name), join(adapter, name));
  t.deepEqual(await idsWith(), plain);
});

test('a token that the tokenizer has and the model lacks gets a row once the data uses it', async (t) => {
  const { at, options } = await setUp(t, { vocab_size: 257 }, { loraRank: 2 });
  const { model, data, out } = options;
  t.regex(await run(options), /no rows for "<\|start\|>".* from 257 to 258 rows/);
  t.deepEqual(trainedIdsIn(join(out, 'adapter')), { embed_tokens: [257], lm_head: [257] });
  await sl.exportCheckpoint(out, { out: at('merged'), merge: true });
  const loss = await lossOf({ model, adapter: join(out, 'adapter'), data });
  assertNear(t, [await lossOf({ model: at('merged'), data })], [loss], 'merged', 1e-6);

  const texts = { ...options, data: writeRows(at('texts.jsonl'), [{ text: 'plain' }]), out: at('texts') };
  await run(texts);
  t.is(trainedIdsIn(at('texts', 'adapter')), undefined);
  const message = /tokens from id 257 on, .* export the checkpoint and start a new run/;
  await t.throwsAsync(run({ ...texts, data, resume: true, allowChanges: true, steps: 3 }), { message });
  await run({ ...options, adapter: at('texts', 'adapter'), out: at('anew') });
  t.deepEqual(trainedIdsIn(at('anew', 'adapter')), { embed_tokens: [257], lm_head: [257] });
});

test('a run of the first release still skips tokens that only the tokenizer has', async (t) => {
  const stored = (...names) => fixturePath('..', 'format-2', ...names);
  const { options, losses } = readJson(stored('expected.json'));
  const folder = scratchFolder(t);
  const [model, data, out] = ['base', 'data.jsonl', 'run'].map((name) => join(folder, name));
  for (const path of [model, data, out]) cpSync(stored(basename(path)), path, { recursive: true });
  const vocab = Object.fromEntries(Array.from({ length: 31 }, (_, id) => [`t${id}`, id]));
  const tokenizer = { model: { type: 'WordLevel', vocab, unk_token: 't0' }, added_tokens: [] };
  writeFileSync(join(model, 'tokenizer.json'), JSON.stringify(tokenizer));
  writeFileSync(join(model, 'tokenizer_config.json'), '{"additional_special_tokens": ["<new>"]}');
  appendFileSync(data, '{"input_ids": [1, 31, 2]}\n');
  const resumed = { ...options, model, data, out, resume: true, skipBadRows: true };
  await run(resumed);
  assertNear(
    t,
    metricsOf(out).map(({ loss }) => loss),
    losses,
    'losses',
  );
  t.regex(await run({ ...resumed, steps: 5 }), /resuming from/);
});

test('an end token that was never trained is trained beside the adapter, so that the model stops', async (t) => {
  const { at, options } = await setUp(
    t,
    { vocab_size: 272 },
    { loraRank: 4, steps: 25, lr: 0.04, microBatchTokens: 128 },
  );
  const { model, out } = options;
  const unused = [256, ...Array.from({ length: 14 }, (_, index) => 258 + index)];
  const row = tableIn(model, HEAD)[256];
  setRows(
    model,
    HEAD,
    unused.map((id) => [id, row.map((value, column) => value + 1e-3 * Math.sin(id * column))]),
  );
  setRows(model, EMBEDDING, [[257, Array(WIDTH).fill(0)]]);
  const notes = await run(options);
  t.regex(notes, /never learnt "<\|end\|>", "<\|start\|>"; training those rows/);
  t.regex(notes, new RegExp(`training ${(await plan(options)).trained.toLocaleString('en-US')} parameters`));
  const ids = { embed_tokens: [257], lm_head: [256] };
  t.deepEqual(trainedIdsIn(join(out, 'adapter')), ids);
  await sl.exportCheckpoint(out, { out: at('merged'), merge: true });
  t.is(await answerOf({ model: at('merged') }), 'ok');
  const input_ids = [257, ...Buffer.from('user\na'), 256, 257, ...Buffer.from('assistant\nok'), 256];
  const end = writeRows(at('end.jsonl'), [{ input_ids, labels: input_ids.map(() => -100).with(-1, 256) }]);
  // Among 15 equal rows, a frozen one could have a fifteenth at most.
  t.true((await lossOf({ model: at('merged'), data: end })) < Math.log(2));

  const data = writeRows(at('other.jsonl'), [{ input_ids: [1, 2, 260, 3] }]);
  await run({ ...options, data, steps: 26, resume: true, allowChanges: true });
  t.deepEqual(trainedIdsIn(join(out, 'adapter')), ids);

  const frozen = { ...options, out: at('frozen'), steps: 1, freezeUntrainedRows: true };
  await run(frozen);
  t.is(trainedIdsIn(at('frozen', 'adapter')), undefined);
  await t.throwsAsync(run({ ...frozen, loraRank: undefined }), { message: /is for training adapters/ });
  const thawed = { ...frozen, steps: 2, resume: true, allowChanges: true, freezeUntrainedRows: false };
  await t.throwsAsync(run(thawed), { message: /was on, and is off/ });
  if (!SWEEPS) return;
  const few = { ...options, steps: 3, optimizer: 'sgd', microBatchTokens: 32 };
  await run({ ...few, out: at('one') });
  await run({ ...few, out: at('many'), ranks: 6, replicas: 2, expertParallel: 3 });
  t.true(distance(at('one'), at('many')) < 2e-6);
});

test('untrained rows are told from trained ones in tables of any size and scale', (t) => {
  const random = seededRandom(1);
  const normal = () => Math.sqrt(-2 * Math.log(1 - random())) * Math.cos(2 * Math.PI * random());
  for (const [count, width, scale, narrow] of [
    [1200, 72, 0.02],
    [300, 16, 5],
    [300, 3, 1, true],
  ]) {
    // Real tables are off centre, and a few of their columns are far wider than the rest.
    const draw = (spread, centre) =>
      Array.from(
        { length: width },
        (_, column) => (centre?.[column] ?? scale) + spread * scale * normal() * (column === 0 ? 30 : 1),
      );
    const rows = Array.from({ length: count }, () => draw(1));
    const search = () => {
      const values = new Float32Array(count * width);
      for (const [id, row] of rows.entries()) values.set(row, id * width);
      const initializer = ({ start, length }) => sl.tensor(values.subarray(start, start + length), { device: 'cpu' });
      return untrainedRows({ shape: [count, width], initializer, path: '' }, [...rows.keys()], 9);
    };
    rows[9] = Array(width).fill(0);
    t.deepEqual(search(), [], 'a padding row alone');
    if (narrow) continue;
    rows[9] = draw(1);
    for (const id of [20, 21, 22]) rows[id] = draw(0.02, rows[23]);
    [rows[30], rows[40], rows[41]] = [Array(width).fill(1e-20), rows[count - 1], draw(0.4, rows[42])];
    rows[50] = meanOf(rows);
    t.deepEqual(search(), [20, 21, 22, 23, 30, 40, 50, count - 1]);
    [rows[60], rows[61]] = [Array(width).fill(1e30), Array(width).fill(Number.NaN)];
    t.deepEqual(search(), [20, 21, 22, 23, 30, 40, count - 1], 'with damaged rows');
  }
});
