export { type BackwardOptions, backward } from './autograd/backward.js';
export { type BackwardCall, type FunctionDefinition, withGradient } from './autograd/function.js';
export { noGrad } from './autograd/grad-mode.js';
export { Gradients, type Variable } from './autograd/gradients.js';
export type { GradientTarget, InputGradient } from './autograd/graph.js';
export { recompute } from './autograd/recompute.js';
export {
  type MemoryUse,
  memoryUse,
  resetPeakMemory,
  setDefaultDevice,
  setMemoryLimit,
  setTf32,
  setThreads,
} from './device.js';
export { type TensorOptions, type TensorValues, tensor } from './from-values.js';
export { useMetaDevice } from './meta.js';
export { Owned, scope } from './ownership.js';
export { type Device, type DType, type HostArray, type Shape, Tensor } from './tensor.js';
