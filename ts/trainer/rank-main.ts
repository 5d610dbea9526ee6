// The script of a rank that `train` or `evaluate` launched.
import { world } from '../distributed/world.js';
import { messageOf, ShardlineError } from '../native/index.js';
import { type Job, type RankMessage, runOnThisRank } from './jobs.js';

function send(message: RankMessage): Promise<void> {
  return new Promise((resolve) => process.send?.(message, () => resolve()));
}

try {
  const result = await runOnThisRank(
    JSON.parse(process.argv[2] ?? '') as Job,
    (event) => void send({ kind: 'event', event }),
  );
  if (world().rank === 0) await send({ kind: 'result', result });
} catch (error) {
  world().abort(messageOf(error));
  const isBug = !(error instanceof ShardlineError);
  const message = isBug && error instanceof Error ? String(error.stack) : messageOf(error);
  await send({ kind: 'error', code: isBug ? 'internal' : error.code, message });
  process.exitCode = 1;
}
