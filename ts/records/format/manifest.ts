// The manifest of a record. docs/checkpoints.md describes the format.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { crc32 } from 'node:zlib';
import { z } from 'zod';
import { messageOf, ShardlineError } from '../../native/index.js';
import { isFile, isFolder, isRecord, withIoErrors } from '../../support/files.js';
import { sizeOf } from '../../tensor/tensor.js';

export const MANIFEST_FILE = 'manifest.json';
const FORMAT = 'shardline-record';
export const FORMAT_VERSION = 2;
/** For the caller's tensors. A "/" would let two of them have one name in a shard file. */
export const TENSOR_NAME = /^[^/]+$/;

const count = z.int().nonnegative();
const checksum = count.max(2 ** 32 - 1);
const dtype = z.enum(['f32', 'bf16', 'f16', 'f64', 'i32', 'i64', 'bool']);
/** A file's index, and the flat range of the parameter that it holds. */
const pieces = z.array(z.tuple([count, count, count]));

const BLOCKS = z.strictObject({
  size: count.min(1),
  slots: z.record(z.string(), z.strictObject({ dtype, width: count.min(1) })),
});

const PARAMETER = z.strictObject({
  path: z.string(),
  shape: z.array(count),
  dtype,
  trainable: z.boolean(),
  pieces,
  /** In place of pieces, for a frozen parameter that is not stored. */
  fingerprint: checksum.optional(),
  /** `pieces` are the first replica's sum. Each of `unreduced` is a further term, from one rank, so these overlap. */
  gradient: z
    .strictObject({
      dtype: z.enum(['f32', 'f64']),
      pieces,
      otherReplicas: z.array(pieces).optional(),
      unreduced: pieces.optional(),
    })
    .optional(),
  state: z
    .strictObject({ step: count.min(1), slots: z.array(z.string()), master: z.boolean(), blocks: BLOCKS.optional() })
    .optional(),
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

const tensorName = z.string().regex(TENSOR_NAME);
const WHOLE = z.strictObject({ name: tensorName, shape: z.array(count), dtype, pieces });
const PART = z.strictObject({ path: z.string(), dtype, pieces });

/** Each version has only added optional fields, so one schema reads them all. */
const MANIFEST = z.strictObject({
  version: count.min(1),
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
  /** Only if the ranks' states differ. `state` is then the first rank's. */
  otherRanks: z.array(z.strictObject({ state: z.unknown().optional() })).optional(),
  parameters: z.array(PARAMETER),
  tensors: z.array(WHOLE).optional(),
  shardedTensors: z.array(z.strictObject({ name: tensorName, parts: z.array(PART) })).optional(),
});

export type Manifest = z.output<typeof MANIFEST>;
export type StoredParameter = z.output<typeof PARAMETER>;
export type StoredGroup = z.output<typeof GROUP>;
export type StoredWhole = z.output<typeof WHOLE>;
export type StoredPart = z.output<typeof PART>;
export type Piece = StoredParameter['pieces'][number];

/** The record is not as it was written. Another one may still be whole. */
export const damaged = (message: string): ShardlineError => new ShardlineError('format', message);

const firstLineFor = (rest: string | Buffer): string => `{"checksum":${crc32(rest)},\n`;

/** A line for each field, and for each item of a list. The first line holds the checksum of all others. */
export function manifestText(manifest: Omit<Manifest, 'version'>): string {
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

const hasRepeats = (names: readonly string[]): boolean => new Set(names).size !== names.length;

function problemIn({ parameters, files, otherRanks, tensors = [], shardedTensors = [] }: Manifest): string | undefined {
  if (hasRepeats(parameters.map(({ path }) => path))) return 'it lists a parameter twice';
  const names = [tensors, shardedTensors].map((list) => list.map(({ name }) => name));
  const paths = shardedTensors.map(({ parts }) => parts.map(({ path }) => path));
  if ([...names, ...paths].some(hasRepeats)) return 'it lists a tensor twice';
  if (otherRanks && otherRanks.length + 1 !== files.length) return 'it has another number of states than of ranks';

  /** `wanted` is how many elements they must hold, if that is fixed. */
  const problemOf = (name: string, ranges: readonly Piece[], size: number, wanted?: number): string | undefined => {
    const held = coverage(ranges, size);
    if (held === undefined || held !== (wanted ?? held)) return `the pieces of ${name} do not fit its shape`;
    return ranges.some(([file]) => file >= files.length) ? `${name} is in an unlisted file` : undefined;
  };
  const sizes = new Map(parameters.map(({ path, shape }) => [path, sizeOf(shape)]));
  return [
    ...parameters.flatMap(({ path, shape, pieces, fingerprint, gradient }) => {
      const { otherReplicas = [], unreduced = [] } = gradient ?? {};
      if (hasRepeats(unreduced.map(([file]) => String(file)))) return `it lists a rank's gradient of ${path} twice`;
      const [size, sums] = [
        sizeOf(shape),
        [gradient?.pieces ?? [], ...otherReplicas, ...unreduced.map((one) => [one])],
      ];
      const ofWeight = problemOf(path, pieces, size, fingerprint === undefined ? size : 0);
      return [ofWeight, ...sums.map((sum) => problemOf(path, sum, size))];
    }),
    ...tensors.map(({ name, shape, pieces }) => problemOf(name, pieces, sizeOf(shape), sizeOf(shape))),
    ...shardedTensors.flatMap(({ name, parts }) =>
      parts.map(({ path, pieces }) => {
        const size = sizes.get(path);
        return size === undefined ? `${name} has ${path}, which is no parameter` : problemOf(name, pieces, size, size);
      }),
    ),
  ].find(Boolean);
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
  const { checksum: _, format, ...fields } = isRecord(json) ? json : ({} as Record<string, unknown>);
  const { version } = fields;
  if (format === FORMAT && typeof version === 'number' && version > FORMAT_VERSION) {
    const doubt = isSound ? '' : ', unless the file is damaged, since it also fails its checksum';
    const versions = `${path} has format version ${version}, but this Shardline reads up to ${FORMAT_VERSION}`;
    throw new ShardlineError('unsupported', `${versions}; upgrade Shardline${doubt}`);
  }
  if (!isSound) throw damaged(`${path} is damaged or was edited: it fails its checksum`);
  if (format !== FORMAT) throw damaged(`${path} is not the manifest of a record`);
  const { data, error } = MANIFEST.safeParse(fields);
  const problem = data ? problemIn(data) : `${error.issues[0]?.path.join('.')}: ${error.issues[0]?.message}`;
  if (!data || problem) throw damaged(`${path} is not valid: ${problem}`);
  return data;
}
