import { totalmem } from 'node:os';
import { Command } from 'commander';
import { messageOf, native } from '../native/index.js';
import { choosePlacement, problemWith } from '../trainer/placement.js';
import { counted } from '../trainer/session.js';
import { printable } from './progress.js';

const gibibytes = (bytes: number): string => `${(bytes / 2 ** 30).toFixed(1)} GiB`;

/** A finding, or the problem with it and its fix. */
function line(subject: string, find: () => string): void {
  let finding: string;
  try {
    finding = find();
  } catch (error) {
    finding = `none: ${messageOf(error)}`;
  }
  console.log(printable(`${subject.padEnd(8)} ${finding}`));
}

function describeLibrary(name: Parameters<typeof native.findCudaLibrary>[0]): string {
  const { path, version } = native.findCudaLibrary(name);
  return `${name === 'driver' ? 'for CUDA ' : ''}${version}, ${path}`;
}

function describeGpus(): string {
  const describe = ({ name, memory, capability }: ReturnType<typeof native.gpus>[number]): string =>
    `${name}, ${gibibytes(memory)}, compute capability ${(capability / 10).toFixed(1)}`;
  const all = native.gpus(false).map(describe);
  return [...new Set(all)].map((kind) => `${all.filter((gpu) => gpu === kind).length} × ${kind}`).join('; ');
}

function compileKernels(): string {
  for (const module of native.kernelModules()) native.compileKernels(module);
  return 'compiled and cached';
}

export const doctorCommand: Command = new Command('doctor')
  .description('show the processor, GPUs and libraries found, and how to get what is missing')
  .option('--compile', 'also compile all GPU kernels, which a first run would otherwise do as it needs them')
  .action(({ compile }: { compile?: boolean }) => {
    line('node', () => `${process.version} on ${process.platform} ${process.arch}`);
    line('cpu', () => `${counted(native.coreCount(), 'core')}, ${native.cpuSettings().simd}, ${gibibytes(totalmem())}`);
    line('driver', () => describeLibrary('driver'));
    if (!problemWith(() => native.findCudaLibrary('driver'))) line('gpus', describeGpus);
    for (const name of ['cuBLAS', 'NVRTC', 'NCCL'] as const) line(name, () => describeLibrary(name));
    line('MPI', () => `${native.findMpi().version}, ${native.findMpi().path}`);
    const { device } = choosePlacement({ device: compile ? 'cuda' : 'auto' });
    if (compile) console.log(`kernels  ${compileKernels()}`);
    const obstacle = !problemWith(() => native.gpus(false)) && problemWith(() => native.gpus(true));
    line('auto', () => `--device ${device}${obstacle ? `, because ${obstacle}` : ''}`);
  });
