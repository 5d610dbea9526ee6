import { existsSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import ava from 'ava';
import { evaluate, exportCheckpoint, generateText, Interrupted, launch, Trainer } from '../../dist/index.js';
import { startProcess } from '../support/launchers.js';
import { inSweeps } from '../support/sweeps.js';
import { ENDLESS, pidsOf } from './processes.js';
import { checkpointsOf, metricsOf, outcomeOf, randomRows, tinyRun, until, writeRows } from './support.js';

const test = ava.serial;
const NOT_FOR_SAVING = ['SIGINT', 'SIGTERM', 'SIGQUIT', 'SIGXCPU', 'SIGTSTP'];
const listeners = (names = [...NOT_FOR_SAVING, 'SIGHUP', 'SIGUSR1', 'SIGUSR2']) =>
  names.map((name) => process.listenerCount(name));

test('two Trainers run at once outside the host, leave it the signals to stop, and report what they wrote', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 3, evalSplit: 0.2, saveEvery: 2, maxLength: 7, resume: true });
  const [before, kept] = [listeners(), listeners(NOT_FOR_SAVING)];
  const runs = ['a', 'b'].map(async (name) => {
    const [out, heard] = [at(name), { steps: [], evaluations: [], checkpoints: [], warnings: [] }];
    const trainer = new Trainer(
      { ...options, out },
      {
        onStep: (metrics, steps) =>
          heard.steps.push(metrics) && t.deepEqual([steps, listeners(NOT_FOR_SAVING)], [3, kept]),
        onEvaluation: (metrics) => heard.evaluations.push(metrics),
        onCheckpoint: (path) => heard.checkpoints.push(path),
        onWarning: (message) => heard.warnings.push(message),
      },
    );
    const result = await trainer.run();
    t.deepEqual([heard.steps, heard.evaluations], [metricsOf(out), metricsOf(out, 'eval.jsonl')]);
    t.deepEqual(
      heard.checkpoints,
      ['step-000002', 'step-000003'].map((step) => join(out, 'checkpoints', step)),
    );
    t.regex(heard.warnings.join(), /7 tokens|max-length/);
    t.deepEqual(result, {
      folder: join(out, 'model'),
      steps: 3,
      lastStep: heard.steps[2],
      lastEvaluation: heard.evaluations.at(-1),
      bestEvaluation: heard.evaluations.findLast(({ best }) => best),
      bestFolder: join(out, 'best'),
    });
    t.not(pidsOf(out)[0], process.pid);
    t.like(await trainer.run(), { steps: 3, lastStep: result.lastStep }, 'a finished run has its result too');
  });
  await Promise.all(runs);
  await new Trainer(options, { onStep: () => t.deepEqual(listeners(), before), onWarning() {} }).run({
    inProcess: true,
    handleSignals: false,
  });
  t.deepEqual(pidsOf(options.out), [process.pid]);
  for (const name of ['a', 'b']) t.deepEqual(outcomeOf(at(name)), outcomeOf(options.out));
});

inSweeps(test)('peakMemory is the greatest of the ranks, and falls as a model is sharded', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 1, checkpoints: false });
  const peakOn = async (ranks) =>
    (await new Trainer({ ...options, ranks, out: at(`on-${ranks}`) }).run()).lastStep.peakMemory;
  const [one, three] = await Promise.all([1, 3].map(peakOn));
  const [{ parameters }] = JSON.parse(readFileSync(at('on-1', 'run.json'), 'utf8')).ranks;
  // Weights, gradients and two moments, in f32.
  t.true(one > 16 * parameters && three < one && three > (16 * parameters) / 3, `${one} and ${three}`);
});

inSweeps(test)(
  'an abort in a slow callback stops all ranks at that very evaluation, and the run goes on from there',
  async (t) => {
    const { options } = await tinyRun(t, { steps: 6, ranks: 2, evalSplit: 0.2, evalEvery: 2, resume: true });
    const abort = new AbortController();
    const onEvaluation = async ({ step }) => step === 2 && abort.abort(await sleep(200));
    const trainer = new Trainer(options, { onEvaluation });
    await t.throwsAsync(trainer.run({ signal: abort.signal }), { instanceOf: Interrupted });
    t.deepEqual(
      checkpointsOf(options.out).filter((name) => name.startsWith('step')),
      ['step-000002'],
    );
    await t.throwsAsync(trainer.run({ signal: abort.signal }), { instanceOf: Interrupted });
    t.like(await trainer.run(), { steps: 6, lastEvaluation: { step: 6 } });
  },
);

test('an abort saves and ends the run even while a callback is stuck', async (t) => {
  const { options } = await tinyRun(t, ENDLESS);
  const abort = new AbortController();
  const onStep = () => {
    setTimeout(() => abort.abort(), 50);
    return new Promise(() => {});
  };
  await t.throwsAsync(new Trainer(options, { onStep }).run({ signal: abort.signal }), { instanceOf: Interrupted });
  t.deepEqual(checkpointsOf(options.out), ['step-000001']);
});

