import { join, resolve } from 'node:path';
import { dealWaves } from '../data/waves.js';
import { exchangeJson } from '../distributed/job/exchange-json.js';
import { signalsHeard } from '../distributed/job/process-signals.js';
import { Interrupted } from '../distributed/job/signal-watch.js';
import { withoutTimeout } from '../distributed/job/world.js';
import { describeWhole } from '../distributed/sharding/keep-whole.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import { messageOf, option, ShardlineError } from '../native/index.js';
import { batchSizeOf, type TrainSettings } from '../options/options.js';
import { counted } from '../reporters/figures.js';
import { templateSourceOf, withTaughtTemplate } from '../run/chat-settings.js';
import { Checkpointer, type Controls } from '../run/checkpoints/checkpointer.js';
import { scheduleWarning } from '../run/optimization.js';
import { resultIn, type TrainResult } from '../run/outcome.js';
import type { RankTask } from '../run/rank-task.js';
import { resumeFrom } from '../run/resume/resume.js';
import { RunFolder } from '../run/run-folder.js';
import { tracked } from '../run/tracking.js';
import { portableName, resultName, saveResult } from '../run/trained-model.js';
import { processorOf } from '../tensor/device.js';
import { TrainingLoop } from '../trainer/loop.js';
import { StepRunner } from '../trainer/step-runner.js';
import { forgetEvaluations, Validation } from '../trainer/validation.js';
import { keepWholeChoice } from './plan/choice.js';
import { planWarning } from './plan/warning.js';
import { measuredData } from './setup/data/measured-data.js';
import { openData, type RunData } from './setup/data/run-data.js';
import { resumeRows, settleRows } from './setup/data/token-rows.js';
import { bf16Hint, chooseKernels } from './setup/kernels.js';
import { describeLayout, makeMesh } from './setup/mesh.js';
import { openModel, shardModel } from './setup/model.js';
import { openObjective, prepareObjective } from './setup/objective.js';
import { findStart } from './setup/start.js';

/** With paths that hold from any working directory, and the chat template's text, for `export`. */
function portable(settings: TrainSettings, modelFolder: string): TrainSettings & { templateSource?: string } {
  const { model, adapter } = settings;
  const templateSource = templateSourceOf(settings, modelFolder);
  return { ...settings, model: portableName(model), adapter: adapter && resolve(adapter), templateSource };
}

function idleRanksHint(settings: TrainSettings, { batches, training }: RunData, ranks: number): string | undefined {
  const batchSize = batchSizeOf(settings) ?? ranks;
  if (batchSize < ranks)
    return `${option('batchSize')} ${batchSize} leaves some of the ${ranks * settings.contextParallel} ranks without data`;
  if (!settings.reproducible) return undefined;
  const microbatches = dealWaves(batches.batch(0), training, ranks, settings).flat();
  const filled = microbatches.filter((items) => items.length > 0).length;
  if (filled > 0.75 * microbatches.length) return undefined;
  const cause = `the first step has ${counted(filled, 'microbatch', 'microbatches')} for ${ranks} ranks`;
  return `with ${option('reproducible')}, ${cause}; in a new run, a lower ${option('microBatchTokens')} keeps more of them busy`;
}

function announce(
  { runner, facts }: TrainingLoop,
  data: RunData,
  { settings, report }: RankTask<TrainSettings>,
  isResumed: boolean,
): void {
  const trained = runner.model.parameters().reduce((total, { trainable, size }) => total + (trainable ? size : 0), 0);
  const length = `${counted(trained, 'parameter')} for ${counted(facts.steps, 'step')}`;
  const { keepsWhole } = runner.model;
  const whole = keepsWhole === 'none' ? '' : `, keeping ${describeWhole(keepsWhole)} whole`;
  report({ type: 'note', message: `training ${length} on ${describeLayout(runner.mesh, settings)}${whole}` });
  const all = runner.model.parameters().reduce((total, { size }) => total + size, 0);
  for (const hint of [idleRanksHint(settings, data, runner.mesh.batches.size), !isResumed && bf16Hint(settings, all)])
    if (hint) report({ type: 'note', message: `hint: ${hint}` });
  const warning = scheduleWarning(settings);
  if (warning) report({ type: 'warning', message: warning });
}

/** Collective. Before the first step there is nothing to save. */
async function stopIfAsked({ group, report }: RankTask<TrainSettings>, controls: Controls): Promise<void> {
  controls.signals.holdStops();
  await controls.handled();
  await signalsHeard();
  const status = exchangeJson(group, 'whether to stop', controls.signals.stop ?? 0).find(Boolean);
  if (status === undefined) return;
  report({ type: 'note', message: `stopped; start it again with ${option('resume')} to go on` });
  throw new Interrupted(status);
}

