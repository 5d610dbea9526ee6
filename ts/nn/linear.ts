import type { Tensor } from '../tensor/index.js';
import { groupedLinear, linear } from '../tensor/ops/products.js';
import type { RowKeys } from './dropout.js';
import { defaultLinear } from './initializers.js';
import { Module } from './module.js';
import { type Initializer, Parameter } from './parameter.js';

export interface LinearOptions {
  /** True by default. An initializer gives the bias its first values. */
  bias?: boolean | Initializer;
  initializer?: Initializer;
  /** GPT-2 stores its weights as 'in-out'. */
  weightLayout?: 'out-in' | 'in-out';
}

/** Makes the options of each linear layer, given whether it has a bias. */
export type LinearStyle = (bias: boolean) => LinearOptions;

/** `x·Wᵀ + b` over the last dimension. Row keys matter only to an adapter's dropout. */
export class Linear extends Module<[x: Tensor, keys?: RowKeys]> {
  readonly weight: Parameter;
  readonly bias: Parameter | undefined;
  readonly weightLayout: 'out-in' | 'in-out';

  constructor(
    readonly inputs: number,
    readonly outputs: number,
    { bias = true, initializer = defaultLinear(inputs), weightLayout = 'out-in' }: LinearOptions = {},
  ) {
    super();
    this.weightLayout = weightLayout;
    this.weight = new Parameter(weightLayout === 'out-in' ? [outputs, inputs] : [inputs, outputs], initializer);
    this.bias = bias ? new Parameter([outputs], bias === true ? defaultLinear(inputs) : bias) : undefined;
  }

  protected forward(x: Tensor): Tensor {
    return linear(x, this.weight.value, this.bias?.value, { weightLayout: this.weightLayout });
  }
}

/** One linear layer per expert, over rows that are sorted by expert. */
export class GroupedLinear extends Module<[x: Tensor, counts: readonly number[], keys?: RowKeys]> {
  /** [experts, outputs, inputs] */
  readonly weight: Parameter;

  constructor(
    readonly experts: number,
    readonly inputs: number,
    readonly outputs: number,
    initializer: Initializer = defaultLinear(inputs),
  ) {
    super();
    this.weight = new Parameter([experts, outputs, inputs], initializer);
  }

  protected forward(x: Tensor, counts: readonly number[]): Tensor {
    return groupedLinear(x, this.weight.value, counts);
  }
}
