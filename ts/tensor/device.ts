import { type MemoryUse, native } from '../native/index.js';
import type { Device } from './tensor.js';

export type { MemoryUse };

/** A device's bytes: `live` now, at the `peak`, `held` including its cache, and the `limit` on live ones. */
export function memoryUse(device: Device = 'cpu'): MemoryUse {
  return native.memoryUse(device);
}

export function resetPeakMemory(device: Device = 'cpu'): void {
  native.resetPeakMemory(device);
}

/** Makes an allocation throw once it would exceed `bytes`. The default is the machine's or container's memory. */
export function setMemoryLimit(bytes: number, device: Device = 'cpu'): void {
  native.setMemoryLimit(device, bytes);
}

/** Sets how many threads CPU kernels use. Results do not depend on it. */
export function setThreads(threads: number): void {
  native.setThreads(threads);
}
