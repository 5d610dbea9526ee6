// What `generate --data` and `eval --reward` share: the episodes of every row, in order.
import { join } from 'node:path';
import { z } from 'zod';
import type { Examples } from '../../data/examples.js';
import type { RunExamples } from '../../data/mixture.js';
import { PROMPT_FORMS } from '../../data/rows/groups.js';
import type { SignalWatch } from '../../distributed/job/signal-watch.js';
import { withoutTimeout } from '../../distributed/job/world.js';
import { count, notNegative, parseConfig, positive } from '../../models/config-file.js';
import type { SamplingOptions } from '../../models/generation/sampling.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { shardDecoder } from '../../models/sharded/sharded-decoder.js';
import { GENERATION_FILE } from '../../models/text-files.js';
import { option } from '../../native/index.js';
import type { EvalSettings } from '../../options/options.js';
import { badOption } from '../../options/parse-options.js';
import { counted } from '../../reporters/figures.js';
import type { Episode } from '../../rollouts/episode.js';
import { Rollouts } from '../../rollouts/rollouts.js';
import type { RankTask } from '../../run/rank-task.js';
import { isFile, readJsonObject } from '../../support/files.js';
import { readOnAllRanks } from '../setup/data/run-data.js';
import { chooseKernels } from '../setup/kernels.js';
import { describeLayout, makeMesh } from '../setup/mesh.js';
import { openModel } from '../setup/model.js';
import { openOtherModel } from '../setup/other-models.js';

interface SamplingChoice extends SamplingOptions {
  readonly sample?: boolean;
  readonly samples?: number;
}

export type SamplingSettings = EvalSettings & SamplingChoice & { readonly maxNewTokens: number };

/** A rank's episodes between two exchanges: several times as many as decode at once, so that few passes are thin. */
const EPISODES_AT_ONCE = { cpu: 256, cuda: 1024 };

const STORED_SAMPLING = z.object({
  temperature: notNegative.nullish(),
  top_k: count.nullish(),
  top_p: positive.nullish(),
  repetition_penalty: positive.nullish(),
});

/** The likeliest token, unless an option only makes sense with sampling. */
export function samplingOf(choice: SamplingChoice, modelFolder: string): SamplingOptions {
  const { sample, samples = 1, temperature, topK, topP, repetitionPenalty } = choice;
  const path = join(modelFolder, GENERATION_FILE);
  const stored = parseConfig(path, sample && isFile(path) ? readJsonObject(path) : {}, STORED_SAMPLING);
  const isRandom = sample || samples > 1 || (topK ?? topP) !== undefined;
  if (samples > 1 && temperature === 0)
    throw badOption(`at ${option('temperature')} 0, all ${option('samples')} would be the same; raise it`);
  return {
    temperature: temperature ?? stored.temperature ?? (isRandom ? 1 : 0),
    // 50 is transformers' default.
    topK: topK ?? stored.top_k ?? (sample ? 50 : 0),
    topP: topP ?? stored.top_p ?? undefined,
    repetitionPenalty: repetitionPenalty ?? stored.repetition_penalty ?? undefined,
  };
}

function checkLengths(examples: Examples, { config: { maxPositions } }: PretrainedDecoder): void {
  for (let index = 0; index < examples.length; index++) {
    const length = examples.lengthOf(index);
    if (length < maxPositions) continue;
    const size = `${examples.placeOf?.(index) ?? `row ${index + 1}`}: the prompt has ${counted(length, 'token')}`;
    throw badOption(`${size}, but the model's limit is ${maxPositions} with the answer; shorten it, or remove the row`);
  }
}

interface Consumer {
  readonly activity: 'generating' | 'evaluating';
  /** Called before any weights are read. Gives the number of rows that are done already. */
  start(examples: RunExamples, decoder: PretrainedDecoder): number;
  /** All ranks get all episodes of the rows from `first` on. */
  take(first: number, episodes: readonly Episode[][], examples: RunExamples): void;
}

/** Collective. A row's random numbers are keyed by its place in the data, as in a run's evaluations. */
export async function sampleRows(task: RankTask<SamplingSettings>, signals: SignalWatch, to: Consumer): Promise<void> {
  const { settings, group, report } = task;
  const { samples = 1, device, seed } = settings;
  const mesh = makeMesh(settings, group);
  using decoder = await withoutTimeout(() => openModel(task, undefined, false));
  const sampling = samplingOf(settings, decoder.folder);
  const reading = { rowForms: PROMPT_FORMS, keepsLongPrompts: true };
  using examples = await readOnAllRanks(decoder, task, 'data', reading);
  checkLengths(examples, decoder);
  const done = to.start(examples, decoder);
  report({ type: 'note', message: `${to.activity} on ${describeLayout(mesh, settings)}` });
  chooseKernels(task);
  const model = await withoutTimeout(() => shardDecoder(decoder, mesh, { device }));
  const others: PretrainedDecoder[] = [];
  using _ = { [Symbol.dispose]: () => others.forEach((other) => void other.dispose()) };
  const loadModel = (name: string) =>
    withoutTimeout(async () => {
      const other = await openOtherModel(name, settings, report);
      others.push(other);
      return Object.assign(shardDecoder(other, mesh, { device }), { model: other });
    });
  using rollouts = await Rollouts.open(
    { model, mesh, decoder, tokenizer: decoder.tokenizer(), loadModel },
    { ...settings, ...sampling, seed },
  );
  signals.noteStops();
  const atOnce = Math.ceil((EPISODES_AT_ONCE[device] * group.size) / samples);
  for (let first = done; first < examples.length; first += atOnce) {
    const indices = Array.from({ length: Math.min(atOnce, examples.length - first) }, (_, at) => first + at);
    const reportRows = (rows: number): void =>
      report({ type: to.activity, done: first + rows, examples: examples.length });
    const episodes = await rollouts.run(
      indices.map((index) => examples.get(index)),
      {
        ...{ samples, signals, keys: indices.map((index) => [0, index]) },
        places: indices.map((index) => examples.placeOf?.(index)),
        onProgress: (share) => reportRows(Math.min(indices.length - 1, Math.floor(share * indices.length))),
      },
    );
    to.take(first, episodes, examples);
    reportRows(indices.length);
  }
}
