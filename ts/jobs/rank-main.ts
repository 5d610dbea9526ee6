// The script of a rank that `train`, `evaluate` or `generateRows` launched.

import { causeOf } from '../distributed/job/failure.js';
import { Interrupted, SignalWatch, statusOf } from '../distributed/job/signal-watch.js';
import { world } from '../distributed/job/world.js';
import { messageOf, ShardlineError } from '../native/index.js';
import type { RunEvent } from '../reporters/events.js';
import { type Job, type RankMessage, runOnThisRank } from './rank-job.js';

function send(message: RankMessage): Promise<void> {
  return new Promise((resolve) => process.send?.(message, () => resolve()));
}

/** Undefined once the launcher has died. */
function ask<Answer>(message: RankMessage): Promise<Answer | undefined> {
  return new Promise((resolve) => {
    if (!process.connected) return resolve(undefined);
    const answered = (answer?: unknown): void => {
      process.off('message', answered).off('disconnect', answered);
      resolve(answer as Answer | undefined);
    };
    process.on('message', answered).on('disconnect', answered);
    void send(message);
  });
}

const stop = new AbortController();
// Never disposed of, so that a signal which comes as the run ends cannot turn a success into a failure.
const signals = new SignalWatch(stop.signal, true);
const isFirst = world().rank === 0;
try {
  const onEvent = (event: RunEvent): void => void send({ kind: 'event', event });
  const handled = async (): Promise<void> => {
    const answer = await ask<{ aborted: boolean }>({ kind: 'waiting' });
    if (!answer || answer.aborted) stop.abort();
  };
  const job = await ask<Job>({ kind: 'ready' });
  if (!job) throw new Interrupted(statusOf('SIGTERM'));
  const result = await runOnThisRank(job, { onEvent, handled }, signals);
  if (isFirst) await send({ kind: 'result', result });
} catch (error) {
  if (error instanceof Interrupted) {
    await send({ kind: 'interrupted', status: error.status });
  } else {
    world().abort(causeOf(error));
    const isBug = !(error instanceof ShardlineError);
    const message = isBug && error instanceof Error ? String(error.stack) : messageOf(error);
    await send({ kind: 'error', code: isBug ? 'internal' : error.code, message });
    process.exitCode = 1;
  }
}
