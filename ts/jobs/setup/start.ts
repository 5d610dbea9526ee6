// Where a run starts, by what its folder holds already.
import { join } from 'node:path';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { option } from '../../native/index.js';
import type { TrainSettings } from '../../options/options.js';
import type { Identity } from '../../run/checkpoints/checkpoint-state.js';
import { otherBestWarning, resultIn, type TrainResult } from '../../run/outcome.js';
import type { RankTask } from '../../run/rank-task.js';
import { differences, identityOf } from '../../run/resume/identity.js';
import { stepsIfFinished, unusedFlagWarnings, type WantedRun } from '../../run/resume/resume.js';
import type { RunFolder } from '../../run/run-folder.js';
import { checkResultFolder, resultName } from '../../run/trained-model.js';
import { checkOwnBest } from '../../trainer/validation.js';
import { checkSharedFolder } from './agreement.js';
import type { RunData } from './data/run-data.js';
import { objectiveDifferences, type RunObjective } from './objective.js';

export interface Start extends WantedRun {
  readonly identity: Identity;
  /** The newest first. A new run has none. */
  readonly checkpoints: readonly string[];
  /** If the folder holds this very run, finished. */
  readonly result?: TrainResult;
}

function finishedResult({ settings, folder, report }: WantedRun, steps: number): TrainResult {
  report({
    type: 'note',
    message: `the run in ${folder.path} is finished; raise ${option('steps')} or ${option('epochs')} to go on`,
  });
  return folder.onFirstRank('outcome', () => {
    const result = resultIn(settings, steps);
    for (const message of [...unusedFlagWarnings(settings), otherBestWarning(folder.path, result.bestEvaluation)])
      if (message) report({ type: 'warning', message });
    return result;
  });
}

/** Collective. Refuses, before any weights are read, a folder that the run could not use to its end. */
export async function findStart(
  folder: RunFolder,
  { decoder, data, chosen }: { decoder: PretrainedDecoder; data: RunData; chosen: RunObjective },
  { settings, group, report }: RankTask<TrainSettings>,
): Promise<Start> {
  if (settings.checkpoints || settings.resume) await checkSharedFolder(group, folder.path);
  const ofInputs = folder.onFirstRank('identity', () => identityOf(settings, decoder, data.all));
  const { batches } = data;
  const start: Start = {
    ...{ settings, folder, report },
    identity: { ...ofInputs, objective: chosen.identity },
    checkpoints: folder.onFirstRank('checkpoints', () => folder.checkpoints.list()),
    differencesFrom: (stored) => [
      ...objectiveDifferences(stored.objective, chosen.identity),
      ...differences(stored, ofInputs, settings, decoder),
    ],
    stepsFrom: ({ step, position } = { step: 0, position: 0 }) =>
      settings.steps ?? step - batches.locate(position).step + batches.stepsIn(settings.epochs ?? 1),
  };
  const finishedSteps = stepsIfFinished(start, start.checkpoints);
  if (finishedSteps !== undefined) return { ...start, result: finishedResult(start, finishedSteps) };
  folder.onFirstRank('result', () => {
    checkResultFolder(settings, join(folder.path, resultName(settings)));
    if (data.heldOut && settings.keepBest) checkOwnBest(settings);
  });
  return start;
}
