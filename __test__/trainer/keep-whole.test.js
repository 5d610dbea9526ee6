// Weights and gradients that stay whole between microbatches change what is sent, and nothing else.
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import ava from 'ava';
import { Accumulator, Mesh, nn, Optimizer, ops, scope, sgd, shard } from '../../dist/index.js';
import { inspectCheckpoint } from '../../dist/jobs/inspect.js';
import { train } from '../../dist/jobs/jobs.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { modesThatFit } from '../../dist/jobs/plan/keep-whole.js';
import { native } from '../../dist/native/index.js';
import { sft } from '../../dist/objectives/built-in/sft.js';
import { writeConfig } from '../jobs/plan-cases.js';
import { pairRun, SAVE_ALWAYS, stoppedAt, stoppedOnRanks } from '../objectives/support.js';
import { range } from '../support/arrays.js';
import { runRanks } from '../support/ranks.js';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps, SWEEPS } from '../support/sweeps.js';
import { distance, outcomeOf, tinyRun, writeModel } from './support.js';

const test = ava.serial;
const sweepTest = inSweeps(test);
const INSIDE = 'step-000001-microbatch-2';
const jsonIn = (...path) => JSON.parse(readFileSync(join(...path), 'utf8'));

/** Trains each run in turn. One with `from` goes on from that run's checkpoint inside its second step. */
export async function trainAll(_, runs) {
  const results = {};
  for (const [name, { from, ...options }] of Object.entries(runs)) {
    if (from) stoppedOnRanks(INSIDE, from, options.out);
    const [totals, warnings] = [[], []];
    const onEvent = ({ type, message }) => {
      if (type === 'step') totals.push(native.sharedMemoryBytesSent() + native.ncclTraffic().bytesSent);
      if (type === 'warning') warnings.push(message);
    };
    await train({ ...options, resume: Boolean(from) }, { onEvent }).catch((error) => {
      if (!/is not saved/.test(error.message)) throw error;
    });
    results[name] = { sent: totals[1] - totals[0], warnings };
  }
  return results;
}

async function trainedOn(t, ranks, { at, options }, changes) {
  const runs = Object.entries(changes).map(([name, change]) => [name, { ...options, out: at(name), ...change }]);
  const [results] = await runRanks(ranks, import.meta.url, 'trainAll', Object.fromEntries(runs));
  t.is(results.error, undefined);
  return results;
}

const LAYOUTS = [
  [2, { recompute: true }, { replicas: 2 }],
  [4, { expertParallel: 2, recompute: true }, { replicas: 2, expertParallel: 1 }],
  [4, { replicas: 2, loraRank: 2, loraDropout: 0.1 }, { replicas: 1 }],
  [4, { expertParallel: 4, loraRank: 2, quantize: 'nf4', recompute: true }, { expertParallel: 2 }],
  [3, { expertParallel: 3, precision: 'bf16', optimizer: 'sgd' }, { expertParallel: 1 }],
];

for (const [index, [ranks, layout, other]] of LAYOUTS.entries()) {
  (index === 0 ? test : sweepTest)(`each mode trains alike and resumes, with ${JSON.stringify(layout)}`, async (t) => {
    // The last of three waves leaves ranks without data.
    const run = await tinyRun(t, { ...layout, steps: 2, eps: layout.optimizer ? undefined : 1e-4 }, 20);
    const { at, options } = run;
    options.batchSize = 2 * ranks + 1;
    const results = await trainedOn(t, ranks, run, {
      none: { keepWhole: 'none', checkpoints: false },
      weights: { keepWhole: 'weights', checkpoints: false },
      gradients: { keepWhole: 'gradients', checkpoints: false },
      both: { keepWhole: 'both', ...SAVE_ALWAYS },
      same: { from: at('both') },
      other: { from: at('both'), ...other },
      ...(SWEEPS && { changed: { from: at('both'), keepWhole: 'none' } }),
    });
    await train({ ...options, replicas: 1, expertParallel: 1, ...stoppedAt(INSIDE, at('both'), at('alone')) });

    t.deepEqual(outcomeOf(at('weights')), outcomeOf(at('none')));
    for (const name of ['gradients', 'same']) t.deepEqual(outcomeOf(at(name)), outcomeOf(at('both')), name);
    for (const name of ['both', 'other', 'alone', ...(SWEEPS ? ['changed'] : [])]) {
      const apart = distance(at('none'), at(name));
      t.true(apart < (layout.precision ? 0.02 : 2e-5), `${name}: ${apart}`);
    }
    t.deepEqual(
      ['none', 'same', 'alone'].map((name) => jsonIn(at(name), 'run.json').keptWhole),
      ['none', 'both', 'none'],
    );
    t.deepEqual(results.same.warnings, []);
    if (SWEEPS) t.regex(results.changed.warnings.join(), /round differently from here: .* was both/);

    const { none, weights, gradients, both } = results;
    t.true(both.sent < Math.min(weights.sent, gradients.sent) && Math.max(weights.sent, gradients.sent) < none.sent);
    const checkpoint = at('both', 'checkpoints', INSIDE);
    t.like(inspectCheckpoint(checkpoint), { window: { microbatches: 2 } });
    t.true(jsonIn(checkpoint, 'manifest.json').parameters.some(({ gradient }) => gradient?.unreduced.length === ranks));
  });
}

