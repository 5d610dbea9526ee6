// The microbatches that a run would have: at most, from its flags, or as they are, from its data.
import { boundariesOf, type Example } from '../../data/examples.js';
import { Batches, type BatchItem, type Examples, MASKED } from '../../data/index.js';
import { PAIR_FORMS } from '../../data/rows/groups.js';
import { dealWaves, tokensIn, wavesOfAll } from '../../data/waves.js';
import { addInOrder } from '../../distributed/loss/counts.js';
import type { Load } from '../../models/generation/sampler.js';
import type { Objective } from '../../objectives/objective.js';
import { batchSizeOf, type TrainSettings } from '../../options/options.js';
import { SAMPLED_AT_ONCE } from '../../trainer/score.js';

/** Dealing a long run in full would take seconds, and its later steps are like its first. */
const MOST_DEALT_EXAMPLES = 4096;

export interface Workload {
  /** In the largest microbatch. */
  readonly tokens: number;
  readonly targets: number;
  /** Whether some step has several microbatches on a rank. */
  readonly accumulates: boolean;
  /** For one rank in an average step. */
  readonly microbatches: number;
  readonly stepTokens: number;
  /** In the largest microbatch of an evaluation, which packs across steps' batches. 0 if the run has none. */
  readonly evaluatedTokens: number;
}

export interface Data {
  readonly training: Examples;
  readonly heldOut?: Examples;
}

type Microbatch = readonly BatchItem[];

/** The microbatches that take the most memory, for a rehearsal. */
export interface Sample {
  readonly workload: Workload;
  readonly examples: Examples;
  /** The largest that starts a step and, if there is one, the largest that meets the gradients of an earlier one. */
  readonly step: readonly Microbatch[];
  /** The most that a rank samples at once, if the run samples. */
  readonly sampling?: Load;
  readonly evaluation?: { readonly examples: Examples; readonly microbatch: Microbatch };
}

/** The largest examples that a batch's row can lead to. */
export interface Shape {
  /** The tokens of a row, which `batchTokens` counts. */
  readonly rowLength: number;
  readonly examplesPerRow: number;
  /** The tokens of one of those, and how many sequences share them. */
  readonly length: number;
  readonly sequences: number;
  /** An example with the numbers, and the values for each token, that the objective reads. */
  readonly like?: Example;
}

/** For rows whose sequences have `maxLength` tokens. Each sample counts as an example that shares no prompt. */
export function shapeOf(objective: Objective, maxLength: number, microBatchTokens: number): Shape {
  const samples = objective.largestSamples?.(maxLength, microBatchTokens) ?? [];
  const [like] = samples;
  if (!like) {
    const sequences = objective.rowForms === PAIR_FORMS ? 2 : 1;
    return { rowLength: sequences * maxLength, examplesPerRow: 1, length: sequences * maxLength, sequences };
  }
  const examplesPerRow = addInOrder(samples.map((example) => boundariesOf(example).length - 1));
  return { rowLength: maxLength, examplesPerRow, length: boundariesOf(like)[1] ?? 0, sequences: 1, like };
}

/** All its tokens are targets, and its sequences have none in common. */
function madeUpExample(size: number, { sequences, like }: Shape): Example {
  const boundaries = Array.from({ length: sequences + 1 }, (_, at) => Math.ceil((at * size) / sequences));
  const tokens = new Int32Array(size);
  for (const [sequence, start] of boundaries.entries()) tokens.fill(sequence % 2, start);
  const perToken = Object.entries(like?.perToken ?? {}).map(([name, values]) => [
    name,
    values.slice(0, (size * values.length) / (like as Example).tokens.length),
  ]);
  return { ...like, tokens, labels: tokens, boundaries, perToken: Object.fromEntries(perToken) };
}

/** A microbatch of `tokens` tokens, in examples that are as long as they may be. */
function madeUp(tokens: number, shape: Shape): { examples: Examples; microbatch: Microbatch } {
  const length = Math.ceil(tokens / shape.length);
  const lengthOf = (index: number): number =>
    Math.max(shape.sequences, Math.min(shape.length, tokens - index * shape.length));
  return {
    examples: { length, lengthOf, get: (index) => madeUpExample(lengthOf(index), shape) },
    microbatch: Array.from({ length }, (_, index) => ({ index, id: index })),
  };
}

function samplingLoad(settings: TrainSettings, ranks: number, { rowLength, examplesPerRow, length }: Shape): Load {
  const { batchTokens = 0, evalData, evalSplit } = settings;
  const rows = Math.max(
    batchSizeOf(settings) ?? batchTokens / rowLength,
    (evalData ?? evalSplit) ? SAMPLED_AT_ONCE : 0,
  );
  const prompts = Math.ceil(rows / ranks);
  return { prompts, samples: examplesPerRow, promptTokens: rowLength, maxTokens: length - rowLength };
}

