// The objective that a job's options ask for.
import { exchangeJson } from '../../distributed/job/exchange-json.js';
import { withoutTimeout } from '../../distributed/job/world.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { shardDecoder } from '../../models/sharded/sharded-decoder.js';
import { option } from '../../native/index.js';
import { identityOfObjective, loadObjective, type ObjectiveIdentity } from '../../objectives/load.js';
import type { MeasuredData } from '../../objectives/measure.js';
import type { Objective } from '../../objectives/objective.js';
import { type ModelOnMesh, PreparedObjective } from '../../objectives/prepared.js';
import type { EvalSettings } from '../../options/options.js';
import { badOption } from '../../options/parse-options.js';
import type { RankTask } from '../../run/rank-task.js';
import { openOtherModel } from './other-models.js';

/** That of a run from before there were others. */
const SUPERVISED: ObjectiveIdentity = { name: 'sft', code: null };

export interface RunObjective {
  readonly objective: Objective;
  readonly identity: ObjectiveIdentity;
}

/** Collective. Each rank imports the objective itself, and a cluster's hosts may have different files. */
export async function openObjective({ settings, group }: RankTask<EvalSettings>): Promise<RunObjective> {
  const objective = await withoutTimeout(() => loadObjective(settings));
  const identity = identityOfObjective(objective, settings);
  const byRank = exchangeJson(group, 'the objective', JSON.stringify(identity));
  const odd = byRank.findIndex((one) => one !== byRank[0]);
  if (odd < 0) return { objective, identity };
  throw badOption(
    `rank ${odd} has another objective than rank 0; give all ranks the same ${option('objective')} and its file`,
  );
}

/** What a resume would change in the objective. It throws if no resume could bridge that. */
export function objectiveDifferences(before: ObjectiveIdentity = SUPERVISED, now: ObjectiveIdentity): string[] {
  if (before.name === now.name)
    return before.code === now.code ? [] : [`the code of the objective "${now.name}" differs`];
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
  { settings, report }: RankTask<EvalSettings & { readonly routerAuxLoss?: number; readonly out?: string }>,
): Promise<PreparedObjective> {
  const { mesh, decoder, dataSets } = setup;
  const prepared = new PreparedObjective(objective, setup, settings);
  try {
    await prepared.prepare({
      ...{ decoder, dataSets, cut: settings, out: settings.out },
      note: (message) => report({ type: 'note', message }),
      warn: (message) => report({ type: 'warning', message }),
      loadModel: (name) =>
        withoutTimeout(async () => {
          const other = await openOtherModel(name, settings, report);
          return Object.assign(shardDecoder(other, mesh, { device: settings.device }), { model: other });
        }),
      async afterWave(done, examples) {
        report({ type: 'evaluating', done, examples });
        await setup.betweenWaves();
      },
    });
    return prepared;
  } catch (error) {
    prepared[Symbol.dispose]();
    throw error;
  }
}
