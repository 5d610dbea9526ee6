import { native } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import { Tensor } from '../../tensor.js';
import { ExpertCounts } from '../support/expert-counts.js';
import { copyRows, gatherRows } from '../support/gathered-rows.js';

/** An order of all tokens' choices: by expert, and then by token. A place in that order is a slot. */
export interface DispatchPlan {
  /** How many slots each expert has, as `groupedLinear` takes them. */
  readonly counts: ExpertCounts;
  /** i32 `[tokens × topK]`: each slot's token. */
  readonly tokens: Tensor;
  /** i32 `[tokens × topK]`: each slot's index in the flattened `experts`. */
  readonly choices: Tensor;
  /** i32 `[tokens, topK]`: each choice's slot. */
  readonly slots: Tensor;
}

/** Plans the dispatch of the choices in i32 `experts [tokens, topK]`. */
export function sortByExpert(experts: Tensor, expertCount: number): DispatchPlan {
  const { counts, offsets, tokens, choices, slots } = native.sortByExpert(experts.handle, expertCount);
  return {
    counts: new ExpertCounts(counts && [...counts], offsets === undefined ? undefined : new Tensor(offsets)),
    tokens: new Tensor(tokens),
    choices: new Tensor(choices),
    slots: new Tensor(slots),
  };
}

function dispatch(x: Tensor, slots: Tensor, take: () => Tensor): Tensor {
  return withGradient({
    name: 'dispatchRows',
    inputs: [x],
    forward: () => ({ output: take(), saved: { slots } }),
    backward: ({ grad, saved }) => [new Tensor(native.combineRows(grad.handle, undefined, saved.slots.handle))],
  });
}

/** Copies each row of `x [tokens, width]` to its slots: `[tokens × topK, width]`. */
export function dispatchRows(x: Tensor, { tokens, slots }: DispatchPlan): Tensor {
  return dispatch(x, slots, () => new Tensor(native.dispatchRows(x.handle, tokens.handle, slots.handle)));
}

/** @internal Like `dispatchRows`, but on a GPU the result is `GatheredRows`. */
export function dispatchRowsLazily(x: Tensor, { tokens, slots }: DispatchPlan): Tensor {
  return dispatch(x, slots, () => gatherRows(x, tokens));
}

/** Sums each token's `rows [tokens × topK, width]` times its f32 `weights [tokens, topK]`, in the order chosen. */
export function combineRows(rows: Tensor, weights: Tensor, { choices, slots }: DispatchPlan): Tensor {
  return withGradient({
    name: 'combineRows',
    inputs: [rows, weights],
    forward: () => ({
      output: new Tensor(native.combineRows(rows.handle, weights.handle, slots.handle)),
      saved: { rows, weights, choices, slots },
    }),
    backward: ({ grad, saved: { rows, weights, choices, slots } }) =>
      native
        .combineRowsBackward(rows.handle, weights.handle, choices.handle, slots.handle, grad.handle)
        .map((handle) => new Tensor(handle)),
  });
}

/**
 * Reorders rows that lie in blocks `[a][b]`, of `counts[a][b]` rows each, into blocks `[b][a]`. After an all-to-all,
 * it turns rows by source rank into rows by expert; with the counts transposed, it turns them back.
 * @internal
 */
export function regroupRows(x: Tensor, counts: readonly (readonly number[])[], take = copyRows): Tensor {
  const copy = counts.map((list) => [...list]);
  const transposed = () => (copy[0] ?? []).map((_, b) => copy.map((list) => list[b] ?? 0));
  return withGradient({
    name: 'regroupRows',
    inputs: [x],
    forward: () => ({ output: take(x, new Tensor(native.regroupedOrder(x.handle, copy))) }),
    backward: ({ grad }) => [copyRows(grad, new Tensor(native.regroupedOrder(grad.handle, transposed())))],
  });
}
