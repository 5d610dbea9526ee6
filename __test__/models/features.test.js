// Every family with every feature. A family gets here by having a case in __test__/fixtures/models.
import { join } from 'node:path';
import ava from 'ava';
import * as sl from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { defaultDevice } from '../../dist/tensor/device.js';
import { measureRuns } from '../jobs/plan-measure.js';
import { SAVE_ALWAYS, stoppedAt } from '../objectives/support.js';
import { range } from '../support/arrays.js';
import { runRanks } from '../support/ranks.js';
import { scratchFolder } from '../support/scratch.js';
import { SWEEPS } from '../support/sweeps.js';
import { distance, metricsOf, outcomeOf, writeRows } from '../trainer/support.js';
import { assertNear, CASES, expectedOf, fixturePath, logitsOf, open, relativeError, storedTensors } from './support.js';

// Live memory is counted for the whole process.
const test = ava.serial;

const { documents } = expectedOf('llama');
const rowOf = (length, seed) => ({ input_ids: range(length).map((at) => (seed * 7 + at * at * 5 + at) % 24) });
/** Steps of several microbatches, in which short and long examples share one. */
const ROWS = [11, 2, 5, 9, 3, 7, 4, 12, 2, 6, 10, 3].map(rowOf);
const lossesOf = (out) => metricsOf(out).map(({ loss }) => loss);

export async function trainEach(_, runs) {
  for (const options of runs) await train(options);
  return 'done';
}

/** `run` gives the options of a run in the folder of that name. */
async function setUp(t, name) {
  const folder = scratchFolder(t);
  const at = (...names) => join(folder, ...names);
  const common = { model: fixturePath(name), data: writeRows(at('rows.jsonl'), ROWS), device: defaultDevice() };
  const settings = { precision: 'f32', steps: 2, batchSize: 6, microBatchTokens: 14, lr: 0.01, eps: 1e-4 };
  const run = (out, more) => ({ ...common, ...settings, schedule: 'constant', out: at(out), ...more });
  return { name, at, run, base: await sl.loadDecoder(fixturePath(name)) };
}

/** An export has the base model's tensors, of which those that are no parameters keep their bits. */
function assertSameModel(t, folder, { name, base }) {
  const [before, after] = [storedTensors(fixturePath(name)), storedTensors(folder)];
  const shapes = (all) => Object.fromEntries(Object.entries(all).map(([key, { shape }]) => [key, shape]));
  t.deepEqual(shapes(after), shapes(before));
  for (const key of base.names.passed) t.deepEqual(after[key], before[key], key);
}

const adapting = (more) => async (t, model) => {
  const { name, at, run } = model;
  await train(run('run', { loraRank: 2, loraDropout: 0.1, ...more }));
  await sl.exportCheckpoint(at('run'), { out: at('merged'), merge: true, exportDtype: 'f32' });
  assertSameModel(t, at('merged'), model);
  const adapted = await sl.loadDecoder(fixturePath(name));
  t.teardown(() => adapted.dispose());
  sl.loadAdapter(adapted, at('run', 'adapter'));
  const logits = logitsOf(adapted.initialize().train(false), documents);
  assertNear(t, logitsOf(await open(t, at('merged')), documents), logits, 'merged logits');
  const linears = adapted.modules().filter((module) => module instanceof sl.nn.Linear && module.isDefaultTarget);
  const idle = linears.filter(({ lora }) => !lora?.b.value.toArray().some((value) => value !== 0));
  t.deepEqual(
    idle.map(({ path }) => path),
    [],
  );
};

