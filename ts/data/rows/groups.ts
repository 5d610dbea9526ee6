// Rows that hold several sequences, or numbers, as an objective's row forms name them.

import { checkOptions, option } from '../../native/index.js';
import { badInput, isBadInput, quoted } from '../../support/bad-input.js';
import { isRecord } from '../../support/files.js';
import { plainName, type Remark } from '../remarks.js';
import { numberIn } from './fields.js';
import { holdPreferences, MEDIA } from './foreign-fields.js';
import { type ColumnReader, fieldsFound, type ReadRow, type RowOptions, RowReader } from './forms.js';
import { type Pair, pairOf, SIDES } from './pairs.js';
import { PROMPTS } from './prompts.js';
import { UNREAD } from './reading.js';

/** A row form that names its fields. */
export interface FieldsForm {
  /**
   * For each sequence, the row's fields that stand for standard ones, as in the option `columns`:
   * `{ prompt: 'prompt', completion: 'chosen' }`. With `{}`, the sequence is any row that supervised tuning takes.
   */
  readonly sequences: readonly Readonly<Record<string, string>>[];
  /** The fields that hold numbers, each with the value for a row that lacks it. */
  readonly numbers?: Readonly<Record<string, number | 'required'>>;
}

/** A kind of row that Shardline reads in all its usual forms. */
export interface BuiltInForm {
  /** A pair is two sequences, the chosen and then the rejected. A prompt is one sequence without targets. */
  readonly builtIn: 'pair' | 'prompt';
  /** The fields that hold numbers, each with the value for a row that lacks it. */
  readonly numbers?: Readonly<Record<string, number | 'required'>>;
}

/** How a row becomes an example. */
export type RowForm = FieldsForm | BuiltInForm;

/** The `rowForms` of preference pairs: the chosen sequence, the rejected one, and the number `margin`. */
export const PAIR_FORMS: readonly RowForm[] = [{ builtIn: 'pair', numbers: { margin: 0 } }];
/** The `rowForms` of prompts to sample from. Such an example has a `prompt`, and no targets. */
export const PROMPT_FORMS: readonly RowForm[] = [{ builtIn: 'prompt' }];

const CATALOGUES = { pair: SIDES, prompt: [PROMPTS] };

const builtInOf = (form: RowForm) => ('builtIn' in form ? form.builtIn : undefined);
export const takesPrompts = (forms: readonly RowForm[] = []): boolean => forms.map(builtInOf).includes('prompt');
export const takesPairs = (forms?: readonly RowForm[]): boolean =>
  forms?.every((form) => builtInOf(form) === 'pair') ?? false;

function isReadable(columns: unknown): boolean {
  if (!isRecord(columns) || !Object.values(columns).every((field) => typeof field === 'string')) return false;
  try {
    return Boolean(new RowReader({ columns: columns as Record<string, string> }));
  } catch {
    return false;
  }
}

/** Checks a form that a user has written. */
export function isRowForm(form: RowForm): boolean {
  if (typeof form !== 'object' || form === null) return false;
  if ('builtIn' in form) checkOptions('a row form', form, ['builtIn', 'numbers']);
  else checkOptions('a row form', form, ['sequences', 'numbers']);
  const hasSequences =
    'builtIn' in form
      ? Object.hasOwn(CATALOGUES, form.builtIn)
      : Array.isArray(form.sequences) && form.sequences.length > 0 && form.sequences.every(isReadable);
  return hasSequences && Object.values(form.numbers ?? {}).every((one) => one === 'required' || Number.isFinite(one));
}

export interface ReadGroup {
  readonly sequences: readonly ReadRow[];
  readonly numbers?: Readonly<Record<string, number>>;
  readonly pair?: Omit<Pair, 'sequences'>;
  readonly isPrompt?: boolean;
}

type Fields = Record<string, unknown>;

const pick = <T>(from: Readonly<Record<string, T>>, keeps: (key: string) => boolean): Record<string, T> =>
  Object.fromEntries(Object.entries(from).filter(([key]) => keeps(key)));

function asNumber(name: string, value: unknown, fallback: number | 'required'): number {
  const number = value === undefined || value === null || value === '' ? fallback : numberIn(value);
  if (typeof number === 'number' && Number.isFinite(number)) return number;
  throw badInput(`${quoted(name)} is ${quoted(value)}, but must be a finite number`);
}

/** One form, under the names that its fields have in the files. */
class FormReader {
  readonly sequences: readonly { readonly reader: RowReader; readonly names: readonly string[] }[];
  readonly numbers: readonly { field: string; name: string; fallback: number | 'required' }[];
  readonly builtIn: BuiltInForm['builtIn'] | undefined;

  constructor(form: RowForm, options: RowOptions) {
    const [{ columns = {} }, { numbers = {} }] = [options, form];
    const sequences = 'sequences' in form ? form.sequences : [];
    this.builtIn = builtInOf(form);
    if (this.builtIn === 'pair' && options.trainOn === 'all')
      throw badInput(`${option('trainOn')} is all, but only the answers of a pair are targets. Leave it out`);
    const nameOf = (field: string): string => columns[field] ?? field;
    const own = [...sequences.flatMap((fields) => Object.entries(fields).flat()), ...Object.keys(numbers)];
    const shared = pick(columns, (field) => !own.includes(field));
    const named = sequences.map((fields) => {
      const mapped = Object.fromEntries(Object.entries(fields).map(([standard, field]) => [standard, nameOf(field)]));
      return { reader: new RowReader({ ...options, columns: { ...shared, ...mapped } }), names: Object.values(mapped) };
    });
    const readers =
      this.builtIn && CATALOGUES[this.builtIn].map((one) => new RowReader({ ...options, columns: shared }, one));
    this.sequences = readers?.map((reader) => ({ reader, names: [] })) ?? named;
    this.numbers = Object.entries(numbers).map(([field, fallback]) => ({ field, name: nameOf(field), fallback }));
  }

