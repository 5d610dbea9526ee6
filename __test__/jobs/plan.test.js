import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { FULL_SIZE } from '../../bench/gpu/workload.js';
import { memoryUse, registerFamily, setMemoryLimit } from '../../dist/index.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { Planner } from '../../dist/jobs/plan/planner.js';
import { planWarning } from '../../dist/jobs/plan/warning.js';
import { llama as llamaFamily } from '../../dist/models/families/llama.js';
import { asFlags } from '../../dist/native/index.js';
import { trainSettings } from '../../dist/options/options.js';
import { runRanks } from '../support/ranks.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps, SWEEPS } from '../support/sweeps.js';
import { assertFails, cli, flagsOf, tinyRun, writeRows } from '../trainer/support.js';
import { optionsOf, writeCases, writeConfig } from './plan-cases.js';

const GIB = 2 ** 30;
const MEASURER = new URL('plan-measure.js', import.meta.url).href;

const QWEN3_235B = {
  ...{ model_type: 'qwen3_moe', vocab_size: 151936, hidden_size: 4096, num_hidden_layers: 94, head_dim: 128 },
  ...{ num_attention_heads: 64, num_key_value_heads: 4, moe_intermediate_size: 1536 },
  ...{ num_experts: 128, num_experts_per_tok: 8 },
};

const LLAMA_70B = {
  ...{ model_type: 'llama', vocab_size: 128256, hidden_size: 8192, num_hidden_layers: 80, intermediate_size: 28672 },
  ...{ num_attention_heads: 64, num_key_value_heads: 8 },
};

const TERMS = 'weights masters optimizer gradients gathered activations logits scratch';
/** Scripts read these from `plan --json`. */
const RELEASED_KEYS = {
  run: 'device precision ranks hosts parameters trained assumedLength',
  memory: 'tensorPeak checkpoint snapshot process peak sharing needed available fits remedies',
  tensors: TERMS,
  largest: TERMS,
  sent: 'gathers reductions experts replicas total',
  workload: 'tokens targets accumulates microbatches stepTokens evaluatedTokens',
};

const sweepTest = inSweeps(test);
const llama = (t, fields) => writeConfig(scratchFolder(t), { ...FULL_SIZE.config, ...fields });
/** A plan's time grows with the layers. */
const SHALLOW = { num_hidden_layers: 4 };
const assertNear = (t, planned, measured, share, title) =>
  t.true(Math.abs(planned / measured - 1) <= share, `planned ${planned}, measured ${measured}: ${title}`);

test.serial('plans are within 2% of the peak of tensors, and of the bytes sent', async (t) => {
  const leaders = new Set();
  const counts = { 1: 12, 2: SWEEPS ? 10 : 4, 4: 6 };
  for (const ranks of SWEEPS ? [1, 2, 4] : [2]) {
    const cases = await writeCases(scratchFolder(t), ranks, counts[ranks], ranks);
    const runs = cases.map(({ options }) => options);
    const [measured] = await runRanks(ranks, MEASURER, 'measureRuns', runs);
    t.is(measured.error, undefined);
    for (const [index, { title, options, skewed }] of cases.entries()) {
      const { tensors, tensorPeak, sent } = await plan({ ...options, data: undefined });
      // The rank with the most popular experts holds more than the balanced share that is planned.
      assertNear(t, tensorPeak, measured[index].peak, skewed ? 0.15 : 0.02, title);
      if (skewed) t.true(tensorPeak <= measured[index].peak, title);
      if (ranks > 1) assertNear(t, sent.total, measured[index].sent, skewed ? 0.05 : 0.02, title);
      for (const [term, bytes] of Object.entries(tensors)) if (bytes > tensorPeak / 5) leaders.add(term);
      for (const [kind, bytes] of Object.entries(sent)) if (bytes > sent.total / 5) leaders.add(kind);
    }
  }
  if (!SWEEPS) return;
  // Otherwise a term could be wrong by any factor, and pass.
  const terms = 'weights masters optimizer gradients gathered activations logits gathers reductions experts replicas';
  t.deepEqual(
    terms.split(' ').filter((term) => !leaders.has(term)),
    [],
  );
});

inSweeps(test.serial)('with data, the plan is for its lengths and its targets', async (t) => {
  const folder = scratchFolder(t);
  const config = { model_type: 'llama', vocab_size: 16000, hidden_size: 32, intermediate_size: 256 };
  const model = writeConfig(folder, { ...config, num_hidden_layers: 4, num_attention_heads: 2 });
  const rows = [40, 300, 90, 170, 20, 60].map((length) => {
    const ids = Array.from({ length }, (_, at) => at);
    return { input_ids: ids, labels: ids.map((id) => (id < length / 2 ? -100 : id)) };
  });
  const options = { model, data: writeRows(join(folder, 'rows.jsonl'), rows), out: join(folder, 'run') };
  Object.assign(options, { fromScratch: true, device: 'cpu', batchSize: 3, microBatchTokens: 256, epochs: 2 });
  const planned = await plan(options);
  t.like(planned, { assumedLength: null, workload: { tokens: 300, targets: 150, accumulates: true } });
  t.false(existsSync(options.out));
  const [[{ peak }]] = await runRanks(1, MEASURER, 'measureRuns', [options]);
  assertNear(t, planned.tensorPeak, peak, 0.02, 'with data');
  t.true((await plan({ ...options, data: undefined })).tensorPeak > 2 * peak);
});

