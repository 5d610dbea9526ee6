import { checkOptions, native, ShardlineError } from '../../native/index.js';
import { checkChoice } from '../../tensor/choices.js';
import { Tensor } from '../../tensor/index.js';
import { addGroupBias } from '../../tensor/ops/experts/bias.js';
import { addNf4GroupedLinear } from '../../tensor/ops/layers/nf4.js';
import { addGroupedLinear, rowGroups } from '../../tensor/ops/matmul/grouped-linear.js';
import { canJoin, joinedLinear, type LinearOperands, linears } from '../../tensor/ops/matmul/linears.js';
import { linear } from '../../tensor/ops/matmul.js';
import type { ExpertCounts } from '../../tensor/ops/support/expert-counts.js';
import { Lora, type LoraOptions } from '../adapters/lora.js';
import { Nf4Weight } from '../adapters/quantized.js';
import { defaultLinear } from '../initializers.js';
import { INTERCEPTOR, Module } from '../module.js';
import { type Initializer, Parameter } from '../parameter.js';
import type { RowKeys } from './dropout.js';

/** Options of `Linear`. */
export interface LinearOptions {
  /** True by default. An initializer gives the bias its first values. */
  bias?: boolean | Initializer;
  /** The weight's; by default PyTorch's. */
  initializer?: Initializer;
  /** GPT-2 stores its weights as 'in-out'. */
  weightLayout?: 'out-in' | 'in-out';
}

/** Makes the options of each linear layer, given whether it has a bias. */
export type LinearStyle = (bias: boolean) => LinearOptions;

function withDefaults(layer: string, inputs: number, options: LinearOptions) {
  checkOptions(layer, options, ['bias', 'initializer', 'weightLayout']);
  const { bias = true, initializer = defaultLinear(inputs), weightLayout = 'out-in' } = options;
  checkChoice(layer, 'weightLayout', weightLayout, ['out-in', 'in-out']);
  return { bias: bias === true ? defaultLinear(inputs) : bias || undefined, initializer, weightLayout };
}

/** What a linear layer and a stack of them share: a weight that can be quantized, and an adapter beside it. */
export abstract class Projection<Args extends unknown[] = never> extends Module<Args> {
  /** After `quantize()`, the packed form. */
  weight: Parameter;
  /** The adapter, after `addLora`. */
  lora: Lora | undefined;
  /** Whether it gets an adapter without being named as a target. */
  isDefaultTarget = true;

  /** @internal */
  constructor(
    /** @internal The number of experts in a list, or no number for a single matrix. */
    readonly stack: readonly number[],
    /** The width of an input row. */
    readonly inputs: number,
    /** The width of an output row. */
    readonly outputs: number,
    /** The order of the weight's last two dimensions. */
    readonly weightLayout: 'out-in' | 'in-out',
    initializer: Initializer,
  ) {
    super();
    const matrix = weightLayout === 'out-in' ? [outputs, inputs] : [inputs, outputs];
    this.weight = new Parameter([...stack, ...matrix], initializer);
  }

  /** Freezes this layer and adds an adapter to it, which gets its values when the model is initialized or sharded. */
  addLora(options: LoraOptions): Lora {
    if (this.lora)
      throw new ShardlineError('state', `${this.path || 'this layer'} has an adapter already; merge it first`);
    const lora = new Lora(this.stack, this.inputs, this.outputs, options).train(this.training);
    this.freeze().lora = lora;
    return lora;
  }

  /** Freezes the weight, and stores it as NF4. Call this before the weight has values. */
  quantize(): void {
    if (!(this.weight instanceof Nf4Weight)) this.weight = new Nf4Weight(this.weight, this.weightLayout === 'in-out');
  }

