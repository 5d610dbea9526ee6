export { type ActivationKind, activation, gatedActivation } from './activation.js';
export { type EmbeddingOptions, embedding } from './embedding.js';
export { addLayerNorm, addRmsNorm, layerNorm, rmsNorm } from './norm.js';
export {
  type DropoutOptions,
  dropout,
  type RandomOptions,
  randomKey,
  randomNormal,
  randomUniform,
  rowKeys,
} from './random.js';
export { rotary, rotaryAngles } from './rotary.js';
export {
  balancingLoss,
  combineRows,
  type DispatchPlan,
  dispatchRows,
  type RouteOptions,
  type Routing,
  route,
  sortByExpert,
} from './routing.js';
