// The manifest of a record. docs/checkpoints.md describes the format.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { crc32 } from 'node:zlib';
import { z } from 'zod';
import { messageOf, ShardlineError } from '../native/index.js';
import { sizeOf } from '../tensor/tensor.js';
import { isFile, isFolder, isRecord, withIoErrors } from './files.js';

export const MANIFEST_FILE = 'manifest.json';
const FORMAT = 'shardline-record';
export const FORMAT_VERSION = 1;

const count = z.int().nonnegative();
const checksum = count.max(2 ** 32 - 1);
const dtype = z.enum(['f32', 'bf16', 'f16', 'f64', 'i32', 'i64', 'bool']);
/** A file's index, and the flat range of the parameter that it holds. */
const pieces = z.array(z.tuple([count, count, count]));

const PARAMETER = z.strictObject({
  path: z.string(),
  shape: z.array(count),
  dtype,
  trainable: z.boolean(),
  pieces,
  /** In place of pieces, for a frozen parameter that is not stored. */
  fingerprint: checksum.optional(),
  gradient: z.strictObject({ dtype: z.enum(['f32', 'f64']), pieces }).optional(),
  state: z.strictObject({ step: count.min(1), slots: z.array(z.string()), master: z.boolean() }).optional(),
});

const GROUP = z.strictObject({
  algorithm: z.string(),
  parameters: z.array(z.string()),
  lr: z.number().nonnegative(),
  settings: z.record(z.string(), z.unknown()),
});

const WINDOW = z.strictObject({
  weighted: z.boolean(),
  lossScale: z.number().positive(),
  precision: z.enum(['f32', 'f64']),
  microbatches: count,
  count: z.string().regex(/^\d{1,19}$/),
  weight: z.number().nonnegative(),
});

const MANIFEST = z.strictObject({
  files: z.array(
    z.strictObject({
      name: z.string().regex(/^\w[\w-]*\.safetensors$/, "must be a plain file name in the record's folder"),
      bytes: count,
      checksum,
    }),
  ),
  optimizer: z.array(GROUP).optional(),
  schedule: z.strictObject({ position: count, definition: z.unknown() }).optional(),
  window: WINDOW.optional(),
  state: z.unknown().optional(),
  parameters: z.array(PARAMETER),
});

export type Manifest = z.output<typeof MANIFEST>;
export type StoredParameter = z.output<typeof PARAMETER>;
export type StoredGroup = z.output<typeof GROUP>;
export type Piece = StoredParameter['pieces'][number];

/** The record is not as it was written. Another one may still be whole. */
export const damaged = (message: string): ShardlineError => new ShardlineError('format', message);

const firstLineFor = (rest: string | Buffer): string => `{"checksum":${crc32(rest)},\n`;

/** A line for each field, and for each item of a list. The first line holds the checksum of all others. */
export function manifestText(manifest: Manifest): string {
  const format = (value: unknown): string =>
    Array.isArray(value) ? `[\n${value.map((item) => JSON.stringify(item)).join(',\n')}\n]` : JSON.stringify(value);
  const fields = Object.entries({ format: FORMAT, version: FORMAT_VERSION, ...manifest })
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `"${name}":${format(value)}`);
  const rest = `${fields.join(',\n')}}\n`;
  return firstLineFor(rest) + rest;
}

/** Whether pieces are in order, apart, and inside `size` elements; and how many elements they hold. */
export function coverage(ranges: readonly Piece[], size: number): number | undefined {
  let [end, held] = [0, 0];
  for (const [, start, length] of ranges) {
    if (start < end) return undefined;
    [end, held] = [start + length, held + length];
  }
  return end <= size ? held : undefined;
}

function problemIn({ parameters, files }: Manifest): string | undefined {
  if (new Set(parameters.map(({ path }) => path)).size !== parameters.length) return 'it lists a parameter twice';
  for (const { path, shape, pieces, fingerprint, gradient } of parameters) {
    const [size, gradientPieces] = [sizeOf(shape), gradient?.pieces ?? []];
    const isCovered = coverage(pieces, size) === (fingerprint === undefined ? size : 0);
    if (!isCovered || coverage(gradientPieces, size) === undefined) return `the pieces of ${path} do not fit its shape`;
    if ([...pieces, ...gradientPieces].some(([file]) => file >= files.length)) return `${path} is in an unlisted file`;
  }
  return undefined;
}

export function readManifest(folder: string): Manifest {
  const path = join(folder, MANIFEST_FILE);
  if (!isFolder(folder)) throw new ShardlineError('input', `there is no folder ${folder}`);
  if (!isFile(path)) throw damaged(`${folder} has no ${MANIFEST_FILE}, so it is not a whole record`);
  const bytes = withIoErrors(`read ${path}`, () => readFileSync(path));
  const restAt = bytes.indexOf('\n') + 1;
  const isSound = bytes.toString('latin1', 0, restAt) === firstLineFor(bytes.subarray(restAt));
  let json: unknown;
  try {
    json = JSON.parse(bytes.toString());
  } catch (error) {
    throw damaged(`${path} is damaged: ${messageOf(error)}`);
  }
  const { checksum: _, format, version, ...fields } = isRecord(json) ? json : ({} as Record<string, unknown>);
  if (format === FORMAT && typeof version === 'number' && version > FORMAT_VERSION) {
    const doubt = isSound ? '' : ', unless the file is damaged, since it also fails its checksum';
    const versions = `${path} has format version ${version}, but this Shardline reads up to ${FORMAT_VERSION}`;
    throw new ShardlineError('unsupported', `${versions}; upgrade Shardline${doubt}`);
  }
  if (!isSound) throw damaged(`${path} is damaged or was edited: it fails its checksum`);
  if (format !== FORMAT || version !== FORMAT_VERSION) throw damaged(`${path} is not the manifest of a record`);
  const { data, error } = MANIFEST.safeParse(fields);
  const problem = data ? problemIn(data) : `${error.issues[0]?.path.join('.')}: ${error.issues[0]?.message}`;
  if (!data || problem) throw damaged(`${path} is not valid: ${problem}`);
  return data;
}
