import { checkOptions, ShardlineError } from '../../native/index.js';
import type { Tensor } from '../../tensor/index.js';
import { dropout, randomKey } from '../../tensor/ops/layers.js';
import { Module } from '../module.js';

/** What random masks are keyed by, besides a module's path. No layout of ranks or microbatches changes it. */
export interface RowKeys {
  /** The run's seed. */
  readonly seed: number;
  /** From `ops.rowKeys`: one key per row, made of its example and position. */
  readonly rows: Tensor;
  /** @internal i32 [rows, topK]: what this block's router is to choose. It travels here, since blocks pass their keys on. */
  readonly experts?: Tensor;
}

export interface DropoutMask {
  probability: number;
  key: bigint;
  rowKeys: Tensor;
}

/** Zeroes random elements in training, and scales up the rest. */
export class Dropout extends Module<[x: Tensor, keys: RowKeys | undefined]> {
  constructor(
    /** The chance that an element is dropped. */
    readonly probability: number,
  ) {
    super();
    if (!(probability >= 0 && probability < 1)) {
      throw new ShardlineError(
        'argument',
        `a dropout probability must be at least 0 and below 1, but is ${probability}`,
      );
    }
  }

  /** @internal For an op that applies the mask itself. Undefined while nothing is dropped. */
  mask(keys: RowKeys | undefined): DropoutMask | undefined {
    if (!this.training || this.probability === 0) return undefined;
    if (!keys) {
      throw new ShardlineError(
        'argument',
        `${this.path || 'dropout'} needs row keys in training; pass them, or call train(false)`,
      );
    }
    checkOptions('row keys', keys, ['seed', 'rows', 'experts']);
    return { probability: this.probability, key: randomKey(keys.seed, this.path), rowKeys: keys.rows };
  }

  /** `x` is [tokens, ...]. The keys are needed in training. */
  protected forward(x: Tensor, keys: RowKeys | undefined): Tensor {
    const mask = this.mask(keys);
    return mask ? dropout(x, mask) : x.reshape(x.shape);
  }
}
