// What a model card says of a run. Each fact is chosen here, so that no path and no text of the data is among them.
import { realpathSync } from 'node:fs';
import { basename, dirname, isAbsolute, join } from 'node:path';
import { z } from 'zod';
import { isRepoName } from '../../hub/cache.js';
import { isHubData } from '../../hub/datasets.js';
import { dataEntries } from '../../options/data-options.js';
import { figuresIn, isFiniteReading } from '../../reporters/figures.js';
import { BEST_FOLDER, stampedAmong } from '../../run/best-folder.js';
import { CHECKPOINTS_FOLDER, CheckpointFolder, RUN_FILE } from '../../run/checkpoints/checkpoint-folder.js';
import { IDENTITY } from '../../run/checkpoints/checkpoint-state.js';
import { evaluationsIn } from '../../run/outcome.js';
import { readIfValid } from '../../run/read-if-valid.js';
import { isFolder } from '../../support/files.js';

export interface HubBase {
  readonly id: string;
  readonly revision?: string;
}

export interface DataFact {
  /** A data set on the Hub. */
  readonly id?: string;
  /** Its subset, split and commit, or else the names of local files without their folders. */
  readonly parts: readonly string[];
  readonly weight?: number;
}

export interface TrainingFacts {
  /** Unless it is a local folder. */
  readonly base?: HubBase;
  readonly fromScratch: boolean;
  readonly objective: string;
  readonly data: readonly DataFact[];
  readonly heldOut: readonly DataFact[];
  readonly examples: number;
  readonly tokens: number;
  readonly settings: readonly (readonly [name: string, value: unknown])[];
  /** That of the very step that the weights are from. */
  readonly evaluation?: { readonly step: number; readonly examples: number; readonly figures: [string, number][] };
}

const RUN = z.object({
  options: z.record(z.string(), z.unknown()),
  /** Earlier releases did not record it, and their relative paths cannot be told from Hub ids. */
  base: z.string().optional(),
  identity: IDENTITY,
  steps: z.int(),
  finished: z.boolean(),
});

const IN_CACHE = /\/models--([^/]+)\/snapshots\/([0-9a-f]{40})\/?$/;
const DATA_FILE = /^[^*?[{]+\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow)(\.(gz|zst))?$/i;
const OF_DATA = ['trainOn', 'maxLength', 'asChat'];

/** A model's place on the Hub, if it has one. `name` is an id or a folder. */
export function hubBaseOf(name: unknown, revision?: unknown): HubBase | undefined {
  if (typeof name !== 'string') return undefined;
  const [, cached, commit] = IN_CACHE.exec(name) ?? [];
  if (cached) return { id: cached.replace('--', '/'), revision: commit };
  if (isAbsolute(name) || isFolder(name) || !isRepoName(name)) return undefined;
  return { id: name, revision: typeof revision === 'string' ? revision : undefined };
}

function dataFacts(entries: unknown, split: unknown, subset: unknown): DataFact[] {
  return (dataEntries.safeParse(entries).data ?? []).map((entry) => {
    const source = typeof entry === 'string' ? { path: [entry] } : entry;
    const [first = ''] = source.path;
    const id = isHubData(first) ? /^hf:\/\/datasets\/([\w.-]+\/[\w.-]+)/.exec(first)?.[1] : undefined;
    const parts = id
      ? [source.subset ?? subset, source.split ?? split, source.commit].filter((part) => typeof part === 'string')
      : source.path.map((path) => basename(path)).filter((name) => DATA_FILE.test(name));
    return { id, parts, weight: source.weight };
  });
}

/** Numbers, switches and names from a list. Stop strings are a user's text. */
const isShown = ([name, value]: readonly [string, unknown]): boolean =>
  name !== 'stop' &&
  value !== null &&
  value !== undefined &&
  [value].flat().every((one) => /^[\w.+-]+$/.test(String(one)));

/** `source` is a run's folder, its model, adapter or best/, or one of its checkpoints. Undefined for any other. */
export function trainingFacts(source: string): TrainingFacts | undefined {
  const real = realpathSync(source);
  const [, folder = real, part = ''] = /^(.*)\/(model|adapter|best|checkpoints\/step-[^/]+)$/.exec(real) ?? [];
  const isRun = readIfValid(join(real, RUN_FILE), RUN) !== undefined;
  const [out, within] = isRun ? [real, ''] : [folder, part];
  const run = readIfValid(join(out, RUN_FILE), RUN);
  if (!run) return undefined;

  const { options, identity, steps, finished } = run;
  const evaluations = evaluationsIn(out);
  const checkpoint = within === '' ? new CheckpointFolder(join(out, CHECKPOINTS_FOLDER)).list()[0] : real;
  const isCheckpoint = checkpoint !== undefined && basename(dirname(checkpoint)) === CHECKPOINTS_FOLDER;
  const last = finished ? steps : undefined;
  const best = within === BEST_FOLDER ? stampedAmong(out, evaluations) : undefined;
  // A run that was made longer keeps its earlier result until it finishes again.
  const step =
    within === BEST_FOLDER ? best?.step : isCheckpoint ? Number(/step-(\d+)/.exec(basename(checkpoint))?.[1]) : last;
  const evaluation = best ?? evaluations.findLast((one) => one.step === step);
  const { objective = 'sft', dataSplit, evalDataSplit, dataSubset } = options;
  const settings = [
    ['steps', step === undefined || step === steps ? steps : `${step} of ${steps}`] as const,
    ...[...Object.entries(identity.flags), ...OF_DATA.map((name) => [name, options[name]] as const)].filter(isShown),
    ...(identity.adapter ? [['adapter', 'it went on from an earlier one'] as const] : []),
  ];
  return {
    base: hubBaseOf(run.base, options.revision),
    fromScratch: options.fromScratch === true,
    objective: /^(sft|dpo|reward|distill|grpo)$/.test(String(objective)) ? String(objective) : 'custom',
    data: dataFacts(options.data, dataSplit, dataSubset),
    heldOut: dataFacts(options.evalData, evalDataSplit, dataSubset),
    ...{ examples: identity.data.examples, tokens: identity.data.tokens, settings },
    evaluation: evaluation && {
      step: evaluation.step,
      examples: evaluation.examples,
      figures: [['loss', evaluation.loss] as const, ...figuresIn(evaluation)].flatMap(([name, value]) =>
        isFiniteReading(value) ? [[name, value] as [string, number]] : [],
      ),
    },
  };
}
