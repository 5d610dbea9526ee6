// The examples that a command's data flags ask for.

import { existsSync } from 'node:fs';
import type { Examples, SourceRange } from '../../../data/examples.js';
import { findFiles } from '../../../data/files/find-files.js';
import { type DataReport, defaultMaxLength, type LoadedExamples, loadCachedExamples } from '../../../data/index.js';
import { joinReports, mixExamples, type RunExamples, rangesOf } from '../../../data/mixture.js';
import { type RowForm, takesPrompts } from '../../../data/rows/groups.js';
import { clusterSeat, launchedRank } from '../../../distributed/job/seat.js';
import { joinedWorld } from '../../../distributed/job/world.js';
import type { PretrainedDecoder } from '../../../models/pretrained.js';
import { option } from '../../../native/index.js';
import { loadObjective, type ObjectiveSettings } from '../../../objectives/load.js';
import type { SourceSettings } from '../../../options/data-options.js';
import { badOption } from '../../../options/parse-options.js';
import { fetching, type Reporter } from '../../../reporters/events.js';
import { counted, formatShare } from '../../../reporters/figures.js';
import { toolSchemasOf } from '../../../rollouts/tools.js';
import { templateSourceOf } from '../../../run/chat-settings.js';
import { isFile, isFolder } from '../../../support/files.js';
import {
  checkHubFlags,
  isPlainPath,
  locate,
  namesOf,
  type Purpose,
  type RunDataSettings,
  sourcesOf,
} from './data-sources.js';
import { resumesSpelledFrames } from './spelled-frames.js';
import { growForData, idLimitOf } from './token-rows.js';

/** More paths than this are the shards of one source, as a shell expands a pattern. */
const MOST_NAMED_PATHS = 16;

/** Ranks would each read a part of a pipe, or wait for ever; and a child process lacks its parent's descriptors. */
function checkPipes(paths: readonly string[]): void {
  const isChild = launchedRank() !== undefined;
  const ranks = isChild ? joinedWorld().size : (clusterSeat()?.size ?? 1);
  const fix = 'Write the data to a file, and give that';
  for (const path of paths) {
    if (isChild && /^\/(dev\/stdin$|(dev|proc\/self)\/fd\/)/.test(path))
      throw badOption(`${path} is a pipe or descriptor that the ranks' own processes do not have. ${fix}`);
    if (ranks > 1 && existsSync(path) && !isFile(path) && !isFolder(path))
      throw badOption(`${path} is a pipe, which ${ranks} ranks cannot all read. ${fix}`);
  }
}

export function maxLengthOf(settings: RunDataSettings, { config, input }: PretrainedDecoder, report: Reporter): number {
  const { maxPositions } = config;
  const { maxLength = defaultMaxLength(maxPositions) } = settings;
  if (maxLength > maxPositions) {
    const message = `${option('maxLength')} is ${maxLength}, but the model was made for at most ${maxPositions} tokens`;
    if (input.positions) throw badOption(`${message}; lower it`);
    report({ type: 'warning', message });
  }
  return maxLength;
}

/** Plain paths are read as one, and are told apart only by where their examples lie. */
async function rangesOfPaths(plain: readonly SourceSettings[], found: DataReport): Promise<SourceRange[] | undefined> {
  if (plain.length === 1 || plain.length > MOST_NAMED_PATHS) return undefined;
  const counts = [...found.examplesInFiles];
  const files = await Promise.all(plain.map(({ path }) => findFiles(path)));
  const lengths = files.map(({ length }) => counts.splice(0, length).reduce((sum, count) => sum + count, 0));
  return rangesOf(namesOf(plain).map((name, at) => ({ name, length: lengths[at] ?? 0 })));
}

async function loadMixture(
  sources: readonly SourceSettings[],
  load: (source: SourceSettings) => Promise<LoadedExamples>,
): Promise<RunExamples> {
  const parts: LoadedExamples[] = [];
  const dispose = (): void => {
    for (const { examples } of parts) examples[Symbol.dispose]();
  };
  try {
    for (const source of sources) parts.push(await load(source));
    const names = namesOf(sources);
    const mixed = mixExamples(
      parts.map(({ examples }, at) => ({ examples, name: names[at], weight: sources[at]?.weight })),
    );
    return { ...mixed, found: joinReports(parts.map(({ report }) => report)), [Symbol.dispose]: dispose };
  } catch (error) {
    dispose();
    throw error;
  }
}

