// The model that a run started from, beside the one that it trains.
import type { ShardedDecoder } from '../models/sharded/sharded-decoder.js';
import type { Parameter } from '../nn/parameter.js';
import { noGrad, scope, type Tensor } from '../tensor/index.js';
import { clone } from '../tensor/ops/general.js';

/**
 * A model as it was when this was made. Give it to a microbatch's `with`. It holds a copy of this rank's shards of the
 * trained parameters alone, so beside an adapter it shares the base.
 */
export class Reference implements Disposable {
  readonly #shards: readonly (readonly [Parameter, Tensor])[];

  /** @internal */
  constructor(
    /** @internal */
    readonly model: ShardedDecoder,
  ) {
    const trained = model.parameters().filter(({ trainable }) => trainable);
    const copies = scope(() => noGrad(() => trained.map(({ shard }) => clone(shard))));
    this.#shards = trained.map((parameter, at) => [parameter, (copies[at] as Tensor).keep()]);
  }

  /** @internal The model has the copies' values until the result is disposed of. */
  standIn(): Disposable {
    const loans = this.#shards.map(([parameter, shard]) => parameter.standIn(shard));
    return {
      [Symbol.dispose]() {
        for (const loan of loans) loan[Symbol.dispose]();
      },
    };
  }

  /** Frees the copies. */
  [Symbol.dispose](): void {
    for (const [, shard] of this.#shards) shard.dispose();
  }
}
