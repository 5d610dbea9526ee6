import ava from 'ava';
import { dividePieces } from '../../dist/distributed/context/division.js';
import * as sl from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { defaultDevice } from '../../dist/tensor/device.js';
import { measureRuns } from '../jobs/plan-measure.js';
import { CASES, fixturePath, variantOf } from '../models/support.js';
import { grpoRun } from '../objectives/grpo-support.js';
import { EXAMPLE, IN_PROCESS, pairRun, SAVE_ALWAYS, stoppedAt } from '../objectives/support.js';
import { runRanks } from '../support/ranks.js';
import { scratchFolder } from '../support/scratch.js';
import { seededRandom } from '../support/seeded-random.js';
import { inSweeps, SWEEPS, sampled } from '../support/sweeps.js';
import { distance, evaluationsOf, metricsOf, tinyRun, writeModel, writeRows } from '../trainer/support.js';
import { assertAsAlone, passesOf } from './long-examples.js';
import { assertClose, thrownBy } from './support.js';

const test = ava.serial;
const tiles = { long: 10, rows: 8 };
const sum = (values) => values.reduce((a, b) => a + b, 0);
const hasExperts = (name) => /moe|mixtral|deepseek|gpt_oss/.test(name);

export { measureRuns };

export async function onRanks(group, { cases = [], runs = [] }) {
  const passes = await passesOf(group, cases);
  for (const options of runs) await train(options, { onEvent() {} });
  return { passes };
}

async function launched(t, ranks, work) {
  const results = await runRanks(ranks, import.meta.url, 'onRanks', work);
  t.deepEqual(
    results.flatMap(({ error }) => error ?? []),
    [],
  );
  for (const [at, one] of (work.cases ?? []).entries())
    await assertAsAlone(
      t,
      results.map(({ passes }) => passes[at]),
      one,
    );
}

test('ranks get every token once, equally many, and equal causal work', (t) => {
  const random = seededRandom(24);
  for (let round = 0; round < 100; round++) {
    const [ranks, boundaries] = [1 + (round % 7), [0]];
    while (random() < 0.8) boundaries.push(boundaries.at(-1) + Math.floor(random() ** 4 * 3000));
    const byRank = dividePieces(boundaries, ranks);
    const inOrder = byRank.flat().sort((a, b) => a.from - b.from);
    t.deepEqual([0, ...inOrder.map(({ to }) => to)], [...inOrder.map(({ from }) => from), boundaries.at(-1)]);
    t.true(
      inOrder.every(({ document, start, to }) => start === boundaries[document] && to <= boundaries[document + 1]),
    );
    const spread = (of) => {
      const loads = byRank.map((pieces) => sum(pieces.map(of)));
      return Math.max(...loads) - Math.min(...loads);
    };
    t.true(spread(({ from, to }) => to - from) <= 2);
    t.true(spread(({ start, from, to }) => ((to - start) ** 2 - (from - start) ** 2) / 2) <= 4 * boundaries.at(-1));
  }
});

const QUICK = ['gpt_oss', 'qwen3_5_text'];

test("three ranks give one process's bits and gradients, whatever the mixers and lengths", async (t) => {
  const names = SWEEPS ? CASES.filter((name) => !name.endsWith('-stacked')) : QUICK;
  const layoutOf = (name) => ({ contextParallel: 3, expertParallel: hasExperts(name) ? 3 : 1 });
  const cases = names.map((name, at) => ({
    ...{ name, layout: layoutOf(name), microbatches: [[1, 23, 0, 5]] },
    ...(at % 2 === 0 && { recompute: true, tiles }),
  }));
  const few = (SWEEPS ? [...QUICK, 'deepseek_v3', 'gemma4_text', 'lfm2'] : ['qwen3_5_text']).flatMap((name) =>
    [[2], []].map((lengths) => ({ name, layout: layoutOf(name), microbatches: [lengths], recompute: true })),
  );
  const settings = { max_position_embeddings: 1024, sliding_window: 70 };
  const further = [
    { name: 'a window past a block of keys', folder: variantOf(t, 'mistral', settings), microbatches: [[500]] },
    { name: 'dropout', folder: await writeModel(scratchFolder(t)), adapter: { rank: 2, dropout: 0.3 }, tiles },
    { name: 'qwen3_5_text', dtype: 'bf16' },
    {
      name: 'dropout in a window',
      folder: variantOf(t, 'mistral', { ...settings, attention_dropout: 0.2 }),
      microbatches: [[400]],
    },
  ].map((one) => ({ layout: { contextParallel: 3 }, microbatches: [[19, 4]], ...one }));
  await launched(t, 3, { cases: [...cases, ...few, ...sampled(further, 0, 1)] });
});

inSweeps(test)('context groups may cut across expert groups and replicas, and be idle', async (t) => {
  const layouts = [
    { expertParallel: 3 },
    { replicas: 3, expertParallel: 2 },
    { contextParallel: 3, expertParallel: 2 },
  ];
  const cases = layouts.flatMap((layout) =>
    [false, true].map((recompute) => ({
      ...{ name: 'qwen3_5_moe_text', layout: { contextParallel: 2, ...layout }, recompute, tiles },
      microbatches: recompute ? [[30, 1], []] : [[2], [25, 3]],
    })),
  );
  await launched(t, 6, { cases });
});

