// A model's config.json: what it says, and what an export makes of it.
import { join } from 'node:path';
import { z } from 'zod';
import { ShardlineError } from '../native/index.js';
import { isFile, isFolder, readJsonObject, readText } from '../support/files.js';
import { sectionOf, withFields } from '../support/json-fields.js';
import { integer, parseConfig } from './config-file.js';
import { classifierOf, describesRewardModel, isRegistered, readConfig } from './families/registry.js';
import type { ModelSource, PretrainedDecoder } from './pretrained.js';
import { ScoreHead } from './score-head.js';
import { turnEnds, usableTokenizer } from './text-files.js';
import { readQuantization } from './weights/quantized/config.js';

const CONFIG_FILE = 'config.json';

const END_FIELDS = z.object({
  eos_token_id: z.union([integer, z.array(integer)], { error: 'must be a token id or a list of them' }).nullish(),
});

const endsIn = (file: string, fields: ModelSource['rawConfig']): number[] =>
  [parseConfig(file, fields, END_FIELDS).eos_token_id ?? []].flat();

/** The ids at which a folder's generation settings stop. */
export function generationEnds(folder: string): number[] {
  const path = join(folder, 'generation_config.json');
  return isFile(path) ? endsIn(path, readJsonObject(path)) : [];
}

/** What a folder says about its model, short of the weights. */
export function readSource(folder: string): ModelSource {
  const configPath = join(folder, CONFIG_FILE);
  if (!isFile(configPath)) {
    const inner = ['model', 'adapter'].map((name) => join(folder, name)).find(isFolder);
    const fix = inner ? `. If it is a run's folder, its result is ${inner}` : '';
    throw new ShardlineError(
      'input',
      `${folder} has no config.json, so it is not a model in transformers' format${fix}`,
    );
  }
  const rawConfig = readJsonObject(configPath);
  const settings = readConfig(configPath, rawConfig);
  const fileQuantization = readQuantization(configPath, rawConfig);
  const eosTokens = [
    ...endsIn(configPath, rawConfig),
    ...endsIn(`${configPath}, text_config`, settings.textFields),
    ...generationEnds(folder),
  ];
  return {
    folder,
    ...settings,
    fileQuantization,
    isRewardModel: describesRewardModel(configPath, rawConfig),
    configText: readText(configPath),
    rawConfig,
    eosTokens: [...new Set(eosTokens)],
    tensors: new Map(),
  };
}

/** A model from scratch has no towers to save, so it is its text model alone. */
export function withoutTowers({ multimodal, ...source }: ModelSource): ModelSource {
  if (!multimodal) return source;
  const { model_type, tie_word_embeddings } = source.textFields;
  const changes = { model_type, tie_word_embeddings, ...multimodal.overrides };
  return { ...source, configText: withFields('{}', { ...sectionOf(source.configText, 'text_config'), ...changes }) };
}

/**
 * Transformers scores batches only with a padding id. The tokenizer's is safe to give where no trained text ends with it,
 * since the score is then still read at the last token.
 */
function paddingFor(decoder: PretrainedDecoder, { paddingId }: ScoreHead, endOfTurn?: number): number | undefined {
  const tokenizer = usableTokenizer(decoder);
  if (paddingId !== undefined || !tokenizer) return paddingId;
  const { pad_token: padding, eos_token: end } = tokenizer.namedTokens;
  const ends = [endOfTurn, tokenizer.eosId, tokenizer.idOf(end), ...turnEnds(tokenizer).map(({ id }) => id)];
  const id = tokenizer.idOf(padding);
  return id === undefined || ends.includes(id) || id >= decoder.config.vocabularySize ? undefined : id;
}

/** The text of an export's config.json. `dtype` is PyTorch's name. */
export function savedConfig(decoder: PretrainedDecoder, dtype: string, endOfTurn?: number): string {
  const { family, multimodal, savedFields, configText, config, head } = decoder;
  const ofBoth = {
    ...(endOfTurn !== undefined && { eos_token_id: endOfTurn }),
    tie_word_embeddings: config.tied,
    dtype,
    torch_dtype: dtype,
    // It names the makers' Python files, which an export lacks and transformers does not need.
    ...(!isRegistered(family.modelType) && { auto_map: undefined }),
    // All tensors are written as floats.
    quantization_config: undefined,
  };
  const kind = multimodal ?? family;
  const scores = head instanceof ScoreHead;
  const ofWhole = scores
    ? {
        architectures: [classifierOf(kind)],
        id2label: { 0: 'LABEL_0' },
        label2id: { LABEL_0: 0 },
        num_labels: undefined,
      }
    : { architectures: [kind.architecture] };
  const padding = scores && { pad_token_id: paddingFor(decoder, head, endOfTurn) ?? null };
  const ofText = { ...savedFields, vocab_size: config.vocabularySize, ...padding, ...ofBoth };
  if (!multimodal) return withFields(configText, { ...ofText, ...ofWhole });
  const text_config = { ...sectionOf(configText, 'text_config'), ...ofText };
  return withFields(configText, { ...ofBoth, ...ofWhole, text_config });
}
