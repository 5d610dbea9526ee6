import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import { train } from '../../dist/trainer/jobs.js';
import { assertFails, checkpointsOf, cli, flagsOf, metricsOf, outcomeOf, startCli, tinyRun, until } from './support.js';

const test = ava.serial;
/** With a constant rate, a run that has no end in sight can be finished at any length. */
const ENDLESS = { steps: 1e9, schedule: 'constant' };

async function startTraining(t, options) {
  const run = startCli(['train', ...flagsOf(options)]);
  t.teardown(() => run.child.kill('SIGKILL'));
  await until(() => metricsOf(options.out).length > 0);
  const { ranks } = JSON.parse(readFileSync(join(options.out, 'run.json'), 'utf8'));
  const pids = ranks.map(({ pid }) => pid);
  const { pid } = run.child;
  return {
    ...run,
    targets: {
      'the launcher': [pid],
      'one rank': [pids.at(-1)],
      'the process group': [-pid],
      'every process': [pid, ...pids],
    },
  };
}

const CASES = [
  ['SIGTERM', 'the launcher', 2],
  ['SIGTERM', 'one rank', 2],
  ['SIGTERM', 'every process', 2],
  ['SIGINT', 'the process group', 2],
  ['SIGINT', 'one rank', 2],
  ['SIGINT', 'the process group', 1],
];

for (const [signal, target, ranks] of CASES) {
  test(`SIGUSR2 saves, and ${signal} saves and exits, when they reach ${target} of ${ranks} rank(s)`, async (t) => {
    const { at, options } = await tinyRun(t, { ...ENDLESS, ranks, batchSize: 8, keep: 10 });
    const { targets, ended } = await startTraining(t, options);
    const send = (name) => targets[target].map((pid) => process.kill(pid, name));
    send('SIGUSR2');
    await until(() => checkpointsOf(options.out).some((name) => name.startsWith('step-')));
    const stepsAtSave = metricsOf(options.out).length;
    await until(() => metricsOf(options.out).length > stepsAtSave);
    send(signal);
    const { status, stderr } = await ended;
    t.is(status, signal === 'SIGINT' ? 130 : 143, stderr);
    t.regex(stderr, /stopped; start it again with --resume/);
    const done = metricsOf(options.out).length;
    t.regex(checkpointsOf(options.out).at(-1), new RegExp(`^step-0*${done}\\b`));

    await train({ ...options, steps: done + 2, resume: true, allowChanges: true });
    await train({ ...options, steps: done + 2, out: at('whole') });
    t.deepEqual(outcomeOf(options.out), outcomeOf(at('whole')));
  });
}

test('a second SIGINT exits at once, even while a save cannot go on', async (t) => {
  const { options } = await tinyRun(t, { ...ENDLESS, ranks: 2 });
  const { child, targets, ended, output } = await startTraining(t, options);
  process.kill(targets['one rank'][0], 'SIGSTOP');
  // Only while the other rank runs: one more could kill the launcher as it exits by itself.
  const [, other] = targets['every process'];
  const repeat = setInterval(() => existsSync(`/proc/${other}`) && child.kill('SIGINT'), 100);
  const { status } = await ended.finally(() => clearInterval(repeat));
  t.is(status, 130, output.stderr);
  t.deepEqual(checkpointsOf(options.out), []);
});

test('two runs cannot write one folder, and a killed run leaves no lock in the way', async (t) => {
  const { options } = await tinyRun(t, { ...ENDLESS, ranks: 2, resume: true });
  const { child, ended } = await startTraining(t, options);
  assertFails(t, await cli('train', options), 2, /another run is writing/);
  child.kill('SIGKILL');
  await ended;
  t.is((await cli('train', { ...options, steps: 2 })).status, 0);
  t.deepEqual(
    metricsOf(options.out).map(({ step }) => step),
    [1, 2],
  );
});

test('a run saves on SIGINT although the reader of its messages has gone', async (t) => {
  const { options } = await tinyRun(t, { ...ENDLESS, ranks: 2, saveEvery: 3 });
  const { child, ended } = await startTraining(t, options);
  child.stderr.destroy();
  const before = metricsOf(options.out).length;
  await until(() => metricsOf(options.out).length > before + 7 || child.exitCode !== null);
  child.kill('SIGINT');
  t.is((await ended).status, 130);
});

test("after a run, every SIGINT goes to the host's own listener again", async (t) => {
  const { options } = await tinyRun(t, { steps: 1 });
  let heard = 0;
  const listener = () => heard++;
  process.on('SIGINT', listener);
  t.teardown(() => process.off('SIGINT', listener));
  await train(options);
  for (const count of [1, 2, 3]) {
    process.kill(process.pid, 'SIGINT');
    await until(() => heard === count);
  }
  t.is(heard, 3);
});
