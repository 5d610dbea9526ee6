// What the trainer keeps in a checkpoint beside the tensors. docs/checkpoints.md describes it.
import { z } from 'zod';
import { KEEP_WHOLE } from '../../distributed/sharding/keep-whole.js';
import { ShardlineError } from '../../native/index.js';

const count = z.int().nonnegative();
const anyNumber = z.custom<number>((value) => typeof value === 'number');
const hashes = z.record(z.string(), z.string()).readonly();

export const IDENTITY = z.object({
  /** The flags that decide the result, with their defaults filled in. */
  flags: z.record(z.string(), z.unknown()),
  data: z.object({
    examples: count,
    tokens: count,
    hash: z.string(),
    flags: z.record(z.string(), z.unknown()),
    /** What was done to rows that changes their tokens. The first release kept none. */
    treatments: z.array(z.object({ what: z.string(), where: z.string() })).optional(),
  }),
  model: z.object({ name: z.string(), config: z.string(), weights: z.string().nullable() }),
  adapter: z.string().nullable(),
  /** Absent from the runs of releases that had only supervised tuning. */
  objective: z
    .object({ name: z.string(), code: z.string().nullable(), models: hashes.optional(), calls: hashes.optional() })
    .optional(),
});

const GROUP = {
  boundaries: z.array(count).readonly().optional(),
  numbers: z.record(z.string(), anyNumber).readonly().optional(),
};
const PER_TOKEN = z.object({ name: z.string(), dtype: z.enum(['f32', 'i32']), length: count });

/** Their arrays are in the record's tensor `samples`. */
const SAMPLED = z.object({
  /** For each prompt. */
  examples: z.array(z.array(z.object({ length: count, ...GROUP, perToken: z.array(PER_TOKEN).optional() }))),
  leftOut: count,
  used: count,
});

/** The figures of a step's finished waves, summed over the ranks. */
const STEP_SO_FAR = z.object({
  lossSum: anyNumber,
  /** The objective's other named sums. */
  sums: z.record(z.string(), anyNumber).optional(),
  /** What the objective has put in place of the step's examples, if it samples. */
  sampled: SAMPLED.optional(),
  /** An earlier form of that: one for each prompt, with the run's position among them. */
  samples: z.array(z.object({ tokens: z.array(z.int()), labels: z.array(z.int()), ...GROUP })).optional(),
  expertLoad: z.array(z.array(count)),
  inputTokens: count,
  seconds: z.number(),
});

/** The kernel for each job that has several, as in `{ attention: 'wgmma' }`. */
const KERNELS = z.record(z.string(), z.string());

const STATE = z.object({
  identity: IDENTITY,
  /** As in run.json, with absolute paths. */
  options: z.record(z.string(), z.unknown()),
  modelFolder: z.string(),
  /** The instruction set or the model of GPU. */
  processor: z.string().optional(),
  kernels: KERNELS.optional(),
  /** What the run kept whole, and on how many ranks. */
  keptWhole: z.object({ mode: z.enum(KEEP_WHOLE), ranks: count }).optional(),
  /** The run's length. */
  steps: count,
  /** The steps that are finished. */
  step: count,
  /** The examples that all ranks have used, counted on through the epochs. */
  position: count,
  skippedInARow: count,
  /** Why the latest samples had nothing to learn from, if none before them had either. */
  withoutSignal: z.string().optional(),
  stepSoFar: STEP_SO_FAR,
});

export type Identity = z.output<typeof IDENTITY>;
export type Kernels = z.output<typeof KERNELS>;
export type StepSoFar = z.output<typeof STEP_SO_FAR>;
export type StoredSamples = z.output<typeof SAMPLED>;
export type CheckpointState = z.output<typeof STATE>;

export const isOfFirstRelease = (data: Identity['data']): boolean => data.treatments === undefined;

/** Undefined for a record that another trainer captured. */
export const trainerStateIn = (stored: unknown): CheckpointState | undefined => STATE.safeParse(stored).data;

export function checkpointState(folder: string, stored: unknown): CheckpointState {
  const state = trainerStateIn(stored);
  if (state) return state;
  throw new ShardlineError('input', `${folder} was not written by shardline train; open it with restore()`);
}