  /**
   * Makes this a plain layer that computes the same: unpacks the weight, and adds the adapter's product to it. In a
   * sharded model, `whole` must gather a parameter of the adapter.
   */
  merge(whole: (parameter: Parameter) => Tensor = ({ value }) => value): void {
    if (this.weight instanceof Nf4Weight) this.weight = this.weight.unpack();
    if (this.lora) {
      // The product is added in place, which neither views of the weight nor a save in flight may see.
      const { handle, dtype } = this.weight.shard;
      this.weight.replaceShard(new Tensor(native.cast(handle, dtype)), 'merging an adapter');
    }
    this.lora?.addTo(this.weight, this.weightLayout === 'in-out', whole);
    this.lora?.dispose();
    this.lora = undefined;
  }
}

/** `x·Wᵀ + b` over the last dimension. Row keys matter only to an adapter's dropout. */
export class Linear extends Projection<[x: Tensor, keys?: RowKeys]> {
  /** [outputs], unless the layer has none. */
  readonly bias: Parameter | undefined;

  constructor(inputs: number, outputs: number, options: LinearOptions = {}) {
    const { bias, initializer, weightLayout } = withDefaults('Linear', inputs, options);
    super([], inputs, outputs, weightLayout, initializer);
    this.bias = bias && new Parameter([outputs], bias);
  }

  /** @internal Whether its `operands` say all that a call does: nothing overrides, gathers or recomputes it alone. */
  get isPlain(): boolean {
    const isOverridden = this.forward !== Linear.prototype.forward || this.call !== Module.prototype.call;
    return !(isOverridden || this.recomputes || this[INTERCEPTOR] || this.lora?.[INTERCEPTOR]);
  }

  /** @internal */
  operands(keys?: RowKeys): LinearOperands {
    const { weight, inputs, outputs, bias, lora } = this;
    const layout = weight instanceof Nf4Weight ? 'nf4' : this.weightLayout;
    return { weight: weight.value, inputs, outputs, layout, bias: bias?.value, adapter: lora?.operands(keys) };
  }

  /** Takes [..., inputs], and gives [..., outputs]. */
  protected forward(x: Tensor, keys?: RowKeys): Tensor {
    const { weight, bias, weightLayout, lora } = this;
    if (!lora && !(weight instanceof Nf4Weight)) return linear(x, weight.value, bias?.value, { weightLayout });
    const run = (): Tensor => {
      const own = [this.operands(keys)];
      return canJoin(x, own) ? joinedLinear(x, own) : (linears(x, own)[0] as Tensor);
    };
    return lora?.[INTERCEPTOR] ? lora.withParameters(run) : run();
  }
}

/** One linear layer per expert, over rows that are sorted by expert. Its weight has a matrix for each. */
export class GroupedLinear extends Projection<[x: Tensor, counts: ExpertCounts, keys?: RowKeys]> {
  /** [experts, outputs], unless the layer has none. */
  readonly bias: Parameter | undefined;

  /** @internal */
  constructor(
    /** The number of experts. */
    readonly experts: number,
    inputs: number,
    outputs: number,
    options: LinearOptions = { bias: false },
  ) {
    const { bias, initializer, weightLayout } = withDefaults('GroupedLinear', inputs, options);
    super([experts], inputs, outputs, weightLayout, initializer);
    this.bias = bias && new Parameter([experts, outputs], bias);
  }

  /** `counts` says how many of the rows each expert has. */
  protected forward(x: Tensor, counts: ExpertCounts, keys?: RowKeys): Tensor {
    const { weight, bias, weightLayout } = this;
    // The small term comes first. Added to a result that is rounded to a half type already, it would be lost.
    const adapted = this.lora?.call(x, keys, counts);
    const [independent, outIn] = [weight.placement.reproducible, weightLayout === 'out-in'];
    const product =
      weight instanceof Nf4Weight
        ? addNf4GroupedLinear(adapted, x, weight.value, weight.matrix, counts)
        : addGroupedLinear(adapted, x, weight.value, rowGroups(counts, x.device, { independent }), outIn);
    return bias ? addGroupBias(product, bias.value, counts) : product;
  }
}
