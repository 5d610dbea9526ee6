// The memory that a rank can count on.
import { native } from '../../native/index.js';
import { problemWith } from '../../options/placement.js';
import { type Device, memoryUse } from '../../tensor/index.js';

/**
 * What a rank takes beside its tensors. On the CPU that is Node and the gaps in the allocator, as measured in
 * SmolLM2-135M's runs by bench/cpu/plan.js, which took 162 to 271 MiB.
 * On a GPU it is the `HEADROOM` that crates/cuda/src/allocator.rs leaves to NVIDIA's libraries.
 */
export const PROCESS_BYTES: Readonly<Record<Device, number>> = { cpu: 192 * 2 ** 20, cuda: 2 ** 30 };

export interface Machine {
  /** The bytes of a host or, for CUDA, of a GPU. Undefined if there is none to look at. */
  readonly memory: number | undefined;
  /** The GPUs of a host, if its ranks share them when there are too few. */
  readonly gpus?: number;
  /** The bytes of a host with GPUs. Undefined if it is taken to have enough. */
  readonly hostMemory?: number;
}

/** The allocator's limit has the host's memory and a container's; Node also finds that of a job's own control group. */
export const hostMemory = (): number => Math.min(memoryUse('cpu').limit, process.constrainedMemory() || Infinity);

export function thisMachine(device: Device, transport: string): Machine {
  if (device === 'cpu') return { memory: hostMemory() };
  if (problemWith(() => native.gpus(false))) return { memory: undefined };
  const gpus = native.gpus(false);
  const memory = Math.min(...gpus.map((gpu) => gpu.memory));
  // NCCL refuses ranks that share a GPU, and a cluster's launcher may show each rank only its own.
  return transport === 'nccl'
    ? { memory, hostMemory: hostMemory() }
    : { memory, hostMemory: hostMemory(), gpus: gpus.length };
}

/** How many ranks share the memory of a host, or of a GPU. */
export const ranksSharing = (device: Device, { gpus }: Machine, ranksOnHost: number): number =>
  device === 'cpu' ? ranksOnHost : Math.ceil(ranksOnHost / (gpus ?? ranksOnHost));
