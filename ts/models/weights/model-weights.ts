import { ShardlineError } from '../../native/index.js';
import { type StoredTensor, Weights } from '../../safetensors/reader.js';
import type { Device, Tensor } from '../../tensor/index.js';
import { nf4Tensor } from './quantized/bitsandbytes.js';
import type { CodedTensor } from './quantized/codes.js';
import type { FileQuantization } from './quantized/config.js';
import { ACTIVATION_SCALES, fp8Tensor } from './quantized/fp8.js';
import { mxfp4Tensor } from './quantized/mxfp4.js';

/** Where a model's weights are, and what its config says of them. */
export interface WeightsSource {
  readonly folder: string;
  readonly fileQuantization: FileQuantization | undefined;
}

function codedTensors({ folder, fileQuantization: how }: WeightsSource, files: Weights): CodedTensor[] {
  if (!how) return [];
  const { tensors } = files;
  return [...tensors.keys()].flatMap((name) => {
    const found =
      how.format === 'nf4'
        ? nf4Tensor(name, files, how.isConv1d)
        : how.format === 'fp8'
          ? fp8Tensor(name, tensors, how.block)
          : mxfp4Tensor(name, tensors);
    if (typeof found !== 'string') return found ?? [];
    throw new ShardlineError('format', `the weights in ${folder} do not fit its quantization_config: ${found}`);
  });
}

/**
 * A model's tensors as they would be if it were not quantized. Codes and their scales appear as one f32 tensor, of
 * which only the ranges that are asked for are ever widened. So nothing above this knows how the files hold a weight.
 */
export class ModelWeights implements Disposable {
  readonly tensors: ReadonlyMap<string, StoredTensor>;
  readonly #files: Weights;
  readonly #coded: ReadonlyMap<string, CodedTensor>;

  constructor(source: WeightsSource) {
    this.#files = Weights.open(source.folder);
    try {
      this.#coded = new Map(codedTensors(source, this.#files).map((coded) => [coded.name, coded]));
    } catch (error) {
      this.dispose();
      throw error;
    }
    const used = new Set([...this.#coded.values()].flatMap(({ sources }) => sources));
    const isPlain = (name: string): boolean =>
      !used.has(name) && !(source.fileQuantization?.format === 'fp8' && ACTIVATION_SCALES.test(name));
    this.tensors = new Map<string, StoredTensor>([
      ...[...this.#files.tensors].filter(([name]) => isPlain(name)),
      ...[...this.#coded].map(([name, { shape }]) => [name, { shape, dtype: 'f32' }] as const),
    ]);
  }

  isQuantized(name: string): boolean {
    return this.#coded.has(name);
  }

  isNf4(name: string): boolean {
    return this.#coded.get(name)?.readBlocks !== undefined;
  }

  /** Some blocks of a tensor that `isNf4`, packed and with the files' own codes. */
  readBlocks(name: string, first: number, count: number, device: Device): Tensor {
    const blocks = this.#coded.get(name)?.readBlocks?.(this.#files, first, count, device);
    if (blocks) return blocks;
    throw new ShardlineError('format', `${name} is no longer in NF4; the model's files have changed`);
  }

  /** Fills `target` with a tensor's elements from flat element `start` on, converting between float types. */
  readInto(name: string, start: number, target: Tensor): void {
    const coded = this.#coded.get(name);
    if (coded) coded.readInto(this.#files, start, target);
    else this.#files.readInto(name, start, target);
  }

  /** Closes the files. */
  dispose(): void {
    this.#files.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}
