import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { cpSync, existsSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { setTimeout } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import test from 'ava';
import { Batches, evaluate, inspectCheckpoint, loadDecoder, loadExamples, saveDecoder } from '../dist/index.js';
import { train } from '../dist/jobs/jobs.js';
import { BYTE_TOKENIZER, writeByteTokenizer } from '../dist/text/byte-tokenizer.js';
import { logitsOf, open } from './models/support.js';
import { assertClose } from './optim/support.js';
import { scratchFolder } from './support/scratch.js';
import { inSweeps, SWEEPS } from './support/sweeps.js';

const inProject = (path) => fileURLToPath(new URL(`../${path}`, import.meta.url));
const data = inProject('examples/data/pirate.jsonl');
const RANKS = SWEEPS ? '3' : '2';

async function writeTinyModel(folder, changes) {
  const sizes = { hidden_size: 16, intermediate_size: 24, num_hidden_layers: 2, num_attention_heads: 2 };
  const [config, model] = [join(folder, 'config'), join(folder, 'model')];
  writeByteTokenizer(config);
  const fields = { model_type: 'llama', vocab_size: BYTE_TOKENIZER.vocabularySize, ...sizes, ...changes };
  writeFileSync(join(config, 'config.json'), JSON.stringify(fields));
  saveDecoder((await loadDecoder(config, { fromScratch: true })).initialize(), model);
  return model;
}

function lossesOf(example, ...args) {
  const script = inProject(`build/examples/${example}.js`);
  const printed = execFileSync(process.execPath, [script, ...args], { encoding: 'utf8' });
  return [...printed.matchAll(/^step \d+: loss (.*)$/gm)].map(([, loss]) => Number(loss));
}

/** The losses that `lossesOn` gives for several ranks. The sweeps also compare them with one rank's. */
function lossesOnRanks(t, tolerance, lossesOn) {
  const alone = SWEEPS && lossesOn('1');
  const losses = lossesOn(RANKS);
  if (alone) assertClose(t, losses, alone, 'losses', tolerance);
  return losses;
}

test('a copy of the examples compiles in a project that has no tsconfig.json of its own', (t) => {
  const folder = scratchFolder(t);
  cpSync(inProject('examples'), join(folder, 'examples'), { recursive: true });
  writeFileSync(join(folder, 'package.json'), '{ "type": "module" }');
  mkdirSync(join(folder, 'node_modules'));
  const links = { shardline: '.', zod: 'node_modules/zod', '@types': 'node_modules/@types' };
  for (const [name, path] of Object.entries(links)) symlinkSync(inProject(path), join(folder, 'node_modules', name));
  execFileSync(inProject('node_modules/.bin/tsc'), ['-p', 'examples'], { cwd: folder, encoding: 'utf8' });
  t.true(existsSync(join(folder, 'build/examples/family.js')));
});

test.serial('the example trainer on several ranks has the losses and the result of `train` on one', async (t) => {
  const folder = scratchFolder(t);
  const [model, out, run] = [await writeTinyModel(folder), join(folder, 'out'), join(folder, 'run')];
  const losses = lossesOf('train', model, data, out, RANKS);

  const expected = [];
  const onEvent = (event) => event.type === 'step' && expected.push(event.metrics.loss);
  await train({ model, data: [data], out: run, lr: 1e-4, schedule: 'constant' }, { onEvent });
  t.is(losses.length, 6);
  assertClose(t, losses, expected);

  const lossOf = async (trained) => (await evaluate({ model: trained, data: [data] }, { inProcess: true })).loss;
  const after = await lossOf(out);
  assertClose(t, [after], [await lossOf(join(run, 'model'))]);
  t.true(after < (await lossOf(model)) - 1e-3);
});

inSweeps(test)(
  'the early-stopping example ends when the held-out loss has stopped falling, and keeps the best adapter',
  async (t) => {
    const folder = scratchFolder(t);
    const [model, out, heldOut] = [await writeTinyModel(folder), join(folder, 'run'), join(folder, 'held-out.jsonl')];
    writeFileSync(heldOut, `${JSON.stringify({ text: 'ZZ#QQ 0123456789 XX@JJ' })}\n`);
    const losses = lossesOf('early-stopping', model, data, heldOut, out);
    const lowest = Math.min(...losses);
    t.is(losses.length - 1 - losses.indexOf(lowest), 2, String(losses));
    assertClose(
      t,
      [(await evaluate({ model, adapter: join(out, 'best'), data: heldOut })).loss],
      [lowest],
      'loss',
      1e-5,
    );
  },
);

/** The weighted objective of the first batch, from the logits, in JavaScript. */
async function firstWeightedLoss(t, model) {
  const decoder = await open(t, model);
  const { examples } = await loadExamples(data, { model: decoder, maxLength: 512 });
  const size = BYTE_TOKENIZER.vocabularySize;
  let [sum, weights] = [0, 0];
  for (const { index } of new Batches(examples, { batchSize: 5 }).batch(0)) {
    const { tokens, labels } = examples.get(index);
    const logits = logitsOf(decoder, [[...tokens]]);
    for (const [at, label] of labels.slice(1).entries()) {
      if (label < 0) continue;
      const row = logits.slice(at * size, (at + 1) * size);
      const weight = (label === BYTE_TOKENIZER.eosId ? 5 : 1) / Math.sqrt(1 + at);
      sum += weight * (Math.log(row.reduce((total, logit) => total + Math.exp(logit), 0)) - row[label]);
      weights += weight;
    }
  }
  return sum / weights;
}

inSweeps(test)('the weighted objective has the losses of its formula', async (t) => {
  const model = await writeTinyModel(scratchFolder(t), { eos_token_id: BYTE_TOKENIZER.eosId });
  const losses = lossesOnRanks(t, 1e-5, (ranks) => lossesOf('weighted-objective', model, data, ranks));
  t.is(losses.length, 4);
  assertClose(t, [losses[0]], [await firstWeightedLoss(t, model)], 'the first loss', 1e-5);
});

test('a model of its own learns, and each rank saves its part of it', (t) => {
  const folder = scratchFolder(t);
  const losses = lossesOnRanks(t, 1e-4, (ranks) => lossesOf('custom-model', data, join(folder, ranks), ranks));
  t.is(losses.length, 20);
  t.true(losses.at(-1) < losses[0] / 2, String(losses));
  const block = 32 + 4 * 32 * 32 + 3 * 32 * 64 + 32;
  t.like(inspectCheckpoint(join(folder, RANKS)), {
    ranks: Number(RANKS),
    parameters: { f32: (256 + 96) * 32 + 2 * block + 33 * 256 },
  });
});

inSweeps(test)('the encoder learns to match pairs, with the same losses on one rank and on three', (t) => {
  // Every other batch has two pairs, which leaves the third rank without rows.
  const chats = join(scratchFolder(t), 'chats.jsonl');
  writeFileSync(chats, readFileSync(data, 'utf8').split('\n').slice(0, 10).join('\n'));
  const losses = lossesOf('encoder', chats, '3');
  t.is(losses.length, 20);
  assertClose(t, losses, lossesOf('encoder', chats, '1'), 'losses', 1e-4);
  // Under a causal mask every text would get the same vector, and the loss would stay at ln 8.
  t.true(losses.at(-2) < Math.log(8) / 2, String(losses));
});

inSweeps(test)(
  'the expert model goes on from the middle of a window: exactly on the same ranks, and closely on others',
  async (t) => {
    const folder = scratchFolder(t);
    const experts = { model_type: 'mixtral', num_key_value_heads: 2, num_local_experts: 4, num_experts_per_tok: 2 };
    const [model, record] = [await writeTinyModel(folder, experts), join(folder, 'record')];
    const whole = lossesOf('experts', model, data, join(folder, 'unused'), '2');
    t.is(whole.length, 4);
    t.true(whole.at(-1) < whole[0], String(whole));

    t.deepEqual(lossesOf('experts', model, data, record, '2', '10'), whole.slice(0, 1));
    t.like(inspectCheckpoint(record), { ranks: 2, window: { microbatches: 2 } });
    t.deepEqual(lossesOf('experts', model, data, record, '2'), whole.slice(1));
    for (const ranks of ['1', '3'])
      assertClose(t, lossesOf('experts', model, data, record, ranks), whole.slice(1), 'losses', 1e-5);
  },
);

inSweeps(test)('the server answers while it trains, and finishes, stops, goes on and reports a mistake', async (t) => {
  const folder = scratchFolder(t);
  const [model, out] = [await writeTinyModel(folder), join(folder, 'run')];
  const server = spawn(process.execPath, [inProject('build/examples/server.js'), model, data, out], {
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  t.teardown(() => server.kill('SIGKILL'));
  const [line] = await once(createInterface(server.stdout), 'line');
  const ask = (method, query = '') => fetch(`${line.split(' ').at(-1)}/${query}`, { method });
  const until = async (holds) => {
    for (; ; await setTimeout(50)) {
      const status = await (await ask('GET')).json();
      if (status.state !== 'running' || holds?.(status)) return status;
    }
  };
  const stepsLogged = () =>
    readFileSync(join(out, 'metrics.jsonl'), 'utf8')
      .trim()
      .split('\n')
      .map((one) => JSON.parse(one).step);

  await ask('POST', '?steps=-1');
  t.like(await until(), {
    state: 'failed',
    detail: 'ShardlineError: `steps` is -1, but takes a whole number of at least 1; leave it out to train for `epochs`',
  });
  await ask('POST', '?steps=2');
  t.like(await until(), { state: 'finished', latest: { step: 2 }, detail: join(out, 'model') });

  await ask('POST', '?steps=1000000');
  t.like(await until(({ latest }) => latest), { state: 'running' });
  t.not(JSON.parse(readFileSync(join(out, 'run.json'))).ranks[0].pid, server.pid);
  t.is((await ask('POST', '?steps=3')).status, 409);
  await ask('DELETE');
  const stopped = await until();
  t.like([stopped, inspectCheckpoint(out)], [{ state: 'stopped' }, { run: { step: stopped.latest.step } }]);

  await ask('POST', '?steps=1000000');
  t.true((await until(({ latest }) => latest)).latest.step > stopped.latest.step);
  server.kill('SIGTERM');
  t.deepEqual(await once(server, 'exit'), [0, null]);
  t.deepEqual(
    stepsLogged(),
    Array.from({ length: inspectCheckpoint(out).run.step }, (_, step) => step + 1),
  );
});
