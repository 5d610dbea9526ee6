// How much of what was trained a half type would round away.
import { shareResults } from '../../distributed/job/all-or-none.js';
import type { Group } from '../../distributed/job/group.js';
import type { Projection } from '../../nn/layers/linear.js';
import type { Initializer, Parameter } from '../../nn/parameter.js';
import { isFolder } from '../../support/files.js';
import { type DType, noGrad, scope, type Tensor } from '../../tensor/index.js';
import { cast, mul, sub, sum } from '../../tensor/ops/general.js';
import type { PretrainedDecoder } from '../pretrained.js';
import { storedValuesOf } from './first-values.js';
import { PIECE_ELEMENTS, unrounded } from './stream-parameters.js';

/** The share of the training that a model's default type may round away. */
export const MOST_ROUNDING_LOSS = 0.05;

interface Squares {
  change: number;
  error: number;
}

function squaredDistance(a: Tensor, b: Tensor): number {
  const difference = sub(cast(a, 'f32'), cast(b, 'f32'));
  return sum(mul(difference, difference)).item();
}

/** Over this rank's part of a parameter, or over all of one that has no values yet. */
function squaresOf(parameter: Parameter, stored: Initializer, dtype: DType): Squares {
  const { placed, path } = parameter;
  const region = placed ? parameter.region : { start: 0, length: parameter.size, counted: true };
  const device = placed ? parameter.shard.device : 'cpu';
  const squares = { change: 0, error: 0 };
  for (let offset = 0; region.counted && offset < region.length; offset += PIECE_ELEMENTS) {
    const length = Math.min(PIECE_ELEMENTS, region.length - offset);
    const range = { start: region.start + offset, length, device, path, seed: 0 };
    scope(() => {
      const now = placed
        ? unrounded(parameter).view(offset, [length])
        : parameter.initializer({ ...range, dtype: 'f32' });
      squares.change += squaredDistance(now, stored({ ...range, dtype }));
      squares.error += squaredDistance(now, cast(now, dtype));
    });
  }
  return squares;
}

/**
 * For one parameter, the share that is lost is the squared rounding error over the squared change. Parameters count by
 * their size, so that a large change in one cannot hide the loss of the others'.
 */
function shareLost(parameters: readonly Parameter[], byRank: readonly Squares[][]): number {
  let [lost, changed] = [0, 0];
  for (const [index, { size }] of parameters.entries()) {
    const total = (kind: keyof Squares): number => byRank.reduce((all, own) => all + (own[index]?.[kind] ?? 0), 0);
    if (total('change') === 0) continue;
    lost += size * Math.min(1, total('error') / total('change'));
    changed += size;
  }
  return changed === 0 ? 0 : lost / changed;
}

/** The share of the trainable parameters' change from the base model that saving in `dtype` would lose. */
function roundingLoss(decoder: PretrainedDecoder, dtype: DType, group?: Group): number {
  const trained = [...decoder.names.parts.keys()].flatMap((parameter) => {
    // An adapter may have given a tied head a weight of its own.
    const stored = storedValuesOf(parameter) ?? (decoder.tiedInFiles && storedValuesOf(decoder.input.tokens.weight));
    return parameter.trainable && stored ? { parameter, stored } : [];
  });
  const byRank = shareResults(group, 'save: rounding', () =>
    noGrad(() => trained.map(({ parameter, stored }) => squaresOf(parameter, stored, parameter.typeIn(dtype)))),
  );
  return shareLost(
    trained.map(({ parameter }) => parameter),
    byRank,
  );
}

/** Why a model should not be rounded to `dtype`. Collective. */
export function lossByRounding(decoder: PretrainedDecoder, dtype: DType, group?: Group): string | undefined {
  if (dtype === 'f32') return undefined;
  const ranks = shareResults(group, 'save: base', () => ({
    rounds: [...decoder.names.parts.keys()].some(
      (one) => (one.placed ? unrounded(one) : one).dtype !== one.typeIn(dtype),
    ),
    hasBase: isFolder(decoder.folder),
  }));
  if (!ranks.some(({ rounds }) => rounds)) return undefined;
  if (!ranks.every(({ hasBase }) => hasBase)) {
    return `${decoder.folder} is gone, so what ${dtype} would round away cannot be measured`;
  }
  const lost = roundingLoss(decoder, dtype, group);
  return lost > MOST_ROUNDING_LOSS
    ? `${dtype} would round away ${Math.round(100 * lost)}% of what training has changed`
    : undefined;
}

/** The share of the adapters' change that adding it into these layers' half-type weights would lose. Collective. */
export function mergingLoss(
  layers: readonly Pick<Projection, 'weight' | 'lora' | 'weightLayout'>[],
  whole: (parameter: Parameter) => Tensor,
  group?: Group,
): number {
  const adapted = layers.filter(({ lora, weight }) => lora && ['bf16', 'f16'].includes(weight.dtype));
  const own = adapted.map(({ lora, weight: { shard, region, dtype }, weightLayout }) =>
    scope(() => {
      const merged = cast(shard, 'f32');
      lora?.addTo({ shard: merged, region }, weightLayout === 'in-out', whole);
      if (!region.counted) return { change: 0, error: 0 };
      return { change: squaredDistance(merged, shard), error: squaredDistance(merged, cast(merged, dtype)) };
    }),
  );
  return shareLost(
    adapted.map(({ weight }) => weight),
    shareResults(group, 'merge: rounding', () => own),
  );
}
