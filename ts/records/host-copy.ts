/*
 * Note: a GPU does not wait for the disk
 * Its step is much shorter than the writing, and it leaves the host's memory idle. So a save in the background moves its
 * tensors there first, if there is ample room. On the CPU, a copy would take the memory that the next pass needs.
 */
import type { Group } from '../distributed/job/group.js';
import { native } from '../native/index.js';
import { bytesOf } from '../safetensors/header.js';
import { memoryUse } from '../tensor/device.js';
import { Tensor } from '../tensor/index.js';
import type { ShardTensors } from './format/shard-file.js';

/** This rank's share of half of the host's free memory, and what its allocator has kept from an earlier save. */
function roomOnHost(group: Group | undefined): number {
  const sharing = group?.hosts.filter((host) => host === group.hosts[group.rank]).length ?? 1;
  const { live, held, limit } = memoryUse('cpu');
  return Math.min(limit - live, held - live + process.availableMemory() / (2 * sharing));
}

const copyOf = ({ device, handle, dtype }: Tensor): Tensor =>
  new Tensor(device === 'cpu' ? native.cast(handle, dtype) : native.toDevice(handle, 'cpu'));

/** Undefined if the tensors are better written from where they lie. */
export function copiedToHost({ gradients, others }: ShardTensors, group: Group | undefined): ShardTensors | undefined {
  const all = [...gradients.values(), ...others.values()];
  const bytes = all.reduce((total, values) => total + bytesOf(values), 0);
  if (all.every(({ device }) => device === 'cpu') || bytes > roomOnHost(group)) return undefined;
  const copied = (named: ShardTensors['others']): ShardTensors['others'] =>
    new Map([...named].map(([name, values]) => [name, copyOf(values)]));
  return { gradients: copied(gradients), others: copied(others) };
}
