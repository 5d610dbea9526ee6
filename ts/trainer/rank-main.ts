// The script of a rank that `train` or `evaluate` launched.
import { world } from '../distributed/world.js';
import { messageOf, ShardlineError } from '../native/index.js';
import type { RunEvent } from './events.js';
import { type Job, type RankMessage, runOnThisRank } from './jobs.js';
import { Interrupted, SignalWatch } from './signals.js';

function send(message: RankMessage): Promise<void> {
  return new Promise((resolve) => process.send?.(message, () => resolve()));
}

// Never disposed of, so that a signal which comes as the run ends cannot turn a success into a failure.
const signals = new SignalWatch();
const isFirst = world().rank === 0;
try {
  if (isFirst) await send({ kind: 'listening', pid: process.pid });
  const relay = (event: RunEvent): void => void send({ kind: 'event', event });
  const result = await runOnThisRank(JSON.parse(process.argv[2] ?? '') as Job, relay, signals);
  if (isFirst) await send({ kind: 'result', result });
} catch (error) {
  if (error instanceof Interrupted) {
    await send({ kind: 'interrupted', status: error.status });
  } else {
    world().abort(messageOf(error));
    const isBug = !(error instanceof ShardlineError);
    const message = isBug && error instanceof Error ? String(error.stack) : messageOf(error);
    await send({ kind: 'error', code: isBug ? 'internal' : error.code, message });
    process.exitCode = 1;
  }
}
