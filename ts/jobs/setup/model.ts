// The model that a job's options ask for.

import { join } from 'node:path';
import { z } from 'zod';
import { withoutTimeout } from '../../distributed/job/world.js';
import type { Mesh } from '../../distributed/mesh.js';
import { loadDecoder } from '../../models/load.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { checkPredictsTokens, scoreHeadOf } from '../../models/score-head.js';
import { type ShardedDecoder, shardDecoder } from '../../models/sharded/sharded-decoder.js';
import { option } from '../../native/index.js';
import { constant } from '../../nn/initializers.js';
import type { AdapterSettings } from '../../options/model-options.js';
import type { EvalSettings, TrainSettings } from '../../options/options.js';
import { badOption } from '../../options/parse-options.js';
import { CHECKPOINTS_FOLDER, CheckpointFolder, RUN_FILE } from '../../run/checkpoints/checkpoint-folder.js';
import { IDENTITY } from '../../run/checkpoints/checkpoint-state.js';
import type { RankTask } from '../../run/rank-task.js';
import { readIfValid } from '../../run/read-if-valid.js';
import { applyAdapterSettings, keepPacked } from './adapters.js';

type Opened = EvalSettings & Partial<Pick<TrainSettings, 'fromScratch' | 'resume' | 'out'>>;

/** A run goes on with the base that it has had, whatever the folder of its first adapter says by now. */
function quantizationOf({ quantize, adapter, resume, out }: Opened): AdapterSettings['quantize'] {
  if (quantize || !adapter || !resume || !out) return quantize;
  if (new CheckpointFolder(join(out, CHECKPOINTS_FOLDER)).list().length === 0) return undefined;
  const run = readIfValid(join(out, RUN_FILE), z.object({ identity: IDENTITY }));
  return run && (run.identity.flags.quantize ? 'nf4' : 'none');
}

/** Reads no weights yet. `head` is the objective's. A new one is of use only to a job that trains it. */
export async function openModel(
  { settings, modelFolder }: Pick<RankTask<Opened>, 'settings' | 'modelFolder'>,
  head?: 'score',
  trains = true,
): Promise<PretrainedDecoder> {
  const { precision, fromScratch, expertParallel } = settings;
  const decoder = await loadDecoder(modelFolder, { fromScratch, dtype: precision });
  if (expertParallel > 1 && decoder.expertLayers.length === 0) {
    throw badOption(`${option('expertParallel')} is ${expertParallel}, but this model has no experts; leave it out`);
  }
  applyAdapterSettings(decoder, { ...settings, quantize: quantizationOf(settings) }, trains ? head : undefined);
  if (!trains) keepPacked(decoder, settings);
  const asObjective = `${option('objective')} reward`;
  if (head) scoreHeadOf(decoder, `train one with ${asObjective}, and give its result`);
  else {
    const fix = `train or evaluate it with ${asObjective}, or give it as ${option('reward')} beside a causal model`;
    checkPredictsTokens(decoder, settings.adapter ?? settings.model, fix);
  }
  return decoder;
}

/** Reads this rank's shards. Where a checkpoint is about to replace the trained weights, their files need not be read. */
export function shardModel(
  decoder: PretrainedDecoder,
  mesh: Mesh,
  { seed, recompute, device, offload }: Pick<TrainSettings, 'seed' | 'recompute' | 'device' | 'offload'>,
  skipsTrained: boolean,
): Promise<ShardedDecoder> {
  const skipped = skipsTrained ? decoder.parameters().filter(({ trainable }) => trainable) : [];
  for (const parameter of skipped) parameter.reset({ initializer: constant(0) });
  return withoutTimeout(() => shardDecoder(decoder, mesh, { seed, recompute, device, offload }));
}
