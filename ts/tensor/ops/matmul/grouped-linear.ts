import { checkOptions, native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import type { GradientTarget } from '../../autograd/graph.js';
import { checkChoice } from '../../choices.js';
import type { Device, Tensor } from '../../tensor.js';
import { ExpertCounts } from '../support/expert-counts.js';
import { GatheredRows } from '../support/gathered-rows.js';
import { deliver, hostNumbers, type LinearMatmuls } from '../support/gemm.js';

/** Options of `groupedLinear`. */
export interface GroupedOptions {
  /** Each group rounds as it would among any other groups. On a GPU, that forgoes cuBLAS for groups of equal size. */
  independent?: boolean;
  /** Each matrix's shape: `[out, in]` by default, or `[in, out]` as in gpt-oss. */
  weightLayout?: 'out-in' | 'in-out';
}

const OPTIONS = ['independent', 'weightLayout'] as const;

/** @internal How rows fall into groups: by counts on the host, or else by offsets on a GPU. */
export interface RowGroups {
  readonly counts?: Float64Array;
  /** An op must save these, like any tensor that its backward rule reads. */
  readonly offsets?: Tensor;
  readonly independent: boolean;
}

/** @internal For rows on `device`. */
export function rowGroups(
  counts: ExpertCounts | ArrayLike<number>,
  device: Device,
  { independent = false }: GroupedOptions = {},
): RowGroups {
  const counted = counts instanceof ExpertCounts;
  if (counted && counts.offsets?.device === device) return { offsets: counts.offsets, independent };
  return { counts: hostNumbers('groupedLinear', 'counts', counted ? counts.read() : counts), independent };
}

/** @internal */
export function groupedMatmuls({ counts, offsets, independent }: RowGroups, outIn = true): LinearMatmuls {
  const stored = (x: Tensor) => (x instanceof GatheredRows ? x.matrix : x).handle;
  const groupsOf = (x: Tensor) => {
    const sources = x instanceof GatheredRows ? x.sources.handle : undefined;
    return { counts, offsets: offsets?.handle, sources, independent };
  };
  const apply =
    (transposed: boolean): LinearMatmuls['forward'] =>
    (x, matrices, target) =>
      deliver(x, target, (to) => native.groupedLinear(stored(x), matrices.handle, transposed, groupsOf(x), to));
  // Only the right side of this product can be gathered as it is loaded.
  const outer = (left: Tensor, right: Tensor, target?: GradientTarget): Tensor =>
    deliver(right, target, (to) => native.groupedWeightGradient(stored(right), left.handle, groupsOf(right), to));
  return {
    forward: apply(outIn),
    inputGradient: apply(!outIn),
    weightGradient: (x, dy, target) => (outIn ? outer(dy, x, target) : outer(x, dy, target)),
  };
}

/**
 * Multiplies the first `counts[0]` rows of `x [rows, in]` by the first matrix of `weight [groups, out, in]`, the next
 * `counts[1]` by the second, and so on: `[rows, out]`. A group without rows gets a gradient of zeros.
 */
export function groupedLinear(
  x: Tensor,
  weight: Tensor,
  counts: ExpertCounts | ArrayLike<number>,
  options?: GroupedOptions,
): Tensor {
  checkOptions('groupedLinear', options, OPTIONS);
  const { weightLayout = 'out-in' } = options ?? {};
  checkChoice('groupedLinear', 'weightLayout', weightLayout, ['out-in', 'in-out']);
  return addGroupedLinear(undefined, x, weight, rowGroups(counts, x.device, options), weightLayout === 'out-in');
}

/** @internal Like `groupedLinear`, but the product is added to any `sum`, in place, so nothing else may use that. */
export function addGroupedLinear(
  sum: Tensor | undefined,
  x: Tensor,
  weight: Tensor,
  groups: RowGroups,
  outIn: boolean,
): Tensor {
  return withGradient({
    name: 'groupedLinear',
    inputs: [x, weight, sum],
    forward: ([needsX, needsWeight]) => ({
      output: groupedMatmuls(groups, outIn).forward(x, weight, sum && { existing: sum, dtype: sum.dtype }),
      saved: { x: needsWeight ? x : undefined, weight: needsX ? weight : undefined, offsets: groups.offsets },
    }),
    backward({ grad, saved: { x, weight, offsets } }) {
      const matmuls = groupedMatmuls({ ...groups, offsets }, outIn);
      return [
        (target) => weight && matmuls.inputGradient(grad, weight, target),
        (target) => x && matmuls.weightGradient(x, grad, target),
        sum && grad,
      ];
    },
  });
}
