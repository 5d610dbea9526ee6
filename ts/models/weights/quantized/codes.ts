// Floats of 4 and 8 bits, as the Open Compute Project defines them, and how they become ordinary ones.
import { type CodePlace, native } from '../../../native/index.js';
import type { Weights } from '../../../safetensors/reader.js';
import { type Device, type Shape, scope, type Tensor, tensor } from '../../../tensor/index.js';
import { full, zeros } from '../../../tensor/ops/general.js';
import { sizeOf } from '../../../tensor/tensor.js';

/** A weight that the files hold as codes and scales. */
export interface CodedTensor {
  /** The name and the shape that it has in a model that is not quantized. */
  readonly name: string;
  readonly shape: Shape;
  /** The stored tensors that it stands for. */
  readonly sources: readonly string[];
  /** Fills `target` with its flat elements from `start` on. */
  readInto(files: Weights, start: number, target: Tensor): void;
  /** Only in NF4: some of its blocks, as `nf4Quantize` packs them. */
  readBlocks?(files: Weights, first: number, count: number, device: Device): Tensor;
}

/** What each code stands for. `special` gives the magnitudes that are not finite. */
function levelsOf(exponentBits: number, mantissaBits: number, special: (code: number) => number | undefined) {
  const [magnitudes, steps, bias] = [
    2 ** (exponentBits + mantissaBits),
    2 ** mantissaBits,
    2 ** (exponentBits - 1) - 1,
  ];
  const positive = Array.from({ length: magnitudes }, (_, code) => {
    const [exponent, fraction] = [Math.floor(code / steps), (code % steps) / steps];
    return special(code) ?? (exponent === 0 ? 2 * fraction : 1 + fraction) * 2 ** (exponent - bias);
  });
  return Float32Array.of(...positive, ...positive.map((value) => -value));
}

export const E2M1 = levelsOf(2, 1, () => undefined);
export const E4M3 = levelsOf(4, 3, (code) => (code === 0x7f ? NaN : undefined));
export const E5M2 = levelsOf(5, 2, (code) => (code < 0x7c ? undefined : code === 0x7c ? Infinity : NaN));
const E8M0 = Float32Array.from({ length: 256 }, (_, code) => (code === 0xff ? NaN : 2 ** (code - 127)));

/** Fills `target` with the codes' levels times their blocks' scales, which are multiplied in f32 as in transformers. */
export function widenInto(target: Tensor, codes: Tensor, levels: Float32Array, scales: Tensor, place: CodePlace): void {
  using table = tensor(levels, { device: target.device });
  native.widen(codes.handle, table.handle, scales.handle, place, target.handle);
}

/** The types of scales that are a byte each, which is a power of two's exponent. */
export const EXPONENT_TYPES: readonly string[] = ['U8', 'F8_E8M0'];

/** Stored scales from `start` on, in f32. */
export function readScales(files: Weights, name: string, start: number, shape: Shape, device: Device): Tensor {
  return scope(() => {
    const [scales, columns] = [zeros(shape, { device }), sizeOf(shape)];
    if (EXPONENT_TYPES.includes(files.tensors.get(name)?.dtype ?? '')) {
      const inOneBlock = { start: 0, columns, blockRows: 1, blockColumns: columns };
      widenInto(scales, files.readBytes(name, start, columns, device), E8M0, full([1, 1], 1, scales), inOneBlock);
    } else {
      files.readInto(name, start, scales);
    }
    return scales;
  });
}
