// Every built-in objective with every feature. The GPU's suites run this file too.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import { evaluate } from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { OWN_FIELDS } from '../../dist/objectives/sums.js';
import { defaultDevice } from '../../dist/tensor/device.js';
import { measureRuns } from '../jobs/plan-measure.js';
import { CASES, fixturePath, readJson } from '../models/support.js';
import { assertClose } from '../optim/support.js';
import { runRanks } from '../support/ranks.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps, SWEEPS, sampled } from '../support/sweeps.js';
import {
  checkpointsOf,
  distance,
  evaluationsOf,
  metricsOf,
  outcomeOf,
  writeModel,
  writeRows,
} from '../trainer/support.js';
import { DPO, letterModel, writeLetters } from './letters.js';
import { IN_PROCESS, SAVE_ALWAYS, stoppedAt } from './support.js';

const test = ava.serial;
const QUIET = { onEvent() {} };
const REWARD =
  'export const spread = ({ completion }) => [...completion].reduce((sum, c) => sum + c.charCodeAt(0) % 5, 0);';
const ANSWERED = DPO.rows.map(({ prompt, chosen }) => ({ prompt, completion: chosen }));

/** Each one's rows, and its options, given a teacher and a reward. */
const OBJECTIVES = {
  dpo: [DPO.rows, () => ({})],
  reward: [DPO.rows, () => ({})],
  distill: [ANSWERED, ({ teacher }) => ({ teacher, divergence: 0.3 })],
  'distill on its samples': [ANSWERED, ({ teacher }) => ({ teacher, onPolicy: true, maxNewTokens: 5 })],
  grpo: [ANSWERED, ({ reward }) => ({ reward, samples: 3, maxNewTokens: 5, beta: 0.05, temperature: 0.8 })],
};

const WEIGHTS = {
  whole: {},
  LoRA: { loraRank: 2, loraDropout: 0.1 },
  QLoRA: { loraRank: 2, quantize: 'nf4', recompute: true },
  bf16: { precision: 'bf16' },
};

const LAYOUTS = [
  { ranks: 2, expertParallel: 2, keepWhole: 'both' },
  { ranks: 2, replicas: 2 },
  { ranks: 3, recompute: true },
  { ranks: 4, replicas: 2, expertParallel: 2, keepWhole: 'weights' },
];

/** The options of two steps of several microbatches each. Adam would magnify what rounding leaves of a zero gradient. */
function runOf(folder, name, model, teacher) {
  const [rows, own] = OBJECTIVES[name];
  const [objective] = name.split(' ');
  const reward = join(folder, 'reward.mjs');
  writeFileSync(reward, REWARD);
  return {
    ...{ objective, ...own({ teacher, reward }), model, data: writeRows(join(folder, `${name}.jsonl`), rows) },
    ...{ precision: 'f32', steps: 2, batchSize: 3, microBatchTokens: 12, optimizer: 'sgd', lr: 0.1 },
  };
}

export async function trainAll(_, runs) {
  for (const options of runs) await train(options, QUIET);
  return {};
}

/** One launch for each number of ranks. */
async function trainOnRanks(t, runs) {
  for (const ranks of new Set(runs.map((run) => run.ranks))) {
    const some = runs.filter((run) => run.ranks === ranks);
    t.deepEqual(await runRanks(ranks, import.meta.url, 'trainAll', some), Array(ranks).fill({}));
  }
}

/** Options that go on from the second step's first microbatch. */
function stoppedInStep(run, out) {
  const checkpoint = checkpointsOf(run.out).find((name) => name === 'step-000001-microbatch-1');
  return { ...run, ...stoppedAt(checkpoint, run.out, out), saveMinutes: undefined };
}

