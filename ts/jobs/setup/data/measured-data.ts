// The examples that a run's objective may measure, and where the values are kept.
import type { MeasuredData } from '../../../objectives/measure.js';
import type { Identity } from '../../../run/checkpoints/checkpoint-state.js';
import { keptIn } from '../../../run/resume/measured.js';
import { checkResumable } from '../../../run/resume/resume.js';
import type { Start } from '../start.js';
import type { RunData } from './run-data.js';
import type { RunRows } from './token-rows.js';

/** Collective. It refuses a resume that would be refused later, before the time for measuring is spent. */
export function measuredData({ training, heldOut, batches }: RunData, start: Start, rows: RunRows): MeasuredData[] {
  const { settings, folder, identity } = start;
  // Any checkpoint may turn out to be the one that is whole.
  const ends = checkResumable(start.checkpoints, start).map(
    (state) => batches.locate(state.position).step + start.stepsFrom(state) - state.step,
  );
  const end = ends.length > 0 ? Math.max(...ends) : start.stepsFrom();
  const keptFor = (data: unknown): MeasuredData['kept'] =>
    settings.checkpoints
      ? (name) => keptIn(folder, name, [startingModel(identity, rows), data], settings.resume)
      : undefined;
  const trained: MeasuredData = {
    examples: training,
    *batches() {
      for (let step = 0; step < end; step++) yield batches.batch(step);
    },
    kept: keptFor([identity.data.hash, settings.evalSplit && [settings.evalSplit, settings.seed]]),
  };
  return heldOut ? [trained, { examples: heldOut.examples, kept: keptFor(heldOut.fingerprint(identity)) }] : [trained];
}

/** All that decides what the starting model and the objective's other models compute. No path is part of it. */
function startingModel({ model, adapter, flags, objective }: Identity, { size, embedding, head }: RunRows): unknown {
  const weights = model.weights ?? flags.seed;
  const { name, code, models } = objective ?? {};
  // Modules that are trained in full are not quantized.
  const storage = [flags.precision, flags.quantize, flags.trainModules];
  return [model.config, weights, adapter, storage, size, embedding, head, name, code, models];
}
