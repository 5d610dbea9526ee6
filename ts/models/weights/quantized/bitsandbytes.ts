// Matrices that bitsandbytes saved in NF4. NAME has two codes in each byte, `NAME.absmax` a scale for each block, and a
// tensor of JSON the rest. With double quantization the scales are codes themselves.
import { z } from 'zod';
import { native, ShardlineError } from '../../../native/index.js';
import { cutIntoRuns } from '../../../nn/runs.js';
import type { Weights } from '../../../safetensors/reader.js';
import { type Device, scope, type Tensor, tensor } from '../../../tensor/index.js';
import { transpose } from '../../../tensor/ops/general.js';
import { NF4_BLOCK, NF4_WORDS, nf4Dequantize } from '../../../tensor/ops/layers/nf4.js';
import { sizeOf } from '../../../tensor/tensor.js';
import { HEAD_TENSOR } from '../../head.js';
import { PIECE_ELEMENTS } from '../stream-parameters.js';
import type { CodedTensor } from './codes.js';

const STATE = '.quant_state.bitsandbytes__nf4';
const [BLOCK_BYTES, CODE_WORDS] = [NF4_BLOCK / 2, NF4_WORDS - 1];
/** `bnb_4bit_quant_storage` may label the codes' bytes as floats. */
const STORAGE_BYTES: Readonly<Record<string, number>> = { U8: 1, I8: 1, f16: 2, bf16: 2, f32: 4 };

const STATE_FIELDS = z.object({
  blocksize: z.number(),
  shape: z.tuple([z.int().positive(), z.int().positive()]),
  nested_blocksize: z.int().positive().optional(),
  nested_offset: z.number().optional(),
});
type State = z.infer<typeof STATE_FIELDS>;

function readState(files: Weights, name: string): State | undefined {
  const { dtype, shape } = files.tensors.get(name) ?? {};
  if (dtype !== 'U8' || !shape || sizeOf(shape) > 4096) return undefined;
  const text = Buffer.from(files.readRaw(name, 0, sizeOf(shape)), 0, sizeOf(shape)).toString();
  try {
    return STATE_FIELDS.parse(JSON.parse(text));
  } catch {
    return undefined;
  }
}

const readFloats = (files: Weights, name: string, start: number, length: number): Float32Array =>
  new Float32Array(files.readRaw(name, 4 * start, 4 * length));

function readBlockScales(files: Weights, name: string, state: State, first: number, count: number): Float32Array {
  const { nested_blocksize: size, nested_offset: offset = 0 } = state;
  if (!size) return readFloats(files, `${name}.absmax`, first, count);
  const codes = new Uint8Array(files.readRaw(`${name}.absmax`, first, count));
  const levels = readFloats(files, `${name}.nested_quant_map`, 0, 256);
  const from = Math.floor(first / size);
  const outer = readFloats(files, `${name}.nested_absmax`, from, Math.ceil((first + count) / size) - from);
  const scales = new Float32Array(count);
  for (let block = 0; block < count; block++) {
    const [level, scale] = [levels[codes[block] as number], outer[Math.floor((first + block) / size) - from]];
    scales[block] = Math.fround((level as number) * (scale as number)) + Math.fround(offset);
  }
  return scales;
}

/** The weight that `stateName` describes if it is NF4, or else what is wrong with it. */
export function nf4Tensor(stateName: string, files: Weights, isConv1d: boolean): CodedTensor | string | undefined {
  if (stateName.endsWith('.quant_state.bitsandbytes__fp4')) return `${stateName} is FP4, not NF4`;
  if (!stateName.endsWith(STATE)) return undefined;
  const [name, state] = [stateName.slice(0, -STATE.length), readState(files, stateName)];
  if (!state) return `${stateName} does not describe a matrix`;
  if (state.blocksize !== NF4_BLOCK) {
    const problem = `${name} has NF4 blocks of ${state.blocksize} values, and only ${NF4_BLOCK} are supported`;
    throw new ShardlineError('unsupported', `${problem}. Use the 16-bit model that it was made from`);
  }
  const size = sizeOf(state.shape);
  const [bytes, blocks, nested] = [Math.ceil(size / 2), Math.ceil(size / NF4_BLOCK), state.nested_blocksize];
  const codes = files.tensors.get(name);
  if (!codes || sizeOf(codes.shape) * (STORAGE_BYTES[codes.dtype] ?? 0) !== bytes)
    return `${stateName} needs its ${name} as ${bytes} bytes`;
  const others: [name: string, dtype: string, size: number][] = [
    [`${name}.absmax`, nested ? 'U8' : 'f32', blocks],
    [`${name}.quant_map`, 'f32', 16],
  ];
  if (nested) {
    others.push([`${name}.nested_absmax`, 'f32', Math.ceil(blocks / nested)], [`${name}.nested_quant_map`, 'f32', 256]);
  }
  for (const [other, dtype, count] of others) {
    const found = files.tensors.get(other);
    if (found?.dtype !== dtype || sizeOf(found.shape) !== count)
      return `${name} needs its ${other} as ${dtype}[${count}]`;
  }

  const readBlocks = (from: Weights, first: number, count: number, device: Device): Tensor => {
    const length = Math.min(count * BLOCK_BYTES, bytes - first * BLOCK_BYTES);
    const words = new Int32Array(from.readRaw(name, first * BLOCK_BYTES, length));
    const scales = new Int32Array(readBlockScales(from, name, state, first, count).buffer);
    const packed = new Int32Array(count * NF4_WORDS);
    for (let block = 0; block < count; block++) {
      for (let word = 0; word < CODE_WORDS; word++)
        packed[block * NF4_WORDS + word] = words[block * CODE_WORDS + word] ?? 0;
      packed[block * NF4_WORDS + CODE_WORDS] = scales[block] as number;
    }
    return tensor(packed, { shape: [count, NF4_WORDS], device });
  };
  // The codes always run along [outputs, inputs].
  const isTransposed = isConv1d && name !== HEAD_TENSOR;
  const widen = (from: Weights, start: number, length: number, device: Device): Tensor => {
    if (isTransposed)
      return transpose(nf4Dequantize(readBlocks(from, 0, blocks, device), state.shape)).view(start, [length]);
    const first = Math.floor(start / NF4_BLOCK);
    const count = Math.ceil((start + length) / NF4_BLOCK) - first;
    return nf4Dequantize(readBlocks(from, first, count, device), [count * NF4_BLOCK]).view(start % NF4_BLOCK, [length]);
  };
  return {
    name,
    shape: isTransposed ? state.shape.toReversed() : state.shape,
    sources: [name, stateName, ...others.map(([other]) => other)],
    readBlocks,
    readInto(from, start, target) {
      for (const { inRange, length } of cutIntoRuns(
        { start, length: target.size },
        isTransposed ? size : PIECE_ELEMENTS,
      )) {
        scope(() => {
          const values = widen(from, start + inRange, length, target.device);
          native.copyInto(target.view(inRange, [length]).handle, values.handle);
        });
      }
    },
  };
}