inSweeps(test.serial)('an evaluation that packs more tokens than a step sets the peak', async (t) => {
  const [{ options }] = await writeCases(scratchFolder(t), 1, 1, 2);
  const run = { ...options, batchSize: 1, microBatchTokens: 2048, optimizer: 'sgd', evalData: options.data };
  const [[{ peak }]] = await runRanks(1, MEASURER, 'measureRuns', [run]);
  assertNear(t, (await plan(run)).tensorPeak, peak, 0.02, 'with evaluation');
  t.true((await plan({ ...run, evalData: undefined })).tensorPeak < 0.8 * peak);
});

sweepTest('plans for a GPU have the peaks that bench/gpu/host-cost.js measures', async (t) => {
  const model = llama(t);
  for (const [batchSize, microBatchTokens, peak] of [
    [1, 2048, 20.8],
    [4, 8192, 27.5],
    [8, 8192, 31.1],
  ]) {
    const { tensorPeak } = await plan({ model, device: 'cuda', memory: 80, batchSize, microBatchTokens });
    assertNear(t, tensorPeak / GIB, peak, 0.02, `${batchSize} examples`);
  }
});

test('a model of 70B parameters on 64 GPUs has the shards and the traffic that its size implies', async (t) => {
  const model = writeConfig(scratchFolder(t), LLAMA_70B);
  const options = {
    model,
    device: 'cuda',
    memory: SWEEPS ? 60 : 80,
    hosts: 8,
    ranks: 64,
    batchSize: 64,
    maxLength: 2048,
  };
  const { parameters, tensors, tensorPeak, largest, sent, fits, remedies } = await plan(options);
  t.is(parameters, 70_553_706_496);
  const shard = parameters / 64;
  // The embedding and the head are not gathered again for the backward pass.
  const gathered = 2 * parameters - 2 * 128256 * 8192;
  const expected = [
    [tensors.weights, 2 * shard],
    [tensors.masters, 4 * shard],
    [tensors.optimizer, 8 * shard],
    [largest.gradients, 4 * shard],
    [sent.gathers, (2 * gathered * 63) / 64],
    [sent.reductions, 4 * shard * 63],
  ];
  for (const [index, [planned, bytes]] of expected.entries()) assertNear(t, planned, bytes, 0.001, `figure ${index}`);
  t.is(
    Object.values(tensors).reduce((total, bytes) => total + bytes),
    tensorPeak,
  );
  t.is(fits, !SWEEPS);
  if (SWEEPS) t.like(remedies, [{ flags: '--recompute', changesResult: false }]);
});

sweepTest(
  'a model of 235B parameters is planned from its config, and the flags that are offered make it fit',
  async (t) => {
    const model = writeConfig(scratchFolder(t), QWEN3_235B);
    const options = { model, device: 'cuda', memory: 80, hosts: 8, ranks: 64, json: true };
    const planned = JSON.parse((await cli('plan', options)).stdout);
    t.like(planned, { parameters: 235_093_634_560, precision: 'bf16', sharing: 1, available: 80 * GIB, fits: false });
    const [{ flags, needed, changesResult }] = planned.remedies;
    t.false(changesResult);
    t.regex(flags, /--expert-parallel/);
    t.like(JSON.parse((await cli('plan', options, ...flags.split(' '))).stdout), { fits: true, needed });
    t.deepEqual(readdirSync(model), ['config.json']);
  },
);

test('each way to fit is true, and has no flag to spare', async (t) => {
  const options = { model: llama(t, SHALLOW), device: 'cpu', ranks: 2, memory: 4 };
  const { fits, remedies } = await plan(options);
  t.false(fits);
  t.deepEqual(
    remedies.map(({ changesResult }) => changesResult),
    [false, true],
  );
  for (const { flags, hosts } of remedies) {
    // With room to spare, a plan does not search for flags of its own.
    const fitsWith = async (changes) =>
      (await plan({ ...options, hosts, memory: 1000, ...Object.fromEntries(changes) })).needed <= options.memory * GIB;
    const changes = Object.entries(optionsOf(flags));
    t.true(await fitsWith(changes), flags);
    for (const left of changes.filter(([name]) => !(hosts && name === 'ranks')))
      t.false(await fitsWith(changes.filter((change) => change !== left)), `${flags} without ${left}`);
  }
});

