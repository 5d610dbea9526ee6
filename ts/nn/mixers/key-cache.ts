import { native } from '../../native/index.js';
import type { Tensor } from '../../tensor/index.js';
import { full } from '../../tensor/ops/general.js';

/**
 * The keys and values of many sequences. A token has one row, the same in each mixer's two tensors, which attention reads
 * where they lie. So sequences share a prompt by naming the same rows.
 */
export class KeyCache {
  readonly #tensors = new Map<object, readonly [keys: Tensor, values: Tensor]>();
  /** The next row to hand out is the last. */
  #free: number[] = [];
  #rows = 0;

  /** Hands out rows. If too few are free it doubles, but not beyond `most`, which is enough for all that are in use. */
  take(count: number, most: number): number[] {
    if (count > this.#free.length) {
      const rows = Math.max(this.#rows + count - this.#free.length, Math.min(2 * this.#rows, most));
      this.#free = Array.from({ length: rows - this.#rows }, (_, at) => rows - 1 - at).concat(this.#free);
      this.#rows = rows;
    }
    return this.#free.splice(this.#free.length - count).reverse();
  }

  giveBack(rows: readonly number[]): void {
    for (const row of rows.toReversed()) this.#free.push(row);
  }

  /** Writes a mixer's new keys and values to their `rows`, and returns its two tensors. */
  store(mixer: object, rows: Tensor, key: Tensor, value: Tensor): readonly [keys: Tensor, values: Tensor] {
    const before = this.#tensors.get(mixer);
    const [keys, values] = before?.[0].dim(0) === this.#rows ? before : this.#grow(mixer, key, value);
    native.storeInCache(keys.handle, rows.handle, key.handle);
    native.storeInCache(values.handle, rows.handle, value.handle);
    return [keys.detach(), values.detach()];
  }

  /** Frees all memory. No row may be in use. */
  clear(): void {
    for (const tensor of [...this.#tensors.values()].flat()) tensor.dispose();
    this.#tensors.clear();
    [this.#free, this.#rows] = [[], 0];
  }

  #grow(mixer: object, key: Tensor, value: Tensor): readonly [keys: Tensor, values: Tensor] {
    const before = this.#tensors.get(mixer);
    const grown = (like: Tensor, old?: Tensor): Tensor => {
      const tensor = full(like.shape.with(0, this.#rows), 0, like);
      if (old) native.copyInto(tensor.view(0, old.shape).handle, old.handle);
      return tensor;
    };
    const after = [grown(key, before?.[0]), grown(value, before?.[1])] as const;
    for (const tensor of after) tensor.keep();
    for (const tensor of before ?? []) tensor.dispose();
    this.#tensors.set(mixer, after);
    return after;
  }
}
