import { native, ShardlineError } from '../../native/index.js';
import { type Device, scope, type Tensor } from '../../tensor/index.js';
import { transpose, zeros } from '../../tensor/ops/general.js';
import { NF4_BLOCK, NF4_WORDS, nf4Dequantize, nf4Quantize } from '../../tensor/ops/layers/nf4.js';
import type { MatrixShape } from '../../tensor/ops/support/gemm.js';
import { sizeOf } from '../../tensor/tensor.js';
import { type Initializer, type InitialRange, Parameter } from '../parameter.js';
import { cutIntoRuns, type RunPart } from '../runs.js';

/** An initializer of a stack of runs, from a function that makes the part of one. */
function byRuns(runLength: number, make: (part: RunPart, range: InitialRange) => Tensor): Initializer {
  return (range) => {
    const values = zeros([range.length], range);
    for (const part of cutIntoRuns(range, runLength)) {
      scope(() => native.copyInto(values.view(part.inRange, [part.length]).handle, make(part, range).handle));
    }
    return values;
  };
}

/** Reads flat elements of one of a weight's matrices in f32, in the order of `[outputs, inputs]`. */
type MatrixReader = (range: InitialRange, index: number, start: number, length: number) => Tensor;

function readerOf({ initializer }: Parameter, [outputs, inputs]: MatrixShape, transposed: boolean): MatrixReader {
  const size = outputs * inputs;
  const read: MatrixReader = (range, index, start, length) =>
    initializer({ ...range, dtype: 'f32', start: index * size + start, length });
  if (!transposed) return read;
  return (range, index, start, length) =>
    transpose(read(range, index, 0, size).reshape([inputs, outputs])).view(start, [length]);
}

/** Reads packed blocks of a weight. They are counted through all of its matrices. */
export type BlockReader = (first: number, count: number, device: Device) => Tensor;

const storedCodes = new WeakMap<Initializer, BlockReader>();

/** Says that an initializer's values stand for these codes, which quantizing then takes as they are. */
export function attachCodes(initializer: Initializer, read: BlockReader): void {
  storedCodes.set(initializer, read);
}

export const hasCodes = ({ initializer }: Parameter): boolean => storedCodes.has(initializer);

/**
 * A frozen weight in NF4: i32 `[blocks, 9]`, or one such for each expert. Blocks run along `[outputs, inputs]` from the
 * start of each matrix, whatever the layout, and a rank packs just the blocks that its shard touches.
 */
export class Nf4Weight extends Parameter {
  readonly matrix: MatrixShape;
  readonly #plain: Parameter;
  readonly #unpacked: Initializer;

  /** `transposed` says that `plain` is `[inputs, outputs]`. */
  constructor(plain: Parameter, transposed: boolean) {
    if (plain.placed) {
      throw new ShardlineError('state', `${plain} has values already; quantize before initialize() or sharding`);
    }
    const [rows = 0, columns = 0] = plain.shape.slice(-2);
    const matrix: MatrixShape = transposed ? [columns, rows] : [rows, columns];
    const [size, read] = [sizeOf(matrix), readerOf(plain, matrix, transposed)];
    const blocks = Math.ceil(size / NF4_BLOCK);
    const stored = storedCodes.get(plain.initializer);
    const packed = byRuns(blocks * NF4_WORDS, ({ index, inRun, length }, range) => {
      const [first, end] = [Math.floor(inRun / NF4_WORDS), Math.ceil((inRun + length) / NF4_WORDS)];
      const words =
        stored?.(index * blocks + first, end - first, range.device) ??
        nf4Quantize(read(range, index, first * NF4_BLOCK, Math.min(end * NF4_BLOCK, size) - first * NF4_BLOCK));
      return words.view(inRun % NF4_WORDS, [length]);
    });
    super([...plain.shape.slice(0, -2), blocks, NF4_WORDS], packed, { dtype: 'i32' });
    this.path = plain.path;
    this.matrix = matrix;
    this.#plain = plain;
    const rounded = byRuns(size, ({ index, inRun, length }, range) => {
      const values = nf4Dequantize(nf4Quantize(read(range, index, 0, size)), matrix);
      return (transposed ? transpose(values) : values).view(inRun, [length]);
    });
    this.#unpacked = stored ? plain.initializer : rounded;
    plain.trainable = false;
  }

  /**
   * Frees this, and returns the plain weight with the values that the codes stand for. They are worked out from the
   * source again, since a rank's plain shard does not cover the same blocks as its packed one.
   */
  unpack(): Parameter {
    this.#plain.path = this.path;
    this.#plain.reset({ initializer: this.#unpacked });
    if (this.placed) this.#plain.place(this.placement);
    this.dispose();
    return this.#plain;
  }
}
