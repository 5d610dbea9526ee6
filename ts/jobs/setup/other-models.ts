// The models that an objective runs beside the job's own: a teacher, a reference or a reward model.
import type { Offload } from '../../distributed/sharding/offload.js';
import { targetsOf } from '../../models/adapters/names.js';
import { loadDecoder } from '../../models/load.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { resolveModel } from '../../models/resolve.js';
import { addRows } from '../../models/vocabulary/add-tokens.js';
import { Nf4Weight } from '../../nn/adapters/quantized.js';
import type { EvalSettings } from '../../options/options.js';
import { fetching, type Reporter } from '../../reporters/events.js';
import { adapterIdentity, modelIdentity } from '../../run/resume/identity.js';
import { withBase } from './adapter-as-model.js';
import { applyAdapterSettings, keepPacked } from './adapters.js';

type Precision = Pick<EvalSettings, 'precision'>;

/** Such a model has no optimizer and no backward pass. */
export const offloadOfOthers = (offload: readonly Offload[] = []): Offload[] =>
  offload.filter((part) => part === 'weights');

const partsOf = (name: string) => withBase<Pick<EvalSettings, 'model' | 'revision' | 'adapter'>>({ model: name });

/** Frozen, without dropout, and as yet without weights. `name` may be an adapter's folder. A plan needs no `weights`. */
export async function openOtherModel(
  name: string,
  { precision }: Precision,
  report: Reporter,
  weights = true,
): Promise<PretrainedDecoder> {
  const { model, revision, adapter } = partsOf(name);
  const folder = await resolveModel(model, { ...fetching(report), revision, weights });
  const decoder = await loadDecoder(folder, { dtype: precision, fromScratch: !weights });
  applyAdapterSettings(decoder, { adapter });
  keepPacked(decoder, { adapter });
  return decoder.freeze().train(false);
}

/** Likewise what an adapter's decoder is without the adapter, with room for its tokens and quantized as it is. */
export async function openBase(adapted: PretrainedDecoder, { precision }: Precision): Promise<PretrainedDecoder> {
  const base = await loadDecoder(adapted.folder, { dtype: precision });
  if (adapted.config.vocabularySize > base.config.vocabularySize) addRows(base, adapted.config.vocabularySize);
  const packed = new Set(
    targetsOf(adapted).flatMap(({ key, layer }) => (layer.weight instanceof Nf4Weight ? key : [])),
  );
  for (const { key, layer } of targetsOf(base.freeze())) if (packed.has(key)) layer.quantize();
  return base.train(false);
}

/** A hash of a model's content, wherever it lies. */
export async function hashOfModel(name: string, settings: Precision, report: Reporter): Promise<string> {
  using decoder = await openOtherModel(name, settings, report);
  const { config, weights } = modelIdentity(decoder, name, true);
  return [config, weights, adapterIdentity(partsOf(name).adapter)].join(' ');
}