/** How a job reads its rows, where its settings do not say it. */
export interface RowReading {
  /** Default: the objective's. */
  readonly rowForms?: readonly RowForm[];
  /** The definitions of the tools that prompts offer. Default: those of the option `tools`. */
  readonly tools?: readonly unknown[];
  /** No prompt is dropped for its length, so that each row gives one, in the files' order. */
  readonly keepsLongPrompts?: boolean;
}

/** More tokens than a row can have. */
const NO_LIMIT = 2 ** 30;

export async function loadData(
  settings: RunDataSettings & ObjectiveSettings,
  decoder: PretrainedDecoder,
  report: Reporter,
  purpose: Purpose = 'data',
  reading: RowReading = {},
): Promise<{ examples: RunExamples; report: DataReport; rowForms?: readonly RowForm[] }> {
  checkHubFlags(settings);
  const sources = sourcesOf(settings, purpose);
  const allPaths = sources.flatMap(({ path }) => path);
  const maxLength = reading.keepsLongPrompts ? NO_LIMIT : maxLengthOf(settings, decoder, report);
  const rowForms = reading.rowForms ?? (await loadObjective(settings)).rowForms;
  const tools = takesPrompts(rowForms) ? (reading.tools ?? (await toolSchemasOf(settings))) : undefined;
  checkPipes(allPaths);
  const load = async (source: SourceSettings): Promise<LoadedExamples> =>
    loadCachedExamples((await locate(source, purpose, fetching(report))).files, {
      tokenizer: () => decoder.tokenizer(),
      tokenizerSource: decoder.tokenizerSource,
      chatTemplateSource: templateSourceOf(settings, decoder.folder),
      ...(resumesSpelledFrames(settings, decoder) && { spellsOutFrames: true }),
      onProgress: (bytes, totalBytes) => report({ type: 'tokenizing', bytes, totalBytes }),
      maxLength,
      rowForms,
      tools,
      vocabularySize: idLimitOf(decoder),
      skipBadRows: settings.skipBadRows,
      encoding: source.encoding ?? settings.encoding,
      columns: source.columns ?? settings.columns,
      asChat: source.asChat ?? settings.asChat,
      trainOn: source.trainOn ?? settings.trainOn,
      templateArgs: source.templateArgs ? { ...settings.templateArgs, ...source.templateArgs } : settings.templateArgs,
    });
  if (sources.length > 1 && !settings[purpose]?.every(isPlainPath)) {
    const examples = await loadMixture(sources, load);
    return { examples, report: examples.found, rowForms };
  }
  const { examples, report: found } = await load({ ...sources[0], path: allPaths });
  return {
    examples: Object.assign(examples, { found, sources: await rangesOfPaths(sources, found) }),
    report: found,
    rowForms,
  };
}

export function reportAdvice(found: DataReport, report: Reporter): void {
  for (const message of found.warnings) report({ type: 'warning', message });
  for (const hint of found.hints) report({ type: 'note', message: `hint: ${hint}` });
}

/** Says how much of each weighted source an epoch takes, since that may be less than all of it. */
export function reportShares({ sources = [], length: all }: Examples, report: Reporter): void {
  for (const { name, length, share } of sources) {
    if (share === undefined) continue;
    const passes = `${Number(((share * all) / length).toPrecision(2))} times its ${counted(length, 'example')}`;
    report({ type: 'note', message: `${name} is ${formatShare(share)} of each epoch, which is ${passes}` });
  }
}

/** Loads the data, and tells the user what it holds. */
export async function readExamples(
  settings: RunDataSettings & ObjectiveSettings,
  decoder: PretrainedDecoder,
  report: Reporter,
  purpose: Purpose = 'data',
  reading: RowReading = {},
): Promise<RunExamples> {
  const { examples, report: found } = await loadData(settings, decoder, report, purpose, reading);
  const sizes =
    found.targets === 0
      ? [counted(found.examples, 'prompt'), counted(found.tokens, 'token')]
      : [counted(found.examples, 'example'), counted(found.tokens, 'token'), counted(found.targets, 'target')];
  report({ type: 'note', message: `data: ${sizes.join(', ')}` });
  reportAdvice(found, report);
  growForData(decoder, examples, report);
  return examples;
}
