import ava from 'ava';
import * as sl from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { CASES, fixturePath, variantOf } from '../models/support.js';
import { grpoRun } from '../objectives/grpo-support.js';
import { pairRun, SAVE_ALWAYS, stoppedOnRanks } from '../objectives/support.js';
import { runRanks } from '../support/ranks.js';
import { inSweeps, SWEEPS } from '../support/sweeps.js';
import { distance, outcomeOf, tinyRun, writeModel } from '../trainer/support.js';
import { assertAsAlone, passOf, tiling } from './long-examples.js';

const test = ava.serial;
const tiles = { long: 10, rows: 8 };
const NAMES = SWEEPS ? CASES.filter((name) => !name.endsWith('-stacked')) : ['olmoe'];

test('tiles give the bits and the gradients of whole rows, inside a recomputed block too', async (t) => {
  for (const name of NAMES) {
    for (const recompute of [false, true]) {
      const adapter = name === 'olmoe' && recompute ? { rank: 2, dropout: 0.2 } : undefined;
      const one = { name, microbatches: [[3, 0, 22]], tiles, recompute, adapter };
      await assertAsAlone(t, JSON.parse(JSON.stringify([await passOf(sl.world(), one)])), one);
    }
  }
});

test("a long example's peak no longer follows the width of the feed-forward part", async (t) => {
  const fields = { hidden_size: 16, intermediate_size: 256, num_attention_heads: 2, num_key_value_heads: 1 };
  const folder = variantOf(t, 'llama', fields, { weights: false });
  const decoder = await sl.loadDecoder(folder, { fromScratch: true });
  const mesh = new sl.Mesh(sl.world());
  const model = sl.shardDecoder(decoder, mesh);
  t.teardown(() => model.dispose());
  const peakWith = (settings) => {
    const undo = tiling(settings);
    const batch = { tokens: new Int32Array(1024), boundaries: [0, 1024] };
    sl.resetPeakMemory();
    sl.scope(() => void sl.backward(model.loss(mesh.lossContext(), batch).sum));
    undo[Symbol.dispose]();
    return sl.memoryUse().peak;
  };
  for (const recomputes of [false, true]) {
    for (const layer of decoder.layers) layer.recomputes = recomputes;
    const [whole, tiled] = [peakWith(undefined), peakWith({ long: 512, rows: 64 })];
    t.true(tiled < 0.4 * whole, `${tiled} against ${whole}`);
  }
});

test("a subclass of a feed-forward part gets all of a long example's rows", async (t) => {
  const seen = [];
  class Watched extends sl.nn.FeedForward {
    forward(x, keys) {
      seen.push(x.dim(0));
      return super.forward(x, keys);
    }
  }
  const decoder = (await sl.loadDecoder(fixturePath('llama'))).initialize();
  const undo = tiling(tiles);
  t.teardown(() => undo[Symbol.dispose]());
  t.teardown(() => decoder.dispose());
  Object.setPrototypeOf(decoder.layers[0].feedForward, Watched.prototype);
  sl.scope(() => void decoder.call({ tokens: new Int32Array(22), boundaries: [0, 22] }));
  t.deepEqual(seen, [22]);
});

/** Some rows of the tiny runs are long by this, and some are not. */
export async function trainInTiles(_, runs) {
  const undo = tiling({ long: 7, rows: 4 });
  try {
    for (const { stop, ...options } of runs)
      await train(
        { ...options, ...(stop && stoppedOnRanks('step-000001-microbatch-1', stop, options.out)) },
        { onEvent() {} },
      );
  } finally {
    undo[Symbol.dispose]();
  }
  return 'done';
}

const onTwoRanks = async (t, runs) =>
  t.deepEqual(await runRanks(2, import.meta.url, 'trainInTiles', runs), ['done', 'done']);

inSweeps(test)('runs in which only some ranks have tiles resume exactly, and are reproducible', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 2, batchSize: 5, optimizer: 'sgd' });
  const run = (out, more) => ({ ...options, out: at(out), ...more });
  const adapted = { loraRank: 2, loraDropout: 0.3, quantize: 'nf4' };
  for (const whole of [run('whole'), run('whole adapter', adapted)]) await train(whole, { onEvent() {} });
  await trainInTiles(undefined, [run('exact', { reproducible: true })]);
  await onTwoRanks(t, [
    run('tiled', { keepWhole: 'none', ...SAVE_ALWAYS }),
    run('resumed', { keepWhole: 'none', stop: at('tiled') }),
    run('adapter', { ...adapted, keepWhole: 'none' }),
    run('recomputed adapter', { ...adapted, keepWhole: 'none', recompute: true, expertParallel: 2 }),
    run('exact on 2', { reproducible: true, expertParallel: 2 }),
  ]);
  t.true(distance(at('tiled'), at('whole')) < 1e-5);
  for (const name of ['adapter', 'recomputed adapter']) t.true(distance(at(name), at('whole adapter')) < 1e-5, name);
  t.deepEqual(outcomeOf(at('resumed')), outcomeOf(at('tiled')));
  t.deepEqual(outcomeOf(at('exact on 2')), outcomeOf(at('exact')));
});

inSweeps(test)('pairs and samples go with tiles, divided tokens and the small optimizers', async (t) => {
  const alone = [];
  for (const [objective, optimizer, more] of [
    ['dpo', 'adamw8bit', { recompute: true }],
    ['reward', 'muon', { loraRank: 2 }],
    ['grpo', 'muon', { beta: 0.1, loraRank: 2 }],
  ]) {
    const settings = { objective, optimizer, steps: 2, lr: 1e-3, eps: 1e-3, ...more };
    const { options } = await (objective === 'grpo' ? grpoRun : pairRun)(t, settings);
    // Smaller parameters keep their moments in f32.
    if (optimizer === 'adamw8bit') await writeModel(options.model, 1, { vocab_size: 258, intermediate_size: 411 });
    await train(options, { onEvent() {} });
    alone.push(options);
  }
  const layouts = { shared: {}, divided: { contextParallel: 2, expertParallel: 2 } };
  const runs = Object.entries(layouts).flatMap(([name, layout]) =>
    alone.map((options) => ({ ...options, ...layout, out: `${options.out}-${name}` })),
  );
  await onTwoRanks(t, runs);
  for (const [at, { out, objective, optimizer }] of runs.entries()) {
    const apart = distance(out, alone[at % alone.length].out);
    t.true(apart < 5e-5, `${objective} with ${optimizer}: ${apart}`);
  }
});
