// The objective that a job's options ask for.

import { createHash } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { exchangeJson } from '../../distributed/job/exchange-json.js';
import { withoutTimeout } from '../../distributed/job/world.js';
import type { Offload } from '../../distributed/sharding/offload.js';
import { hasAdapter } from '../../models/adapters/adapter.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { shardDecoder } from '../../models/sharded/sharded-decoder.js';
import { option } from '../../native/index.js';
import { identityOfObjective, loadObjective, type ObjectiveIdentity } from '../../objectives/load.js';
import { type MeasuredData, measureAll } from '../../objectives/measure.js';
import type { Objective } from '../../objectives/objective.js';
import { type ModelOnMesh, PreparedObjective } from '../../objectives/prepared.js';
import type { EvalSettings } from '../../options/options.js';
import { badOption } from '../../options/parse-options.js';
import { counted } from '../../reporters/figures.js';
import { isRewardModule } from '../../rollouts/rewards.js';
import type { RankTask } from '../../run/rank-task.js';
import { changedHashes } from '../../run/resume/identity.js';
import { isFile } from '../../support/files.js';
import { hashOfModel, offloadOfOthers, openBase, openOtherModel } from './other-models.js';

/** That of a run from before there were others. */
const SUPERVISED: ObjectiveIdentity = { name: 'sft', code: null };

export interface RunObjective {
  readonly objective: Objective;
  readonly identity: ObjectiveIdentity;
}

/** Hashes of what the objective's options name. The objective itself refuses a reward that does not exist. */
async function inputsOf({ settings, report }: RankTask<EvalSettings>): Promise<Partial<ObjectiveIdentity>> {
  const { teacher, reference, reward = [], tools } = settings;
  const [models, calls]: [Record<string, string>, Record<string, string>] = [{}, {}];
  for (const [name, model] of Object.entries({ teacher, reference }))
    if (model !== undefined) models[name] = await hashOfModel(model, settings, report);
  for (const [name, paths] of Object.entries({ reward, tools: tools === undefined ? [] : [tools] })) {
    const hash = createHash('sha256').update(String(paths.length));
    for (const path of paths) {
      if (isFile(path)) hash.update(readFileSync(path));
      else if (name === 'reward' && !isRewardModule(path)) hash.update(await hashOfModel(path, settings, report));
    }
    if (paths.length > 0) calls[name] = hash.digest('hex');
  }
  return Object.fromEntries(Object.entries({ models, calls }).filter(([, some]) => Object.keys(some).length > 0));
}

/** Collective. Each rank imports the objective itself, and a cluster's hosts may have different files. */
export async function openObjective(task: RankTask<EvalSettings>): Promise<RunObjective> {
  const { settings, group } = task;
  const objective = await withoutTimeout(() => loadObjective(settings));
  const identity = { ...identityOfObjective(objective, settings), ...(await withoutTimeout(() => inputsOf(task))) };
  const byRank = exchangeJson(group, 'the objective', JSON.stringify(identity));
  const odd = byRank.findIndex((one) => one !== byRank[0]);
  if (odd < 0) return { objective, identity };
  throw badOption(
    `rank ${odd} has another objective than rank 0; give all ranks the same ${option('objective')} and the same files`,
  );
}

/** What a resume would change in the objective. It throws if no resume could bridge that. */
export function objectiveDifferences(before: ObjectiveIdentity = SUPERVISED, now: ObjectiveIdentity): string[] {
  if (before.name === now.name)
    return [
      ...(before.code === now.code ? [] : [`the code of the objective "${now.name}" differs`]),
      ...changedHashes(before.models, now.models).map((name) => `the ${option(name)} is not the one that the run had`),
    ];
  const fix = `give ${option('objective')} as before, or export the checkpoint and start a new run from that`;
  const change = `the objective was "${before.name}", and is "${now.name}"`;
  throw badOption(`cannot resume: ${change}. It cannot change within a run; ${fix}`);
}

/** What a job has set up by the time that it prepares its objective. */
interface Setup extends ModelOnMesh {
  readonly decoder: PretrainedDecoder;
  readonly dataSets: readonly MeasuredData[];
  /** All ranks call it between the waves that are measured. It may throw on all of them, to stop. */
  betweenWaves(): Promise<void>;
}

/** Collective. The model must have the weights that the job started from. */
export async function prepareObjective(
  objective: Objective,
  setup: Setup,
  {
    settings,
    report,
  }: RankTask<
    EvalSettings & { readonly routerAuxLoss?: number; readonly out?: string; readonly offload?: readonly Offload[] }
  >,
): Promise<PreparedObjective> {
  const { mesh, decoder, dataSets, betweenWaves } = setup;
  const note = (message: string): void => report({ type: 'note', message });
  const sharded = (open: () => Promise<PretrainedDecoder>) =>
    withoutTimeout(async () => {
      const other = await open();
      return Object.assign(
        shardDecoder(other, mesh, { device: settings.device, offload: offloadOfOthers(settings.offload) }),
        { model: other },
      );
    });
  const afterWave = async (done: number, examples: number): Promise<void> => {
    report({ type: 'evaluating', done, examples });
    await betweenWaves();
  };
  const prepared = new PreparedObjective(objective, setup, settings);
  try {
    await prepared.prepare({
      ...{ decoder, out: settings.out, note },
      warn: (message) => report({ type: 'warning', message }),
      loadModel: (name) => sharded(() => openOtherModel(name, settings, report)),
      loadBase: async () => (hasAdapter(decoder) ? await sharded(() => openBase(decoder, settings)) : undefined),
      measureAll(compute, keepAs) {
        const begin = (count: number): void =>
          note(`measuring the ${keepAs ?? 'model'} on ${counted(count, 'example')}`);
        return measureAll({ dataSets, ranks: mesh.batches.size, cut: settings, begin, afterWave }, compute, keepAs);
      },
    });
    return prepared;
  } catch (error) {
    prepared[Symbol.dispose]();
    throw error;
  }
}
