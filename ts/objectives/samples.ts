// What an objective puts in place of its prompts. docs/objectives.md describes it.
import { type BatchItem, SEQUENCE_STRIDE } from '../data/batches.js';
import { boundariesOf, type Example, type Examples } from '../data/examples.js';
import type { SignalWatch } from '../distributed/job/signal-watch.js';
import { checkOptions } from '../native/index.js';
import { isRecord } from '../support/files.js';
import { scope } from '../tensor/index.js';
import { type Figure, type Sums, termsOf } from './sums.js';

/** What `sample` is given, alike on all ranks. */
export interface Prompts {
  /** A whole step's examples, or some of an evaluation's. */
  readonly examples: readonly Example[];
  /** A key for each one's random numbers. In training no other has it, and each evaluation has the same ones. */
  readonly ids: readonly number[];
  /** Where each starts, such as `chats.jsonl, line 7`. */
  readonly places: readonly (string | undefined)[];
  /** The step that they are for, from 1. It is 0 in an evaluation. */
  readonly step: number;
  /** False in an evaluation. */
  readonly isTraining: boolean;
  /** An example with more tokens than this makes a microbatch that is larger than the run allows for. */
  readonly microBatchTokens: number;
  /** Whether a balancing loss is added, so that a sample has a gradient even if the objective gives it none. */
  readonly balances: boolean;
  /** @internal Sampling ends early for a run that is asked to stop. */
  readonly signals?: Pick<SignalWatch, 'stop'>;
}

/** What `sample` may give in place of one example for each prompt, alike on all ranks. */
export interface Samples {
  /** For each prompt, the examples to run in its place: one, several or none. */
  readonly examples: readonly (readonly Example[])[];
  /** What the loss's count gains from samples that are not run, because their loss and gradient are 0. */
  readonly leftOut?: number;
  /** Figures that are known without running the examples. */
  readonly figures?: Readonly<Record<string, Figure>>;
  /** Plain objects, which a training step adds to samples.jsonl. */
  readonly lines?: readonly object[];
  /** Why there is nothing to learn from these samples. A run fails if all its steps say so. */
  readonly withoutSignal?: string;
}

function isExample(example: Example): boolean {
  const { tokens, labels } = example ?? {};
  if (!(tokens instanceof Int32Array && labels instanceof Int32Array && tokens.length === labels.length)) return false;
  const boundaries = boundariesOf(example);
  return boundaries[0] === 0 && boundaries.at(-1) === tokens.length;
}

/** What `sample` gave for that many prompts, unless it has neither of its forms. */
export function samplesIn(given: unknown, prompts: number): Samples | undefined {
  const samples = (Array.isArray(given) ? { examples: given.map((one) => [one]) } : given) as Samples;
  if (typeof samples !== 'object' || !samples) return undefined;
  checkOptions('samples', samples, ['examples', 'leftOut', 'figures', 'lines', 'withoutSignal']);
  const { examples, leftOut = 0, lines = [] } = samples;
  const hasExamples =
    Array.isArray(examples) &&
    examples.length === prompts &&
    examples.every((own) => Array.isArray(own) && own.every(isExample));
  const hasLines = Array.isArray(lines) && lines.every(isRecord);
  return hasExamples && hasLines && Number.isSafeInteger(leftOut) && leftOut >= 0 ? samples : undefined;
}

export function sumsOfSamples({ figures = {} }: Samples): Sums {
  return scope(() =>
    Object.fromEntries(Object.entries(termsOf(figures, 'cpu')).map(([key, term]) => [key, term.item()])),
  );
}

/** Samples as a data set, with an item for each. A sequence's key for dropout is the same in any of its prompt's examples. */
export function asDataSet(
  samples: Samples['examples'],
  prompts: readonly BatchItem[],
  from: Examples,
): { examples: Examples; items: BatchItem[] } {
  const all = prompts.flatMap((prompt, at) => {
    let sequences = 0;
    return (samples[at] ?? []).map((example) => {
      const id = prompt.id + sequences * SEQUENCE_STRIDE;
      sequences += boundariesOf(example).length - 1;
      return { example, id, prompt };
    });
  });
  const one = (index: number) => all[index] as (typeof all)[number];
  return {
    examples: {
      length: all.length,
      get: (index) => one(index).example,
      lengthOf: (index) => one(index).example.tokens.length,
      placeOf: (index) => from.placeOf?.(one(index).prompt.index),
    },
    items: all.map(({ id }, index) => ({ index, id })),
  };
}
