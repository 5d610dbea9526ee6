import ava from 'ava';
import * as sl from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { native } from '../../dist/native/index.js';
import { tiling } from '../distributed/long-examples.js';
import { adviceIn, optionsOf } from '../jobs/plan-cases.js';
import { CASES, fixturePath } from '../models/support.js';
import { grpoRun } from '../objectives/grpo-support.js';
import { pairRun, SAVE_ALWAYS, stoppedOnRanks } from '../objectives/support.js';
import { range } from '../support/arrays.js';
import { runRanks } from '../support/ranks.js';
import { inSweeps } from '../support/sweeps.js';
import {
  distance,
  evaluatedRun,
  evaluationsOf,
  flagsOf,
  outcomeOf,
  startCli,
  tinyRun,
  writeModel,
  writeRows,
} from '../trainer/support.js';
import { simulatorTest } from './support.js';

const test = ava.serial;
const sweepTest = inSweeps(test);
const onGpus = (count, variant) => (native.gpus(true).length >= count ? variant : test.skip);

const ALL = ['activations', 'optimizer', 'weights'];
const SHORT = { steps: 2, batchSize: 2, eps: 1e-4, checkpoints: false };
const INSIDE_A_STEP = 'step-000001-microbatch-1';

/** The CPU's optimizer rounds otherwise than the GPU's. */
const assertClose = (t, a, b, title = '') => t.true(distance(a, b) < 5e-5, `${title}: ${distance(a, b)}`);

export async function trainEach(_, runs) {
  for (const { stop, ...options } of runs)
    await train({ ...options, ...(stop && stoppedOnRanks(INSIDE_A_STEP, stop, options.out)) });
  return 'done';
}

const onRanks = async (t, ranks, runs, launcher) =>
  t.deepEqual(await runRanks(ranks, import.meta.url, 'trainEach', runs, launcher), Array(ranks).fill('done'));

test('an offloaded run trains as one on the GPU, frees all, and resumes inside a step either way', async (t) => {
  const { at, options } = await tinyRun(t, { ...SHORT, checkpoints: true, ...SAVE_ALWAYS });
  const handles = native.liveHandles();
  await trainEach(undefined, [
    { ...options, out: at('plain') },
    { ...options, offload: ALL },
    { ...options, offload: ALL, out: at('resumed'), stop: options.out },
    { ...options, out: at('without'), stop: options.out },
    { ...options, offload: ['optimizer'], out: at('with'), stop: at('plain') },
  ]);
  t.is(native.liveHandles(), handles);
  t.deepEqual(outcomeOf(at('resumed')), outcomeOf(options.out));
  for (const name of ['run', 'without', 'with']) assertClose(t, at('plain'), at(name), name);
});

inSweeps(simulatorTest)("the simulator catches copies that do not wait for the GPU's work", async (t) => {
  const { at, options } = await tinyRun(t, { ...SHORT, offload: ALL });
  const run = (out, env) => startCli(['train', ...flagsOf({ ...options, out: at(out) })], { env }).ended;
  await train(options);
  for (const seed of ['2', '3']) {
    await run(seed, { SHARDLINE_SIM_SEED: seed });
    t.deepEqual(outcomeOf(at(seed)), outcomeOf(options.out));
  }
  const { status, stderr } = await run('planted', { SHARDLINE_SIM_LOST_WAITS: '1' });
  t.regex(stderr, /training .* on cuda/);
  t.true(status !== 0 || !(distance(at('planted'), options.out) < 1e-3));
});

sweepTest('offloaded activations change no bit, in tiles too', async (t) => {
  const { at, options } = await tinyRun(t, { ...SHORT, precision: 'bf16' });
  const undo = tiling({ long: 6, rows: 4 });
  t.teardown(() => undo[Symbol.dispose]());
  await train({ ...options, recompute: true });
  await train({ ...options, offload: ['activations'], out: at('offloaded') });
  t.deepEqual(outcomeOf(at('offloaded')), outcomeOf(options.out));
});

