// The options that a resume takes from its run, where they are not given again.
import { join } from 'node:path';
import { TRAIN_SCHEMA } from '../../options/commands.js';
import { declarationsOf } from '../../options/declaration.js';
import type { TrainSettings } from '../../options/options.js';
import type { Placement } from '../../options/placement.js';
import type { TrainOptions } from '../../options/published.js';
import { StoredRecord } from '../../records/format/stored-record.js';
import { CHECKPOINTS_FOLDER, CheckpointFolder } from '../checkpoints/checkpoint-folder.js';
import { type CheckpointState, checkpointState } from '../checkpoints/checkpoint-state.js';
import { optionsOfRun } from '../outcome.js';

/** The resume reports any damage. */
export function stateIfReadable(path: string): CheckpointState | undefined {
  try {
    using record = new StoredRecord(path);
    return checkpointState(path, record.state);
  } catch {
    return undefined;
  }
}

/** Those of the newest checkpoint that can be read. */
export function optionsOfCheckpoint(out: string): Record<string, unknown> | undefined {
  for (const path of new CheckpointFolder(join(out, CHECKPOINTS_FOLDER)).list()) {
    const state = stateIfReadable(path);
    if (state) return state.options;
  }
  return undefined;
}

/** A run keeps its precision when it moves to a device with another default. */
export function precisionOfRun(out: string): Placement['precision'] | undefined {
  const options = optionsOfCheckpoint(out);
  return options && (options.precision === 'bf16' ? 'bf16' : 'f32');
}

/** Those of the run's latest start. */
export const storedOptions = (out: string): Record<string, unknown> | undefined =>
  optionsOfRun(out) ?? optionsOfCheckpoint(out);

/** The remembered options of the run's latest start that `given` leaves out. */
export function rememberedOptions(given: TrainOptions): Partial<TrainSettings> {
  const stored = storedOptions(given.out) ?? {};
  const kept = declarationsOf(TRAIN_SCHEMA.shape).flatMap(([name, { type, remembered }]) => {
    if (!remembered || given[name as keyof TrainOptions] !== undefined) return [];
    const { success, data } = type.safeParse(stored[name]);
    return success ? [[name, data]] : [];
  });
  return Object.fromEntries(kept);
}
