// 8-bit AdamW and Muon, beside bitsandbytes and PyTorch, and on other layouts.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import * as sl from '../../dist/index.js';
import { runRanks } from '../support/ranks.js';
import { scratchFolder } from '../support/scratch.js';
import { SWEEPS } from '../support/sweeps.js';
import { assertClose, gradientsOf, parameterOf } from './support.js';

const fixture = JSON.parse(readFileSync(new URL('../fixtures/small-optimizers.json', import.meta.url), 'utf8'));
const sizeOf = (shape) => shape.reduce((product, size) => product * size);

/** The weights (step 0) or a gradient, as in __test__/scripts/fixtures/small_optimizers.py. */
const values = (length, step) =>
  Array.from({ length }, (_, at) => {
    const key = (at + 1) * 37 + step * 59;
    return ((((key * key) % 1021) - 400.5) / 512) * (step ? 2 ** -(at % 9) : 1);
  });

function trained(shape, algorithm, sign = 1) {
  const parameter = parameterOf('weight', values(sizeOf(shape), 0), { shape });
  const optimizer = new sl.Optimizer([{ parameters: [parameter], algorithm, lr: 0.01 }]);
  for (let step = 1; step <= 20; step++) {
    const gradient = values(parameter.size, step).map((value) => sign * value);
    sl.scope(() => optimizer.step(gradientsOf([parameter], [gradient])));
  }
  return { weights: parameter.shard.toArray(), slots: optimizer.stateOf(parameter).slots };
}

/** The distance of two results, as a share of the way that the second has come. */
function apart(found, expected) {
  const first = values(expected.length, 0);
  const from = (other) => Math.hypot(...expected.map((value, at) => value - other[at]));
  return from(found) / from(first);
}

test.serial("8-bit AdamW has bitsandbytes' weights, codes and scales after 20 steps", (t) => {
  const { weights, codes, scales } = fixture.adamw8bit;
  const found = trained([weights.length], sl.adamw8bit());
  // Among the smallest gradients, a few second moments round to zero there and not here.
  const strays = (run) => weights.filter((value, at) => at % 9 < 5 && Math.abs(value - run.weights[at]) > 1e-5).length;
  t.true(strays(found) <= 2, String(strays(found)));
  t.true(strays(trained([weights.length], sl.adamw())) > 500);
  t.true(apart(found.weights, weights) < 0.01);
  for (const [name, expected] of Object.entries(codes)) {
    const bytes = new Uint8Array(found.slots[`${name}_codes`].read().buffer);
    t.is(bytes.length, 1280);
    t.true(expected.filter((code, at) => code !== bytes[at]).length < 0.01 * expected.length, name);
    assertClose(t, found.slots[`${name}_scale`].toArray(), scales[name], name);
  }
  t.deepEqual(trained([weights.length], sl.adamw8bit({ maximize: true }), -1).weights, found.weights);
});

test.serial('a gradient far below the rest of its block does not make a huge step when it stops', (t) => {
  const parameter = parameterOf('weight', [0, 0]);
  const optimizer = new sl.Optimizer([{ parameters: [parameter], algorithm: sl.adamw8bit(), lr: 1 }]);
  for (const small of [1e-4, 0]) sl.scope(() => optimizer.step(gradientsOf([parameter], [[1, small]])));
  const [, moved] = parameter.shard.toArray();
  t.true(moved < -1 && moved > -2, String(moved));
});

test.serial("Muon has torch.optim.Muon's weights after 20 steps, with each matrix of a stack apart", (t) => {
  for (const { shape, options, weights } of fixture.muon) {
    const distance = apart(trained(shape, sl.muon(options)).weights, weights);
    t.true(distance < 0.005, `${distance} for ${shape}`);
  }
  const { shape, weights } = fixture.muon[0];
  t.true(apart(trained(shape, sl.muon({ maximize: true }), -1).weights, weights) < 0.005);
  t.throws(() => sl.muon({ momentum: 1 }), { code: 'argument', message: /momentum is 1/ });
  t.throws(() => sl.muon({ adjustLr: 'none' }), { message: /adjustLr/ });
  t.throws(() => sl.adamw8bit({ amsgrad: true }), { message: /amsgrad/ });
});