async function checkResults(t, options, { bestEvaluation, bestFolder }, title) {
  const [steps, evaluations] = [metricsOf(options.out), evaluationsOf(options.out)];
  t.true(
    steps.every(({ loss, gradNorm }) => Number.isFinite(loss) && gradNorm > 0),
    title,
  );
  const [figure, sign] = options.reward ? ['reward', -1] : ['loss', 1];
  t.is(evaluations.length, 3, title);
  t.is(sign * bestEvaluation[figure], Math.min(...evaluations.map((line) => sign * line[figure])), title);
  const page = readFileSync(join(options.out, 'report.html'), 'utf8').toLowerCase().replaceAll(' ', '');
  for (const name of Object.keys(steps[0]).filter((field) => !OWN_FIELDS.has(field)))
    t.true(page.includes(`<h2>${name.toLowerCase()}<`), `${name} in the report of ${title}`);

  // An adapter's base is its reference anyway.
  const reference = options.objective === 'dpo' && !options.loraRank ? options.model : undefined;
  const again = await evaluate({ ...options, model: bestFolder, reference }, IN_PROCESS);
  const tolerance = options.precision === 'bf16' ? 0.02 : 1e-5;
  assertClose(t, [again[figure]], [bestEvaluation[figure]], `the best of ${title}`, tolerance);
}

test('each objective evaluates, reports, and has the same bits after a stop inside a step and on other ranks', async (t) => {
  const folder = scratchFolder(t);
  const [model, teacher] = ['qwen3_moe', 'mixtral'].map((name) => letterModel(join(folder, name), name));
  const table = Object.keys(OBJECTIVES).flatMap((name) => Object.keys(WEIGHTS).map((weights) => [name, weights]));
  const cases = [];
  for (const [index, [name, weights]] of sampled(
    table,
    ...(defaultDevice() === 'cuda' ? [2, 5, 11, 12, 19] : [2, 11]),
  ).entries()) {
    const [title, base] = [`${name}, ${weights}`, runOf(folder, name, model, teacher)];
    const options = { ...base, ...WEIGHTS[weights], reproducible: true, evalData: base.data, evalEvery: 1 };
    options.out = join(folder, title);
    await checkResults(t, options, await train({ ...options, ...SAVE_ALWAYS }, QUIET), title);
    const layout = SWEEPS && index % 3 === 0 ? { ranks: 3 } : { ranks: 2, expertParallel: 1 + (index % 2) };
    cases.push({ title, options, resumed: { ...stoppedInStep(options, `${options.out} resumed`), ...layout } });
  }
  await trainOnRanks(
    t,
    cases.map(({ resumed }) => resumed),
  );
  const resultsOf = ({ out }) => [outcomeOf(out), evaluationsOf(out)];
  for (const { title, options, resumed } of cases) t.deepEqual(resultsOf(resumed), resultsOf(options), title);
});

inSweeps(test)("each objective has one process's result on any layout", async (t) => {
  const folder = scratchFolder(t);
  const [model, teacher] = ['qwen3_moe', 'mixtral'].map((name) => letterModel(join(folder, name), name));
  const [runs, alone] = [[], []];
  for (const [index, name] of Object.keys(OBJECTIVES).entries()) {
    const options = { ...runOf(folder, name, model, teacher), routerAuxLoss: 0.1, checkpoints: false };
    for (const [at, layout] of LAYOUTS.entries()) {
      const own = { ...options, ...Object.values(WEIGHTS)[(index + at) % 3], out: join(folder, `${name} ${at}`) };
      await train(own, QUIET);
      alone.push(own.out);
      runs.push({ ...own, ...layout, out: `${own.out} on ranks` });
    }
  }
  await trainOnRanks(t, runs);
  for (const [at, { out }] of runs.entries()) t.true(distance(out, alone[at]) < 1e-5, out);
});

