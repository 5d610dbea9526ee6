import { messageOf, native } from '../native/index.js';
import { Group } from './group.js';
import { JOB_DESCRIPTOR, launchedRank } from './seat.js';

export interface WorldOptions {
  /** How long a collective may wait for a peer before the job fails. The default is 30 minutes. */
  readonly timeoutSeconds?: number;
  /**
   * How GPU tensors travel. By default it is NCCL if each rank has a GPU of its own, and otherwise shared memory. All
   * ranks must choose alike.
   */
  readonly transport?: 'auto' | 'shm' | 'nccl';
}

let joined: Group | undefined;

/** Whether this process is a rank that `launch` started. A script can ask this, and otherwise launch itself. */
export function isLaunched(): boolean {
  return launchedRank() !== undefined;
}

/**
 * All ranks of the job that this process was launched into, or else a group of this process alone. Joining a job
 * gives this rank its share of the cores, unless the thread count was changed before.
 */
export function world(options: WorldOptions = {}): Group {
  const rank = launchedRank();
  const transport = options.transport ?? (joined ? undefined : 'auto');
  joined ??= rank === undefined ? new Group(native.soloWorld()) : join(rank);
  if (transport) native.setGpuRoute(joined.handle, { auto: joined.size, shm: 2 ** 31, nccl: 0 }[transport]);
  if (options.timeoutSeconds !== undefined) native.setWorldTimeout(joined.handle, options.timeoutSeconds);
  return joined;
}

function join(rank: number): Group {
  const group = new Group(native.joinWorld(JOB_DESCRIPTOR, rank));
  let uncaught: string | undefined;
  process.on('uncaughtExceptionMonitor', (error) => {
    uncaught = messageOf(error);
  });
  process.on('exit', (status) => {
    if (status !== 0) group.abort(uncaught ?? `it exited with status ${status}`);
    native.leaveWorld(group.handle);
  });
  const { threads } = native.cpuSettings();
  if (threads === native.coreCount()) native.setThreads(Math.max(1, Math.floor(threads / group.size)));
  return group;
}
