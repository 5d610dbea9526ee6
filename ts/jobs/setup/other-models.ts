// The models that an objective runs beside the job's own: a teacher, a reference or a reward model.
import { loadDecoder } from '../../models/load.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { resolveModel } from '../../models/resolve.js';
import type { EvalSettings } from '../../options/options.js';
import { fetching, type Reporter } from '../../reporters/events.js';
import { withBase } from './adapter-as-model.js';
import { applyAdapterSettings } from './adapters.js';

/** Frozen, without dropout, and as yet without weights. `name` may be an adapter's folder. */
export async function openOtherModel(
  name: string,
  { precision }: Pick<EvalSettings, 'precision'>,
  report: Reporter,
): Promise<PretrainedDecoder> {
  const { model, revision, adapter } = withBase<Pick<EvalSettings, 'model' | 'revision' | 'adapter'>>({ model: name });
  const folder = await resolveModel(model, { ...fetching(report), revision, weights: true });
  const decoder = await loadDecoder(folder, { dtype: precision });
  applyAdapterSettings(decoder, { adapter });
  return decoder.freeze().train(false);
}
