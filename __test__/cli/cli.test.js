import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import { evaluate } from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { isUsersMistake } from '../../dist/options/parse-options.js';
import { FORMAT_VERSION } from '../../dist/records/format/manifest.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { expectedOf, fixturePath, readJson, storedTensors, withTensors } from '../models/support.js';
import { inSweeps, SWEEPS, sampled } from '../support/sweeps.js';
import {
  assertFails,
  cli,
  distance,
  metricsOf,
  randomRows,
  tinyRun,
  writeModel,
  writeRows,
} from '../trainer/support.js';

const test = ava.serial;
const { documents, loss: transformersLoss } = expectedOf('mixtral');
const rowsOf = (lists) => lists.map((tokens) => ({ input_ids: tokens }));

test('train writes run.json, a line per step, and a model; inspect describes its checkpoint', async (t) => {
  const { options } = await tinyRun(t, { ranks: 3, expertParallel: 3, epochs: 1, warmupSteps: 1 });
  const { status, stdout, stderr } = await cli('train', options);
  t.deepEqual([status, stdout], [0, ''], stderr);
  t.regex(stderr, /3 ranks.*over shm, expert-parallel 3[\s\S]*step 3\/3 +loss \d.*tokens\/s/);

  const run = readJson(options.out, 'run.json');
  const sizes = Object.values(storedTensors(options.model)).map(({ bytes }) => bytes.length / 4);
  t.like(run, { device: 'cpu', transport: 'shm', expertParallel: 3, options: { batchSize: 4 }, finished: true });
  t.is(
    run.ranks.reduce((total, { parameters }) => total + parameters, 0),
    sizes.reduce((a, b) => a + b),
  );

  const metrics = metricsOf(options.out);
  const targets = randomRows(10).reduce((total, row) => total + row.input_ids.length - 1, 0);
  t.deepEqual(
    metrics.map(({ step, lr }) => [step, lr]),
    [
      [1, 0],
      [2, 0.01],
      [3, 0.005],
    ],
  );
  t.is(
    metrics.reduce((total, { tokens }) => total + tokens, 0),
    targets,
  );
  t.is(
    metrics.flatMap(({ expertLoad }) => expertLoad.flat()).reduce((a, b) => a + b),
    2 * (targets + 10),
  );

  t.like(JSON.parse((await cli('inspect', options.out, '--json')).stdout), {
    version: FORMAT_VERSION,
    ranks: 3,
    run: { step: 3, examples: 10 },
  });
  t.regex((await cli('inspect', options.out)).stdout, /step-000003 is whole[\s\S]*3 of 3 steps/);
});

test("eval --json prints one line with transformers' loss, also on more ranks than rows", async (t) => {
  const { at } = await tinyRun(t);
  const data = writeRows(at('two.jsonl'), rowsOf(documents));
  for (const ranks of sampled([1, 3], 0)) {
    const { stdout } = await cli('eval', { model: fixturePath('mixtral'), data, ranks, json: true });
    const { loss, perplexity, accuracy: _, ...counts } = JSON.parse(stdout);
    t.deepEqual([stdout.split('\n').length, counts, perplexity], [2, { tokens: 13, examples: 2 }, Math.exp(loss)]);
    t.true(Math.abs(loss - transformersLoss) < 1e-5);
  }
});

test('a model learns text from scratch, and generate gives it back', async (t) => {
  const { at } = await tinyRun(t);
  writeByteTokenizer(at('config'));
  const sizes = {
    vocab_size: 258,
    hidden_size: 32,
    intermediate_size: 64,
    num_hidden_layers: 1,
    num_attention_heads: 2,
  };
  writeFileSync(at('config', 'config.json'), JSON.stringify({ model_type: 'llama', eos_token_id: 256, ...sizes }));
  writeFileSync(at('text.txt'), 'The quick brown fox jumps.');
  await train({ model: at('config'), fromScratch: true, data: at('text.txt'), out: at('run'), steps: 120, lr: 0.01 });
  const { stdout } = await cli('generate', {
    model: at('run', 'model'),
    prompt: 'The qu',
    raw: true,
    maxNewTokens: 20,
  });
  t.is(stdout, 'ick brown fox jumps.\n');
});

inSweeps(test)("every layout gives one process's run, from scratch and with dropout", async (t) => {
  const { at, options } = await tinyRun(t, { fromScratch: true, steps: 4, optimizer: 'sgd', momentum: 0.9, lr: 0.2 });
  await train({ ...options, microBatchTokens: 1000 });
  for (const [index, layout] of [
    { ranks: 3, recompute: true },
    { ranks: 4, expertParallel: 2 },
  ].entries()) {
    await train({ ...options, ...layout, out: at(`layout-${index}`) });
    t.true(distance(options.out, at(`layout-${index}`)) < 2e-6, JSON.stringify(layout));
  }
});

