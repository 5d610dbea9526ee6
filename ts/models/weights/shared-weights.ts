// Lets decoders of one base model, each with its own adapter, hold that base once.
import { Nf4Weight } from '../../nn/adapters/quantized.js';
import { assignPaths } from '../../nn/module.js';
import type { Parameter } from '../../nn/parameter.js';
import type { Device } from '../../tensor/index.js';
import type { PretrainedDecoder } from '../pretrained.js';
import { storedValuesOf } from './first-values.js';

/** Whether its values follow from the base's files alone. An adapter may replace or resize a weight, but never a packed one. */
const isOfBase = (parameter: Parameter): boolean =>
  parameter instanceof Nf4Weight || parameter.initializer === storedValuesOf(parameter);

/** For inference. The decoders must come from one folder, and be disposed of together. */
export class SharedWeights {
  readonly #holders = new Map<string, Parameter>();

  constructor(readonly device: Device) {}

  /** In place of the decoder's `initialize`. */
  initialize(decoder: PretrainedDecoder): void {
    assignPaths(decoder.freeze());
    for (const parameter of decoder.parameters().filter(({ placed }) => !placed)) {
      const key = isOfBase(parameter) ? `${parameter.path} ${parameter.summary}` : undefined;
      const holder = key && this.#holders.get(key);
      if (holder) parameter.share(holder);
      else parameter.place({ device: this.device });
      if (key && !holder) this.#holders.set(key, parameter);
    }
  }
}
