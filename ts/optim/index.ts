export {
  type AdagradOptions,
  type AdamOptions,
  type AdanOptions,
  type Algorithm,
  type AlgorithmDefinition,
  adagrad,
  adam,
  adamw,
  adan,
  defineAlgorithm,
  type RmspropOptions,
  rmsprop,
  type SgdOptions,
  sgd,
} from './algorithms.js';
export type { Clip, ParameterGroup, ParameterGroupOptions } from './groups.js';
export { Optimizer, type OptimizerOptions, type StepOptions, type StepResult } from './optimizer.js';
export { Schedule, type ScheduleDefinition, schedules } from './schedules.js';
export type { ParameterState, StateForm } from './state.js';
