import { existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import * as sl from '../../dist/index.js';
import { manifestText, readManifest } from '../../dist/records/manifest.js';
import { scratchFolder } from '../io/scratch.js';
import { storedTensors } from '../models/support.js';
import { advance, Model, newTraining, optimizerFor, partsOf, restored, STATE } from './support.js';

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

test('an asynchronous record holds its own moment while large tensors change', async (t) => {
  class Large extends sl.nn.Module {
    parts = [0, 1, 2, 3].map(() => new sl.nn.Parameter([2 ** 21], sl.nn.constant(1)));
  }
  const [folder, model] = [join(scratchFolder(t), 'record'), new Large().initialize()];
  const optimizer = new sl.Optimizer([{ parameters: model.parameters(), algorithm: sl.sgd(), lr: 1 }]);
  const gradients = sl.backward(model.parts.map(({ value }) => sl.ops.sum(value)).reduce((a, b) => sl.ops.add(a, b)));
  const pending = sl.captureAsync(folder, { model });
  optimizer.step(gradients);
  await pending.commit();
  const sums = ({ parts }) => parts.map(({ value }) => sl.ops.mean(value).item());
  const back = await sl.restore(folder, { model: () => new Large().initialize() });
  t.deepEqual(
    [sums(model), sums(back.model)],
    [
      [0, 0, 0, 0],
      [1, 1, 1, 1],
    ],
  );
});