/** The worst case that the flags allow. */
export function fullSample(settings: TrainSettings, ranks: number, shape: Shape): Sample {
  const { batchTokens = 0, microBatchTokens, reproducible, evalData, evalSplit } = settings;
  const { length } = shape;
  const batch = Math.ceil(batchSizeOf(settings) ?? batchTokens / shape.rowLength) * shape.examplesPerRow;
  const ownExamples = Math.ceil((batch * settings.contextParallel) / ranks);
  // Samples that share an example are not divided over the ranks.
  const mostOwn = reproducible ? batch : Math.max(ownExamples, shape.examplesPerRow);
  const tokens = Math.max(length, Math.min(microBatchTokens, mostOwn * length));
  const microbatches = Math.ceil(ownExamples / Math.floor(tokens / length));
  const [accumulates, stepTokens] = [microbatches > 1, ownExamples * length];
  const evaluatedTokens = (evalData ?? evalSplit) ? Math.max(length, microBatchTokens) : 0;
  const { examples, microbatch } = madeUp(tokens, shape);
  return {
    workload: { tokens, targets: tokens, accumulates, microbatches, stepTokens, evaluatedTokens },
    examples,
    sampling: shape.like && samplingLoad(settings, ranks, shape),
    step: accumulates ? [microbatch, microbatch] : [microbatch],
    evaluation: evaluatedTokens > 0 ? madeUp(evaluatedTokens, shape) : undefined,
  };
}

/** A bound for any data. Short examples can fill a batch of `batchTokens` so that it divides less evenly than long ones. */
export function worstSample(settings: TrainSettings, ranks: number, shape: Shape): Sample {
  const batchTokens = settings.batchTokens && settings.batchTokens + (ranks + 1) * shape.rowLength;
  return fullSample({ ...settings, batchTokens }, ranks, shape);
}

export function longestOf(examples: Examples): BatchItem {
  let index = 0;
  for (let next = 1; next < examples.length; next++)
    if (examples.lengthOf(next) > examples.lengthOf(index)) index = next;
  return { index, id: index };
}

const largestOf = (microbatches: readonly Microbatch[], examples: Examples): Microbatch =>
  microbatches.reduce((most, items) => (tokensIn(items, examples) > tokensIn(most, examples) ? items : most));

function largestEvaluated(examples: Examples, ranks: number, settings: TrainSettings): Microbatch {
  const [firstWave = []] = wavesOfAll(examples, ranks, settings);
  return largestOf([...firstWave, [longestOf(examples)]], examples);
}

/** Deals the run's first steps as training would. A longer run also meets the longest example. */
export function dealtSample(settings: TrainSettings, allRanks: number, { training: examples, heldOut }: Data): Sample {
  const ranks = allRanks / settings.contextParallel;
  const { batchTokens, shuffle, seed } = settings;
  const batches = new Batches(examples, { batchSize: batchSizeOf(settings), batchTokens, shuffle, seed });
  const length = settings.steps ?? batches.stepsIn(settings.epochs ?? 1);
  const steps = [];
  for (let dealt = 0; steps.length < length && dealt < MOST_DEALT_EXAMPLES; ) {
    const batch = batches.batch(steps.length);
    steps.push(dealWaves(batch, examples, ranks, settings));
    dealt += batch.length;
  }
  const unseen = steps.length < length ? [[longestOf(examples)]] : [];
  const [first, later] = [steps.flatMap((waves) => waves[0] ?? []), steps.flatMap((waves) => waves.slice(1).flat())];
  const step = [first, later].filter((all) => all.length > 0).map((all) => largestOf([...all, ...unseen], examples));
  const largest = largestOf(step, examples);
  const evaluation = heldOut && { examples: heldOut, microbatch: largestEvaluated(heldOut, ranks, settings) };
  const targetsIn = ({ index }: BatchItem): number => examples.get(index).labels.filter((id) => id !== MASKED).length;
  const workload = {
    tokens: tokensIn(largest, examples),
    targets: addInOrder(largest.map(targetsIn)),
    accumulates: later.length > 0,
    microbatches: steps.flat().length / steps.length,
    stepTokens: tokensIn(steps.flat(3), examples) / steps.length / ranks,
    evaluatedTokens: evaluation ? tokensIn(evaluation.microbatch, evaluation.examples) : 0,
  };
  return { workload, examples, step, evaluation };
}