test('the ranks of a host share its memory, and replicas shard over fewer of them', async (t) => {
  const options = { model: llama(t, SHALLOW), device: 'cpu', ranks: 8, memory: 1000, checkpoints: false };
  const [together, apart] = [await plan(options), await plan({ ...options, hosts: 4 })];
  t.deepEqual([together.needed, apart.needed], [8 * together.peak, 2 * together.peak]);
  const replicated = await plan({ ...options, hosts: 4, replicas: 'hosts' });
  t.is(replicated.tensors.optimizer, 4 * apart.tensors.optimizer);
});

test('ranks share GPUs only where a host has too few', async (t) => {
  const model = llama(t);
  const settings = trainSettings({ model, data: 'x', out: 'y', device: 'cpu' }, () => undefined);
  const planner = await Planner.open(settings, model, { memory: 80 * GIB, gpus: 4 });
  const sharing = (ranks, hosts) => planner.sharingOf({ ...settings, device: 'cuda', ranks, hosts });
  t.deepEqual([sharing(4, 1), sharing(6, 1), sharing(8, 2)], [1, 2, 1]);
});

test("plan takes train's flags, shows its figures, and refuses what train would", async (t) => {
  const { options } = await tinyRun(t, { ranks: 2, device: 'cpu' });
  const { status, stdout } = await cli('plan', options);
  t.is(status, 0);
  t.regex(stdout, /optimizer state +[\d.]+ KiB[\s\S]*Sent by a rank[\s\S]*It fits: a host with 2 ranks/);
  t.false(existsSync(options.out));
  const figures = JSON.parse((await cli('plan', { ...options, json: true })).stdout);
  t.like(figures, { ranks: 2, fits: true, checkpoint: 0, snapshot: 0 });
  for (const [part, keys] of Object.entries(RELEASED_KEYS))
    for (const key of keys.split(' ')) t.true(key in (figures[part] ?? figures), `${part}.${key}`);
  const mistakes = [
    [{ expertParallel: 3 }, /--expert-parallel 3 must divide/],
    [
      { model: writeConfig(scratchFolder(t), { model_type: 'gpt2' }), data: undefined, maxLength: 2000 },
      /at most 1024 tokens; lower it/,
    ],
    [{ hosts: 3 }, /--hosts 3 must divide/],
    [{ loraAlpha: 8 }, /--lora-alpha is for training adapters/],
    [{ model: llama(t), expertParallel: 2 }, /this model has no experts/],
  ];
  for (const [mistake, message] of mistakes) await t.throwsAsync(plan({ ...options, ...mistake }), { message });
  assertFails(t, await cli('plan', ...flagsOf({ model: scratchFolder(t) })), 2, /has no config\.json/);
});

test.serial('the warning comes only when memory is short, names the fix, and never throws', async (t) => {
  const model = llama(t);
  const warning = (folder, ranks, flags) =>
    planWarning(
      trainSettings({ model, data: 'x', out: 'y', device: 'cpu', loraRank: 8, ...flags }, () => undefined),
      folder,
      ranks,
    ).then((text) => text && asFlags(text));
  const { limit } = memoryUse('cpu');
  t.teardown(() => setMemoryLimit(limit, 'cpu'));
  setMemoryLimit(2 * GIB, 'cpu');
  const small = { precision: 'bf16', quantize: 'nf4', recompute: true, maxLength: 256, microBatchTokens: 256 };
  t.is(await warning(model, 1, small), undefined);
  t.regex(await warning(model, 4, small), /4 ranks would need .* which has 2\.00 GiB\. It would fit with --ranks 1;/);
  if (SWEEPS) t.regex(await warning(model, 1), /examples of 2,048 tokens.*--quantize nf4/);
  t.is(await warning(join(model, 'absent', 'folder'), 1), undefined);
  t.is(await warning(model, 1, { loraTargets: 'no_such_layer' }), undefined);
});

test("the warning runs none of a registered family's code", async (t) => {
  let builds = 0;
  const build = (...args) => {
    builds++;
    return llamaFamily.build(...args);
  };
  registerFamily({ ...llamaFamily, modelType: 'counted', build });
  const model = llama(t, { ...SHALLOW, model_type: 'counted' });
  const settings = trainSettings({ model, data: 'x', out: 'y', device: 'cpu' }, () => undefined);
  await planWarning(settings, model, 1);
  t.is(builds, 0);
  await Planner.open(settings, model, {});
  t.is(builds, 1);
});

sweepTest('for a reproducible run, smaller microbatches count as a change of the result', async (t) => {
  const options = { model: llama(t, SHALLOW), device: 'cpu', recompute: true, batchSize: 64, microBatchTokens: 65536 };
  const memory = (0.8 * (await plan({ ...options, memory: 1000 })).needed) / GIB;
  const shrinking = async (reproducible) =>
    (await plan({ ...options, memory, reproducible })).remedies.filter(({ flags }) => flags.includes('--micro-batch'));
  t.like(await shrinking(false), [{ changesResult: false }]);
  t.like(await shrinking(true), [{ changesResult: true }]);
});
