// Linear layers whose weight is packed as NF4. The weight is unpacked for one matmul at a time, and never saved.
import { native } from '../../../native/index.js';
import { offsetsOf } from '../../../support/arrays.js';
import { withGradient } from '../../autograd/function.js';
import type { GradientTarget } from '../../autograd/graph.js';
import { scope } from '../../ownership.js';
import { type DType, type Shape, sizeOf, Tensor } from '../../tensor.js';
import { zeros } from '../general/create.js';
import { groupedMatmuls } from '../matmul/grouped-linear.js';
import { denseMatmuls } from '../matmul/linear.js';
import type { ExpertCounts } from '../support/expert-counts.js';
import type { MatrixShape } from '../support/gemm.js';

/** @internal Values in a block. */
export const NF4_BLOCK = 64;
/** @internal A packed block is this many i32 words: eight of codes, and then the bits of its f32 scale. */
export const NF4_WORDS = 9;

/** @internal Packs the elements in row-major order: i32 `[blocks, 9]`. */
export const nf4Quantize = (values: Tensor): Tensor => new Tensor(native.nf4Quantize(values.handle));

/** @internal */
export const nf4Dequantize = (packed: Tensor, shape: Shape, dtype: DType = 'f32'): Tensor =>
  new Tensor(native.nf4Dequantize(packed.handle, [...shape], dtype));

/** The most values that a GPU unpacks at once, unless one group has more. */
const UNPACKED_AT_ONCE = 2 ** 26;

type Packed = { readonly packed: Tensor; readonly offsets: Tensor | undefined };

/** Some neighbouring groups, whose weights are unpacked together. */
interface Run {
  readonly first: number;
  readonly length: number;
}

/** A GPU is asked which groups have rows only if most must be idle, as in generation. Then it is worth the wait. */
function runsOf(counts: ExpertCounts, x: Tensor, groups: number, matrix: MatrixShape): Run[] {
  if (x.dim(0) === 0) return [];
  if (x.device === 'cpu' || 2 * x.dim(0) < groups)
    return counts.read().flatMap((count, first) => (count > 0 ? { first, length: 1 } : []));
  const most = sizeOf(matrix) % NF4_BLOCK === 0 ? Math.max(1, Math.floor(UNPACKED_AT_ONCE / sizeOf(matrix))) : 1;
  const firsts = Array.from({ length: Math.ceil(groups / most) }, (_, run) => run * most);
  return firsts.map((first) => ({ first, length: Math.min(most, groups - first) }));
}

/** @internal Like `addGroupedLinear`, with `packed [groups, blocks, 9]`. */
export function addNf4GroupedLinear(
  sum: Tensor | undefined,
  x: Tensor,
  packed: Tensor,
  matrix: MatrixShape,
  counts: ExpertCounts,
): Tensor {
  const [runs, blocks] = [runsOf(counts, x, packed.dim(0), matrix), packed.dim(1)];
  const starts = x.device === 'cpu' ? offsetsOf(counts.read()) : [];
  const addMatmuls = (kind: 'forward' | 'inputGradient', rows: Tensor, sums: Tensor, saved: Packed): Tensor => {
    for (const { first, length } of runs) {
      scope(() => {
        const codes = saved.packed.view(first * blocks * NF4_WORDS, [length * blocks, NF4_WORDS]);
        if (saved.offsets) {
          const matmuls = groupedMatmuls({ offsets: saved.offsets.view(first, [length + 1]), independent: true });
          const weights = nf4Dequantize(codes, [length, ...matrix], rows.dtype);
          matmuls[kind](rows, weights, { existing: sums, dtype: sums.dtype });
        } else {
          const [start, end] = starts.slice(first, first + 2) as [number, number];
          const own = (all: Tensor): Tensor => all.view(start * all.dim(1), [end - start, all.dim(1)]);
          const weight = nf4Dequantize(codes, matrix, rows.dtype);
          denseMatmuls()[kind](own(rows), weight, { existing: own(sums), dtype: sums.dtype });
        }
      });
    }
    return sums;
  };
  return withGradient({
    name: 'nf4GroupedLinear',
    inputs: [x, sum],
    forward() {
      const saved = { packed, offsets: x.device === 'cpu' ? undefined : counts.offsetsOn(x.device) };
      return { output: addMatmuls('forward', x, sum ?? zeros([x.dim(0), matrix[0]], x), saved), saved };
    },
    backward: ({ grad, saved }) => [
      ({ existing }: GradientTarget) => addMatmuls('inputGradient', grad, existing ?? zeros(x.shape, grad), saved),
      sum && grad,
    ],
  });
}
