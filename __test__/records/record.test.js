import { existsSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import * as sl from '../../dist/index.js';
import { native } from '../../dist/native/index.js';
import { manifestText, readManifest } from '../../dist/records/format/manifest.js';
import { storedTensors } from '../models/support.js';
import { scratchFolder } from '../support/scratch.js';
import { advance, Model, newTraining, optimizerFor, ownPartsOf, partsOf, restored, STATE } from './support.js';

const test = ava.serial;
const group = sl.world();

function captured(t, options) {
  const [folder, training] = [join(scratchFolder(t), 'record'), newTraining(group)];
  advance(training, 0, 4);
  const before = partsOf(training);
  sl.capture(folder, training, options);
  t.deepEqual(partsOf(training), before, 'capture changes nothing');
  return { folder, training };
}

test('callbacks run in order, and the optimizer sees the restored model and the typed state', async (t) => {
  const { folder, training } = captured(t);
  const calls = [];
  const logged =
    (name, body) =>
    (...args) =>
      calls.push(name) && body(...args);
  const { state, model } = await sl.restore(folder, {
    state: logged('state', (stored) => ({ stored })),
    model: logged('model', () => {
      const inF32 = new Model();
      inF32.weight.reset({ dtype: 'f32' });
      return inF32.initialize();
    }),
    optimizer: logged('optimizer', (own, { stored }) => {
      t.deepEqual(
        [own.weight.dtype, own.weight.shard.toArray(), stored],
        ['bf16', training.model.model.weight.shard.toArray(), STATE],
      );
      return optimizerFor(own);
    }),
    schedule: logged('schedule', () => sl.schedules.cosine({ steps: 10 })),
  });
  t.deepEqual(calls, ['state', 'model', 'optimizer', 'schedule']);
  t.deepEqual([state, model instanceof Model], [{ stored: STATE }, true]);
});

test('a master of 1.001 at step 257 with bf16 storage comes back exactly', async (t) => {
  class One extends sl.nn.Module {
    weight = new sl.nn.Parameter([1], sl.nn.constant(1), { dtype: 'bf16' });
  }
  const optimizerOf = (model) =>
    new sl.Optimizer([{ parameters: model.parameters(), algorithm: sl.sgd({ momentum: 0.5 }) }]);
  const [folder, model] = [join(scratchFolder(t), 'record'), new One().initialize()];
  const optimizer = optimizerOf(model);
  const slots = Object.fromEntries(optimizer.groups[0].algorithm.slots.map((slot) => [slot, sl.tensor([0.1])]));
  optimizer.loadState(new Map([['weight', { step: 257, slots, master: sl.tensor([1.001]) }]]));
  sl.capture(folder, { model, optimizer });
  const back = await sl.restore(folder, { model: () => new One().initialize(), optimizer: optimizerOf });
  const { step, master } = back.optimizer.stateOf(back.model.weight);
  t.deepEqual([step, master.item(), back.model.weight.shard.item()], [257, Math.fround(1.001), 1]);
});

test('every buffer is stored once, at its own precision', (t) => {
  const { folder } = captured(t);
  const stored = Object.entries(storedTensors(folder, 'rank')).filter(([name]) => /\/(weight|gain|idle)$/.test(name));
  const found = stored.map(([name, { dtype, shape }]) => `${name.replace(/^state\/.*\//, 'state/')} ${dtype} ${shape}`);
  const ofWeight = ['gradient', 'master', 'state', 'state', 'state'].map((kind) => `${kind}/weight F32 35`);
  t.deepEqual(found.sort(), [...ofWeight, 'weight/gain F16 7', 'weight/idle F32 3', 'weight/weight BF16 35']);
});

test('a record without its frozen base needs that very base', async (t) => {
  const { folder, training } = captured(t, { frozen: 'fingerprint' });
  t.false('weight/gain' in storedTensors(folder, 'rank'));
  await t.throwsAsync(restored(folder, group), {
    code: 'input',
    message: /another frozen base.*gain has other values/,
  });
  await t.notThrowsAsync(restored(folder, group, { acceptChanged: ['base'] }));
  t.deepEqual(partsOf(await restored(folder, group, { model: () => newTraining(group).model })), partsOf(training));
});

test('what does not fit is named, and the model keeps its values and no memory is lost', async (t) => {
  const { folder } = captured(t);
  const changed = (change) => {
    const model = new Model();
    change(model);
    return model.initialize();
  };
  const parameter = (shape) => new sl.nn.Parameter(shape, sl.nn.constant(1));
  const misfits = [
    [changed((model) => delete model.idle), {}, /has the parameter idle, which the model lacks/],
    [changed((model) => Object.assign(model, { more: parameter([1]) })), {}, /the model has the parameter more/],
    [
      changed((model) => Object.assign(model, { bias: parameter([2]) })),
      {},
      /shape of the parameter bias is \[1\] in the record, but \[2\]/,
    ],
    [changed((model) => model.mixture.freeze()), {}, /router.weight is trainable in the record, but frozen/],
    [
      new Model().initialize(),
      { optimizer: (own) => optimizerFor(own, group, { eps: 1 }) },
      /group 0.options.eps is 1e-8 in the record, but 1/,
    ],
    [
      new Model().initialize(),
      { schedule: () => sl.schedules.cosine({ steps: 11 }) },
      /schedule.*steps is 10 in the record, but 11/,
    ],
  ];
  for (const [model, options, message] of misfits) {
    const snapshot = () => [sl.memoryUse().live, ...model.parameters().map(({ shard }) => shard.toArray())];
    const before = snapshot();
    await t.throwsAsync(restored(folder, group, { model: () => model, ...options }), { code: 'input', message });
    t.deepEqual(snapshot(), before);
  }
});

test('a flipped bit anywhere in a shard or the manifest is found', async (t) => {
  const { folder } = captured(t);
  const model = newTraining(group).model;
  for (const name of readdirSync(folder)) {
    const whole = readFileSync(join(folder, name));
    for (let at = 0; at < whole.length; at += 37) {
      const flipped = Buffer.from(whole);
      flipped[at] ^= 1 << (at % 8);
      writeFileSync(join(folder, name), flipped);
      t.throws(() => sl.inspectCheckpoint(folder), { code: 'format', message: new RegExp(name) });
      await t.throwsAsync(restored(folder, group, { model: () => model }), { code: 'format' });
    }
    writeFileSync(join(folder, name), whole);
  }
});

test('no name in a manifest can point outside its folder', (t) => {
  const { folder } = captured(t);
  const manifest = readManifest(folder);
  for (const name of [
    '../record/rank-00000.safetensors',
    join(folder, 'rank-00000.safetensors'),
    '..\\a.safetensors',
  ]) {
    writeFileSync(
      join(folder, 'manifest.json'),
      manifestText({ ...manifest, files: [{ ...manifest.files[0], name }] }),
    );
    t.throws(() => sl.inspectCheckpoint(folder), { code: 'format', message: /must be a plain file name/ });
  }
});

test('a capture that fails or is given up leaves nothing, and replaces nothing', async (t) => {
  const { folder, training } = captured(t);
  const beside = join(folder, '..', 'other');
  t.throws(() => sl.capture(folder, training), { code: 'input', message: /would replace/ });
  t.throws(() => sl.capture(beside, { ...training, state: { when: new Date() } }), {
    code: 'argument',
    message: /state.when is a Date/,
  });
  const givenUp = sl.captureAsync(beside, training);
  t.throws(() => sl.captureAsync(beside, training), { code: 'state', message: /is being written already/ });
  givenUp.dispose();
  await t.throwsAsync(givenUp.commit(), { code: 'state' });
  t.deepEqual(readdirSync(join(folder, '..')), ['record']);

  const lost = sl.captureAsync(beside, training);
  rmSync(join(folder, '..', '.other.partial'), { recursive: true, maxRetries: 5 });
  await t.throwsAsync(lost.commit(), { code: 'io', message: /cannot write/ });
  t.false(existsSync(beside));
});

/** With no room for a copy, which a GPU's tensors would otherwise get. */
function captureOnFullHost(...args) {
  const { live, limit } = sl.memoryUse('cpu');
  sl.setMemoryLimit(live + 1, 'cpu');
  try {
    return sl.captureAsync(...args);
  } finally {
    sl.setMemoryLimit(limit, 'cpu');
  }
}

const [TRAINED_BYTES, BALLAST_BYTES] = [4 * 4 * 2 ** 19, 4 * 2 ** 22];

class Large extends sl.nn.Module {
  /** Keeps the writer busy between the gradients and the weights that change. */
  ballast = new sl.nn.Parameter([2 ** 22], sl.nn.constant(0), { trainable: false });
  parts = [0, 1, 2, 3].map(() => new sl.nn.Parameter([2 ** 19], sl.nn.constant(1)));
}

test('an asynchronous record holds its own moment, and training waits for it rather than take more memory', async (t) => {
  const [scratch, model] = [scratchFolder(t), new Large().initialize()];
  const optimizer = new sl.Optimizer([{ parameters: model.parts, algorithm: sl.sgd(), lr: 1 }]);
  const window = new sl.Accumulator(model.parameters());
  const accumulate = () =>
    sl.scope(() => {
      const sum = model.parts.map(({ value }) => sl.ops.sum(value)).reduce((a, b) => sl.ops.add(a, b));
      window.backward({ sum, count: 1 });
    });
  const peakOf = (body) => {
    sl.resetPeakMemory();
    body();
    return sl.memoryUse().peak;
  };
  // The writer may still have one chunk in its hands.
  const written = () => statSync(join(scratch, '.record.partial', 'rank-00000.safetensors')).size + 2 ** 19;

  accumulate();
  const usual = peakOf(accumulate);
  let pending;
  const whileSaving = peakOf(() => {
    pending = captureOnFullHost(join(scratch, 'record'), { model, window });
    accumulate();
  });
  t.is(whileSaving, usual);
  t.true(written() >= TRAINED_BYTES, 'the backward pass waited for the gradients');
  sl.scope(() => optimizer.step(window.finish().gradients));
  t.true(written() >= 2 * TRAINED_BYTES + BALLAST_BYTES, 'the step waited for the weights');
  await pending.commit();

  const back = await sl.restore(join(scratch, 'record'), { model: () => new Large().initialize() });
  const { gradients } = back.window.finish('sum');
  const means = ({ parts }, of = ({ value }) => value) => parts.map((part) => sl.ops.mean(of(part)).item());
  t.deepEqual(means(model), [0, 0, 0, 0]);
  t.deepEqual(means(back.model), [1, 1, 1, 1]);
  t.deepEqual(
    means(back.model, (part) => gradients.get(part)),
    [2, 2, 2, 2],
  );
});

test('a rank that waits for its save tells its peers not to time out, for just that long', async (t) => {
  const training = newTraining(group);
  advance(training, 0, 2);
  const pending = captureOnFullHost(join(scratchFolder(t), 'record'), training, { group });
  const { setExcused, awaitShardReads } = native;
  t.teardown(() => Object.assign(native, { setExcused, awaitShardReads }));
  let isExcused = false;
  const excusedAtWaits = [];
  native.setExcused = (handle, value) => {
    isExcused = value;
    setExcused(handle, value);
  };
  native.awaitShardReads = (...args) => {
    excusedAtWaits.push(isExcused);
    awaitShardReads(...args);
  };
  advance(training, 2, 3);
  t.deepEqual([new Set(excusedAtWaits), isExcused], [new Set([true]), false]);
  await pending.commit();
});

test('unknown options and tensors that a record cannot hold are refused by name, and nothing is written', async (t) => {
  const { folder, training } = captured(t);
  const { weight, bias } = training.model.model;
  const stranger = new Model().initialize().bias;
  const beside = join(folder, '..', 'other');
  for (const [contents, options, message] of [
    [{ optimiser: training.optimizer }, {}, /capture has no option 'optimiser'/],
    [{}, { freeze: 'fingerprint' }, /capture has no option 'freeze'/],
    [{}, null, /expected options/],
    [{ tensors: new Map([['a', sl.tensor(1)]]) }, {}, /tensors must be a plain object/],
    [{ tensors: { a: new Map() } }, {}, /tensors.a is not a tensor.*shardedTensors/],
    [{ tensors: { 'a/b': sl.tensor(1) } }, {}, /the name "a\/b"/],
    [{ shardedTensors: { a: sl.tensor(1) } }, {}, /shardedTensors.a must be a Map/],
    [{ shardedTensors: { a: new Map([['bias', bias.shard]]) } }, {}, /the key bias, which is not one of the model's/],
    [{ shardedTensors: { a: new Map([[stranger, bias.shard]]) } }, {}, /not one of the model's/],
    [{ shardedTensors: { a: new Map([[weight, weight.value]]) } }, {}, /weight is bf16\[7, 5\], but .* is \[35\]/],
  ]) {
    for (const capture of [sl.capture, sl.captureAsync])
      t.throws(() => capture(beside, { ...training, ...contents }, options), { name: 'ShardlineError', message });
  }
  t.deepEqual(readdirSync(join(folder, '..')), ['record']);
  for (const [options, message] of [
    [{ optimiser: optimizerFor }, /restore has no option 'optimiser'/],
    [{ acceptChanged: ['optimiser'] }, /acceptChanged is \["optimiser"\]/],
    [{ acceptChanged: 'base' }, /must list some of optimizer, schedule, base/],
  ])
    await t.throwsAsync(restored(folder, group, options), { code: 'argument', message });
});

test("the caller's tensors are verified, can be left unread, and can be captured again as they came", async (t) => {
  const [scratch, training] = [scratchFolder(t), newTraining(group)];
  const [first, second] = ['first', 'second'].map((name) => join(scratch, name));
  const { gain } = training.model.model;
  const own = {
    tensors: { flags: sl.tensor([1, 0, 1], { dtype: 'bool' }) },
    shardedTensors: { codes: new Map([[gain, sl.tensor(Int32Array.of(1, 2, 3, 4, 5, 6, 7))]]), none: new Map() },
  };
  sl.capture(first, { ...training, ...own }, { frozen: 'fingerprint' });
  const options = { model: () => training.model };
  sl.capture(second, await restored(first, group, options));
  t.deepEqual(ownPartsOf(await restored(second, group)), ownPartsOf(own));
  t.deepEqual(ownPartsOf(await restored(second, group, { tensors: false })), { buffers: {}, counts: {} });

  const manifest = readManifest(first);
  const [[flags], [codes]] = [manifest.tensors, manifest.shardedTensors];
  for (const [changes, message] of [
    [{ tensors: [{ ...flags, shape: [4] }] }, /the pieces of flags do not fit/],
    [{ tensors: [flags, flags] }, /lists a tensor twice/],
    [{ tensors: [{ ...flags, dtype: 'f32' }] }, /does not hold tensor\/flags as f32/],
    [{ shardedTensors: [{ ...codes, parts: [{ ...codes.parts[0], path: 'gone' }] }] }, /gone, which is no parameter/],
    [{ otherRanks: [{}] }, /another number of states than of ranks/],
  ]) {
    writeFileSync(join(first, 'manifest.json'), manifestText({ ...manifest, ...changes }));
    t.throws(() => sl.inspectCheckpoint(first), { code: 'format', message });
    await t.throwsAsync(restored(first, group, options), { code: 'format', message });
  }
});
