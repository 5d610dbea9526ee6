// The second half of a block, a tile of rows at a time. What it computes in between then never exists for all rows.
import { withGradient } from '../../tensor/autograd/function.js';
import { recomputeApart } from '../../tensor/autograd/recompute.js';
import type { Tensor } from '../../tensor/index.js';
import { sortByExpert } from '../../tensor/ops/experts.js';
import { concat, zeros } from '../../tensor/ops/general.js';
import { sizeOf } from '../../tensor/tensor.js';
import type { Documents } from '../mixers/mixer.js';
import type { BlockOutput } from './block.js';
import type { RowKeys } from './dropout.js';
import type { Routing } from './experts.js';

/** Tiles start at multiples of this, so that a GPU's kernels find their rows aligned as the first ones are. */
const ROW_ALIGNMENT = 8;

/** Views of the rows. The last tiles may be empty. */
function tilesOf(x: Tensor, count: number): readonly Tensor[] {
  const [[rows = 0, ...row], { dtype, device }] = [x.shape, x];
  const most = ROW_ALIGNMENT * Math.ceil(rows / count / ROW_ALIGNMENT);
  const startOf = (tile: number): number => Math.min(rows, tile * most);
  const shapes = Array.from({ length: count }, (_, tile) => [startOf(tile + 1) - startOf(tile), ...row]);
  return withGradient({
    name: 'tiles',
    inputs: [x],
    forward: () => ({ output: shapes.map((shape, tile) => x.view(startOf(tile) * sizeOf(row), shape)) }),
    backward: ({ grad }) => [concat(shapes.map((shape, tile) => grad[tile] ?? zeros(shape, { dtype, device })))],
  });
}

function joinedRouting(parts: readonly Routing[]): Routing {
  const experts = concat(parts.map((part) => part.experts));
  const probabilities = concat(parts.map((part) => part.probabilities));
  return { experts, probabilities, counts: sortByExpert(experts, probabilities.dim(1)).counts };
}

/**
 * Runs `rest` on a block's input and its mixer's output, in as many tiles as the decoder has chosen. Those are computed
 * again in the backward pass, so `rest` must treat each row by itself, and use no tensors but these and parameters.
 */
export function inTiles(
  input: Tensor,
  mixed: Tensor,
  { tiles, keys }: Documents,
  rest: (input: Tensor, mixed: Tensor, keys: RowKeys | undefined) => BlockOutput,
): BlockOutput {
  if (!tiles) return rest(input, mixed, keys);
  const [inputs, mixes, rows, experts] = [input, mixed, keys?.rows, keys?.experts].map(
    (x) => x && tilesOf(x, tiles.count),
  );
  const parts = (inputs ?? []).map((own, tile): Parameters<typeof rest> => {
    const ownKeys = keys && { ...keys, rows: rows?.[tile] as Tensor, experts: experts?.[tile] };
    return [own, mixes?.[tile] as Tensor, ownKeys];
  });
  const settled: typeof rest = (...part) => {
    const output = rest(...part);
    // A deferred sum would hold both its terms until all tiles are done.
    void output.hidden.handle;
    return output;
  };
  const outputs = recomputeApart(settled, parts, tiles.routes ? undefined : ([hidden]) => ({ hidden }));
  const routings = outputs.flatMap(({ routing }) => routing ?? []);
  return { hidden: concat(outputs.map(({ hidden }) => hidden)), routing: routings[0] && joinedRouting(routings) };
}
