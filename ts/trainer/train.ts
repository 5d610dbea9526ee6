import { setImmediate } from 'node:timers/promises';
import { Batches } from '../data/index.js';
import { saveDecoder } from '../models/save.js';
import { ShardlineError } from '../native/index.js';
import { shardDecoder } from '../parallel/sharded-decoder.js';
import type { Reporter, StepMetrics } from './events.js';
import type { TrainSettings } from './options.js';
import { RunFolder } from './run-folder.js';
import { counted, describeLayout, makeMesh, openModel, type RankTask, readExamples } from './session.js';
import { StepRunner } from './step-runner.js';
import { dealWaves } from './waves.js';

const DEFAULT_BATCH_SIZE = 8;
const MAX_SKIPPED_IN_A_ROW = 5;

/** Warns of a step that updated nothing, and returns how many steps in a row have had no finite gradient. */
function watchStep({ step, tokens, skipped }: StepMetrics, skippedBefore: number, report: Reporter): number {
  if (tokens === 0) report({ type: 'warning', message: `step ${step} has no targets, so it updates nothing` });
  if (!skipped) return tokens === 0 ? skippedBefore : 0;
  report({ type: 'warning', message: `step ${step} was skipped, because its gradient is not finite` });
  if (skippedBefore + 1 < MAX_SKIPPED_IN_A_ROW) return skippedBefore + 1;
  const fix = 'lower --lr or add --warmup-steps, and check that the starting weights are finite';
  throw new ShardlineError('state', `the gradient was not finite in ${MAX_SKIPPED_IN_A_ROW} steps in a row; ${fix}`);
}

/** One rank's part of `shardline train`. */
export async function trainOnRank(task: RankTask<TrainSettings>): Promise<void> {
  const { settings, group, report } = task;
  const { seed, shuffle, batchTokens, recompute, microBatchTokens } = settings;
  const mesh = makeMesh(settings, group);
  using decoder = await openModel(task);
  const examples = await readExamples(settings, decoder, report);
  const batchSize = settings.batchSize ?? (batchTokens === undefined ? DEFAULT_BATCH_SIZE : undefined);
  const batches = new Batches(examples, { batchSize, batchTokens, shuffle, seed });
  const steps = settings.steps ?? batches.stepsIn(settings.epochs ?? 1);

  const model = shardDecoder(decoder, mesh, { seed, recompute });
  using runner = new StepRunner(model, mesh, examples, settings, steps);
  const folder = new RunFolder(settings.out, group);
  folder.start(settings, model.parameters());
  const trained = model.parameters().reduce((total, { trainable, size }) => total + (trainable ? size : 0), 0);
  report({
    type: 'note',
    message: `training ${counted(trained, 'parameter')} for ${counted(steps, 'step')} on ${describeLayout(mesh)}`,
  });

  let skipped = 0;
  for (let step = 0; step < steps; step++) {
    for (const wave of dealWaves(batches.batch(step), examples, mesh.data.size, microBatchTokens)) {
      runner.runWave(wave);
      await setImmediate();
    }
    const metrics = runner.finishStep();
    folder.appendMetrics(metrics);
    report({ type: 'step', metrics, steps });
    skipped = watchStep(metrics, skipped, report);
  }
  saveDecoder(decoder, folder.model, { group, dtype: settings.exportDtype ?? settings.precision });
  report({ type: 'note', message: `saved the model to ${folder.model}` });
}
