// What `shardline generate --data` does: each row, written back with a completion.
import {
  appendFileSync,
  existsSync,
  lstatSync,
  mkdirSync,
  renameSync,
  rmSync,
  truncateSync,
  writeFileSync,
} from 'node:fs';
import { dirname } from 'node:path';
import type { z } from 'zod';
import type { Examples } from '../../data/examples.js';
import { shareResults } from '../../distributed/job/all-or-none.js';
import type { SignalWatch } from '../../distributed/job/signal-watch.js';
import { option } from '../../native/index.js';
import { GENERATE_ROWS_SCHEMA } from '../../options/commands.js';
import type { EvalSettings } from '../../options/options.js';
import { badOption, parseOptions } from '../../options/parse-options.js';
import { choosePlacement } from '../../options/placement.js';
import { counted } from '../../reporters/figures.js';
import { wholeLines } from '../../reporters/metrics-file.js';
import type { Episode } from '../../rollouts/episode.js';
import type { RankTask } from '../../run/rank-task.js';
import { withIoErrors } from '../../support/files.js';
import { lineWithFields } from '../../support/json-fields.js';
import { attemptFileOf, attemptOf, checkSameAttempt, writeAttempt } from './attempt.js';
import { sampleRows } from './sampled-rows.js';

/** What `generateRows` gives. */
export interface GenerateRowsResult {
  /** The file that was written. */
  readonly out: string;
  /** The rows of the data, each of which has a line for each of its samples. */
  readonly rows: number;
}

export type GenerateRowsSettings = z.output<typeof GENERATE_ROWS_SCHEMA> & EvalSettings;

/** The job is set up as an evaluation is, whose options for targets have no effect on prompts. */
export function generateRowsSettings(options: unknown): GenerateRowsSettings {
  const settings = parseOptions(GENERATE_ROWS_SCHEMA, options);
  return { ...settings, ...choosePlacement(settings), trainOn: 'assistant', onPolicy: false, contextParallel: 1 };
}

const OWN_FIELDS = ['sample', 'completion', 'turns', 'rewards'];

const partialOf = (out: string): string => `${out}.partial`;

/** Refuses an `out` that would replace anything. */
export function checkOut({ out, resume }: GenerateRowsSettings): void {
  if (withIoErrors(`write ${out}`, () => lstatSync(out, { throwIfNoEntry: false })))
    throw badOption(`${option('out')} ${out} is there already; give the name of a new file`);
  if (!resume && existsSync(partialOf(out))) {
    const fix = `add ${option('resume')} to go on with it, or remove it`;
    throw badOption(`${partialOf(out)} holds the rows of an attempt that has not ended; ${fix}`);
  }
}

const rowOf = (examples: Examples, index: number): string => examples.get(index).prompt?.row ?? '{}';

function isLineOf(line: string, row: string): boolean {
  const bare = (json: string) => lineWithFields(json, Object.fromEntries(OWN_FIELDS.map((name) => [name, undefined])));
  try {
    JSON.parse(line);
    return bare(line) === bare(row);
  } catch {
    return false;
  }
}

/** Keeps the rows that an earlier attempt has written with all their samples, and gives their number. */
function rowsKept(path: string, examples: Examples, samples: number): number {
  let [lines, bytes, keptBytes] = [0, 0, 0];
  for (const line of wholeLines(path)) {
    const index = Math.floor(lines / samples);
    if (index >= examples.length || !isLineOf(String(line), rowOf(examples, index))) {
      const fix = `give ${option('data')} as before, or remove that file`;
      throw badOption(`cannot resume: line ${lines + 1} of ${path} is not of row ${index + 1} of this data; ${fix}`);
    }
    bytes += line.length;
    if (++lines % samples === 0) keptBytes = bytes;
  }
  truncateSync(path, keptBytes);
  return Math.floor(lines / samples);
}

function linesOf(row: string, episodes: readonly Episode[], { reward, tools }: GenerateRowsSettings): string[] {
  return episodes.map(({ completion, messages, rewards }, sample) => {
    const fields = { ...(episodes.length > 1 && { sample }), completion };
    return `${lineWithFields(row, { ...fields, ...(tools && { turns: messages }), ...(reward && { rewards }) })}\n`;
  });
}

/** One rank's part. The first writes, under another name until every row is there. */
export async function generateOnRank(
  task: RankTask<GenerateRowsSettings>,
  signals: SignalWatch,
): Promise<GenerateRowsResult> {
  const { settings, group, report } = task;
  const { out, samples = 1 } = settings;
  const partial = partialOf(out);
  const writing = <T>(body: () => T): T | undefined =>
    shareResults(group, 'the output', () => (group.rank === 0 ? withIoErrors(`write ${partial}`, body) : undefined))[0];
  let [rows, cut, isStarted] = [0, 0, false];
  try {
    await sampleRows(task, signals, {
      activity: 'generating',
      start(examples, decoder) {
        rows =
          writing(() => {
            checkOut(settings);
            const attempt = attemptOf(settings, decoder);
            if (existsSync(partial)) {
              checkSameAttempt(partial, attempt);
              return rowsKept(partial, examples, samples);
            }
            mkdirSync(dirname(partial), { recursive: true });
            writeAttempt(partial, attempt);
            writeFileSync(partial, '', { flag: 'wx' });
            return 0;
          }) ?? 0;
        isStarted = true;
        return rows;
      },
      take(first, episodes, examples) {
        writing(() => {
          const lines = episodes.flatMap((ofRow, at) => linesOf(rowOf(examples, first + at), ofRow, settings));
          appendFileSync(partial, lines.join(''), { flush: true });
        });
        rows += episodes.length;
        cut += episodes.flat().filter(({ isCut }) => isCut).length;
      },
    });
    writing(() => {
      checkOut({ ...settings, resume: true });
      renameSync(partial, out);
      rmSync(attemptFileOf(partial), { force: true });
    });
  } catch (error) {
    const message = `${partial} has the first ${counted(rows, 'row')}; add ${option('resume')} to go on from there`;
    if (rows > 0) report({ type: 'note', message });
    else if (isStarted && group.rank === 0)
      for (const path of [partial, attemptFileOf(partial)]) rmSync(path, { force: true });
    throw error;
  }
  const limit = `${counted(cut, 'completion')} reached ${option('maxNewTokens')} or the model's limit`;
  report({ type: 'note', message: `wrote ${counted(rows, 'row')} to ${out}${cut > 0 ? `; ${limit}` : ''}` });
  return { out, rows };
}