const FEATURES = {
  'LoRA with evaluation': (t) => evaluatedRun(t, { ...SHORT, loraRank: 2, evalEvery: 1 }),
  NF4: (t) => tinyRun(t, { ...SHORT, loraRank: 2, quantize: 'nf4' }),
  adamw8bit: (t) => tinyRun(t, { ...SHORT, optimizer: 'adamw8bit' }),
  muon: (t) => tinyRun(t, { ...SHORT, optimizer: 'muon', lr: 1e-4 }),
  dpo: (t) => pairRun(t, { ...SHORT, precision: 'f32', objective: 'dpo' }),
  reward: (t) => pairRun(t, { ...SHORT, precision: 'f32', objective: 'reward' }),
  grpo: (t) => grpoRun(t, { ...SHORT, precision: 'f32', samples: 2, maxNewTokens: 3, beta: 0.1 }),
  async distill(t) {
    const { at, options } = await tinyRun(t, { ...SHORT, objective: 'distill' });
    return { at, options: { ...options, teacher: await writeModel(at('teacher'), 2) } };
  },
};

for (const [name, setUp] of Object.entries(FEATURES)) {
  sweepTest(`${name} trains as it does on the GPU`, async (t) => {
    const { at, options } = await setUp(t);
    await train({ ...options, device: 'cuda' });
    for (const offload of [ALL, ['optimizer']]) {
      const out = at(String(offload.length));
      await train({ ...options, device: 'cuda', offload, out });
      assertClose(t, options.out, out, String(offload));
      for (const [index, { loss }] of evaluationsOf(options.out).entries())
        t.true(Math.abs(evaluationsOf(out)[index].loss - loss) < 5e-5);
    }
  });
}

// `distance` cannot read what gemma4_unified passes through, and its text model is a case of its own.
for (const name of CASES.filter((one) => !one.includes('-') && one !== 'gemma4_unified')) {
  sweepTest(`the family ${name} trains as it does on the GPU`, async (t) => {
    const { at, options } = await tinyRun(t, { ...SHORT, model: fixturePath(name), steps: 1, optimizer: 'sgd' });
    const run = { ...options, eps: undefined, data: writeRows(at('rows.jsonl'), [{ input_ids: [3, 1, 4, 1, 5] }]) };
    await train(run);
    await train({ ...run, offload: ALL, out: at('offloaded') });
    assertClose(t, run.out, at('offloaded'));
  });
}

onGpus(4, sweepTest)("on any ranks and hosts, an offloaded run gives one process's result", async (t) => {
  const { at, options } = await tinyRun(t, { ...SHORT, batchSize: 5 });
  const run = (out, more) => ({ ...options, offload: ALL, out: at(out), ...more });
  const exact = { reproducible: true, precision: 'bf16' };
  const saving = { checkpoints: true, ...SAVE_ALWAYS };
  await trainEach(undefined, [options, run('exact', exact), run('muon', { optimizer: 'muon', lr: 1e-4 })]);
  await onRanks(t, 2, [
    run('experts', { expertParallel: 2, ...saving }),
    run('resumed', { expertParallel: 2, ...saving, stop: at('experts') }),
    run('optimizer', { offload: ['optimizer'] }),
    run('context', { contextParallel: 2 }),
    run('whole', { keepWhole: 'both' }),
    run('exact on 2', { ...exact, expertParallel: 2 }),
  ]);
  const acrossHosts = [
    run('replicas', { replicas: 2, ...saving, stop: at('experts') }),
    run('exact on 4', { ...exact, expertParallel: 2 }),
    run('muon on 4', { optimizer: 'muon', lr: 1e-4 }),
  ];
  await onRanks(t, 4, acrossHosts, 'hosts');
  for (const name of ['experts', 'optimizer', 'context', 'whole', 'replicas'])
    assertClose(t, options.out, at(name), name);
  assertClose(t, at('muon'), at('muon on 4'), 'muon');
  t.deepEqual(outcomeOf(at('resumed')), outcomeOf(at('experts')));
  for (const name of ['exact on 2', 'exact on 4']) t.deepEqual(outcomeOf(at(name)), outcomeOf(at('exact')), name);
});