const FEATURES = {
  'LoRA trains every linear layer, and merges': adapting({}),

  async 'bf16 follows f32'(t, { name, at, run }) {
    // Rounding changes this fixture's gradient by two thirds, in transformers too, so a second loss would say nothing.
    const steps = name === 'qwen3_5_moe_text' ? 1 : 2;
    await trainEach(undefined, [run('f32', { steps }), run('bf16', { steps, precision: 'bf16' })]);
    assertNear(t, lossesOf(at('bf16')), lossesOf(at('f32')), 'losses', 0.03);
  },

  async 'a stop inside a step resumes bit for bit'(t, { at, run }) {
    await train(run('whole', SAVE_ALWAYS));
    await train(run('run', stoppedAt('step-000001-microbatch-1', at('whole'), at('run'))));
    t.deepEqual(outcomeOf(at('run')), outcomeOf(at('whole')));
  },

  async "eval and generate give transformers' loss and tokens"(t, { name, at }) {
    const rows = documents.map((input_ids) => ({ input_ids }));
    const options = { model: fixturePath(name), data: writeRows(at('held-out.jsonl'), rows), precision: 'f32' };
    const { loss } = await sl.evaluate({ ...options, device: defaultDevice() }, { inProcess: true });
    assertNear(t, [loss], [expectedOf(name).loss], 'loss', 1e-5);
    const tokens = sl.generate(await open(t, fixturePath(name)), documents[1], { maxNewTokens: 10 });
    t.deepEqual([...tokens], expectedOf(name).greedy);
  },

  'QLoRA trains every linear layer, and merges': adapting({ quantize: 'nf4' }),

  async 'a checkpoint exports the model that the run saved'(t, model) {
    const { name, at, run } = model;
    await train(run('run'));
    await sl.exportCheckpoint(at('run'), { out: at('exported') });
    assertSameModel(t, at('exported'), model);
    t.deepEqual(storedTensors(at('exported')), storedTensors(at('run', 'model')));
    t.true(relativeError(logitsOf(await open(t, at('exported')), documents), expectedOf(name).logits) > 0.01);
  },

  async 'its plan is within 5% of the measured peak'(t, { at, run }) {
    const rows = range(16).map((seed) => rowOf(32, seed));
    const sizes = { data: writeRows(at('long.jsonl'), rows), batchSize: 8, microBatchTokens: 256, maxLength: 32 };
    const { tensorPeak } = await plan(run('run', sizes));
    const [{ peak }] = await measureRuns(sl.world(), [run('run', sizes)]);
    t.true(Math.abs(tensorPeak / peak - 1) <= 0.05, `planned ${tensorPeak}, measured ${peak}`);
  },
};

// In `npm test` every other family takes one feature, each the next.
const features = Object.entries(FEATURES);
const families = CASES.filter((name) => (SWEEPS ? !name.endsWith('-stacked') : !name.includes('-')));
for (const [index, name] of families.filter((_, at) => SWEEPS || at % 2 === 0).entries()) {
  for (const [title, check] of SWEEPS ? features : [features[index % features.length]])
    test(`${name}: ${title}`, async (t) => check(t, await setUp(t, name)));
}

/** Each is run alone and on three ranks, with experts apart and recomputation. */
const ON_RANKS = {
  plain: {},
  exact: { reproducible: true, precision: 'bf16' },
  ...(SWEEPS && { lora: { loraRank: 2, loraDropout: 0.1 } }),
};

// Ranks take long to start, so several families share them.
for (const names of SWEEPS ? families.map((name) => [name]) : [['gemma4_text', 'deepseek_v3']]) {
  test(`${names.join(', ')}: three ranks train as one process does`, async (t) => {
    const models = await Promise.all(names.map((name) => setUp(t, name)));
    const runsOn = (place, layoutOf) =>
      models.flatMap(({ run, base }) =>
        Object.entries(ON_RANKS).map(([kind, options]) => run(`${kind} ${place}`, { ...options, ...layoutOf(base) })),
      );
    await trainEach(
      undefined,
      runsOn('alone', () => ({})),
    );
    const runs = runsOn('on ranks', (base) => ({ expertParallel: base.expertLayers.length ? 3 : 1, recompute: true }));
    t.deepEqual(await runRanks(3, import.meta.url, 'trainEach', runs), Array(3).fill('done'));
    for (const { name, at } of models) {
      for (const [kind, { reproducible }] of Object.entries(ON_RANKS)) {
        const [alone, onRanks] = [at(`${kind} alone`), at(`${kind} on ranks`)];
        if (reproducible) t.deepEqual(outcomeOf(onRanks), outcomeOf(alone), name);
        else t.true(distance(onRanks, alone) < 1e-4, `${name}, ${kind}: ${distance(onRanks, alone)}`);
      }
    }
  });
}
