// Each target tries one input in `folder`, throws at a fault, and returns whether the input was accepted.
import assert from 'node:assert/strict';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { crc32 } from 'node:zlib';
import { Mesh, ops, scope, shard, world } from '../../dist/index.js';
import { FORMAT_VERSION } from '../../dist/records/format/manifest.js';
import { StoredRecord } from '../../dist/records/format/stored-record.js';
import { Weights } from '../../dist/safetensors/reader.js';
import { joined, Model, ownPartsOf, partsOf, restored } from '../records/support.js';
import { range } from '../support/arrays.js';
import { mutateBytes, mutateJson } from './mutate.js';
import { unlessRefused } from './outcome.js';

const NAMES = ['manifest.json', 'rank-00000.safetensors', 'rank-00001.safetensors'];
const FIXTURES = range(FORMAT_VERSION).map((index) => {
  const read = (name) => readFileSync(new URL(`../fixtures/format-${index + 1}/${name}`, import.meta.url));
  const { record, own = { buffers: {}, counts: {} } } = JSON.parse(read('expected.json'));
  return { files: NAMES.map((name) => read(`record/${name}`)), expected: { record, own } };
});
const anyFormat = (dice) => FIXTURES[dice.below(FIXTURES.length)];
const WORDS = 'f32 f64 bf16 i64 bool fingerprint gradient otherReplicas otherRanks state $bigint $number'.split(' ');

function signed(manifest) {
  const { checksum: _, ...fields } = { ...manifest };
  const rest = JSON.stringify(fields).slice(1);
  return `{"checksum":${crc32(rest)},\n${rest}`;
}

function split(file) {
  const end = 8 + Number(file.readBigUInt64LE());
  return [JSON.parse(file.subarray(8, end)), file.subarray(end)];
}

function headerOf(json) {
  const text = Buffer.from(JSON.stringify(json));
  return Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(text.length)).buffer), text]);
}

/** Verifies a record, restores it, and gives all of its values. */
async function opened(folder, files) {
  for (const [at, name] of NAMES.entries()) writeFileSync(join(folder, name), files[at]);
  const record = await unlessRefused(() => new StoredRecord(folder));
  if (!record) return undefined;
  await unlessRefused(() => record.verify());
  record[Symbol.dispose]();
  const model = shard(new Model(), new Mesh(world()), { seed: 1 });
  const training = await unlessRefused(() =>
    restored(folder, world(), { model: () => model, mergeStates: (all) => all }),
  );
  const values =
    training &&
    JSON.stringify({ record: training.window && joined([partsOf(training)]), own: joined([ownPartsOf(training)]) });
  const sharded = Object.values(training?.shardedTensors ?? {}).flatMap((held) => [...held.values()]);
  for (const part of [
    ...Object.values(training?.tensors ?? {}),
    ...sharded,
    training?.window,
    training?.optimizer,
    model,
  ])
    part?.[Symbol.dispose]();
  return values;
}

/** A checksum that was made again lets the change reach the checks behind it. */
export async function manifest(dice, folder) {
  const { files } = anyFormat(dice);
  const changed = signed(mutateJson(dice, JSON.parse(files[0]), WORDS));
  return (await opened(folder, files.with(0, changed))) !== undefined;
}

export async function shardHeader(dice, folder) {
  const { files } = anyFormat(dice);
  const [manifest, [json, data]] = [JSON.parse(files[0]), split(files[1])];
  const header = headerOf(mutateJson(dice, json, WORDS));
  manifest.files[0].bytes = header.length + data.length;
  manifest.files[0].checksum = crc32(data.subarray(json.checksums.data_offsets[0]), crc32(header));
  return (await opened(folder, [signed(manifest), Buffer.concat([header, data]), files[2]])) !== undefined;
}

export async function recordBytes(dice, folder) {
  const { files, expected } = anyFormat(dice);
  const at = dice.below(files.length);
  const values = await opened(folder, dice.oneIn(10) ? files : files.with(at, mutateBytes(dice, files[at])));
  if (values !== undefined) assert.deepEqual(JSON.parse(values), expected);
  return values !== undefined;
}

const HEADER = {
  __metadata__: { format: 'pt' },
  a: { dtype: 'F32', shape: [2, 3], data_offsets: [0, 24] },
  b: { dtype: 'F32', shape: [], data_offsets: [24, 28] },
  c: { dtype: 'BF16', shape: [0, 4], data_offsets: [28, 28] },
  d: { dtype: 'U8', shape: [4], data_offsets: [28, 32] },
};
const DATA = Buffer.from(Float32Array.of(1, 2, 3, 4, 5, 6, 7, 8).buffer);

export async function safetensors(dice, folder) {
  const way = dice.below(4);
  const index = { weight_map: { a: 'part.safetensors', b: 'part.safetensors' } };
  const whole = Buffer.concat([headerOf(way < 2 ? mutateJson(dice, HEADER, WORDS) : HEADER), DATA]);
  const [path, file] = [join(folder, 'part.safetensors'), way === 2 ? mutateBytes(dice, whole) : whole];
  writeFileSync(path, file);
  if (way === 3) writeFileSync(join(folder, 'model.safetensors.index.json'), JSON.stringify(mutateJson(dice, index)));
  const weights = await unlessRefused(() => (way === 3 ? Weights.open(folder) : Weights.openFile(path)));
  if (!weights) return false;
  const [header, data] = split(file);
  for (const [name, { shape, dtype }] of weights.tensors) {
    if (dtype !== 'f32' || shape.includes(0)) continue;
    const values = scope(() => {
      const target = ops.zeros([shape.reduce((size, one) => size * one, 1)]);
      weights.readInto(name, 0, target);
      return target.toArray();
    });
    const bytes = Uint8Array.from(data.subarray(...header[name].data_offsets));
    assert.deepEqual(values, [...new Float32Array(bytes.buffer)]);
  }
  weights.dispose();
  return true;
}