  get #requiredNumbers(): string[] {
    return this.numbers.filter(({ fallback }) => fallback === 'required').map(({ name }) => name);
  }

  /** What a row needs, for messages. */
  get needs(): string {
    const parts = this.sequences.flatMap(({ reader, names }) => {
      if (this.builtIn) return reader.needs;
      return names.length > 0 ? names.map(quoted) : 'a text or a chat';
    });
    return [...new Set([...parts, ...this.#requiredNumbers.map(quoted)])].join(' and ');
  }

  accepts(names: readonly string[]): boolean {
    const hasNumbers = this.#requiredNumbers.every((name) => names.includes(name));
    return hasNumbers && this.sequences.every(({ reader }) => reader.accepts(names));
  }

  /** Each sequence sees a row of its own, without the other sequences' fields, since reading changes a row in place. */
  read(row: Fields, parseAgain: () => Fields, ofFile?: readonly Remark[]): ReadGroup {
    const numbers = this.numbers.map(({ field, name, fallback }) => [field, asNumber(name, row[name], fallback)]);
    const taken = [...this.sequences.flatMap(({ names }) => names), ...this.numbers.map(({ name }) => name)];
    const sequences = this.sequences.map(({ reader, names }, at) => {
      const own = pick(at === 0 ? row : parseAgain(), (key) => names.includes(key) || !taken.includes(key));
      return reader.read(own, ofFile);
    });
    const group = { sequences, ...(numbers.length > 0 && { numbers: Object.fromEntries(numbers) }) };
    if (this.builtIn !== 'pair') return { ...group, isPrompt: this.builtIn === 'prompt' };
    const { sequences: sides, ...pair } = pairOf(sequences as [ReadRow, ReadRow]);
    return { ...group, sequences: sides, pair };
  }
}

/** Names the objective that takes a row with these fields, if one does. */
function objectiveFor(names: readonly string[]): string | undefined {
  const plain = names.map(plainName);
  if (holdPreferences(plain)) return `A pair of answers is for ${option('objective')} dpo or reward`;
  if (new RowReader({}).accepts(plain)) return `A row with one answer is for ${option('objective')} sft`;
  const isPrompt = new RowReader({}, PROMPTS).accepts(plain);
  return isPrompt ? `A prompt without an answer is for ${option('objective')} grpo` : undefined;
}

/** Reads each row by the first of some forms whose fields it has. */
export class GroupReader implements ColumnReader {
  readonly names: readonly string[];
  readonly keeps: ColumnReader['keeps'];
  readonly #forms: FormReader[] = [];
  readonly #readers: readonly RowReader[];
  readonly #numbers: readonly string[];
  readonly #hasColumns: boolean;

  constructor(forms: readonly RowForm[], options: RowOptions) {
    // A mapped column rules out the forms that have no use for it.
    let refusal: unknown;
    for (const form of forms) {
      try {
        this.#forms.push(new FormReader(form, options));
      } catch (error) {
        if (!isBadInput(error)) throw error;
        refusal ??= error;
      }
    }
    if (this.#forms.length === 0) throw refusal;
    this.#hasColumns = Object.values(options.columns ?? {}).some((name) => name !== UNREAD);
    this.#readers = this.#forms.flatMap(({ sequences }) => sequences.map(({ reader }) => reader));
    this.#numbers = this.#forms.flatMap((form) => form.numbers.map(({ name }) => name));
    this.names = [...new Set([...this.#readers.flatMap(({ names }) => names), ...this.#numbers])];
    // A reward may read any field. Only pictures and sound, whose bytes no row can hold, can be left in the file.
    const isLeft = (name: string) => MEDIA.has(name) && options.columns?.[name] === UNREAD;
    this.keeps = takesPrompts(forms) ? (name) => name.trim() !== '' && !isLeft(name) : undefined;
  }

  /** `parse` gives the row anew each time. */
  read(parse: () => unknown, ofFile?: readonly Remark[]): ReadGroup {
    const respelled = (): Fields => {
      const row = parse();
      if (!isRecord(row)) throw badInput(`the row is ${quoted(row)}, but must be an object`);
      const values = Object.values(row);
      return Object.fromEntries(this.respell(Object.keys(row)).map((name, at) => [name, values[at]]));
    };
    const row = respelled();
    const names = Object.keys(row).filter((name) => row[name] !== null);
    const form = this.#forms.find((one) => one.accepts(names));
    if (!form) throw this.unknownForm(row);
    return form.read(row, respelled, ofFile);
  }

  respell(names: readonly string[]): string[] {
    const numbers = this.#numbers.filter((number) => !names.includes(number));
    const withNumbers = names.map((name) =>
      this.names.includes(name) ? name : (numbers.find((number) => plainName(number) === plainName(name)) ?? name),
    );
    return this.#readers.reduce((all, reader) => reader.respell(all), withNumbers);
  }

  accepts(names: readonly string[]): boolean {
    return this.#forms.some((form) => form.accepts(names));
  }

  checkDistinct(names: readonly string[]): void {
    for (const reader of this.#readers) reader.checkDistinct(names);
  }

  unknownForm(row: Fields): Error {
    const needs = this.#forms.map((form) => form.needs).join(', or ');
    const fix = `Say what your fields are with ${option('columns')} FIELD=YOUR_NAME`;
    const other = this.#forms.every(({ builtIn }) => builtIn) && !this.#hasColumns && objectiveFor(Object.keys(row));
    const cause = `the row has ${fieldsFound(row)}, but the objective needs ${needs}`;
    return badInput([cause, fix, other].filter(Boolean).join('. '));
  }
}