test('a callback may edit its metrics', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 2, evalEvery: 1 });
  const edit = (metrics) => Object.assign(metrics, { loss: 0, tokens: 0 });
  const warnings = [];
  const callbacks = { onStep: edit, onEvaluation: edit, onWarning: (message) => warnings.push(message) };
  const result = await new Trainer({ ...options, evalData: options.data }, callbacks).run({ inProcess: true });
  t.like(result, { bestEvaluation: { step: 2 }, bestFolder: at('run', 'best') });
  t.notRegex(warnings.join(), /no targets/);
});

for (const inProcess of [false, true]) {
  test(`a callback that fails saves the run and rejects with its error, ${inProcess ? 'in' : 'outside'} the host`, async (t) => {
    const { options } = await tinyRun(t, { ...ENDLESS, resume: true, maxRestarts: inProcess ? 0 : 2 });
    const error = new Error('the dashboard is down');
    const fail = () => {
      throw error;
    };
    for (const [last, failing] of [
      [2, fail],
      [4, () => sleep(20).then(fail)],
    ]) {
      const onStep = ({ step }) => step === last && failing();
      await t.throwsAsync(new Trainer(options, { onStep }).run({ inProcess }), { is: error });
      t.is(checkpointsOf(options.out).at(-1), `step-00000${last}`);
    }
  });
}

test('ranks save and stop when their host dies, which Ctrl-C ends as it would any program', async (t) => {
  const { options } = await tinyRun(t, { ...ENDLESS, ranks: 2 });
  const script = `import { Trainer } from '${new URL('../../dist/index.js', import.meta.url)}';
    await new Trainer(${JSON.stringify(options)}, { onStep() {} }).run();`;
  const { child, ended } = startProcess([process.execPath, '--input-type=module', '--eval', script]);
  t.teardown(() => child.kill('SIGKILL'));
  await until(() => metricsOf(options.out).length > 0);
  child.kill('SIGINT');
  // The ranks share the host's output, which closes when the last of them has ended.
  t.like(await ended, { status: 'SIGINT', stdout: '' });
  t.regex(checkpointsOf(options.out).at(-1), new RegExp(`^step-0*${metricsOf(options.out).length}\\b`));
});

test('a run that would not fit is warned of once, before the data or any weights are read', async (t) => {
  const { at, options } = await tinyRun(t, { ranks: 2, fromScratch: true });
  const sizes = { vocab_size: 1000, hidden_size: 65_536, intermediate_size: 262_144, num_attention_heads: 512 };
  writeFileSync(at('base', 'config.json'), JSON.stringify({ model_type: 'llama', num_hidden_layers: 8, ...sizes }));
  const warnings = [];
  const trainer = new Trainer(
    { ...options, data: at('absent.jsonl') },
    { onWarning: (message) => warnings.push(message) },
  );
  await t.throwsAsync(trainer.run(), { message: /absent\.jsonl/ });
  t.is(warnings.filter((message) => message.includes('may not fit')).length, 1);
});

test("best/ and a checkpoint's export have the run's chat template, even when its file has gone", async (t) => {
  const { at, options } = await tinyRun(t, { steps: 1, evalSplit: 0.2 });
  const template = '{% for message in messages %}{{ message.content }}{% endfor %}';
  writeFileSync(at('own.jinja'), template);
  await new Trainer({ ...options, chatTemplate: at('own.jinja') }).run({ inProcess: true });
  rmSync(at('own.jinja'));
  await exportCheckpoint(options.out, { out: at('exported') });
  for (const folder of [at('exported'), at('run', 'best')])
    t.is(readFileSync(join(folder, 'chat_template.jinja'), 'utf8'), template);
});

test("errors keep their code and name the option, and evaluate's result comes back", async (t) => {
  const { at, options } = await tinyRun(t);
  for (const [mistake, message] of [
    [{ batchSise: 2 }, 'there is no option `batchSise`; the nearest is `batchSize`'],
    [{ learningRate: 1 }, 'there is no option `learningRate`; use `lr`'],
    [{ saveEvery: 1, checkpoints: false }, 'give `saveEvery` or `checkpoints: false`, not both'],
    [{ optimizer: 'a --lr' }, /^`optimizer` is "a --lr", but/],
    // This one comes from a rank.
    [{ columns: { question: 'prompt' } }, /^`columns` maps "question"/],
    [{ data: at('absent.jsonl') }, /absent\.jsonl/],
  ])
    await t.throwsAsync(new Trainer({ ...options, ...mistake }).run(), { name: 'ShardlineError', message });
  const asked = { model: options.model, data: options.data };
  t.deepEqual(await evaluate(asked), await evaluate(asked, { inProcess: true }));
});

