export {
  type Algorithm,
  adagrad,
  adam,
  adamw,
  adamw8bit,
  adan,
  rmsprop,
  sgd,
} from './algorithms.js';
export type { ParameterGroup } from './groups.js';
export { muon } from './muon.js';
export { Optimizer } from './optimizer.js';
export { Schedule, schedules } from './schedules.js';
export type { ParameterState } from './state.js';
