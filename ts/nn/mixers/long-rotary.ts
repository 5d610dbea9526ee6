import { scope, type Tensor, tensor } from '../../tensor/index.js';
import { gt, where } from '../../tensor/ops/general.js';
import { Rotary } from './rotary.js';

/** LongRoPE: all rows of a document that is longer than `limit` turn by a second table. Its neighbours have no say. */
export class LongRotary extends Rotary {
  constructor(
    short: readonly number[],
    readonly long: Rotary,
    readonly limit: number,
  ) {
    super(short, long.scale);
  }

  override anglesAt(positions: Tensor, boundaries: readonly number[], lengths?: readonly number[]): Tensor {
    const byRow = new Int32Array(positions.size);
    for (const [document, end] of boundaries.slice(1).entries())
      byRow.fill(lengths?.[document] ?? end - (boundaries[document] ?? 0), boundaries[document], end);
    if (byRow.every((length) => length <= this.limit)) return super.anglesAt(positions, boundaries);
    return scope(() => {
      const isLong = gt(tensor(byRow, { device: positions.device }).reshape([byRow.length, 1]), this.limit);
      return where(isLong, this.long.anglesAt(positions, boundaries), super.anglesAt(positions, boundaries));
    });
  }

  override differsBetween(length: number, other: number): boolean {
    return length > this.limit !== other > this.limit;
  }
}
