import { native, ShardlineError } from '../native/index.js';
import type { Device } from './tensor.js';

/** A device's memory, in bytes. */
export interface MemoryUse {
  /** What tensors take now. */
  readonly live: number;
  /** The most that they have taken. */
  readonly peak: number;
  /** What the allocator holds, its cache included. */
  readonly held: number;
  /** The most that tensors may take. */
  readonly limit: number;
}

let current: Device = 'cpu';

/** Where new tensors and parameters go unless a call says otherwise. */
export const defaultDevice = (): Device => current;

/** `'cuda'` is this rank's GPU. If it cannot be used, the first call that needs it says why. */
export function setDefaultDevice(device: Device): void {
  if (device !== 'cpu' && device !== 'cuda') {
    throw new ShardlineError('device', `there is no device "${device}"; use "cpu" or "cuda"`);
  }
  current = device;
}

/** Lets the GPU's f32 matrix products round their inputs to TF32, for speed. It is off at first. */
export function setTf32(allowed: boolean): void {
  native.setTf32(allowed);
}

/** How much of a device's memory this process uses. */
export function memoryUse(device: Device = current): MemoryUse {
  return native.memoryUse(device);
}

/** Starts `memoryUse().peak` again from the bytes that are live now. */
export function resetPeakMemory(device: Device = current): void {
  native.resetPeakMemory(device);
}

/** Makes an allocation throw once it would exceed `bytes`. The default is all memory of the machine, container or GPU. */
export function setMemoryLimit(bytes: number, device: Device = current): void {
  native.setMemoryLimit(device, bytes);
}

/** Sets how many threads CPU kernels use. Results do not depend on it. */
export function setThreads(threads: number): void {
  native.setThreads(threads);
}

/** What decides how this rank's kernels round: the instruction set, or the model of GPU. */
export const processorOf = (device: Device): string =>
  device === 'cpu' ? native.cpuSettings().simd : native.ownGpuName();
