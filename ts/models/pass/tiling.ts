// When blocks run their feed-forward parts in tiles, and in how many.
import type { Block } from '../../nn/layers/block.js';
import { Experts } from '../../nn/layers/experts.js';
import type { Documents } from '../../nn/mixers/mixer.js';
import { INTERCEPTOR } from '../../nn/module.js';
import type { Device } from '../../tensor/index.js';
import { lengthsOf } from './documents.js';

/** Tiles cost a second forward pass, so they start with a document of more than `long` tokens. */
export const TILING: Record<Device, { long: number; rows: number }> = {
  cpu: { long: 4096, rows: 1024 },
  cuda: { long: 8192, rows: 4096 },
};

/** For a pass that computes `rows` of these documents' tokens. 0 means no tiles. */
export function tileCount(boundaries: readonly number[], rows: number, device: Device): number {
  const tiling = TILING[device];
  return lengthsOf(boundaries).some((length) => length > tiling.long) ? Math.ceil(rows / tiling.rows) : 0;
}

/** Each tile of spread experts is an exchange, so those take the number that ranks have `agreed` on. */
export function tilesFor(block: Block, own: number, agreed = 0): Documents['tiles'] {
  if (own === 0 && agreed === 0) return undefined;
  const parts = block.modules().slice(1);
  const experts = parts.filter((part) => part instanceof Experts);
  // A unit is gathered once in a pass, and reproducible sums must not depend on whether experts are spread.
  if (parts.some((part) => part[INTERCEPTOR]) || experts.some(({ down }) => down.weight.placement.reproducible))
    return undefined;
  const count = experts.some(({ isSpread }) => isSpread) ? agreed : own;
  return count > 0 ? { count, routes: experts.length > 0 } : undefined;
}
