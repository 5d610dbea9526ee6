import type { Group } from '../../distributed/job/group.js';
import { Mesh } from '../../distributed/mesh.js';
import { native, option } from '../../native/index.js';
import type { EvalSettings } from '../../options/options.js';
import { badOption } from '../../options/parse-options.js';
import { counted } from '../../reporters/figures.js';
import { setTf32, setThreads } from '../../tensor/index.js';

export function checkRanks(settings: EvalSettings, running: number): void {
  const { ranks, expertParallel, contextParallel, replicas, reproducible } = settings;
  if (ranks !== undefined && ranks !== running) {
    throw badOption(
      `${option('ranks')} is ${ranks}, but the job was started with ${counted(running, 'rank')}; leave it out`,
    );
  }
  if (reproducible && replicas !== 1) {
    throw badOption(
      `${option('reproducible')} cannot go with ${option('replicas')}, as each adds up its own microbatches first; leave one out`,
    );
  }
  if (reproducible && contextParallel > 1) {
    throw badOption(
      `${option('reproducible')} cannot go with ${option('contextParallel')}, which splits the sum over a microbatch's tokens; leave one out`,
    );
  }
  if (running % contextParallel !== 0) {
    throw badOption(
      `${option('contextParallel')} ${contextParallel} must divide the number of ranks, which is ${running}`,
    );
  }
  if (running % expertParallel !== 0) {
    throw badOption(
      `${option('expertParallel')} ${expertParallel} must divide the number of ranks, which is ${running}`,
    );
  }
  if (replicas !== 'hosts' && running % (replicas * expertParallel) !== 0) {
    throw badOption(
      `${option('replicas')} ${replicas} × ${option('expertParallel')} ${expertParallel} must divide the number of ranks, which is ${running}`,
    );
  }
}

export function makeMesh(settings: EvalSettings, group: Group): Mesh {
  checkRanks(settings, group.size);
  if (settings.threads !== undefined) setThreads(settings.threads);
  if (settings.device === 'cuda') setTf32(settings.tf32);
  const { expertParallel, contextParallel, replicas, reproducible } = settings;
  return new Mesh(group, { expertParallel, contextParallel, replicas, reproducible });
}

export function describeLayout(
  { world, expert, context, replicas, reproducible }: Mesh,
  { device, transport, precision }: EvalSettings,
): string {
  const { simd, threads } = native.cpuSettings();
  const ranks = counted(world.size, 'rank');
  const gpus = device === 'cuda' ? native.gpus(true) : [];
  const parts = gpus[0]
    ? [
        `cuda (${gpus[0].name})`,
        precision,
        transport !== 'nccl' && world.size > gpus.length * world.hostCount
          ? `${ranks} sharing ${counted(gpus.length, 'GPU')}`
          : ranks,
      ]
    : [`cpu (${simd})`, `${ranks} × ${counted(threads, 'thread')}`];
  if (world.hostCount > 1) parts.push(counted(world.hostCount, 'host'));
  if (replicas.size > 1) parts.push(counted(replicas.size, 'replica'));
  if (world.size > 1) parts.push(`over ${transport}`);
  if (expert.size > 1) parts.push(`expert-parallel ${expert.size}`);
  if (context.size > 1) parts.push(`context-parallel ${context.size}`);
  if (reproducible) parts.push('reproducible');
  return parts.join(', ');
}