sweepTest('a plan has the peak and the traffic of a run that keeps all whole', async (t) => {
  const { at, options } = await tinyRun(
    t,
    { device: 'cpu', steps: 2, batchSize: 6, maxLength: 8, keepWhole: 'both' },
    12,
  );
  await writeModel(options.model, 1, { hidden_size: 128, intermediate_size: 256, mlp_only_layers: [0, 1] });
  const runs = [{ loraRank: 8 }, {}].map((flags, index) => ({
    ...options,
    ...flags,
    out: at(`run-${index}`),
    ranks: 2,
  }));
  const [measured] = await runRanks(2, new URL('../jobs/plan-measure.js', import.meta.url).href, 'measureRuns', runs);
  t.is(measured.error, undefined);
  for (const [index, run] of runs.entries()) {
    const { tensorPeak, sent } = await plan({ ...run, data: undefined });
    for (const ratio of [tensorPeak / measured[index].peak, sent.total / measured[index].sent])
      t.true(Math.abs(ratio - 1) < 0.03, `${ratio} in run ${index}`);
  }
});

sweepTest(
  "a program's own objective trains alike, and a gradient that is not finite gets the same blame",
  async (t) => {
    const run = await pairRun(t, { steps: 2, batchSize: 5, eps: 1e-4, checkpoints: false });
    const objective = fileURLToPath(new URL('../objectives/drift.js', import.meta.url));
    const diverging = { objective, optimizer: 'sgd', eps: undefined, lr: 1e30, clipNorm: 0 };
    const { bad, badWhole } = await trainedOn(t, 2, run, {
      none: { objective },
      both: { objective, keepWhole: 'both' },
      bad: diverging,
      badWhole: { ...diverging, keepWhole: 'both' },
    });
    t.true(distance(run.at('none'), run.at('both')) < 2e-5);
    t.regex(bad.warnings.join(), /step 2 was skipped/);
    t.deepEqual(badWhole.warnings, bad.warnings);
    t.false(existsSync(run.at('badWhole', 'model')));
  },
);

/** The first unit is always run, the second in one wave by one rank, the third by some ranks, and the last never. */
const runsUnit = (unit, wave, rank) => [true, wave === 0 && rank === 1, (wave + rank) % 2 === 0, false][unit];

class Chain extends nn.Module {
  units = range(4).map(() => new nn.Linear(2, 2));
}

