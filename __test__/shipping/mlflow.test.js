import { rmSync } from 'node:fs';
import test from 'ava';
import { Interrupted, Trainer } from '../../dist/index.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { inSweeps } from '../support/sweeps.js';
import { cli, metricsOf, tinyRun, until, writeModel, writeRows } from '../trainer/support.js';
import { useMlflow } from './mlflow-servers.js';

const curveOf = (out, field, log) => metricsOf(out, log).map((line) => [line.step, line[field]]);

/** Gives the run's notes and warnings. `onStep` also gets those so far. */
async function train(options, { onStep, signal } = {}) {
  const said = [];
  const callbacks = {
    onWarning() {},
    onEvent: ({ message }) => void (message?.includes('MLflow') && said.push(message)),
    onStep: ({ step }) => onStep?.(step, said),
  };
  await new Trainer(options, callbacks).run({ inProcess: true, signal });
  return said;
}

test.serial('a run has one record with each point once, through lost answers, an outage and a resume', async (t) => {
  const mlflow = await useMlflow(t);
  Object.assign(process.env, { MLFLOW_TRACKING_TOKEN: 'key', MLFLOW_TAGS: '{"team":"a"}' });
  const { at, options } = await tinyRun(t, { steps: 6, saveEvery: 2, evalEvery: 3, resume: true });
  options.evalData = [at('data.jsonl'), { path: at('data.jsonl'), name: '../é?' }];
  const { out } = options;

  // The answer that makes the record is lost, and then training goes on without MLflow until step 3.
  let isDown = false;
  mlflow.fault = (path) => {
    if (isDown) return 'down';
    isDown = path === 'runs/create';
    return isDown ? 'lost' : undefined;
  };
  const stop = new AbortController();
  const onStep = async (step, said) => {
    if (step === 1) await until(() => said.some((message) => message.includes('does not wait')));
    if (step !== 3) return;
    mlflow.fault = () => undefined;
    await until(() => said.some((message) => message.includes('caught up')));
    stop.abort();
  };
  await t.throwsAsync(train(options, { onStep, signal: stop.signal }), { instanceOf: Interrupted });
  t.like(await mlflow.records(), [{ status: 'KILLED', points: { 'train/loss': curveOf(out, 'loss') } }]);

  // As after a kill, the resume takes steps again that MLflow has. The answer to its first points is the last, and is lost.
  rmSync(at('run', 'checkpoints', 'step-000003'), { recursive: true });
  isDown = false;
  mlflow.fault = (_, { metrics }) => {
    if (isDown) return 'down';
    isDown = metrics !== undefined;
    return isDown ? 'lost' : undefined;
  };
  const resumed = { ...options, keep: 3 };
  t.regex((await train(resumed)).at(-1), /lacks the end of this run/);
  mlflow.fault = () => undefined;
  t.deepEqual(await train(resumed), []);

  const [record, ...others] = await mlflow.records();
  t.deepEqual([others, [...mlflow.logins]], [[], ['Bearer key']]);
  t.like(record, {
    ...{ name: 'run', status: 'FINISHED', tags: { team: 'a', 'resumed.keep': '3' } },
    params: { lr: '0.01', objective: 'sft', keep: '2', optimizer: 'adamw' },
  });
  t.is(record.points['train/loss'].length, 6);
  t.deepEqual(record.points['train/loss'], curveOf(out, 'loss'));
  t.deepEqual(record.points['eval/accuracy'], curveOf(out, 'accuracy', 'eval.jsonl'));
  t.is(record.points['eval/...é__loss'].length, 3);
});

inSweeps(test.serial)('a store that is no server is named, and the run goes on', async (t) => {
  process.env.MLFLOW_TRACKING_URI = 'sqlite:///mlflow.db';
  const { options } = await tinyRun(t, { steps: 1 });
  t.regex((await train(options)).join(), /^nothing goes to MLflow: [^,]*mlflow server`$/);
});

inSweeps(test.serial)(
  "ranks report another objective's figures, a failure, and wait little for a server that hangs",
  async (t) => {
    const mlflow = await useMlflow(t);
    const { at, options } = await tinyRun(t, { steps: 2 });
    const pairs = writeRows(at('pairs.jsonl'), Array(4).fill({ prompt: 'a', chosen: 'b', rejected: 'c' }));
    const model = await writeModel(at('texts'), 1, { vocab_size: 258 });
    writeByteTokenizer(model);
    const { status, stderr } = await cli('train', { ...options, model, data: pairs, objective: 'dpo', ranks: 2 });
    t.is(status, 0, stderr);
    t.is((await cli('train', { ...options, out: at('diverged'), lr: 1e30, steps: 9 })).status, 1);
    const byName = Object.fromEntries((await mlflow.records()).map((record) => [record.name, record]));
    t.like(byName, {
      run: { status: 'FINISHED', points: { 'train/accuracy': curveOf(options.out, 'accuracy') } },
      diverged: { status: 'FAILED' },
    });
    mlflow.fault = () => 'hangs';
    t.regex((await train({ ...options, out: at('hung') })).join(), /lacks the end/);
    t.is(metricsOf(at('hung')).length, 2);
  },
);