test('warnings, and the errors of the other jobs, name options too', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 1, maxLength: 3 });
  const warnings = [];
  await new Trainer(options, { onWarning: (message) => warnings.push(message) }).run({ inProcess: true });
  t.regex(warnings.join(), /Raise `maxLength` to keep more/);
  await t.throwsAsync(exportCheckpoint(options.out, { out: at('merged'), merge: true }), {
    message: /^`merge` is for/,
  });
  await t.throwsAsync(generateText({ model: options.model, prompt: 'a', topP: 2 }).next(), { message: /^`topP` is 2/ });
  await t.throwsAsync(evaluate({ model: options.model }), { message: '`data` is required' });
});

test('a last learning rate that the schedule ignores is warned of', async (t) => {
  const { at, options } = await tinyRun(t, { steps: 1 });
  const warningsOf = async (schedule, minLrRatio) => {
    const [warnings, out] = [[], at(`${schedule}-${minLrRatio}`)];
    const onWarning = (message) => warnings.push(message);
    await new Trainer({ ...options, schedule, minLrRatio, out }, { onWarning }).run({ inProcess: true });
    return warnings.join();
  };
  t.regex(await warningsOf('constant', 0.1), /`minLrRatio` has no effect with `schedule` constant/);
  t.notRegex(await warningsOf('constant', 0), /minLrRatio/);
  t.notRegex(await warningsOf('cosine', 0.1), /minLrRatio/);
});

test('an abort while the data is tokenized ends a run before it has begun', async (t) => {
  const { options } = await tinyRun(t);
  for (const inProcess of [true, false]) {
    // Other rows each time, which the cache does not have.
    writeRows(options.data, randomRows(inProcess ? 11 : 12));
    const stop = new AbortController();
    const onEvent = ({ type }) => type === 'tokenizing' && stop.abort();
    await t.throwsAsync(new Trainer(options, { onEvent }).run({ signal: stop.signal, inProcess }), {
      instanceOf: Interrupted,
    });
    if (inProcess) t.false(existsSync(options.out));
  }
});

test('warnings that no callback takes go to Node', async (t) => {
  const { options } = await tinyRun(t, { steps: 1, maxLength: 3, resume: true });
  const warnings = [];
  const { emitWarning } = process;
  process.emitWarning = (message) => warnings.push(message);
  t.teardown(() => Object.assign(process, { emitWarning }));
  await new Trainer(options, { onWarning() {} }).run({ inProcess: true });
  t.deepEqual(warnings, []);
  await new Trainer(options, { onEvent() {} }).run({ inProcess: true });
  await evaluate(options, { inProcess: true });
  t.is(warnings.filter((message) => message.includes('Raise `maxLength`')).length, 2);
});

test('unknown callbacks and options are refused by name', async (t) => {
  const { options } = await tinyRun(t);
  for (const [call, name] of [
    [() => new Trainer(options, { onstep() {} }), 'onstep'],
    [() => new Trainer(options).run({ abortSignal: 1 }), 'abortSignal'],
    [() => evaluate(options, { onStep() {} }), 'onStep'],
    [() => exportCheckpoint(options.out, { out: 'x' }, { signal: 1 }), 'signal'],
    [() => generateText({ model: options.model, prompt: 'a' }, { onToken() {} }).next(), 'onToken'],
    [() => launch({ ranks: 1, script: 'x', arguments: [] }), 'arguments'],
  ])
    await t.throwsAsync(async () => call(), { code: 'argument', message: new RegExp(`has no option '${name}'`) });
});

test("a Trainer in its host's process saves before a signal ends that, and leaves the host its own signals", async (t) => {
  const { options } = await tinyRun(t, ENDLESS);
  const script = `import { Trainer } from '${new URL('../../dist/index.js', import.meta.url)}';
    process.on('SIGINT', () => console.log('heard'));
    const onStep = ({ step }) => process.kill(process.pid, step < 3 ? 'SIGINT' : 'SIGTERM');
    await new Trainer(${JSON.stringify(options)}, { onStep }).run({ inProcess: true }).catch(() => console.log('lives on'));`;
  const { child, ended } = startProcess([process.execPath, '--input-type=module', '--eval', script]);
  t.teardown(() => child.kill('SIGKILL'));
  t.like(await ended, { status: 'SIGTERM', stdout: 'heard\nheard\n' });
  t.deepEqual(checkpointsOf(options.out), ['step-000003']);
});

test('with handleSignals, a signal stops the run and not its host', async (t) => {
  const { options } = await tinyRun(t, ENDLESS);
  const trainer = new Trainer(options, { onStep: () => process.kill(process.pid, 'SIGTERM') });
  await t.throwsAsync(trainer.run({ inProcess: true, handleSignals: true }), { instanceOf: Interrupted });
  t.deepEqual(checkpointsOf(options.out), ['step-000001']);
});