/** Blocks lie across two ranks, across all, and across experts' owners. One shard is longer than a kernel's task. */
const PARAMETERS = [
  { path: 'experts', shape: [3, 301], by: 'coded', byRows: true },
  { path: 'short', shape: [2], by: 'coded' },
  { path: 'long', shape: [SWEEPS ? 270_001 : 3301], by: 'coded' },
  { path: 'copied', shape: [777], by: 'climbing', replicated: true, dtype: 'bf16' },
  { path: 'stack', shape: [3, 5, 4], by: 'muon', byRows: true },
  { path: 'wide', shape: [3, 7], by: 'muon', replicated: true, dtype: 'bf16' },
];

/** On 4 ranks, two pairs either divide a parameter's rows, as they do experts, or are replicas. */
function modelOn(group) {
  const parameters = PARAMETERS.map(({ path, shape, dtype, byRows, replicated }) => {
    let placement = { group };
    if (group?.size === 4 && (byRows || replicated)) {
      const first = group.rank < 2;
      const rows = first ? { first: 0, count: 1 } : { first: 1, count: 2 };
      placement = { rank: group.rank % 2, ranks: 2, ...(byRows ? { rows } : { counted: first }) };
    }
    return parameterOf(path, values(sizeOf(shape), 0), { shape, dtype, ...placement });
  });
  return { parameters: () => parameters };
}

/** Goes on from the record `from`, if there is one. Before each step, the last rank spoils one. */
export async function train(group, { from, to, steps }) {
  const model = modelOn(group);
  const algorithms = { coded: sl.adamw8bit(), climbing: sl.adamw8bit({ maximize: true }), muon: sl.muon() };
  const groups = Object.entries(algorithms).map(([by, algorithm]) => {
    return { parameters: model.parameters().filter((_, index) => PARAMETERS[index].by === by), algorithm };
  });
  const make = () => new sl.Optimizer(groups, { group, clipNorm: 2 });
  const optimizer = from ? (await sl.restore(from, { group, model: () => model, optimizer: make })).optimizer : make();
  const refusals = [];
  for (const step of steps) {
    const wholes = PARAMETERS.map(({ shape }, index) => ((index + step) % 4 ? values(sizeOf(shape), step) : undefined));
    const how = { lossScale: 3, precision: step % 2 ? 'f32' : 'f64' };
    const take = (options) => sl.scope(() => optimizer.step(gradientsOf(model.parameters(), wholes, how), options));
    try {
      take(!group || group.rank === group.size - 1 ? { lr: Number.NaN } : {});
    } catch ({ code }) {
      refusals.push(code);
    }
    take();
    const form = step % 2 ? 'sharded' : 'unsharded';
    optimizer.loadState(optimizer.exportState(form), form);
  }
  if (to) sl.capture(to, { model, optimizer }, { group });
  const weights = model.parameters().map((parameter) => sl.fullTensor(parameter, { group }).toArray());
  return { refusals, weights };
}

test.serial('both give the same bits on any ranks, with experts and replicas, over records', async (t) => {
  const [first, second] = ['first', 'second'].map((name) => join(scratchFolder(t), name));
  const on = async (ranks, run) => (await runRanks(ranks, import.meta.url, 'train', run))[0];
  if (SWEEPS) await on(3, { to: first, steps: [1, 2] });
  else await train(undefined, { to: first, steps: [1, 2] });
  t.like(await on(SWEEPS ? 4 : 2, { from: first, to: second, steps: [3, 4, 5] }), {
    refusals: Array(3).fill('argument'),
  });
  const { weights } = await train(undefined, { from: second, steps: [6, 7] });
  t.deepEqual(weights, (await train(undefined, { steps: [1, 2, 3, 4, 5, 6, 7] })).weights);
});
