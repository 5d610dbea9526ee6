// What MLflow is told of a run, and for how long the run's end waits for it.
import { createHash } from 'node:crypto';
import { basename, join, resolve } from 'node:path';
import { Interrupted } from '../distributed/job/signal-watch.js';
import { option } from '../native/index.js';
import type { TrainSettings } from '../options/options.js';
import { type Status, type TrackedRun, Tracker } from '../reporters/mlflow/tracker.js';
import type { Identity } from './checkpoints/checkpoint-state.js';
import { EVAL_FILE, METRICS_FILE } from './outcome.js';
import type { RankTask } from './rank-task.js';

const TRACKING_FILE = 'mlflow.json';
/** All is saved by then. */
const LAST_SECONDS = 10;

interface Tracked {
  readonly identity: Identity;
  /** Whether it goes on from a checkpoint. */
  readonly resumes: boolean;
  /** A run that was finished before this start has only its record to complete, and so waits for as long as that takes. */
  readonly wasFinished?: boolean;
}

function describe(settings: TrainSettings & { templateSource?: string }, { identity, resumes }: Tracked): TrackedRun {
  const { resume, allowChanges: _, templateSource: __, ...options } = settings;
  const { out } = settings;
  const filledIn = Object.entries(identity.flags).filter(([, value]) => value !== null);
  return {
    file: join(out, TRACKING_FILE),
    logs: { steps: join(out, METRICS_FILE), evaluations: join(out, EVAL_FILE) },
    name: basename(resolve(out)),
    parameters: { ...options, objective: options.objective ?? 'sft', ...Object.fromEntries(filledIn) },
    fingerprint: createHash('sha256').update(JSON.stringify(identity)).digest('hex'),
    start: resumes ? 'resumed' : resume ? 'restarted' : 'new',
  };
}

/** Runs `train` while rank 0 tracks it. The logs must have been rewound. */
export async function tracked<T>(
  { settings, group, report }: RankTask<TrainSettings>,
  run: Tracked,
  train: () => Promise<T>,
): Promise<T> {
  const tracker = group.rank === 0 ? Tracker.start(() => describe(settings, run), report) : undefined;
  let status: Status = 'FINISHED';
  try {
    return await train();
  } catch (error) {
    status = error instanceof Interrupted ? 'KILLED' : 'FAILED';
    throw error;
  } finally {
    const message = `MLflow lacks the end of this run; the same run with ${option('resume')} sends the rest`;
    if (tracker && !(await tracker.end(status, run.wasFinished ? undefined : LAST_SECONDS)))
      report({ type: 'warning', message });
  }
}
