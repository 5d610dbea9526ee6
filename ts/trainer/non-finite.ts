// Says where a loss, a gradient or a model is not finite. All ranks call each of these, and get the same answer.
// They wait for the device many times, so an ordinary step calls none.

import type { BatchItem, Examples } from '../data/index.js';
import { exchangeJson } from '../distributed/job/exchange-json.js';
import type { Mesh } from '../distributed/mesh.js';
import { evaluating } from '../models/generation/generate.js';
import { capped } from '../models/head.js';
import type { HeadInput } from '../models/sharded/sharded-decoder.js';
import { magnitudeOf, rangeFault } from '../models/weights/magnitude.js';
import { Probe } from '../models/weights/probe.js';
import type { Parameter } from '../nn/parameter.js';
import type { ModelOnMesh, PreparedObjective } from '../objectives/prepared.js';
import { computingType, type ResultSettings } from '../run/trained-model.js';
import { type Gradients, noGrad, scope, type Tensor, tensor } from '../tensor/index.js';
import { linear } from '../tensor/ops/matmul.js';

const MOST_NAMED = 5;

interface Magnitude {
  readonly parameter: Parameter;
  readonly magnitude: number;
}

/** Over all ranks' shards, in the model's order. */
function magnitudes(
  parameters: readonly Parameter[],
  { world }: Mesh,
  shardOf: (parameter: Parameter) => Tensor | undefined,
): Magnitude[] {
  // JSON has no NaN and no infinity.
  const own = parameters.map(shardOf).map((shard) => String(shard ? magnitudeOf(shard) : 0));
  const byRank = exchangeJson(world, 'the greatest values', own);
  return parameters.map((parameter, index) => ({
    parameter,
    magnitude: Math.max(...byRank.map((all) => Number(all[index]))),
  }));
}

const trainedWeights = ({ model, mesh }: ModelOnMesh): Magnitude[] =>
  magnitudes(
    model.parameters().filter(({ trainable }) => trainable),
    mesh,
    ({ shard }) => shard,
  );

/** The first parameter whose gradient is not finite, or else the one with the greatest. */
export function worstGradient({ model, mesh }: ModelOnMesh, gradients: Gradients): Magnitude {
  const trained = model.parameters().filter(({ trainable }) => trainable);
  const all = magnitudes(trained, mesh, (parameter) => gradients.unscaled(parameter));
  return (
    all.find(({ magnitude }) => !Number.isFinite(magnitude)) ??
    all.reduce((most, one) => (one.magnitude > most.magnitude ? one : most))
  );
}

export const describeGradient = ({ parameter, magnitude }: Magnitude): string =>
  Number.isFinite(magnitude)
    ? `the norm overflows, most of all in ${parameter}`
    : `it is ${Number.isNaN(magnitude) ? 'NaN' : 'infinite'} first in ${parameter}`;

/** A clause on the first weight that is not finite, if there is one. */
export function weightClauses({ model, mesh }: ModelOnMesh): string[] {
  const floats = model.parameters().filter(({ dtype }) => dtype !== 'i32');
  const found = magnitudes(floats, mesh, ({ shard }) => shard).find(({ magnitude }) => !Number.isFinite(magnitude));
  return found ? [`the values of ${found.parameter} are not finite`] : [];
}

/** The first few of `items`, by their files and lines. */
export function placesOf(items: readonly BatchItem[], examples: Examples): string {
  const places = items.slice(0, MOST_NAMED).map(({ index }) => examples.placeOf?.(index) ?? `example ${index + 1}`);
  return `(${places.join('; ')}${items.length > MOST_NAMED ? '; and others' : ''})`;
}

/** Runs examples one by one, until it has more with a loss that is not finite than a message names. */
export function withBadLoss(
  prepared: PreparedObjective,
  items: readonly BatchItem[],
  examples: Examples,
  isTraining: boolean,
): BatchItem[] {
  const { rank, size } = prepared.mesh.batches;
  const found: BatchItem[] = [];
  for (let first = 0; first < items.length && found.length <= MOST_NAMED; first += size) {
    const wave = items.slice(first, first + size);
    const own = wave.slice(rank, rank + 1);
    const losses = scope(() => noGrad(() => prepared.lossOf(own, examples, { isTraining }).loss.rankSums().toArray()));
    found.push(...wave.filter((_, at) => !Number.isFinite(losses[at])));
  }
  return found;
}

/** By bisection, the first of `items` that is bad by itself. */
export function firstBad(items: readonly BatchItem[], isBad: (some: readonly BatchItem[]) => boolean): BatchItem[] {
  if (items.length <= 1) return isBad(items) ? [...items] : [];
  const half = items.slice(0, items.length >> 1);
  return firstBad(isBad(half) ? half : items.slice(half.length), isBad);
}

/** Why the model, as it is now, may not be exported. */
export function exportFault(on: ModelOnMesh, settings: ResultSettings): string | undefined {
  const { model, mesh } = on;
  const [inWeights] = trainedWeights(on).flatMap(
    ({ parameter, magnitude }) => rangeFault(String(parameter), magnitude, settings.exportDtype ?? 'f32') ?? [],
  );
  if (inWeights) return inWeights;
  const probe = new Probe(model.model.config, computingType(settings));
  evaluating(model.model, () => {
    const context = mesh.lossContext();
    const atHead = ({ hidden, head, softcap }: HeadInput): void => probe.logits(capped(linear(hidden, head), softcap));
    model.run(context, probe.input, atHead, { layer: probe.layer });
    context.complete(tensor(0, { device: model.model.head.weight.device }), 0);
  });
  return exchangeJson(mesh.world, 'what the probe found', probe.fault ?? null).find(Boolean) ?? undefined;
}
