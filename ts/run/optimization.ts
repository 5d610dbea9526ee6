import type { Group } from '../distributed/job/group.js';
import type { Decoder } from '../models/decoder.js';
import { option } from '../native/index.js';
import { TrainedRows } from '../nn/adapters/trained-rows.js';
import { Embedding } from '../nn/layers/embedding.js';
import { MixtureOfExperts } from '../nn/layers/experts.js';
import { Projection } from '../nn/layers/linear.js';
import type { Parameter } from '../nn/parameter.js';
import { trainsOnSamples } from '../objectives/settings.js';
import {
  type Algorithm,
  adagrad,
  adam,
  adamw,
  adamw8bit,
  adan,
  muon,
  Optimizer,
  rmsprop,
  type Schedule,
  schedules,
  sgd,
} from '../optim/index.js';
import { usesAdapter } from '../options/model-options.js';
import type { TrainSettings } from '../options/options.js';

/** bitsandbytes' `min_8bit_size`. */
const LEAST_IN_8_BITS = 4096;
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

function algorithmOf(name: TrainSettings['optimizer'], settings: TrainSettings, weightDecay: number): Algorithm {
  const { eps, betas, momentum } = settings;
  const [twoBetas, threeBetas] = [betas as [number, number] | undefined, betas as [number, number, number] | undefined];
  const makers: Record<typeof name, () => Algorithm> = {
    adamw: () => adamw({ weightDecay, eps, betas: twoBetas }),
    adamw8bit: () => adamw8bit({ weightDecay, eps, betas: twoBetas }),
    muon: () => muon({ weightDecay, momentum }),
    adam: () => adam({ weightDecay, eps, betas: twoBetas }),
    adan: () => adan({ weightDecay, eps, betas: threeBetas }),
    adagrad: () => adagrad({ weightDecay, eps }),
    rmsprop: () => rmsprop({ weightDecay, eps, momentum }),
    sgd: () => sgd({ weightDecay, momentum }),
  };
  return makers[name]();
}

/** With their defaults. Beside Muon, `eps` and `betas` are those of the parameters that take AdamW. */
export function optimizerFlags(settings: TrainSettings): Record<'eps' | 'betas' | 'momentum', unknown> {
  const optionsOf = (name: TrainSettings['optimizer']) => algorithmOf(name, settings, 0).options;
  const { eps, betas } = optionsOf(settings.optimizer === 'muon' ? 'adamw' : settings.optimizer);
  return { eps, betas, momentum: optionsOf(settings.optimizer).momentum };
}

/** The matrices of the blocks' linear layers, experts and adapters. Routers, and gates of one output, are left out. */
function hiddenMatrices({ layers }: Decoder): Set<Parameter> {
  const modules = layers.flatMap((block) => block.modules());
  const routers = new Set<unknown>(modules.flatMap((one) => (one instanceof MixtureOfExperts ? one.router : [])));
  return new Set(
    modules.flatMap((one) => {
      if (!(one instanceof Projection) || routers.has(one) || one.outputs === 1) return [];
      return one.lora ? [one.weight, one.lora.a, one.lora.b] : [one.weight];
    }),
  );
}

/** Which parameters the chosen optimizer suits. The others take AdamW. */
function suitedTo({ optimizer }: TrainSettings, decoder: Decoder): (parameter: Parameter) => boolean {
  if (optimizer === 'muon') {
    const matrices = hiddenMatrices(decoder);
    return (parameter) => matrices.has(parameter);
  }
  if (optimizer !== 'adamw8bit') return () => true;
  // As in transformers' Trainer: a rare token's moments go through many steps of mere decay, which rounding distorts.
  const tables = [...decoder.modules().filter((one) => one instanceof Embedding), ...decoder.input.sideTables];
  const ofTables = new Set(tables.flatMap((table) => table.parameters()));
  return (parameter) => parameter.size >= LEAST_IN_8_BITS && !ofTables.has(parameter);
}

/**
 * A row that starts at the mean must gain ten logits or more before its token is ever chosen, which at an adapter's
 * learning rate takes hundreds of steps. Adam moves a logit by about the learning rate times the width in a step.
 */
function newRowsLearningRate(peak: number, width: number): number {
  return Math.max(peak, Math.min(NEW_ROWS_FACTOR * peak, NEW_ROWS_LOGITS_PER_STEP / width));
}

/** Parameters of two or more dimensions decay, among them a stack of experts' biases. Vectors do not. */
export function makeOptimizer(decoder: Decoder, settings: TrainSettings, group: Group): Optimizer {
  const lr = peakLearningRate(settings);
  const trained = decoder.parameters().filter(({ trainable }) => trainable);
  // The rows that a given adapter brings have been trained already.
  const hasNewRows = settings.adapter === undefined || settings.addTokens !== undefined;
  const newRows: Parameter[] = trained.filter((parameter) => hasNewRows && parameter instanceof TrainedRows);
  const others = trained.filter((parameter) => !newRows.includes(parameter));
  const { weightDecay } = settings;
  const suits = suitedTo(settings, decoder);
  const groups = [
    { all: others.filter(({ shape }) => shape.length >= 2), weightDecay, lr },
    { all: others.filter(({ shape }) => shape.length < 2), weightDecay: 0, lr },
    { all: newRows, weightDecay, lr: newRowsLearningRate(lr, newRows[0]?.shape[1] ?? 1) },
  ].flatMap(({ all, weightDecay, lr }) =>
    [true, false].flatMap((isSuited) => {
      const parameters = all.filter((parameter) => suits(parameter) === isSuited);
      if (parameters.length === 0) return [];
      return { parameters, algorithm: algorithmOf(isSuited ? settings.optimizer : 'adamw', settings, weightDecay), lr };
    }),
  );
  return new Optimizer(groups, { group, clipNorm: settings.clipNorm || undefined });
}

/** Unlike other idle options it is not refused, since existing runs and configs may have it. */
export function scheduleWarning({ schedule, minLrRatio }: TrainSettings): string | undefined {
  if (schedule !== 'constant' || minLrRatio === 0) return undefined;
  return `${option('minLrRatio')} has no effect with ${option('schedule')} constant, which never lowers the rate`;
}

export function makeSchedule(settings: TrainSettings, steps: number): Schedule {
  const { schedule, minLrRatio: minRatio, warmupRatio = 0, decaySteps = Math.ceil(steps / 10) } = settings;
  const warmupSteps = settings.warmupSteps ?? Math.ceil(warmupRatio * steps);
  if (schedule === 'constant') return schedules.constant({ warmupSteps });
  if (schedule === 'wsd') return schedules.wsd({ steps, warmupSteps, decaySteps, minRatio });
  return schedules[schedule]({ steps, warmupSteps, minRatio });
}
