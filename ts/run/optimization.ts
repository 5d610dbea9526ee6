import type { Group } from '../distributed/job/group.js';
import { TrainedRows } from '../nn/adapters/trained-rows.js';
import type { Parameter } from '../nn/parameter.js';
import { trainsOnSamples } from '../objectives/settings.js';
import {
  type Algorithm,
  adagrad,
  adam,
  adamw,
  adan,
  Optimizer,
  rmsprop,
  type Schedule,
  schedules,
  sgd,
} from '../optim/index.js';
import { usesAdapter } from '../options/model-options.js';
import type { TrainSettings } from '../options/options.js';

const NEW_ROWS_FACTOR = 16;
const NEW_ROWS_LOGITS_PER_STEP = 2;

/** For all weights, and for an adapter. At supervised tuning's rates, preferences and rewards soon ruin a model. */
function usualRates(settings: TrainSettings): readonly [whole: number, adapter: number] {
  if (settings.objective === 'dpo' || trainsOnSamples(settings)) return [1e-6, 1e-5];
  return settings.objective === 'reward' ? [1e-5, 1e-4] : [5e-5, 2e-4];
}

export function peakLearningRate(settings: TrainSettings): number {
  return settings.lr ?? (settings.fromScratch ? 6e-4 : usualRates(settings)[usesAdapter(settings) ? 1 : 0]);
}

export function algorithmOf({ optimizer, eps, betas, momentum }: TrainSettings, weightDecay: number): Algorithm {
  const [twoBetas, threeBetas] = [betas as [number, number] | undefined, betas as [number, number, number] | undefined];
  const makers: Record<typeof optimizer, () => Algorithm> = {
    adamw: () => adamw({ weightDecay, eps, betas: twoBetas }),
    adam: () => adam({ weightDecay, eps, betas: twoBetas }),
    adan: () => adan({ weightDecay, eps, betas: threeBetas }),
    adagrad: () => adagrad({ weightDecay, eps }),
    rmsprop: () => rmsprop({ weightDecay, eps, momentum }),
    sgd: () => sgd({ weightDecay, momentum }),
  };
  return makers[optimizer]();
}

/**
 * A row that starts at the mean must gain ten logits or more before its token is ever chosen, which at an adapter's
 * learning rate takes hundreds of steps. Adam moves a logit by about the learning rate times the width in a step.
 */
function newRowsLearningRate(peak: number, width: number): number {
  return Math.max(peak, Math.min(NEW_ROWS_FACTOR * peak, NEW_ROWS_LOGITS_PER_STEP / width));
}

/** Parameters of two or more dimensions decay, among them a stack of experts' biases. Vectors do not. */
export function makeOptimizer(parameters: readonly Parameter[], settings: TrainSettings, group: Group): Optimizer {
  const lr = peakLearningRate(settings);
  const trained = parameters.filter(({ trainable }) => trainable);
  // The rows that a given adapter brings have been trained already.
  const hasNewRows = settings.adapter === undefined || settings.addTokens !== undefined;
  const newRows: Parameter[] = trained.filter((parameter) => hasNewRows && parameter instanceof TrainedRows);
  const others = trained.filter((parameter) => !newRows.includes(parameter));
  const decaying = algorithmOf(settings, settings.weightDecay);
  const groups = [
    { parameters: others.filter(({ shape }) => shape.length >= 2), algorithm: decaying, lr },
    { parameters: others.filter(({ shape }) => shape.length < 2), algorithm: algorithmOf(settings, 0), lr },
    { parameters: newRows, algorithm: decaying, lr: newRowsLearningRate(lr, newRows[0]?.shape[1] ?? 1) },
  ];
  const used = groups.filter((one) => one.parameters.length > 0);
  return new Optimizer(used, { group, clipNorm: settings.clipNorm || undefined });
}

export function makeSchedule(settings: TrainSettings, steps: number): Schedule {
  const { schedule, minLrRatio: minRatio, warmupRatio = 0, decaySteps = Math.ceil(steps / 10) } = settings;
  const warmupSteps = settings.warmupSteps ?? Math.ceil(warmupRatio * steps);
  if (schedule === 'constant') return schedules.constant({ warmupSteps });
  if (schedule === 'wsd') return schedules.wsd({ steps, warmupSteps, decaySteps, minRatio });
  return schedules[schedule]({ steps, warmupSteps, minRatio });
}
