import { LosslessNumber, parse, stringify } from 'lossless-json';

type Fields = Record<string, unknown>;

const parseFields = (json: string): Fields =>
  parse(json, null, { onDuplicateKey: ({ newValue }) => newValue }) as Fields;

/**
 * Changes fields of a JSON object, and removes those that are `undefined`. Numbers keep their spelling, since transformers
 * refuses 0 where it wants 0.0.
 */
export function withFields(json: string, changes: Record<string, unknown>): string {
  return `${stringify({ ...parseFields(json), ...changes }, null, 2)}\n`;
}

/** The same on one line, without its line feed. */
export const lineWithFields = (json: string, changes: Record<string, unknown>): string =>
  stringify({ ...parseFields(json), ...changes }) as string;

/** The fields of an object within a JSON object, as `withFields` takes them. */
export const sectionOf = (json: string, name: string): Fields => parseFields(json)[name] as Fields;

/** A value for `withFields` that Python reads as a float, even if it is whole. */
export const asFloat = (value: number): unknown => new LosslessNumber(String(value).replace(/^-?\d+$/, '$&.0'));
