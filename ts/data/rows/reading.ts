// One row while it is read: its fields, which of them were used, and what was done to it.

import { option } from '../../native/index.js';
import { badInput } from '../../support/bad-input.js';
import { type Remark, type RemarkKind, remarkOf, unreadField } from '../remarks.js';
import { type Field, isEmpty } from './fields.js';

export interface RowOptions {
  /** For each standard field, the name that it has in the files: `{ prompt: 'question' }`. */
  readonly columns?: Readonly<Record<string, string>>;
  /** Makes a prompt and a completion a user's and an assistant's turn. */
  readonly asChat?: boolean;
  /** With 'all', a prompt is trained too. */
  readonly trainOn?: string;
}

/** In `columns`, it stands for no name at all: the field is left unread. */
export const UNREAD = '-';

/** Where the fields are in rows that have the same keys. */
export interface Layout {
  readonly keys: readonly string[];
  /** The standard fields that such rows have, and the key of each. */
  readonly fields: readonly string[];
  readonly keyOf: ReadonlyMap<string, string>;
}

export interface RowField extends Field {
  /** Its standard name. */
  readonly field: string;
}

interface Unread {
  readonly remark: Remark;
  readonly value: unknown;
}

/** Cohere's and OLMo's, which only their own templates write. */
const PARTS_OF_ANSWERS = ['tool_plan', 'function_calls'];

const NONE: readonly RowField[] = [];

export class Reading {
  remarks = new Set<Remark>();
  /** The remarks to make about those fields that the chat template does not read either. */
  #forTemplate = new Set<Remark>();
  #used: string[] = [];

  /** `skipped` tells of the columns that the file has, and did not hand over. */
  constructor(
    readonly row: Readonly<Record<string, unknown>>,
    readonly layout: Layout,
    readonly options: RowOptions,
    readonly ignores: (name: string) => boolean,
    readonly skipped: readonly Remark[],
  ) {}

  /** Null counts as absent, as exported tables have it. */
  peek(field: string): unknown {
    const key = this.layout.keyOf.get(field);
    return key === undefined ? undefined : (this.row[key] ?? undefined);
  }

  /** Gives a field, which then counts as read. */
  take(field: string): RowField {
    const key = this.layout.keyOf.get(field);
    if (key !== undefined) this.#used.push(key);
    return this.#fieldOf(field);
  }

  /** Those of `fields` that hold something. */
  filled(fields: ReadonlySet<string>): readonly RowField[] {
    let found = NONE;
    for (const field of this.layout.fields)
      if (fields.has(field) && !isEmpty(this.peek(field))) found = [...found, this.#fieldOf(field)];
    return found;
  }

  /** Whether the option `columns` says where this field is. */
  isMapped(field: string): boolean {
    return (this.options.columns?.[field] ?? UNREAD) !== UNREAD;
  }

  /** The same reading for a row with further standard fields, which the row itself has inside another. */
  including(fields: Readonly<Record<string, unknown>>): Reading {
    const names = Object.keys(fields);
    const keyOf = new Map([...this.layout.keyOf, ...names.map((name) => [name, name] as const)]);
    const layout = { ...this.layout, keyOf, fields: [...keyOf.keys()] };
    const wider = new Reading({ ...this.row, ...fields }, layout, this.options, this.ignores, this.skipped);
    [wider.remarks, wider.#forTemplate, wider.#used] = [this.remarks, this.#forTemplate, this.#used];
    return wider;
  }

  remark(kind: RemarkKind, text: string): void {
    this.remarks.add(remarkOf(kind, text));
  }

  leaveToTemplate(ofMessage: string): void {
    this.#forTemplate.add(unreadField(ofMessage, 'a message'));
  }

  /** Remarks on the fields that were left to a template which does not read them. Refuses to lose a part of an answer. */
  unreadBy(reads: (field: string) => boolean): Remark[] {
    if (this.#forTemplate.size === 0) return [];
    const unread = [...this.#forTemplate].filter(({ field = '' }) => !reads(field));
    const lost = unread.find(({ field = '' }) => PARTS_OF_ANSWERS.includes(field))?.field;
    if (lost === undefined) return unread;
    const fix = `Move it into the message's "content", or train without it with ${this.without(lost)}`;
    throw badInput(`a message has "${lost}", for which the chat template has no place. ${fix}`);
  }

  /** The fields that hold something and have not been read, with their values where those are known. */
  unread(): Unread[] {
    const found: Unread[] = [];
    const add = (remark: Remark, value?: unknown) => {
      const isWanted = remark.field !== undefined && this.ignores(remark.field);
      found.push({ remark: isWanted ? { kind: remark.kind, text: remark.text } : remark, value });
    };
    for (const key of this.layout.keys)
      if (!this.#used.includes(key) && !isEmpty(this.row[key])) add(unreadField(key), this.row[key]);
    for (const remark of this.skipped) add(remark);
    return found;
  }

  /** The flag to give for more mappings, which keeps those in force. A value that is a standard field becomes its key. */
  columnsWith(changes: Readonly<Record<string, string>>): string {
    const added = Object.entries(changes).map(([field, name]) => [field, this.layout.keyOf.get(name) ?? name]);
    const kept = Object.entries(this.options.columns ?? {}).filter(
      ([field]) => !Object.values(changes).includes(field),
    );
    const all = Object.entries(Object.fromEntries([...kept, ...added]));
    const pairs = all.map(([field, name]) => `${field}=${name}`).join(',');
    return `${option('columns')} ${/^[\w=,.-]+$/.test(pairs) ? pairs : JSON.stringify(pairs)}`;
  }

  /** The flag that leaves fields unread. */
  without(...fields: string[]): string {
    return this.columnsWith(Object.fromEntries(fields.map((field) => [field, UNREAD])));
  }

  /** The one value of fields that are names for the same thing. */
  agreed<T>(fields: ReadonlySet<string>, read: (field: Field) => T): (RowField & { value: T }) | undefined {
    const filled = this.filled(fields);
    if (filled.length === 0) return undefined;
    const [first, ...others] = filled.map(({ field }) => ({
      ...this.#fieldOf(field),
      value: read(this.take(field)),
    }));
    const other = others.find(({ value }) => JSON.stringify(value) !== JSON.stringify(first?.value));
    if (!first || !other) return first;
    const fix = `Remove one, or keep ${first.name} with ${this.without(other.field)}`;
    throw badInput(`${first.name} and ${other.name} are names for the same thing, but differ. ${fix}`);
  }

  #fieldOf(field: string): RowField {
    return { field, name: `"${this.layout.keyOf.get(field) ?? field}"`, value: this.peek(field) };
  }
}
