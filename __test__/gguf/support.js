// Tiny models with a tokenizer, and a reader of GGUF files that shares nothing with the writer.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { addAdapter, exportCheckpoint, loadDecoder, saveAdapter, saveDecoder } from '../../dist/index.js';
import { normal, uniform } from '../../dist/nn/initializers.js';
import { scratchFolder } from '../support/scratch.js';
import { TOKENIZERS, writeTokenizer } from './tokenizers.js';

/** Norms and biases are random too, so that none can be left out or mixed up unseen. */
function randomize(parameters) {
  for (const parameter of parameters) {
    const vector = /bias/i.test(parameter.path) ? uniform(-0.3, 0.3) : uniform(0.4, 1.2);
    parameter.reset({ initializer: parameter.shape.length === 1 ? vector : normal(0.2) });
  }
}

export async function tinyModel(t, config, { tokenizer = TOKENIZERS['gpt-2'](), head, ...options } = {}) {
  const [start, folder] = [scratchFolder(t), join(scratchFolder(t), 'model')];
  writeFileSync(join(start, 'config.json'), JSON.stringify(config));
  writeTokenizer(start, tokenizer, options);
  const decoder = await loadDecoder(start, { fromScratch: true, head });
  randomize(decoder.parameters());
  saveDecoder(decoder.initialize(), folder);
  decoder.dispose();
  return folder;
}

export async function tinyAdapter(t, model, options, saving) {
  const [decoder, folder] = [await loadDecoder(model), join(scratchFolder(t), 'adapter')];
  addAdapter(decoder, { rank: 4, alpha: 1, rslora: true, ...options });
  randomize(decoder.parameters().filter(({ trainable }) => trainable));
  saveAdapter(decoder.initialize(), folder, saving);
  decoder.dispose();
  return folder;
}

/** The new folder, and the warnings. */
export async function toGguf(t, source, options) {
  const [out, warnings] = [join(scratchFolder(t), 'gguf'), []];
  await exportCheckpoint(
    source,
    { out, format: 'gguf', ...options },
    { onWarning: (warning) => warnings.push(warning) },
  );
  return { out, warnings, model: join(out, 'model.gguf'), adapter: join(out, 'adapter.gguf') };
}

function half(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, (bits & 1023) / 1024];
  return (bits >> 15 ? -1 : 1) * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}

const ELEMENTS = {
  0: ['f32', (data, at) => data.readFloatLE(4 * at)],
  1: ['f16', (data, at) => half(data.readUInt16LE(2 * at))],
  8: ['q8_0', (data, at) => half(data.readUInt16LE(34 * (at >> 5))) * data.readInt8(34 * (at >> 5) + 2 + (at % 32))],
  30: ['bf16', (data, at) => Buffer.from([0, 0, data[2 * at], data[2 * at + 1]]).readFloatLE()],
};

export function readGguf(path) {
  const file = readFileSync(path);
  let at = 8;
  const next = (length) => {
    at += length;
    return file.subarray(at - length, at);
  };
  const [u32, u64] = [() => next(4).readUInt32LE(), () => Number(next(8).readBigUInt64LE())];
  const text = () => next(u64()).toString();
  const several = (length, read) => Array.from({ length }, read);
  const READERS = {
    4: u32,
    5: () => next(4).readInt32LE(),
    6: () => next(4).readFloatLE(),
    7: () => next(1)[0] === 1,
    8: text,
    9: () => ((read) => several(u64(), read))(READERS[u32()]),
  };
  const [tensorCount, settingCount] = [u64(), u64()];
  const metadata = Object.fromEntries(several(settingCount, () => [text(), READERS[u32()]()]));
  const listed = several(tensorCount, () => [text(), several(u32(), u64).reverse(), ELEMENTS[u32()], u64()]);
  const tensors = listed.map(([name, shape, [type, element], offset]) => {
    const data = file.subarray(32 * Math.ceil(at / 32) + offset);
    const size = shape.reduce((all, length) => all * length);
    return [name, { shape, type, values: () => several(size, (_, index) => element(data, index)) }];
  });
  return { metadata, tensors: Object.fromEntries(tensors) };
}
