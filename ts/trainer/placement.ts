// Settles the options that default to whatever the machine has.
import { isLaunched, world } from '../distributed/world.js';
import { messageOf, native, ShardlineError } from '../native/index.js';
import type { Device } from '../tensor/index.js';

type Precision = 'f32' | 'bf16';

export type Placement = Readonly<{ device: Device; transport: 'shm' | 'nccl'; precision: Precision }>;

interface Wishes {
  readonly device: Device | 'auto';
  readonly transport?: Placement['transport'] | 'auto' | 'mpi';
  readonly precision?: Precision;
  readonly ranks?: number;
}

const unsupported = (message: string): ShardlineError => new ShardlineError('unsupported', message);

/** The message of what `probe` throws, if anything. */
export function problemWith(probe: () => unknown): string | undefined {
  try {
    probe();
    return undefined;
  } catch (error) {
    return messageOf(error);
  }
}

function chooseDevice({ device, transport }: Wishes): Device {
  if (device === 'cpu') return device;
  const problem = problemWith(() => native.gpus(true));
  if (problem === undefined) return 'cuda';
  if (device === 'auto' && transport !== 'nccl') return 'cpu';
  throw unsupported(`cannot use ${device === 'cuda' ? '--device cuda' : '--transport nccl'}: ${problem}`);
}

function chooseTransport({ transport = 'auto', ranks: asked = 1 }: Wishes, device: Device): Placement['transport'] {
  if (transport === 'mpi') throw unsupported('this build has no mpi transport; use --transport shm');
  if (transport === 'nccl' && device === 'cpu') throw unsupported('--transport nccl needs --device cuda');
  if (transport === 'shm' || device === 'cpu') return 'shm';
  const [ranks, gpus] = [isLaunched() ? world().size : asked, native.gpus(true).length];
  if (ranks > gpus) {
    if (transport === 'auto') return 'shm';
    throw unsupported(
      `NCCL needs a GPU for each of the ${ranks} ranks, but sees ${gpus}; lower --ranks, or use --transport shm`,
    );
  }
  const problem = ranks > 1 ? problemWith(() => native.findCudaLibrary('NCCL')) : undefined;
  if (problem) throw unsupported(`cannot use ${ranks} GPUs: ${problem}. --transport shm needs no NCCL, but is slow`);
  return 'nccl';
}

export function choosePlacement(wishes: Wishes): Placement {
  const device = chooseDevice(wishes);
  const precision = wishes.precision ?? (device === 'cuda' ? 'bf16' : 'f32');
  return { device, transport: chooseTransport(wishes, device), precision };
}

/** Why a job that was left to choose its device does not use the machine's GPUs. */
export function unusedGpuWarning(): string | undefined {
  const problem = problemWith(() => native.gpus(false)) === undefined && problemWith(() => native.gpus(true));
  return problem ? `this runs on the CPU, because the GPU cannot be used: ${problem}` : undefined;
}
