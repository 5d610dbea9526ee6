// The tests in this folder need a GPU, real or simulated, and run with `on-cuda.js` preloaded.
import ava from 'ava';
import { native } from '../../dist/native/index.js';

export const IS_SIMULATED = native.gpus(false)[0].name === 'Simulated GPU';

/** For tests that bend the machine, which only the simulator allows. */
export const simulatorTest = IS_SIMULATED ? ava.serial : ava.serial.skip;

/** What `work` adds to each of the GPU's counters. */
export function counted(work) {
  const before = native.gpuCounters();
  work();
  return Object.fromEntries(Object.entries(native.gpuCounters()).map(([name, total]) => [name, total - before[name]]));
}
