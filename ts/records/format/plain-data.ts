// Plain data as JSON. Bigints and the numbers that JSON lacks become objects with one key that starts with "$".
import { ShardlineError } from '../../native/index.js';
import { isRecord } from '../../support/files.js';

const MAX_DEPTH = 100;
const SPECIAL_NUMBERS = ['NaN', 'Infinity', '-Infinity', '-0'];

export const isPlain = (value: unknown): value is Record<string, unknown> =>
  isRecord(value) && [Object.prototype, null].includes(Object.getPrototypeOf(value));

/** Refuses what would not come back as it is. Fields that are undefined are left out. */
export function toJson(value: unknown, path: string, depth = 0): unknown {
  if (typeof value === 'bigint') return { $bigint: String(value) };
  if (Object.is(value, -0)) return { $number: '-0' };
  if (typeof value === 'number') return Number.isFinite(value) ? value : { $number: String(value) };
  if (value === null || typeof value === 'string' || typeof value === 'boolean') return value;
  if (depth === MAX_DEPTH) {
    throw new ShardlineError('argument', `${path.slice(0, 60)}… contains itself, or is over ${MAX_DEPTH} levels deep`);
  }
  if (Array.isArray(value)) return Array.from(value, (item, index) => toJson(item, `${path}[${index}]`, depth + 1));
  if (isPlain(value)) {
    const fields = Object.entries(value).filter(([, field]) => field !== undefined);
    return Object.fromEntries(
      fields.map(([key, field]) => [key.startsWith('$') ? `$${key}` : key, toJson(field, `${path}.${key}`, depth + 1)]),
    );
  }
  const kind = value === undefined ? 'undefined' : `a ${Object(value).constructor?.name ?? typeof value}`;
  const fix = 'use numbers, bigints, strings, booleans, null, arrays and plain objects';
  throw new ShardlineError('argument', `${path} is ${kind}, which a record cannot hold; ${fix}`);
}

export function fromJson(json: unknown, depth = 0): unknown {
  if (depth > MAX_DEPTH) throw new ShardlineError('format', `a record's state is over ${MAX_DEPTH} levels deep`);
  if (Array.isArray(json)) return json.map((item) => fromJson(item, depth + 1));
  if (!isRecord(json)) return json;
  const { $bigint, $number } = json;
  if (typeof $bigint === 'string' && /^-?\d+$/.test($bigint)) return BigInt($bigint);
  if (typeof $number === 'string' && SPECIAL_NUMBERS.includes($number)) return Number($number);
  return Object.fromEntries(
    Object.entries(json).map(([key, field]) => [key.replace(/^\$/, ''), fromJson(field, depth + 1)]),
  );
}

export interface Difference {
  /** Such as `.clip.limit`. */
  readonly path: string;
  readonly a: string;
  readonly b: string;
}

/** The first field in which two JSON values differ, with both of its values as text. */
export function firstDifference(a: unknown, b: unknown, path = ''): Difference | undefined {
  const areLists = Array.isArray(a) && Array.isArray(b) && [...a, ...b].some(isRecord);
  if ((isRecord(a) && isRecord(b)) || areLists) {
    const [left, right] = [new Map(Object.entries(a)), new Map(Object.entries(b))];
    for (const key of new Set([...left.keys(), ...right.keys()])) {
      const found = firstDifference(left.get(key), right.get(key), areLists ? `${path}[${key}]` : `${path}.${key}`);
      if (found) return found;
    }
    return undefined;
  }
  const [textOfA = 'not set', textOfB = 'not set'] = [JSON.stringify(a), JSON.stringify(b)];
  return textOfA === textOfB ? undefined : { path, a: textOfA.slice(0, 200), b: textOfB.slice(0, 200) };
}
