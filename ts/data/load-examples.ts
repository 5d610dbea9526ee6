// Loading data in a program of the user's own.

import { withLocalPaths } from '../hub/datasets.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import { checkOptions, messageOf, reword, ShardlineError, withKeys } from '../native/index.js';
import type { Tokenizer } from '../text/tokenizer.js';
import { ExampleStore } from './examples.js';
import { findFiles } from './files/find-files.js';
import { spelledReport } from './report.js';
import type { RowForm } from './rows/groups.js';
import { type LoadedExamples, tokenizeFiles } from './tokens/load.js';

/** Give `model`, or for a model of your own `tokenizer`. Rows of `input_ids` need only `vocabularySize`. */
export interface LoadExamplesOptions {
  /** Its tokenizer, vocabulary and longest document are the defaults. */
  readonly model?: PretrainedDecoder;
  /** A function is called at most once, and only if a row needs a tokenizer. */
  readonly tokenizer?: Tokenizer | (() => Tokenizer);
  /** Every token id must be below this. Default: the model's, or else the tokenizer's. */
  readonly vocabularySize?: number;
  /** A longer row loses its end, and plain text is split into such pieces. Default: 2,048, or the model's limit. */
  readonly maxLength?: number;
  /** For each standard field, the name that it has in the files: `{ prompt: 'question' }`. '-' leaves one unread. */
  readonly columns?: Readonly<Record<string, string>>;
  /** How a row becomes a group of sequences with numbers, as an objective's `rowForms` say. */
  readonly rowForms?: readonly RowForm[];
  /** For prompts: the definitions of tools that each of them offers, beside a row's own. */
  readonly tools?: readonly unknown[];
  /** Reads a prompt and a completion as a user's and an assistant's turn. */
  readonly asChat?: boolean;
  /** Jinja source to use in place of the model's template. */
  readonly chatTemplateSource?: string;
  /** Variables for the chat template. A row's `chat_template_kwargs` win. */
  readonly templateArgs?: Readonly<Record<string, unknown>>;
  /** The text files' encoding, such as 'windows-1252', where it is not UTF-8 and they have no byte-order mark. */
  readonly encoding?: string;
  /** A chat's targets: every assistant turn (the default), the last one, or every token. */
  readonly trainOn?: 'assistant' | 'last' | 'all';
  /** The split of a data set on the Hub, which a path names as `hf://datasets/OWNER/NAME`. Default: 'train'. */
  readonly split?: string;
  /** Its subset, which the Hub also calls a config. Default: that of its card. */
  readonly subset?: string;
  /** Its branch, tag or commit. Default: the path's, or else main. */
  readonly revision?: string;
  /** Leaves out and counts the rows that would be refused. */
  readonly skipBadRows?: boolean;
  /** Told how much of the files has been read. The total leaves pipes out. What it throws ends the loading. */
  readonly onProgress?: (bytes: number, totalBytes: number) => void;
}

const FLAGGED = [
  'maxLength',
  'columns',
  'asChat',
  'chatTemplateSource',
  'templateArgs',
  'tools',
  'encoding',
  'trainOn',
  'skipBadRows',
] as const;

/** Where a job's option names a file, the one here may take its text. */
const spell = withKeys((name) => FLAGGED.find((key) => key === name || key === `${name}Source`));

/** The length that examples are cut to unless one is given. */
export const defaultMaxLength = (maxPositions = Number.POSITIVE_INFINITY): number => Math.min(2048, maxPositions);

function tokenizerOf({ model, tokenizer }: LoadExamplesOptions): Tokenizer {
  const found = typeof tokenizer === 'function' ? tokenizer() : (tokenizer ?? model?.tokenizer());
  if (found) return found;
  const fix = 'give `model` or `tokenizer`, or for rows of input_ids `vocabularySize`';
  throw new ShardlineError('argument', `loadExamples has no tokenizer; ${fix}`);
}

/**
 * Reads and tokenizes data into memory. A path is a file, a folder, a pattern or `hf://datasets/OWNER/NAME`; a file is
 * JSON Lines, a JSON array, Parquet, Arrow, CSV, TSV or plain text. A row is `{input_ids, labels?}`, `{text}`,
 * `{prompt, completion}`, `{messages, tools?}`, or in another trainer's or a vendor's form, such as ShareGPT's.
 */
export async function loadExamples(
  paths: string | readonly string[],
  options: LoadExamplesOptions = {},
): Promise<LoadedExamples> {
  checkOptions('loadExamples', options, [
    'model',
    'tokenizer',
    'vocabularySize',
    'rowForms',
    ...FLAGGED,
    'split',
    'subset',
    'revision',
    'onProgress',
  ]);
  const { model, maxLength = defaultMaxLength(model?.config.maxPositions), split, subset, revision, ...rest } = options;
  let made: Tokenizer | undefined;
  const tokenizer = (): Tokenizer => (made ??= tokenizerOf(options));
  const vocabularySize = options.vocabularySize ?? model?.config.vocabularySize ?? tokenizer().vocabularySize;
  const files = await findFiles(await withLocalPaths([paths].flat(), { split, subset, revision }));
  const examples = new ExampleStore();
  const report = await tokenizeFiles(
    files,
    { ...rest, tokenizer, vocabularySize, maxLength },
    examples.add.bind(examples),
  ).catch((error: unknown) => {
    throw error instanceof ShardlineError ? reword(error, spell(messageOf(error))) : error;
  });
  return { examples, report: spelledReport(report, spell) };
}
