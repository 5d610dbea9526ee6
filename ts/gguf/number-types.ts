// The types in which a GGUF file holds weights, and their bytes.
import { checkStorable, magnitudeOf, notSaved, rangeFault } from '../models/weights/magnitude.js';
import { native } from '../native/index.js';
import { type Tensor, tensor } from '../tensor/index.js';
import { cast } from '../tensor/ops/general.js';

const BLOCK = 32;
const GREATEST_CODE = 127;

/** `id` is ggml's number for a tensor of the type, and `fileType` llama.cpp's for a file that is mostly of it. */
export const NUMBER_TYPES = {
  f32: { id: 0, fileType: 0, block: 1, bytes: 4 },
  f16: { id: 1, fileType: 1, block: 1, bytes: 2 },
  bf16: { id: 30, fileType: 32, block: 1, bytes: 2 },
  q8_0: { id: 8, fileType: 7, block: BLOCK, bytes: 2 + BLOCK },
} as const;
export type NumberType = keyof typeof NUMBER_TYPES;

function floatBytes(values: Tensor, type: Exclude<NumberType, 'q8_0'>): Uint8Array {
  const bytes = new Uint8Array(values.size * NUMBER_TYPES[type].bytes);
  native.readBytes(cast(values, type).handle, bytes);
  return bytes;
}

/** Each block is a scale in f16, and then a signed byte for each value. */
function quantize(values: Float32Array): Uint8Array {
  const scales = new Float32Array(values.length / BLOCK);
  const bytes = new Uint8Array(scales.length * NUMBER_TYPES.q8_0.bytes);
  for (let block = 0; block < scales.length; block++) {
    const [from, to] = [block * BLOCK, block * NUMBER_TYPES.q8_0.bytes + 2];
    let greatest = 0;
    for (let at = 0; at < BLOCK; at++) greatest = Math.max(greatest, Math.abs(values[from + at] as number));
    const scale = Math.fround(greatest / GREATEST_CODE);
    const inverse = scale === 0 ? 0 : Math.fround(1 / scale);
    scales[block] = scale;
    for (let at = 0; at < BLOCK; at++) {
      const code = Math.fround((values[from + at] as number) * inverse);
      // The store drops the fraction, so a half goes away from zero, as in llama.cpp.
      bytes[to + at] = code + 0.5 * Math.sign(code);
    }
  }
  const halves = new Uint16Array(floatBytes(tensor(scales, { device: 'cpu' }), 'f16').buffer);
  const blocks = new Uint16Array(bytes.buffer);
  for (let block = 0; block < halves.length; block++)
    blocks[(block * NUMBER_TYPES.q8_0.bytes) / 2] = halves[block] as number;
  return bytes;
}

/** The bytes of whole blocks of f32 values, which are refused unless they stay finite. Call it in a scope. */
export function encode(kind: 'model' | 'adapter', name: string, values: Tensor, type: NumberType): Uint8Array {
  if (type !== 'q8_0') {
    checkStorable(kind, name, values, type);
    return floatBytes(values, type);
  }
  const fault = rangeFault(`a scale of its ${name}`, magnitudeOf(values) / GREATEST_CODE, 'f16');
  if (fault) throw notSaved(kind, fault);
  return quantize(values.read() as Float32Array);
}