test('bf16 follows f32 closely, is saved as bf16, and its masters keep steps that bf16 would round away', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 6, lr: 1e-5, ranks: 2, precision: 'bf16' });
  const model = await writeModel(at('dense'), 1, { mlp_only_layers: [0, 1] });
  await train({ ...options, model, exportDtype: 'bf16', ranks: SWEEPS ? 2 : 1 });
  await train({ ...options, model, ranks: 1, out: at('f32'), precision: 'f32' });
  await train({ ...options, model, out: at('masters'), exportDtype: 'f32' });
  t.true(distance(at('masters'), at('f32')) < 0.01);
  t.deepEqual([...new Set(Object.values(storedTensors(at('run', 'model'))).map(({ dtype }) => dtype))], ['BF16']);
  const norms = ['masters', 'f32'].map(
    (out) => storedTensors(at(out, 'model'))['model.norm.weight'].bytes.readFloatLE(0) - 1,
  );
  t.true(norms[0] !== 0 && Math.abs(norms[0] / norms[1] - 1) < 0.1, String(norms));
});

test('a step without targets warns and updates nothing, and the schedule moves on', async (t) => {
  const { at, options } = await tinyRun(t, { batchSize: 1, shuffle: false, ranks: SWEEPS ? 2 : 1 });
  const rows = [{ input_ids: [1, 2], labels: [-100, -100] }, { input_ids: [1, 2, 3] }];
  const { stderr } = await cli('train', { ...options, data: writeRows(at('masked.jsonl'), rows) });
  t.regex(stderr, /warning: step 1 has no targets/);
  t.like(metricsOf(options.out), [
    { loss: null, gradNorm: null, tokens: 0 },
    { lr: 0.005, tokens: 2 },
  ]);
});

inSweeps(test)(
  'steps without a finite gradient are skipped on all ranks, and several in a row end the run',
  async (t) => {
    const { at, options } = await tinyRun(t, { ranks: 2, batchSize: 2, shuffle: false, steps: 20, lr: 0 });
    const model = withTensors(t, 'mixtral', (tensors) => {
      const { bytes, shape } = tensors['model.embed_tokens.weight'];
      bytes.fill(0xff, 0, bytes.length / shape[0]);
      return tensors;
    });
    const [good, bad] = [
      [
        [1, 2],
        [3, 4],
      ],
      [
        [1, 2],
        [0, 4],
      ],
    ];
    const data = writeRows(at('nan.jsonl'), rowsOf([bad, good, bad, bad, bad, bad, bad].flat()));
    const ended = await cli('train', { ...options, model, data });
    assertFails(t, ended, 1, /warning: step 1 was skipped[\s\S]*not finite in 5 steps in a row; lower --lr/);
    t.deepEqual(
      metricsOf(options.out).map(({ skipped = false }) => skipped),
      [true, false, true, true, true, true, true],
    );
  },
);

test('a config file holds the same options, and flags override it', async (t) => {
  const { at, options } = await tinyRun(t);
  writeFileSync(
    at('run.yaml'),
    `model: ${options.model}\ndata: [${options.data}]\nbatch-size: 5\nepochs: 9\nno-shuffle: true\n`,
  );
  t.is((await cli('train', { config: at('run.yaml'), out: options.out, steps: 1 })).status, 0);
  t.like(readJson(options.out, 'run.json'), { steps: 1, options: { batchSize: 5, shuffle: false } });
});

test("a user's mistake gets one message with its cause, status 2, and no run folder", async (t) => {
  const { at, options } = await tinyRun(t, { ranks: 2 });
  writeFileSync(at('broken.jsonl'), `${readFileSync(options.data, 'utf8')}{"input_ids": [1,\n`);
  // One is found by the parser, one before the ranks start, and one on the ranks.
  const ofEachKind = [
    [{ batchSise: 1 }, /unknown option '--batch-sise'/],
    [{ lr: 'fast' }, /--lr is "fast", but takes a number/],
    [{ data: at('broken.jsonl') }, /broken\.jsonl\D+11/],
  ];
  const others = [
    [{ steps: 1, epochs: 1 }, /--steps or --epochs, not both/],
    [{ momentum: 0.9 }, /--momentum has no effect with --optimizer adamw/],
    [{ ranks: 2, expertParallel: 3 }, /--expert-parallel 3 must divide the number of ranks, which is 2/],
    [{ loraAlpha: 8 }, /--lora-alpha is for training adapters/],
    [{ loraRank: 2, fromScratch: true }, /an adapter needs a trained base/],
    [{ model: at('absent') }, /absent/],
    [{ data: at('absent.jsonl') }, /absent\.jsonl/],
    [{ data: writeRows(at('large.jsonl'), rowsOf([[1, 31]])) }, /large\.jsonl\D+1\b.*31/],
    [{ out: options.data }, /is a file/],
  ];
  for (const [mistake, message] of sampled([...ofEachKind, ...others], 2))
    assertFails(t, await cli('train', { ...options, ...mistake }), 2, message);
  for (const [mistake, message] of others)
    t.true(isUsersMistake(await t.throwsAsync(train({ ...options, ranks: 1, ...mistake }), { message })), `${message}`);
  t.false(existsSync(options.out));
  assertFails(t, await cli('inspect', options.model), 2, /has no manifest\.json/);
  if (!SWEEPS) return;
  assertFails(t, await cli('export', join(options.out, 'absent'), { out: at('model') }), 2, /there is no folder/);
});

test('an evaluation can be aborted', async (t) => {
  const { options } = await tinyRun(t);
  const abort = new AbortController();
  const hooks = { signal: abort.signal, onEvent: ({ type }) => type === 'evaluating' && abort.abort() };
  const job = evaluate(
    { model: options.model, data: options.data, microBatchTokens: 8 },
    { ...hooks, inProcess: true },
  );
  await t.throwsAsync(job, { name: 'Interrupted' });
});
