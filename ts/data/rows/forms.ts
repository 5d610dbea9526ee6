// Recognizes the form that a row comes in, and reads it by that form.

import { option } from '../../native/index.js';
import { badInput, quoted } from '../../support/bad-input.js';
import { isRecord } from '../../support/files.js';
import { plainName, type Remark } from '../remarks.js';
import {
  ANSWERS,
  CHAT_EXTRAS,
  PAIR_EXTRAS,
  REQUESTS,
  readAlpaca,
  readChat,
  readPair,
  readQuestion,
} from './chats/chats.js';
import { checkIsNoMark, TURN_MASKS } from './chats/marks.js';
import { asText } from './fields.js';
import { checkForeignFields, checkPreferences, FOREIGN_FIELDS, holdPreferences } from './foreign-fields.js';
import { type Layout, Reading, type RowOptions, UNREAD } from './reading.js';
import type { Row, SegmentedRow } from './row.js';
import { readSegments, readTokens, TOKEN_EXTRAS } from './token-rows.js';

export type { Row, RowOptions };

/** A row, and what was done to it. */
export interface ReadRow {
  readonly row: Row | SegmentedRow;
  readonly remarks: readonly Remark[];
  /** Further remarks, which depend on the fields that the chat template reads. */
  readonly unreadBy: Reading['unreadBy'];
}

export interface Form {
  readonly required: readonly string[];
  readonly optional: readonly string[];
  /** Whether a value of a required field is of this form. Default: any is. */
  fits?(value: unknown): boolean;
  read(reading: Reading): Row | SegmentedRow;
}

/** The forms of one kind of row. */
export interface Catalogue {
  readonly standard: readonly Form[];
  /** These are known by their own names alone, and only where a row has no standard form. */
  readonly others: readonly Form[];
  /** Those to suggest for the option `columns`. */
  readonly mainFields: string;
  /** Refuses a row whose other fields say that it is not to be taken as it is. */
  checkForeign(reading: Reading, row: Row | SegmentedRow): void;
  /** The remarks on the fields that were not read. */
  unreadIn(reading: Reading, row: Row | SegmentedRow): Remark[];
}