/** A dense model whose blocks outweigh the rest. */
async function deepRun(t) {
  const { at, options } = await tinyRun(t, { ...SHORT, precision: 'bf16', maxLength: 16, microBatchTokens: 16 });
  const sizes = { hidden_size: 32, intermediate_size: 64, num_hidden_layers: 8 };
  await writeModel(at('deep'), 1, { ...sizes, mlp_only_layers: range(8), attention_dropout: 0 });
  const rows = range(4).map((row) => ({ input_ids: range(16).map((place) => (row + place) % 31) }));
  return { at, options: { ...options, model: at('deep'), data: writeRows(at('rows.jsonl'), rows), device: 'cuda' } };
}

sweepTest("plans have the GPU's and the host's peaks", async (t) => {
  const { at, options } = await deepRun(t);
  const peaks = [];
  for (const offload of [undefined, ['activations'], ['optimizer'], ALL]) {
    const planned = await plan({ ...options, offload });
    const devices = ['cuda', 'cpu'];
    const before = devices.map((device) => sl.memoryUse(device).live);
    for (const device of devices) sl.resetPeakMemory(device);
    let measured;
    const onEvent = ({ type }) => {
      if (type === 'step') measured = devices.map((device, index) => sl.memoryUse(device).peak - before[index]);
    };
    await train({ ...options, offload, out: at(`run-${peaks.length}`) }, { onEvent });
    const title = `${offload}: planned ${planned.tensorPeak} and ${planned.offloaded}, measured ${measured}`;
    t.log(title);
    t.true(Math.abs(planned.tensorPeak / measured[0] - 1) <= 0.02, title);
    if (offload) t.true(Math.abs(planned.offloaded / measured[1] - 1) <= 0.02, title);
    peaks.push(measured[0]);
  }
  t.true(peaks.every((peak, index) => index === 0 || peak < peaks[index - 1]));
});

sweepTest('a run that is out of memory names flags, and then fits with them', async (t) => {
  const { at, options } = await deepRun(t);
  const { live, limit } = sl.memoryUse('cuda');
  t.teardown(() => sl.setMemoryLimit(limit, 'cuda'));
  sl.setMemoryLimit(live + Math.floor((await plan(options)).tensorPeak / 3), 'cuda');
  const [flags] = adviceIn(await t.throwsAsync(train(options), { code: 'out-of-memory' }));
  t.regex(flags, /--offload/);
  t.like(await train({ ...options, ...optionsOf(flags), out: at('advised') }), { steps: 2 });
});

class Stack extends sl.nn.Module {
  layers = range(3).map(() => new sl.nn.Linear(5, 5));
  gain = new sl.nn.Parameter([5], sl.nn.constant(2));

  forward(x, depth) {
    const deep = this.layers.slice(0, depth).reduce((hidden, layer) => sl.ops.tanh(layer.call(hidden)), x);
    return sl.ops.sum(sl.ops.mul(deep, this.gain.value));
  }
}

/** The first rank skips two units. */
export function gradientsOfStack(world, offloads) {
  const mesh = new sl.Mesh(world);
  return offloads.map((offload) =>
    sl.scope(() => {
      const stack = new Stack();
      const model = sl.shard(stack, mesh, { units: stack.layers, seed: 1, device: 'cuda', offload });
      const [context, x] = [mesh.lossContext(), sl.ops.full([2, 5], 0.5 + world.rank)];
      const sum = model.forward(context, () => stack.call(x, world.rank === 0 ? 1 : 3));
      const gradients = sl.backward(context.complete(sum, 2).sum);
      const found = stack.parameters().map((one) => gradients.get(one)?.toArray());
      const { device } = stack.gain.shard;
      model.dispose();
      return { device, found };
    }),
  );
}

onGpus(2, sweepTest)("a program's own model offloads, whichever units a rank skips", async (t) => {
  const offloads = [[], ['activations'], ['optimizer'], ['weights'], ALL];
  const byRank = await runRanks(2, import.meta.url, 'gradientsOfStack', offloads);
  for (const results of [gradientsOfStack(sl.world(), offloads), ...byRank]) {
    t.deepEqual(
      results.map(({ device }) => device),
      ['cuda', 'cuda', 'cpu', 'cpu', 'cpu'],
    );
    for (const { found } of results.slice(1)) t.deepEqual(found, results[0].found);
  }
  t.throws(() => gradientsOfStack(sl.world(), ['weights']), { message: /must list some of/ });
});
