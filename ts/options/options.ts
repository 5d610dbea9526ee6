// From the options of `train` and `eval` to their settings, with the checks of those that depend on each other.
import type { z } from 'zod';
import { keepsGradients } from '../distributed/sharding/keep-whole.js';
import { option } from '../native/index.js';
import { trainsOnSamples } from '../objectives/settings.js';
import { EVAL_SCHEMA, TRAIN_SCHEMA } from './commands.js';
import { declarationsOf } from './declaration.js';
import { ADAPTER_OPTIONS, LORA_OPTIONS, usesAdapter } from './model-options.js';
import { badOption, parseOptions, withoutThoseOf } from './parse-options.js';
import { choosePlacement, type Placement } from './placement.js';
import type { EvalOptions, TrainOptions } from './published.js';
import { SAMPLING_OPTIONS } from './sampling-options.js';

export type TrainSettings = z.output<typeof TRAIN_SCHEMA> & Placement;
export type EvalSettings = z.output<typeof EVAL_SCHEMA> & Placement;

const DEFAULT_BATCH_SIZE = 8;

export const batchSizeOf = ({ batchSize, batchTokens }: TrainSettings): number | undefined =>
  batchSize ?? (batchTokens === undefined ? DEFAULT_BATCH_SIZE : undefined);

/** A run's options are also `EvalOptions`, so those that only training needs are passed over. */
export function evalSettings(options: EvalOptions): EvalSettings {
  const settings = parseOptions(EVAL_SCHEMA, withoutThoseOf(TRAIN_SCHEMA, EVAL_SCHEMA, options));
  // With a reward, an evaluation samples whatever the objective.
  checkDeclaredPairs(settings, settings.reward ? SAMPLING_OPTIONS : {});
  return { ...settings, ...choosePlacement(settings) };
}

function checkAdapters(settings: z.output<typeof TRAIN_SCHEMA>): void {
  if (usesAdapter(settings) && settings.fromScratch)
    throw badOption(`an adapter needs a trained base, so leave out either ${option('fromScratch')} or the adapter`);
  if (usesAdapter(settings)) return;
  const names = Object.keys({ ...ADAPTER_OPTIONS, ...LORA_OPTIONS }) as (keyof typeof settings)[];
  const idle = names.find((name) => (settings[name] ?? false) !== false && settings[name] !== 'none');
  const fix = `add ${option('loraRank')} N, or ${option('adapter')} DIR`;
  if (idle) throw badOption(`${option(idle)} is for training adapters; ${fix}`);
}

/** An option that would be ignored is a mistake. */
function checkDeclaredPairs(given: Record<string, unknown>, exempt: object = {}): void {
  const settings: Record<string, unknown> = { ...given, objective: given.objective ?? 'sft' };
  for (const [name, { insteadOf, onlyWith }] of declarationsOf(TRAIN_SCHEMA.shape)) {
    if ((settings[name] ?? false) === false || name in exempt) continue;
    if (insteadOf && settings[insteadOf] !== undefined)
      throw badOption(`give ${option(insteadOf)} or ${option(name)}, not both`);
    if (!onlyWith) continue;
    const [choice, takers] = onlyWith;
    const chosen = String(settings[choice]);
    if (!takers.includes(chosen))
      throw badOption(`${option(name)} has no effect with ${option(choice)} ${chosen}; it is for ${takers.join(', ')}`);
  }
}

/** Distillation samples only where it is told to. */
function checkSampling(settings: z.output<typeof TRAIN_SCHEMA>): void {
  if (settings.objective !== 'distill' || trainsOnSamples(settings)) return;
  // The temperature softens the divergence's two distributions too.
  const given = Object.entries(settings).filter(([name, value]) => name !== 'temperature' && value !== undefined);
  const idle = given.find(([name]) => name in SAMPLING_OPTIONS);
  if (idle) throw badOption(`${option(idle[0])} has no effect without ${option('onPolicy')}`);
}

export function trainSettings(
  options: TrainOptions,
  precisionOfRun: (out: string) => Placement['precision'] | undefined,
): TrainSettings {
  const settings = parseOptions(TRAIN_SCHEMA, options);
  checkAdapters(settings);
  checkDeclaredPairs(settings);
  checkSampling(settings);
  if (settings.evalEvery && !settings.evalData && !settings.evalSplit) {
    const fix = `add ${option('evalData')} FILE or ${option('evalSplit')} X`;
    throw badOption(`${option('evalEvery')} has nothing to evaluate on; ${fix}`);
  }
  if (settings.allowChanges && !settings.resume)
    throw badOption(`${option('allowChanges')} has no effect without ${option('resume')}`);
  if (settings.saveEvery && !settings.checkpoints)
    throw badOption(`give ${option('saveEvery')} or ${option('checkpoints', false)}, not both`);
  if (settings.reproducible && keepsGradients(settings.keepWhole)) {
    const problem = `${option('reproducible')} cannot go with ${option('keepWhole')} ${settings.keepWhole}`;
    throw badOption(`${problem}, as each rank adds up its own microbatches first; give ${option('keepWhole')} weights`);
  }
  const betas = settings.optimizer === 'adan' ? 3 : 2;
  if (settings.betas && settings.betas.length !== betas)
    throw badOption(`${option('betas')} takes ${betas} numbers for ${settings.optimizer}`);
  const precision = settings.precision ?? (settings.resume ? precisionOfRun(settings.out) : undefined);
  return { ...settings, ...choosePlacement({ ...settings, precision }) };
}