export function skipUnits(group) {
  const results = ['none', 'both'].map((mode) => {
    const [mesh, chain] = [new Mesh(group), new Chain()];
    const model = Object.assign(shard(chain, mesh, { units: chain.units }), { keepsWhole: mode });
    const parameters = model.parameters();
    const window = new Accumulator(parameters);
    const optimizer = new Optimizer([{ parameters, algorithm: sgd(), lr: 0.1 }], { group });
    const pass = (context, wave) =>
      model.forward(context, () => {
        const through = (x, unit) => {
          const joined = unit === 2 ? context.data.allReduce(x) : x;
          return runsUnit(unit, wave, group.rank) ? ops.tanh(chain.units[unit].call(joined)) : joined;
        };
        return ops.sum(range(4).reduce(through, ops.full([1, 2], 0.1 * (1 + wave + group.rank))));
      });
    const step = () => {
      for (const wave of range(3)) {
        const context = mesh.lossContext();
        window.defersReductions = mode === 'both' && wave < 2;
        window.backward(context.complete(ops.add(pass(context, wave), pass(context, wave + 2)), 1));
      }
      const { gradients } = window.finish();
      optimizer.step(gradients);
      return parameters.map((parameter) => gradients.get(parameter)?.toArray() ?? 'absent');
    };
    return range(2).flatMap(() => scope(step));
  });
  return results.map((gradients) => gradients.flat());
}

sweepTest('skipped units, two passes for a loss and absent gradients give the same sums', async (t) => {
  for (const result of await runRanks(3, import.meta.url, 'skipUnits')) {
    t.is(result.error, undefined);
    const [expected, found] = result;
    t.is(expected.filter((value) => value === 'absent').length, 4);
    t.is(found.length, expected.length);
    t.true(found.every((value, at) => value === expected[at] || Math.abs(value - expected[at]) < 1e-6));
  }
});

const WIDE = { vocab_size: 8192, hidden_size: 4096, num_hidden_layers: 2, num_attention_heads: 32 };

test('a GPU keeps whole what it has ample room for, and the CPU nothing', async (t) => {
  const model = writeConfig(scratchFolder(t), { ...WIDE, model_type: 'llama', intermediate_size: 16384 });
  const options = { model, device: 'cuda', ranks: 8, batchSize: 32, maxLength: 256, microBatchTokens: 256 };
  const chosen = async (changes) => (await plan({ ...options, memory: 80, ...changes })).keptWhole;
  const { parameters, sent, keptWhole } = await plan({ ...options, memory: 80 });
  t.deepEqual([keptWhole, sent.reductions], ['both', (4 * parameters * 7) / 8]);
  // Each microbatch also gathers a few numbers of its loss.
  t.true(Math.abs(sent.gathers - (2 * parameters * 7) / 8) < 2000);
  for (const keepWhole of ['both', 'weights']) {
    const { needed } = await plan({ ...options, memory: 80, keepWhole });
    t.not(await chosen({ memory: (1.05 * needed) / 2 ** 30 }), keepWhole);
  }
  t.is(await chosen({ reproducible: true }), 'weights');
  t.is(await chosen({ batchSize: 8 }), 'weights');
  t.is(await chosen({ device: 'cpu', memory: 1000 }), 'none');
  await t.throwsAsync(chosen({ reproducible: true, keepWhole: 'both' }), { message: /--reproducible cannot go with/ });
});

test('a mode that narrowly misses the margin is left for a run that resumes with it', async (t) => {
  const shares = { both: 0.86, weights: 0.5, gradients: 0.95 };
  const planner = {
    objectiveOf: () => sft({}),
    maxLengthOf: () => 8,
    worstShare: ({ keepWhole }) => shares[keepWhole],
  };
  const run = { ranks: 2, contextParallel: 1, batchSize: 8, microBatchTokens: 8 };
  t.deepEqual(await modesThatFit(planner, run), ['weights', 'none', 'both']);
});

test('the choice leaves room for routers that send every row to one rank', async (t) => {
  const experts = { model_type: 'qwen3_moe', num_experts: 16, num_experts_per_tok: 2, moe_intermediate_size: 1024 };
  const model = writeConfig(scratchFolder(t), { ...WIDE, ...experts });
  const options = { model, device: 'cuda', ranks: 8, batchSize: 8, maxLength: 8192, microBatchTokens: 8192 };
  for (const expertParallel of [1, 8]) {
    const { needed } = await plan({ ...options, expertParallel, memory: 80, keepWhole: 'weights' });
    const { keptWhole } = await plan({ ...options, expertParallel, memory: (1.25 * needed) / 2 ** 30 });
    t.is(keptWhole, expertParallel === 1 ? 'weights' : 'none');
  }
});
