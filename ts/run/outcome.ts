// What a run's folder says of its outcome.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import type { TrainSettings } from '../options/options.js';
import type { EvalMetrics, StepMetrics } from '../reporters/events.js';
import { readLog } from '../reporters/metrics-file.js';
import { BEST_FOLDER, stampedAmong } from './best-folder.js';
import { RUN_FILE } from './checkpoints/checkpoint-folder.js';
import { readIfValid } from './read-if-valid.js';
import { resultName } from './trained-model.js';

export const METRICS_FILE = 'metrics.jsonl';
export const EVAL_FILE = 'eval.jsonl';
/** Room for a line of metrics.jsonl, which as a whole may be gigabytes. */
const TAIL_BYTES = 1 << 20;

const OWN_RUN = z.object({ options: z.record(z.string(), z.unknown()), ranks: z.array(z.object({ pid: z.int() })) });

/** Those of the latest start, if the folder has a run.json that a run wrote. */
export const optionsOfRun = (out: string): Record<string, unknown> | undefined =>
  readIfValid(join(out, RUN_FILE), OWN_RUN)?.options;

/** What a finished run gives. */
export interface TrainResult {
  /** The trained model or adapter. */
  readonly folder: string;
  /** The run's length. */
  readonly steps: number;
  /** The last line of metrics.jsonl. */
  readonly lastStep?: StepMetrics;
  /** The last line of eval.jsonl, if the run evaluated. */
  readonly lastEvaluation?: EvalMetrics;
  /** The best evaluation, which by default is that with the lowest loss. */
  readonly bestEvaluation?: EvalMetrics;
  /** The model or adapter of that evaluation, if best/ holds it. */
  readonly bestFolder?: string;
}

export const evaluationsIn = (out: string): EvalMetrics[] => readLog(join(out, EVAL_FILE));

/** A warning, if there is a best/ that is not known to hold the model of `best`. */
export function otherBestWarning(out: string, best: EvalMetrics | undefined): string | undefined {
  const path = join(out, BEST_FOLDER);
  if (!existsSync(path) || (best && stampedAmong(out, [best]))) return undefined;
  const cause = best
    ? `is not stamped as the best model, that of step ${best.step}`
    : 'is of no evaluation of this run';
  return `${path} ${cause}; do not take it for this run's best until an evaluation replaces it`;
}

export function resultIn(settings: TrainSettings, steps: number): TrainResult {
  const { out, keepBest } = settings;
  const evaluations = evaluationsIn(out);
  const bestEvaluation = evaluations.findLast(({ best }) => best);
  const bestFolder = join(out, BEST_FOLDER);
  return {
    folder: join(out, resultName(settings)),
    steps,
    lastStep: readLog<StepMetrics>(join(out, METRICS_FILE), TAIL_BYTES).at(-1),
    lastEvaluation: evaluations.at(-1),
    bestEvaluation,
    bestFolder: bestEvaluation && keepBest && stampedAmong(out, [bestEvaluation]) ? bestFolder : undefined,
  };
}
