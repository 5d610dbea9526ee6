import type { Tensor } from '../tensor/index.js';
import { embedding } from '../tensor/ops/layers.js';
import { normal } from './initializers.js';
import { Module } from './module.js';
import { type Initializer, Parameter } from './parameter.js';

export interface EmbeddingOptions {
  initializer?: Initializer;
  /** A row that looking it up does not train. */
  paddingIndex?: number;
}

/** Looks up a row for each id. */
export class Embedding extends Module<[ids: Tensor]> {
  readonly weight: Parameter;
  readonly paddingIndex: number | undefined;

  constructor(rows: number, size: number, { initializer = normal(1), paddingIndex }: EmbeddingOptions = {}) {
    super();
    this.weight = new Parameter([rows, size], initializer);
    this.paddingIndex = paddingIndex;
  }

  protected forward(ids: Tensor): Tensor {
    return embedding(this.weight.value, ids, { paddingIndex: this.paddingIndex });
  }
}