/** Saves the last checkpoint and the model, and marks the run as finished. */
async function finish(
  loop: TrainingLoop,
  decoder: PretrainedDecoder,
  { settings, group, report }: RankTask<TrainSettings>,
): Promise<TrainResult> {
  const { checkpointer, validation } = loop;
  const { folder } = checkpointer;
  // A disk that has no room for the last checkpoint may still have room for the model.
  const [lastSave] = await Promise.allSettled([checkpointer.saveNow(loop.moment())]);
  if (lastSave.status === 'rejected' && (lastSave.reason as ShardlineError).code !== 'io') throw lastSave.reason;
  await checkpointer.persist(() => {
    const path = join(settings.out, resultName(settings));
    report({ type: 'note', message: `saved the ${saveResult(decoder, settings, path, { group, report })} to ${path}` });
  });
  if (lastSave.status === 'rejected') {
    const problem = `the ${resultName(settings)} is saved, but the last checkpoint is not: ${messageOf(lastSave.reason)}`;
    throw new ShardlineError('io', problem);
  }
  // A run that was killed after its last commit has not pruned yet.
  checkpointer.prune();
  validation.prune();
  await checkpointer.persist(() => folder.finish(loop.position));
  return folder.onFirstRank('outcome', () => resultIn(settings, loop.facts.steps));
}

/** One rank's part of `shardline train`. */
export async function trainOnRank(task: RankTask<TrainSettings>, controls: Controls): Promise<TrainResult> {
  // Options.
  const { settings, group, report, modelFolder } = task;
  const mesh = makeMesh(settings, group);
  const misfit = group.rank === 0 && (await withoutTimeout(() => planWarning(settings, modelFolder, group.size)));
  if (misfit) report({ type: 'warning', message: misfit });
  // The ranks meet here, so that no other's failure can end the job before that warning.
  const chosen = await openObjective(task);

  // The model, as yet without weights.
  using decoder = await withoutTimeout(() => openModel(task, chosen.objective.head));
  const resumedRows = resumeRows(decoder, task);

  // The data. With it the run is known, and the folder can say how much of it is done.
  using data = await openData(decoder, task);
  using folder = await RunFolder.claim(task, controls.signals);
  const start = await findStart(folder, { decoder, data, chosen }, task);
  const { result } = start;
  if (result)
    return await tracked(task, { identity: start.identity, resumes: true, wasFinished: true }, async () => result);
  const tokenRows = settleRows(decoder, data.training, resumedRows, task);
  const saving = { ...task, settings: withTaughtTemplate(settings, decoder, data.all) };
  const kernels = chooseKernels(task);
  const keepWhole = await keepWholeChoice(decoder, task);

  // The objective, which meets the starting weights before a checkpoint replaces them.
  const { objective } = chosen;
  const resumes = start.checkpoints.length > 0;
  const dataSets = objective.prepare ? measuredData(data, start, tokenRows) : [];
  const model = await shardModel(decoder, mesh, settings, resumes && !objective.prepare);
  model.keepsWhole = keepWhole();
  const betweenWaves = (): Promise<void> => stopIfAsked(task, controls);
  using prepared = await prepareObjective(objective, { model, mesh, decoder, dataSets, betweenWaves }, task);

  // The loop.
  const resumed = resumes
    ? await resumeFrom(start.checkpoints, model, { ...start, kernels: kernels(), keepWhole })
    : undefined;
  const [{ identity }, steps] = [start, start.stepsFrom(resumed?.state)];
  using runner = new StepRunner(prepared, data.training, settings, steps, resumed);
  controls.signals.holdStops();
  if (!resumed) forgetEvaluations(folder);
  folder.start(
    settings,
    model.parameters(),
    { identity, steps, objective, kernels, keptWhole: model.keepsWhole },
    runner.step,
  );
  using checkpointer = new Checkpointer(folder, settings, controls, report, resumed?.path);
  const options = { ...portable(saving.settings, modelFolder), tokenRows, endTokens: decoder.eosTokens };
  const facts = {
    identity,
    options,
    modelFolder: resolve(modelFolder),
    steps,
    processor: processorOf(settings.device),
    get kernels() {
      return kernels();
    },
    keptWhole: { mode: model.keepsWhole, ranks: group.size },
  };
  const validation = new Validation(saving, decoder, data.heldOut, checkpointer, identity);
  const loop = new TrainingLoop(runner, data.batches, checkpointer, validation, facts, resumed?.state);
  announce(loop, data, task, resumed !== undefined);
  if (resumed) report({ type: 'note', message: `resuming from ${resumed.path}` });
  return await tracked(task, { identity, resumes }, async () => {
    await loop.run();
    return await finish(loop, decoder, saving);
  });
}
