// Sends a run to MLflow, if MLFLOW_TRACKING_URI is set.
//
// Note: the logs are the queue
// A thread of its own follows metrics.jsonl and eval.jsonl, so training never waits, and nothing piles up in memory. MLflow
// cannot take a point back, and knows each metric's last step. So after any failure, kill or resume the thread asks for those
// steps, and sends only what comes after them.
import { Worker } from 'node:worker_threads';
import { messageOf } from '../../native/index.js';
import type { Reporter } from '../events.js';

export type Status = 'RUNNING' | 'FINISHED' | 'KILLED' | 'FAILED';

export interface TrackedRun {
  /** Holds the id of the run's record. */
  readonly file: string;
  readonly logs: { readonly steps: string; readonly evaluations: string };
  readonly name: string;
  readonly parameters: Readonly<Record<string, unknown>>;
  /** Tells a run that starts again from its first step from another run in the same folder. */
  readonly fingerprint: string;
  /** A run that has taken steps goes on with its record, and one that is 'restarted' does if it is the same. */
  readonly start: 'new' | 'restarted' | 'resumed';
}

export type TrackerMessage =
  { readonly type: 'note' | 'warning'; readonly message: string } | { readonly type: 'done' };

export class Tracker {
  readonly #worker: Worker;
  readonly #exited: Promise<unknown>;
  #isDone = false;

  private constructor(
    run: TrackedRun,
    readonly report: Reporter,
  ) {
    this.#worker = new Worker(new URL('./worker.js', import.meta.url), { workerData: run, execArgv: [] });
    this.#exited = new Promise((resolve) => this.#worker.once('exit', resolve));
    this.#worker.on('error', (error) =>
      report({ type: 'warning', message: `MLflow gets no more: ${messageOf(error)}` }),
    );
    this.#worker.on('message', (message: TrackerMessage) => {
      if (message.type === 'done') this.#isDone = true;
      else report(message);
    });
  }

  static start(run: () => TrackedRun, report: Reporter): Tracker | undefined {
    return process.env.MLFLOW_TRACKING_URI ? new Tracker(run(), report) : undefined;
  }

  /** Has the rest sent, in one more attempt of at most `seconds`. It tells whether MLflow needs nothing more. */
  async end(status: Status, seconds?: number): Promise<boolean> {
    this.#worker.postMessage(status);
    const timer = seconds === undefined ? undefined : setTimeout(() => this.#worker.terminate(), 1000 * seconds);
    await this.#exited;
    clearTimeout(timer);
    return this.#isDone;
  }
}
