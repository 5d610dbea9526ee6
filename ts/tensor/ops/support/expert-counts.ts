import { offsetsOf } from '../../../support/arrays.js';
import { tensor } from '../../from-values.js';
import { LaterValues } from '../../later-values.js';
import type { Device, Tensor } from '../../tensor.js';

/** The lengths of the runs that start at these offsets. Sums of offsets may have wrapped around in i32. */
export const countsBetween = (offsets: ArrayLike<number>): number[] =>
  Array.from({ length: offsets.length - 1 }, (_, at) => ((offsets[at + 1] as number) - (offsets[at] as number)) >>> 0);

/**
 * How many rows each expert gets. Pass it on as it is, so that the numbers can stay on the device that counted them.
 * Like a tensor, it belongs to the scope that made it.
 */
export class ExpertCounts {
  #counts: readonly number[] | undefined;
  #download: LaterValues | undefined;

  /** @internal It needs at least one of the two. */
  constructor(
    counts: readonly number[] | undefined,
    /** @internal If a GPU counted, i32 `[experts + 1]`: each expert's first row, and then the number of rows. */
    readonly offsets?: Tensor,
  ) {
    this.#counts = counts;
  }

  /** @internal The numbers, if the host has them. */
  get known(): readonly number[] | undefined {
    return this.#counts;
  }

  /** @internal */
  offsetsOn(device: Device): Tensor {
    return this.offsets?.device === device ? this.offsets : tensor(Int32Array.from(offsetsOf(this.read())), { device });
  }

  /** @internal Lets a `read` within this scope wait only for the work that is queued by now. */
  startReading(): void {
    if (!this.#counts && this.offsets) this.#download ??= new LaterValues(this.offsets);
  }

  /** The numbers, for which the host may have to wait for the device. */
  read(): readonly number[] {
    if (this.#counts) return this.#counts;
    const source = this.#download?.disposed === false ? this.#download : (this.offsets as Tensor);
    this.#counts = countsBetween(source.read() as Int32Array);
    return this.#counts;
  }

  /** Takes this out of its scope. The caller must dispose of it. */
  keep(): this {
    this.offsets?.keep();
    return this;
  }

  /** Frees what it holds on the device. */
  dispose(): void {
    this.offsets?.dispose();
  }
}
