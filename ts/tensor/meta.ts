import { native } from '../native/index.js';
import type { Device } from './tensor.js';

let current: readonly Device[] = [];

export const isMeta = (device: Device): boolean => current.includes(device);

/**
 * Makes each of `devices` mean a meta device until the result is disposed of, even where there is no GPU. Ops are checked and
 * `memoryUse` counts their results and scratch space as on the real one, but nothing is stored, and all values are zero.
 */
export function useMetaDevice(...devices: Device[]): Disposable {
  native.enterMeta(devices);
  current = devices;
  return {
    [Symbol.dispose]() {
      native.leaveMeta();
      current = [];
    },
  };
}
