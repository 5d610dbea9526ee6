import { checkOptions, native, ShardlineError } from '../../native/index.js';
import { noGrad, scope, type Tensor } from '../../tensor/index.js';
import { add, cast, concat, mul, transpose } from '../../tensor/ops/general.js';
import { embedding } from '../../tensor/ops/layers.js';
import type { AdapterOperands } from '../../tensor/ops/matmul/linears.js';
import { lowRankProduct } from '../../tensor/ops/matmul/low-rank.js';
import { linear, matmul } from '../../tensor/ops/matmul.js';
import type { ExpertCounts } from '../../tensor/ops/support/expert-counts.js';
import { constant, defaultLinear } from '../initializers.js';
import { Dropout, type RowKeys } from '../layers/dropout.js';
import { Module } from '../module.js';
import { Parameter } from '../parameter.js';
import { cutIntoRuns } from '../runs.js';

/** The size and scale of an adapter. */
export interface LoraOptions {
  /** The inner size of its two matrices. */
  readonly rank: number;
  /** The product is multiplied by `alpha / rank`. Default: twice the rank. */
  readonly alpha?: number;
  /** Rank-stabilized LoRA: `alpha / √rank` instead. */
  readonly rslora?: boolean;
  /** The chance that an input of the adapter is dropped in training. */
  readonly dropout?: number;
}

export const LORA_OPTION_NAMES = ['rank', 'alpha', 'rslora', 'dropout'] as const;

/** A low-rank adapter: it adds `scale × B(A(dropout(x)))` to a layer's output. Its weights are f32 in any model. */
export class Lora extends Module<[x: Tensor, keys?: RowKeys, counts?: ExpertCounts]> {
  /** [rank, inputs], or one such matrix per expert. */
  readonly a: Parameter;
  /** [outputs, rank], or one such matrix per expert. It starts at zero. */
  readonly b: Parameter;
  /** On its input. */
  readonly dropout: Dropout;
  /** The inner size of its two matrices. */
  readonly rank: number;
  /** The numerator of `scale`. */
  readonly alpha: number;
  /** Whether `scale` divides by the rank's square root. */
  readonly rslora: boolean;

  /** @internal */
  constructor(stack: readonly number[], inputs: number, outputs: number, options: LoraOptions) {
    super();
    checkOptions('addLora', options, LORA_OPTION_NAMES);
    const { rank, alpha = 2 * rank, rslora = false, dropout = 0 } = options;
    if (!Number.isSafeInteger(rank) || rank < 1) {
      throw new ShardlineError('argument', `an adapter's rank must be a whole number of at least 1, but is ${rank}`);
    }
    if (!Number.isFinite(alpha)) {
      throw new ShardlineError('argument', `an adapter's alpha must be a finite number, but is ${alpha}`);
    }
    this.a = new Parameter([...stack, rank, inputs], defaultLinear(inputs));
    this.b = new Parameter([...stack, outputs, rank], constant(0));
    this.dropout = new Dropout(dropout);
    [this.rank, this.alpha, this.rslora] = [rank, alpha, rslora];
  }

  /** What the product is multiplied by. */
  get scale(): number {
    return this.alpha / (this.rslora ? Math.sqrt(this.rank) : this.rank);
  }

  /** The term that it adds for `x`. */
  protected forward(x: Tensor, keys?: RowKeys, counts?: ExpertCounts): Tensor {
    const { a, b, scale } = this;
    return lowRankProduct(x, a.value, b.value, {
      scale,
      counts,
      independent: a.placement.reproducible,
      mask: this.dropout.mask(keys),
    });
  }

  /** @internal For a linear layer, whose op includes the adapter's product. */
  operands(keys?: RowKeys): AdapterOperands {
    return { a: this.a.value, b: this.b.value, scale: this.scale, mask: this.dropout.mask(keys) };
  }

  /** @internal For an embedding: adds the adapter's rows for `ids` to `base`. */
  lookUp(ids: Tensor, base: Tensor, paddingIndex?: number): Tensor {
    const narrow = embedding(transpose(this.a.value), ids, { paddingIndex });
    return add(base, cast(linear(mul(narrow, this.scale), this.b.value), base.dtype));
  }

  /** @internal For a head: `x` and `weight` with further columns, so that their one product includes the adapter's. */
  widen(x: Tensor, weight: Tensor, keys?: RowKeys): [x: Tensor, weight: Tensor] {
    return [this.widenRows(x, keys), this.widenWeight(weight)];
  }

  /** @internal */
  widenRows(x: Tensor, keys?: RowKeys): Tensor {
    return concat([x, mul(linear(this.dropout.call(x, keys), cast(this.a.value, x.dtype)), this.scale)], -1);
  }

  /** @internal */
  widenWeight(weight: Tensor): Tensor {
    return concat([weight, cast(this.b.value, weight.dtype)], -1);
  }

  /** @internal Adds `scale × B·A` to this rank's part of `weight`, one matrix at a time. */
  addTo(
    { shard, region }: Pick<Parameter, 'shard' | 'region'>,
    transposed: boolean,
    whole: (parameter: Parameter) => Tensor,
  ): void {
    scope(() => {
      const [a, b] = [whole(this.a), whole(this.b)];
      const [outputs, inputs, rank] = [b.dim(-2), a.dim(-1), this.rank];
      for (const { index, inRun, inRange, length } of cutIntoRuns(region, outputs * inputs)) {
        using ownA = a.view(index * rank * inputs, [rank, inputs]);
        using ownB = b.view(index * outputs * rank, [outputs, rank]);
        using product = noGrad(() =>
          transposed ? matmul(ownA, ownB, { transposeA: true, transposeB: true }) : matmul(ownB, ownA),
        );
        using part = product.view(inRun, [length]);
        native.addInto(shard.view(inRange, [length]).handle, part.handle, { value: this.scale });
      }
    });
  }
}