inSweeps(test)(
  'each objective trains every family, and one for each has the same bits after a stop on other ranks',
  async (t) => {
    const folder = scratchFolder(t);
    const teacher = letterModel(join(folder, 'teacher'), 'llama-biases');
    const families = new Map(
      CASES.toReversed().map((name) => [readJson(fixturePath(name, 'config.json')).model_type, name]),
    );
    const [runs, resumed] = [[], []];
    for (const [index, family] of [...families.values()].entries()) {
      const model = letterModel(join(folder, family), family);
      for (const [at, name] of Object.keys(OBJECTIVES).entries()) {
        const isStopped = at === index % Object.keys(OBJECTIVES).length;
        const out = join(folder, `${family} ${name}`);
        const options = { ...runOf(folder, name, model, teacher), reproducible: true, out };
        await train({ ...options, ...(isStopped ? SAVE_ALWAYS : { steps: 1, checkpoints: false }) }, QUIET);
        const [{ loss, gradNorm, logprobGap = 0 }] = metricsOf(out);
        t.true(gradNorm > 0, out);
        if (name === 'dpo') assertClose(t, [loss], [Math.LN2], out, 1e-7);
        if (defaultDevice() === 'cpu') t.is(logprobGap, 0, out);
        if (!isStopped) continue;
        runs.push(options);
        resumed.push({ ...stoppedInStep(options, `${out} resumed`), ranks: 2 });
      }
    }
    await trainOnRanks(t, resumed);
    for (const [at, { out }] of runs.entries()) t.deepEqual(outcomeOf(resumed[at].out), outcomeOf(out), out);
  },
);

export { measureRuns };

test("each objective's plan holds its real peak, and is close to it", async (t) => {
  const folder = scratchFolder(t);
  const sized = async (name, width) => {
    const sizes = { vocab_size: 24, hidden_size: width, intermediate_size: 2 * width, head_dim: 16 };
    return writeLetters(await writeModel(join(folder, name), 1, { ...sizes, mlp_only_layers: [0, 1] }));
  };
  const [model, teacher] = [await sized('student', 32), await sized('teacher', 128)];
  const table = Object.keys(OBJECTIVES).flatMap((name) => ['whole', 'LoRA'].map((weights) => [name, weights]));
  const runs = sampled(table, 4, 8).map(([name, weights]) => {
    const options = runOf(folder, name, model, teacher);
    return {
      ...{ ...options, ...WEIGHTS[weights], optimizer: 'adamw', microBatchTokens: 48, checkpoints: false },
      ...{ device: defaultDevice(), threads: 1, keepWhole: 'none', out: join(folder, `${name}, ${weights}`) },
    };
  });
  for (const ranks of sampled([1, 2], 0)) {
    const placed = runs.map((run) => ({ ...run, ranks, out: `${run.out} on ${ranks}` }));
    const [measured] = await runRanks(ranks, import.meta.url, 'measureRuns', placed);
    t.is(measured.error, undefined);
    for (const [at, options] of placed.entries()) {
      const ratio = (await plan(options)).tensorPeak / measured[at].peak;
      // Samples are planned at their longest, and all sequences as if they shared no prompt.
      const most = { distill: 1.02, grpo: 1.25, dpo: 1.06, reward: 1.06 }[options.objective];
      // A GPU joins a teacher's matrices in the first step, which unlike the planned one has no optimizer state yet.
      const joining = options.device === 'cuda' && options.teacher ? 0.1 : 0;
      t.true(ratio > 0.98 && ratio < most + joining, `${ratio} for ${options.out}`);
      const worst = await plan({ ...options, data: undefined, maxLength: 16 });
      t.true(worst.tensorPeak >= measured[at].peak, options.out);
    }
  }
});

inSweeps(test)('on GPUs with room each objective keeps more whole, and a plan counts its other models', async (t) => {
  const folder = scratchFolder(t);
  const [model, teacher] = ['llama', 'mistral'].map((name) => letterModel(join(folder, name), name));
  const planOf = (name, more) =>
    plan({ ...runOf(folder, name, model, teacher), device: 'cuda', memory: 80, ranks: 2, maxLength: 16, ...more });
  for (const name of Object.keys(OBJECTIVES)) t.is((await planOf(name)).keptWhole, 'both', name);

  const { folder: scorer } = await train({ ...runOf(folder, 'reward', model), out: join(folder, 'run') }, QUIET);
  const weightsOf = async (...given) => (await planOf(...given)).largest.weights;
  const own = await weightsOf('dpo');
  for (const [name, more] of [
    ['dpo', { reference: teacher }],
    ['distill'],
    ['grpo'],
    ['grpo', { beta: 0, reward: scorer }],
  ])
    t.true((await weightsOf(name, more)) > 1.5 * own, JSON.stringify([name, more]));
  t.is(await weightsOf('grpo', { beta: 0 }), own);
});
