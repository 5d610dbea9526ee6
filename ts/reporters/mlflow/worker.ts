// The thread that follows a run's logs. See the note in tracker.ts.
import { type MessagePort, parentPort, workerData } from 'node:worker_threads';
import { messageOf } from '../../native/index.js';
import { isFile } from '../../support/files.js';
import type { Summary } from '../event-records.js';
import type { EvalMetrics, StepMetrics } from '../events.js';
import { wholeLines } from '../metrics-file.js';
import { evaluationSummary, stepSummary } from '../tensorboard.js';
import { MlflowClient } from './client.js';
import { type MlflowRun, RunRecord } from './record.js';
import type { Status, TrackedRun, TrackerMessage } from './tracker.js';

const MOST_POINTS = 1000;
/** In milliseconds. Each failure doubles the pause. */
const PAUSE = { usual: 1000, longest: 60_000 };

const [port, run] = [parentPort as MessagePort, workerData as TrackedRun];
const tell = (message: TrackerMessage): void => port.postMessage(message);

/** A store of files makes a folder of each slash, so `train/reward` and `train/reward/own` could not both exist. */
function keyOf(tag: string): string {
  const [group, ...rest] = tag.split('/');
  return `${group}/${rest
    .join('.')
    .replace(/[^\p{L}\p{N}_. -]/gu, '_')
    .slice(-200)}`;
}

/** A log from its first line on, as far as it has been read. */
class Follower<Metrics extends StepMetrics | EvalMetrics> {
  #position = 0;

  constructor(
    readonly path: string,
    readonly summaryOf: (metrics: Metrics) => Summary,
  ) {}

  *news(): Generator<{ key: string; value: number; step: number }> {
    for (const line of isFile(this.path) ? wholeLines(this.path, this.#position) : []) {
      this.#position += line.length;
      let metrics: Metrics;
      try {
        metrics = JSON.parse(line.toString());
      } catch {
        // A damaged line is a gap in the charts.
        continue;
      }
      for (const [tag, value] of Object.entries(this.summaryOf(metrics)))
        if (typeof value === 'number' && Number.isFinite(value)) yield { key: keyOf(tag), value, step: metrics.step };
    }
  }
}

/** Sends from where a record has come to. After a failure it is of no further use. */
class Sender {
  readonly #lastSteps: Map<string, number>;
  readonly #logs = [new Follower(run.logs.steps, stepSummary), new Follower(run.logs.evaluations, evaluationSummary)];
  readonly #id: string;
  #status: string | undefined;

  constructor(
    readonly client: MlflowClient,
    { info, data }: MlflowRun,
  ) {
    [this.#id, this.#status] = [info.run_id, info.status];
    this.#lastSteps = new Map(data?.metrics?.map(({ key, step = 0 }) => [key, Number(step)]));
  }

  async send(status: Status): Promise<void> {
    const [{ client }, run_id] = [this, this.#id];
    const metrics: object[] = [];
    const flush = () => client.post('runs/log-batch', { run_id, metrics: metrics.splice(0) });
    for (const log of this.#logs) {
      for (const point of log.news()) {
        if (point.step <= (this.#lastSteps.get(point.key) ?? -1)) continue;
        this.#lastSteps.set(point.key, point.step);
        if (metrics.push({ ...point, timestamp: Date.now() }) === MOST_POINTS) await flush();
      }
    }
    if (metrics.length > 0) await flush();
    if (status === this.#status) return;
    await client.post('runs/update', { run_id, status, end_time: status === 'RUNNING' ? undefined : Date.now() });
    this.#status = status;
  }
}

/** Returns whether MLflow has all of the run. */
async function follow(client: MlflowClient, record: RunRecord): Promise<boolean> {
  let [latest, wake] = ['RUNNING' as Status, (): void => {}];
  port.once('message', (status: Status) => {
    latest = status;
    wake();
  });
  let sender: Sender | undefined;
  for (let pause = PAUSE.usual; ; ) {
    let status = latest;
    try {
      if (!sender) {
        const found = await record.open();
        const { experiment_id, run_id } = found.info;
        if (pause === PAUSE.usual)
          tell({ type: 'note', message: `tracking at ${client.url}/#/experiments/${experiment_id}/runs/${run_id}` });
        sender = new Sender(client, found);
      }
      status = latest;
      await sender.send(status);
      if (pause > PAUSE.usual) tell({ type: 'note', message: `MLflow at ${client.url} has caught up` });
      pause = PAUSE.usual;
    } catch (error) {
      const message = `cannot send to MLflow at ${client.url}: ${messageOf(error)}. The run does not wait for it`;
      if (pause === PAUSE.usual) tell({ type: 'warning', message });
      [sender, pause] = [undefined, Math.min(2 * pause, PAUSE.longest)];
    }
    if (status !== 'RUNNING') return sender !== undefined;
    if (latest !== 'RUNNING') continue;
    await new Promise<void>((resolve) => {
      wake = resolve;
      setTimeout(resolve, pause);
    });
  }
}

let record: RunRecord | undefined;
try {
  record = new RunRecord(new MlflowClient(), run);
} catch (error) {
  tell({ type: 'warning', message: `nothing goes to MLflow: ${messageOf(error)}` });
}
if (!record || (await follow(record.client, record))) tell({ type: 'done' });
// In a worker, this ends the thread alone.
process.exit();
