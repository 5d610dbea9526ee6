// A huge head's gradient goes straight into the window, unless the run is reproducible.
import ava from 'ava';
import { Accumulator, nn, ops, resetPeakMemory, scope, Trainer, tensor } from '../../dist/index.js';
import { SAVE_ALWAYS, stoppedAt } from '../objectives/support.js';
import { assertClose } from '../optim/support.js';
import { inSweeps } from '../support/sweeps.js';
import { hashesOf, metricsOf, tinyRun, writeModel } from './support.js';

const test = ava.serial;
const [ROWS, WIDTH] = [2 ** 17, 2 ** 7];

function train(options) {
  resetPeakMemory('cpu');
  return new Trainer(options, { onWarning() {} }).run({ inProcess: !options.ranks });
}

async function hugeRun(t, tied) {
  const { at, options } = await tinyRun(t, { steps: 2, batchSize: 2, optimizer: 'sgd', checkpoints: false });
  const fields = { vocab_size: ROWS, hidden_size: WIDTH, tie_word_embeddings: tied };
  return { at, options: { ...options, model: await writeModel(at('huge'), 1, fields) } };
}

const figuresOf = (out) => metricsOf(out).flatMap(({ loss, gradNorm }) => [loss, gradNorm]);

/** Beside a reproducible run, which forms each microbatch's gradient from zero. */
async function assertSavesACopy(t, { at, options }) {
  const apart = await train({ ...options, out: at('apart'), reproducible: true });
  const direct = await train(options);
  assertClose(t, figuresOf(options.out), figuresOf(at('apart')), 'steps', 1e-5);
  t.true(apart.lastStep.peakMemory - direct.lastStep.peakMemory > 0.8 * 4 * ROWS * WIDTH);
}

test('a tied table has one gradient in memory', async (t) => assertSavesACopy(t, await hugeRun(t, true)));

inSweeps(test)('so it has as a student', async (t) => {
  const { at, options } = await hugeRun(t, false);
  const teacher = await writeModel(at('teacher'), 2, { vocab_size: ROWS });
  await assertSavesACopy(t, { at, options: { ...options, objective: 'distill', teacher } });
});

inSweeps(test)('a resume inside a step is exact, and ranks that keep whole gradients agree', async (t) => {
  const { at, options: huge } = await hugeRun(t, true);
  const options = { ...huge, batchSize: 5, steps: 1, checkpoints: true };
  await train({ ...options, ...SAVE_ALWAYS });
  await train({ ...options, ...stoppedAt('step-000000-microbatch-2', options.out, at('resumed')) });
  t.deepEqual(hashesOf(at('resumed', 'model')), hashesOf(at('run', 'model')));
  await train({ ...options, out: at('two'), ranks: 2, keepWhole: 'both' });
  assertClose(t, figuresOf(at('two')), figuresOf(options.out), 'steps', 1e-5);
});

test('a window that has a part of a microbatch cannot be finished', (t) => {
  const weight = new nn.Parameter([ROWS, WIDTH], (range) => ops.zeros([range.length], range));
  const model = Object.assign(new nn.Module(), { weight }).initialize();
  t.teardown(() => model.dispose());
  scope(() => {
    const window = new Accumulator([weight]);
    t.is(window.earlySum(weight), undefined);
    window.backward({ sum: ops.sum(ops.embedding(weight.value, tensor(Int32Array.of(1)))), count: 1 });
    t.is(window.earlySum(weight).size, weight.size);
    t.throws(() => window.finish(), { message: /failed halfway/ });
    t.throws(() => window.pending(), { message: /failed halfway/ });
  });
});