/** A table leaves a list's cell empty in a row that does not have it. */
export const isFilled = (value: unknown): boolean => value !== '';
/** OpenAI's Responses have a setting named `text`. */
export const isNoSetting = (value: unknown): boolean => !(isRecord(value) && 'format' in value);
export const listsObjects = (value: unknown): boolean =>
  Array.isArray(value) ? isRecord(value[0]) : typeof value === 'string' && /^\s*\[\s*\{/.test(value);

const chatIn = (field: string, fits: Form['fits']): Form => ({
  required: [field],
  optional: CHAT_EXTRAS,
  fits,
  read: (reading) => readChat(reading, field),
});

function readText(reading: Reading): Row {
  const [mask] = reading.filled(TURN_MASKS);
  if (mask?.field.includes('mask')) {
    const fix = `Give it beside "input_ids", or train on all of the text with ${reading.without(mask.field)}`;
    throw badInput(`${mask.name} cannot be matched to the tokens of a text. ${fix}`);
  }
  return { form: 'text', text: asText(reading.take('text')) };
}

/** `text` is last, because data sets often carry a rendered copy of their other fields under that name. */
const STANDARD_FORMS: readonly Form[] = [
  { required: ['input_ids'], optional: TOKEN_EXTRAS, fits: isFilled, read: readTokens },
  chatIn('messages', isFilled),
  chatIn('conversations', isFilled),
  { required: ['prompt', 'completion'], optional: PAIR_EXTRAS, read: readPair },
  { required: ['instruction', 'output'], optional: PAIR_EXTRAS, read: readAlpaca },
  { required: ['text'], optional: [], fits: isNoSetting, read: readText },
];

export const OTHER_CHATS = ['contents', 'conversation', 'chat', 'dialog', 'dialogue'];

const OTHER_FORMS: readonly Form[] = [
  { required: ['segments'], optional: [], fits: listsObjects, read: readSegments },
  ...OTHER_CHATS.map((field) => chatIn(field, listsObjects)),
  ...REQUESTS.flatMap((request) =>
    ANSWERS.map((answer) => ({
      required: [request, answer],
      optional: PAIR_EXTRAS,
      read: (reading: Reading) => readQuestion(reading, request, answer),
    })),
  ),
  chatIn('input', listsObjects),
];

const fieldsOf = (form: Form) => [...form.required, ...form.optional];

/** The forms that can use all of the mapped fields. */
function formsFor({ standard, others, mainFields }: Catalogue, mapped: readonly string[]): Form[] {
  const known = standard.flatMap(fieldsOf);
  const unknown = mapped.find((field) => !known.includes(field));
  if (unknown !== undefined) {
    const fix = `Write FIELD=YOUR_NAME, with a FIELD such as ${mainFields}`;
    throw badInput(`${option('columns')} maps ${quoted(unknown)}, which is not a field that Shardline reads. ${fix}`);
  }
  const forms = [
    ...standard.filter((form) => mapped.every((field) => fieldsOf(form).includes(field))),
    ...others.filter((form) => mapped.every((field) => form.optional.includes(field))),
  ];
  if (forms.length === 0)
    throw badInput(`${option('columns')} maps ${mapped.join(' and ')}, but no row form has them together`);
  return forms;
}

function textsOf(row: Row | SegmentedRow): unknown[] {
  if (row.form === 'chat') return row.messages.map(({ content }) => content);
  return row.form === 'text' ? [row.text] : [];
}

/** Each search goes through the whole row. */
const MOST_SEARCHED = 32;

/** A field needs no hint if the row's text repeats it, if its tokens were made from it, or if it grades a document. */
export function unreadIn(reading: Reading, row: Row | SegmentedRow): Remark[] {
  return reading.unread().map(({ remark, value }, at) => {
    const { field = '' } = remark;
    if (row.form === 'chat' && remark.mayMatter && Array.isArray(value))
      checkIsNoMark(field, { name: quoted(field), value }, reading);
    if (!remark.mayMatter || at >= MOST_SEARCHED) return remark;
    const isCopy =
      typeof value === 'string' && textsOf(row).some((text) => typeof text === 'string' && text.includes(value.trim()));
    const isSource = row.form === 'tokens' && !/mask|weight/i.test(field);
    const isOfDocument = row.form === 'text' && row.prompt === undefined && /(score|label)s?$/i.test(field);
    return isCopy || isSource || isOfDocument ? { kind: remark.kind, text: remark.text } : remark;
  });
}

const SUPERVISED: Catalogue = {
  standard: STANDARD_FORMS,
  others: OTHER_FORMS,
  mainFields: 'text, prompt, completion, messages, instruction, input, output, context, system, tools, input_ids',
  checkForeign: checkForeignFields,
  unreadIn,
};

const MOST_PLANS = 64;

/** A layout, with the forms whose fields it has. */
interface Plan extends Layout {
  readonly forms: readonly Form[];
  readonly hasForeign: boolean;
}

/** What a row has, for a message that it has no form. */
export function fieldsFound(row: Record<string, unknown>, ofFile: readonly Remark[] = []): string {
  const names = [
    ...Object.keys(row).map((name) => (row[name] === null ? `${quoted(name)} (null)` : quoted(name))),
    ...ofFile.flatMap(({ field }) => (field === undefined ? [] : quoted(field))),
  ];
  return names.length === 0 ? 'no fields' : `the fields ${names.slice(0, 20).join(', ')}`;
}

/** What the readers of files ask about a table's columns. */
export type ColumnReader = Pick<RowReader, 'names' | 'respell' | 'accepts' | 'checkDistinct' | 'unknownForm'> & {
  /** Set where rows are kept whole: whether a column that no form reads is handed over too, under its own name. */
  readonly keeps?: (name: string) => boolean;
};

/** Knows the fields that rows may have, under the names that they have in the files. */
export class RowReader {
  readonly #options: RowOptions;
  readonly #catalogue: Catalogue;
  readonly #forms: readonly Form[];
  /** The name in the files of each field that is read. */
  readonly #nameOf = new Map<string, string>();
  readonly #mapped: readonly string[];
  readonly #ignored: ReadonlySet<string>;
  readonly #ignores = (name: string): boolean => this.#ignored.size > 0 && this.#ignored.has(plainName(name));
  /** By the keys of rows. */
  readonly #plans = new Map<string, Plan>();
  readonly #byPlainName: ReadonlyMap<string, string>;
  /** Every name that is read. */
  readonly names: readonly string[];

  constructor(options: RowOptions, catalogue = SUPERVISED) {
    const columns = Object.entries(options.columns ?? {});
    const mapped = new Map(columns.filter(([, name]) => name !== UNREAD));
    this.#options = options;
    this.#catalogue = catalogue;
    this.#mapped = [...mapped.keys()];
    this.#ignored = new Set(columns.flatMap(([field, name]) => (name === UNREAD ? plainName(field) : [])));
    this.#forms = formsFor(catalogue, this.#mapped);
    // A column that is mapped no longer has the meaning of its own name.
    const taken = [...mapped.values()].map(plainName);
    for (const field of [...this.#forms.flatMap(fieldsOf), ...FOREIGN_FIELDS, ...TURN_MASKS]) {
      const name = mapped.get(field) ?? (taken.includes(field) || this.#ignores(field) ? undefined : field);
      if (name !== undefined) this.#nameOf.set(field, name);
    }
    this.names = [...new Set(this.#nameOf.values())];
    this.#byPlainName = new Map(this.names.map((name) => [plainName(name), name]));
  }

  /** `ofFile` holds the remarks of the row's file, which tell of the columns that it did not hand over. */
  read(given: unknown, ofFile: readonly Remark[] = []): ReadRow {
    if (!isRecord(given)) throw badInput(`the row is ${quoted(given)}, but must be an object, such as {"text": "..."}`);
    const plan = this.#planFor(Object.keys(given));
    const reading = new Reading(given, plan, this.#options, this.#ignores, ofFile);
    const form = plan.forms.find(({ required, fits }) =>
      required.every((field) => reading.peek(field) !== undefined && (fits?.(reading.peek(field)) ?? true)),
    );
    if (!form) {
      if (this.#explainsPairs) checkPreferences(reading);
      throw this.#unknownForm(given, ofFile);
    }
    const row = form.read(reading);
    if (plan.hasForeign) this.#catalogue.checkForeign(reading, row);
    return {
      row,
      remarks: [...reading.remarks, ...this.#catalogue.unreadIn(reading, row)],
      unreadBy: (reads) => reading.unreadBy(reads),
    };
  }

  /** Gives the names that differ from a field's only in case and spacing that field's spelling. */
  respell(names: readonly string[]): string[] {
    const given = new Set(names);
    return names.map((name) => {
      const usual = this.#byPlainName.get(plainName(name));
      return usual === undefined || given.has(usual) || this.names.includes(name) ? name : usual;
    });
  }

  /** Whether rows with these names can have a form, or else are refused for a cause that their values tell. */
  accepts(names: readonly string[]): boolean {
    return this.#formsWith(names).length > 0 || (this.#explainsPairs && holdPreferences(names));
  }

  /** Throws if a field could be either of two. */
  checkDistinct(names: readonly string[]): void {
    const twice = names.find((name, at) => this.names.includes(name) && names.indexOf(name) !== at);
    if (twice !== undefined) throw badInput(`two fields are named ${quoted(twice)}. Rename the one that is not meant`);
  }

  unknownForm(row: Record<string, unknown>): Error {
    return this.#unknownForm(row, []);
  }

  /** The fields of which a row needs some, for messages. */
  get needs(): string {
    return this.#forms
      .filter((form) => this.#catalogue.standard.includes(form))
      .map((form) => this.#wanted(form).map((field) => quoted(this.#nameOf.get(field) ?? field)))
      .map((fields) => fields.join(' and '))
      .join(', or ');
  }

  get #explainsPairs(): boolean {
    return this.#catalogue === SUPERVISED && this.#mapped.length === 0;
  }

  #unknownForm(row: Record<string, unknown>, ofFile: readonly Remark[]): Error {
    const fix = `Say what your fields are with ${option('columns')} FIELD=YOUR_NAME, with a FIELD such as ${this.#catalogue.mainFields}`;
    const isPrompt = this.#explainsPairs && row.prompt !== undefined;
    const other = isPrompt ? `. A prompt without an answer is for ${option('objective')} grpo` : '';
    return badInput(`the row has ${fieldsFound(row, ofFile)}, but needs ${this.needs}. ${fix}${other}`);
  }

  /** A mapped name is required even for an optional field, or a typing mistake would drop that field silently. */
  #wanted({ required }: Form): string[] {
    return [...new Set([...required, ...this.#mapped])];
  }

  #formsWith(names: readonly string[]): Form[] {
    const has = (field: string) => this.#nameOf.has(field) && names.includes(this.#nameOf.get(field) as string);
    return this.#mapped.every(has) ? this.#forms.filter(({ required }) => required.every(has)) : [];
  }

  #planFor(keys: readonly string[]): Plan {
    const signature = JSON.stringify(keys);
    const known = this.#plans.get(signature);
    if (known) return known;
    const names = this.respell(keys);
    this.checkDistinct(names);
    const keyOf = new Map<string, string>();
    for (const [field, name] of this.#nameOf) {
      const key = keys[names.indexOf(name)];
      if (key !== undefined) keyOf.set(field, key);
    }
    const fields = [...keyOf.keys()];
    const hasForeign = fields.some((field) => FOREIGN_FIELDS.includes(field));
    const plan = { keys, keyOf, fields, forms: this.#formsWith(names), hasForeign };
    if (this.#plans.size >= MOST_PLANS) this.#plans.clear();
    this.#plans.set(signature, plan);
    return plan;
  }
}
