// The tiny models that __test__/scripts/fixtures/models.py writes, and ways to look at a model's files and results.
import { cpSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { loadDecoder, noGrad, saveDecoder, scope } from '../../dist/index.js';
import { scratchFolder } from '../support/scratch.js';

export const fixturePath = (...names) => join(fileURLToPath(new URL('../fixtures/models', import.meta.url)), ...names);
export const readJson = (...path) => JSON.parse(readFileSync(join(...path), 'utf8'));
export const CASES = readdirSync(fixturePath()).filter((name) => !name.endsWith('.json'));
export const expectedOf = (name) => readJson(fixturePath(name, 'expected.json'));
export const isNested = (name) => 'text_config' in readJson(fixturePath(name, 'config.json'));

/** A folder with a case's config, changed by `fields`, and unless `weights` is false its other files. */
export function variantOf(t, name, fields = {}, { weights = true } = {}) {
  const folder = scratchFolder(t);
  if (weights) cpSync(fixturePath(name), folder, { recursive: true });
  const config = { ...readJson(fixturePath(name, 'config.json')), ...fields };
  writeFileSync(join(folder, 'config.json'), JSON.stringify(config));
  return folder;
}

/** A decoder with its values, in evaluation mode, that is freed when the test ends. */
export async function open(t, folder, options) {
  const decoder = await loadDecoder(folder, options);
  t.teardown(() => decoder.dispose());
  return decoder.initialize().train(false);
}

export function packed(documents) {
  const boundaries = [0];
  for (const { length } of documents) boundaries.push(boundaries.at(-1) + length);
  return { tokens: Int32Array.from(documents.flat()), boundaries };
}

export const logitsOf = (decoder, documents, input) =>
  scope(() => noGrad(() => decoder.head.call(decoder.call({ ...packed(documents), ...input }).hidden).toArray()));

/** The largest difference, as a share of the largest expected value. */
export function relativeError(found, expected) {
  if (found.length !== expected.length) return Infinity;
  const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  return largest(expected.map((value, at) => found[at] - value)) / (largest(expected) || 1);
}

/** Rounding in f32 stays below a tenth of this on the tiny models. */
const F32_TOLERANCE = 1e-4;

export function assertNear(t, found, expected, what, tolerance = F32_TOLERANCE) {
  const error = relativeError(found, expected);
  t.true(error <= tolerance, `${what}: off by ${error} of the largest value`);
}

/** The tensors in a folder's safetensors files that start with `prefix`, read without the code under test. */
export function storedTensors(folder, prefix = 'model') {
  const files = readdirSync(folder).filter((name) => name.startsWith(prefix) && name.endsWith('.safetensors'));
  const entries = files.flatMap((name) => {
    const file = readFileSync(join(folder, name));
    const data = 8 + Number(file.readBigUInt64LE());
    const { __metadata__, ...header } = JSON.parse(file.toString('utf8', 8, data));
    return Object.entries(header).map(
      ([
        key,
        {
          dtype,
          shape,
          data_offsets: [from, to],
        },
      ]) => [key, { dtype, shape, bytes: file.subarray(data + from, data + to) }],
    );
  });
  return Object.fromEntries(entries);
}

export function floatsOf({ dtype, bytes }) {
  const { buffer } = Uint8Array.from(bytes);
  const wide = dtype === 'BF16' ? Uint32Array.from(new Uint16Array(buffer), (bits) => bits << 16).buffer : buffer;
  return Array.from(new Float32Array(wide));
}

/** A folder like a case's, whose tensors are what `change` makes of them. */
export function withTensors(t, name, change, fields) {
  const folder = variantOf(t, name, fields, { weights: false });
  const tensors = Object.entries(change(storedTensors(fixturePath(name))));
  let end = 0;
  const described = tensors.map(([key, { dtype, shape, bytes }]) => {
    end += bytes.length;
    return [key, { dtype, shape, data_offsets: [end - bytes.length, end] }];
  });
  const header = Buffer.from(JSON.stringify(Object.fromEntries(described)));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(header.length));
  const contents = Buffer.concat([length, header, ...tensors.map(([, { bytes }]) => bytes)]);
  writeFileSync(join(folder, 'model.safetensors'), contents);
  return folder;
}

/** Our name for the type of a case's files. Routers in f32 come first in them. */
export const dtypeOf = (name) =>
  Object.values(storedTensors(fixturePath(name)))
    .at(-1)
    .dtype.toLowerCase();

/** A new folder with the decoder's export. */
export function saved(t, decoder, options) {
  const folder = join(scratchFolder(t), 'model');
  saveDecoder(decoder, folder, options);
  return folder;
}
