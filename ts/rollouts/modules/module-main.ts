// The script of a `ModuleProcess`. It leads a process group, which ends with it.
import { setImmediate } from 'node:timers/promises';
import { isMainThread, Worker, workerData } from 'node:worker_threads';
import { guardProcess, listen, STOP_SIGNALS } from '../../distributed/job/process-signals.js';
import { type Call, delayOf, type ModuleSetup, type Reply } from './protocol.js';

const endGroup = (): void => void process.kill(-process.pid, 'SIGKILL');

function send(reply: Reply): Promise<void> {
  return new Promise((resolve) => process.send?.(reply, () => resolve()));
}

async function serve({ path, kind, seconds }: ModuleSetup): Promise<void> {
  const [{ messageOf }, { importUserModule }, { describeThrown, rewardsIn, toolsIn }] = await Promise.all([
    import('../../native/index.js'),
    import('../../support/user-module.js'),
    import('./exports.js'),
  ]);
  process.on('uncaughtExceptionMonitor', (error) => void send({ kind: 'crashing', message: describeThrown(error) }));
  const callables = await importUserModule(path, kind)
    .then((exports) => (kind === 'tools' ? toolsIn : rewardsIn)(exports, path))
    .catch((error: unknown) => send({ kind: 'refused', message: messageOf(error) }));
  if (!callables) return;

  async function run(id: number, { name, input, row }: Call): Promise<void> {
    const [before, limit] = [performance.eventLoopUtilization(), new AbortController()];
    const timer = setTimeout(() => {
      void send({ kind: 'late', id, wasIdle: performance.eventLoopUtilization(before).utilization < 0.1 });
      limit.abort(new DOMException('the call has taken too long', 'TimeoutError'));
    }, delayOf(seconds));
    const outcome = await callables
      ?.find((one) => one.name === name)
      ?.run(input, { row: JSON.parse(row), signal: limit.signal })
      .catch((error: unknown) => ({ failure: `threw ${describeThrown(error)}` }));
    clearTimeout(timer);
    await send({ kind: 'ended', id, outcome: outcome ?? { failure: `is no longer exported by ${path}` } });
  }

  // The rank hears of a start before the call can hang, and a call that awaits nothing ends before the next one starts.
  let starts = send({ kind: 'loaded', offers: callables.map(({ name, definition }) => ({ name, definition })) });
  process.on('message', ({ id, call }: { id: number; call: Call }) => {
    starts = starts.then(async () => {
      await send({ kind: 'started', id });
      void run(id, call);
      await setImmediate();
    });
  });
}

if (isMainThread) {
  const [setup = '', rank] = process.argv.splice(2);
  // A scheduler may signal all of a job's processes. It is for the rank to act on that.
  guardProcess();
  listen(STOP_SIGNALS, () => {});
  process.on('disconnect', () => process.on('exit', endGroup).exit());
  const unloaded = { execArgv: [], env: {} };
  new Worker(new URL(import.meta.url), { workerData: Number(rank), ...unloaded }).unref();
  await serve(JSON.parse(setup));
} else {
  // A rank that is killed must not leave a call spinning for ever, and the main thread would then hear nothing.
  setInterval(() => process.ppid !== workerData && endGroup(), 500);
}
