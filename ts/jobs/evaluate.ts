import { setImmediate } from 'node:timers/promises';
import { exchangeJson } from '../distributed/job/exchange-json.js';
import { Interrupted, type SignalWatch, statusOf } from '../distributed/job/signal-watch.js';
import { withoutTimeout } from '../distributed/job/world.js';
import { shardDecoder } from '../models/sharded/sharded-decoder.js';
import { ShardlineError } from '../native/index.js';
import type { EvalSettings } from '../options/options.js';
import type { EvalResult } from '../reporters/events.js';
import type { RankTask } from '../run/rank-task.js';
import { scoreExamples } from '../trainer/score.js';
import { readOnAllRanks } from './setup/data/run-data.js';
import { chooseKernels } from './setup/kernels.js';
import { describeLayout, makeMesh } from './setup/mesh.js';
import { openModel } from './setup/model.js';
import { openObjective, prepareObjective } from './setup/objective.js';

/** One rank's part of `shardline eval`. */
export async function evaluateOnRank(task: RankTask<EvalSettings>, signals: SignalWatch): Promise<EvalResult> {
  const { settings, group, report } = task;
  const mesh = makeMesh(settings, group);
  const { objective } = await openObjective(task);
  using decoder = await withoutTimeout(() => openModel(task, objective.head, false));
  using examples = await readOnAllRanks(decoder, task);
  report({ type: 'note', message: `evaluating on ${describeLayout(mesh, settings)}` });
  chooseKernels(task);
  const model = await withoutTimeout(() => shardDecoder(decoder, mesh, { device: settings.device }));
  const betweenWaves = async (): Promise<void> => {
    await setImmediate();
    const votes = exchangeJson(group, 'whether to stop', signals.abort?.aborted ?? false);
    if (votes.includes(true)) throw new Interrupted(statusOf('SIGTERM'));
  };
  const setup = { model, mesh, decoder, dataSets: [{ examples }], betweenWaves };
  using prepared = await prepareObjective(objective, setup, task);
  prepared.signals = signals;
  return await scoreExamples(prepared, examples, task, {
    betweenWaves,
    onFault(fault) {
      throw new ShardlineError('state', `the ${fault}. The model has probably diverged; use an earlier checkpoint`);
    },
  });
}