async function objectiveRuns(t) {
  const pairs = async (objective, extra) => {
    const { options } = await pairRun(t, { objective, steps: 2, ...extra });
    return { ...options, evalData: options.data };
  };
  const { at, options: sft } = await tinyRun(t, { steps: 2, recompute: true });
  const teacher = await writeModel(at('teacher'), 2);
  const makers = [
    async () => ({ ...sft, evalData: sft.data }),
    () => pairs('dpo'),
    () => pairs('reward'),
    () => pairs(EXAMPLE, { loraRank: 2, loraDropout: 0.5 }),
    async () => ({ ...sft, out: at('distilled'), objective: 'distill', teacher }),
    async () => (await grpoRun(t, { beta: 0.1, grpoLoss: 'gspo' })).options,
  ];
  const runs = await Promise.all(makers.map((make) => make()));
  return runs.map((options) => ({ ...options, optimizer: 'sgd' }));
}

inSweeps(test)(
  'objectives train and evaluate as in one process, and a stop inside a step resumes undivided',
  async (t) => {
    const alone = await objectiveRuns(t);
    const layout = { contextParallel: 2, expertParallel: 2, ...SAVE_ALWAYS };
    const runs = alone.map((options) => ({ ...options, ...layout, out: `${options.out}-divided` }));
    await launched(t, 4, { runs });
    const run = (options) => new sl.Trainer(options, { onWarning() {} }).run(IN_PROCESS);
    const figuresOf = ({ seconds, tokensPerSecond, peakMemory, ...figures }) => Object.values(figures).flat(2);
    for (const [at, options] of alone.entries()) {
      const [{ objective = 'sft', out }, divided] = [options, runs[at].out];
      await run(options);
      t.true(distance(divided, out) < 1e-5, objective);
      const linesOf = (folder) =>
        [...metricsOf(folder), ...(options.evalData ? evaluationsOf(folder) : [])].map(figuresOf);
      const numbers = (line) => line.filter((value) => typeof value === 'number');
      for (const [line, expected] of linesOf(out).entries())
        assertClose(t, numbers(linesOf(divided)[line]), numbers(expected), `${objective}, line ${line}`, 1e-5);
      if (objective === 'grpo' && defaultDevice() === 'cpu')
        t.true(metricsOf(divided).every(({ logprobGap }) => logprobGap === 0));
    }
    const resumed = stoppedAt('step-000001-microbatch-1', runs[0].out, `${runs[0].out}-resumed`);
    await run({ ...alone[0], ...resumed });
    t.true(distance(resumed.out, alone[0].out) < 1e-5);
  },
);

inSweeps(test)('what cannot be divided is refused by name', async (t) => {
  const base = { model: fixturePath('llama'), device: 'cpu', maxLength: 16, ranks: 2, contextParallel: 2 };
  await t.throwsAsync(plan({ ...base, ranks: 3 }), {
    message: /context.?parallel.* 2 must divide the number of ranks/i,
  });
  await t.throwsAsync(plan({ ...base, reproducible: true }), {
    message: /reproducible.* cannot go with .*context.?parallel/i,
  });
  await import('../../build/examples/family.js');
  const model = variantOf(t, 'llama', { model_type: 'attention_free', architectures: undefined }, { weights: false });
  await t.throwsAsync(plan({ ...base, model, fromScratch: true }), {
    message: /cannot divide the tokens of AttentionFree in layer 0/,
  });
});

export async function withOwnBatches(group) {
  const mesh = new sl.Mesh(group, { contextParallel: 2 });
  const model = sl.shardDecoder(await sl.loadDecoder(fixturePath('llama')), mesh);
  return thrownBy(() => model.loss(mesh.lossContext(), { tokens: [[1, 2, 3 + group.rank]] }));
}

inSweeps(test)('ranks of a context group that are given different batches are told so', async (t) => {
  for (const { message } of await runRanks(2, import.meta.url, 'withOwnBatches'))
    t.regex(message, /were given different batches; deal batches by mesh.batches.rank/);
});

/** One example of 8,192 tokens for four ranks, with as many heads of keys as of queries. */
function longRuns(t) {
  const sizes = { hidden_size: 32, head_dim: 8, intermediate_size: 96, num_hidden_layers: 4 };
  const heads = { num_attention_heads: 4, num_key_value_heads: 4, max_position_embeddings: 8192 };
  const [model, folder] = [variantOf(t, 'llama', { ...sizes, ...heads }, { weights: false }), scratchFolder(t)];
  const data = writeRows(`${folder}/long.jsonl`, [{ input_ids: Array.from({ length: 8192 }, (_, at) => at % 23) }]);
  const options = {
    model,
    data,
    fromScratch: true,
    device: 'cpu',
    maxLength: 8192,
    batchSize: 1,
    steps: 2,
    ranks: 4,
    threads: 1,
  };
  return sampled([false, true], 0).map((recompute) =>
    [1, 4].map((contextParallel) => ({
      ...{ ...options, recompute, contextParallel },
      ...{ checkpoints: false, out: `${folder}/${recompute}-${contextParallel}` },
    })),
  );
}

test("four ranks plan for less than 0.45 of a long example's peak, and in the sweeps take what they plan", async (t) => {
  for (const runs of longRuns(t)) {
    const plans = [await plan(runs[0]), await plan(runs[1])];
    t.true(plans[1].tensorPeak < 0.45 * plans[0].tensorPeak, plans.map(({ tensorPeak }) => tensorPeak).join());
    t.deepEqual(
      plans.map(({ sent }) => sent.context > 0),
      [false, true],
    );
    if (!SWEEPS) continue;
    const [[whole, divided]] = await runRanks(4, import.meta.url, 'measureRuns', runs);
    t.log(`measured ${whole.peak} and ${divided.peak}, planned ${plans.map(({ tensorPeak }) => tensorPeak)}`);
    t.true(divided.peak < 0.45 * whole.peak);
    for (const [at, { peak }] of [whole, divided].entries())
      assertClose(t, [plans[at].tensorPeak], [peak], 'the plan', 0.02);
  }
});
