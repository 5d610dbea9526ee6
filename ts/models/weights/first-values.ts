// Where a loaded decoder's parameters get their values: from its files, or at random as in transformers.
import { native } from '../../native/index.js';
import { attachCodes, type BlockReader } from '../../nn/adapters/quantized.js';
import type { Initializer, Parameter } from '../../nn/parameter.js';
import { full } from '../../tensor/ops/general.js';
import { NF4_BLOCK, NF4_WORDS } from '../../tensor/ops/layers/nf4.js';
import { sizeOf } from '../../tensor/tensor.js';
import type { PretrainedDecoder } from '../pretrained.js';
import { ModelWeights, type WeightsSource } from './model-weights.js';
import { overlaps, type StoredPart } from './stored-names.js';

/** Opens a folder's weights when they are asked for, and closes them when the running synchronous code ends. */
function briefly(source: WeightsSource): () => ModelWeights {
  let open: ModelWeights | undefined;
  return () => {
    if (open) return open;
    open = new ModelWeights(source);
    queueMicrotask(() => {
      open?.dispose();
      open = undefined;
    });
    return open;
  };
}

const storedValues = new WeakMap<Parameter, Initializer>();

/** Reads a parameter's values in the model's files, whatever has become of it since. */
export const storedValuesOf = (parameter: Parameter): Initializer | undefined => storedValues.get(parameter);

/** The files' NF4 blocks of a parameter, unless a part has none, or a block would lie across two parts of a matrix. */
function storedBlocks({ shape }: Parameter, parts: readonly StoredPart[], weights: () => ModelWeights) {
  const size = sizeOf(parts[0]?.shape ?? []);
  const areWhole = size % NF4_BLOCK === 0 || size === sizeOf(shape.slice(-2));
  if (!areWhole || !parts.every(({ name }) => weights().isNf4(name))) return undefined;
  const each = Math.ceil(size / NF4_BLOCK);
  const ofBlocks = parts.map(({ name }, index) => ({ name, shape: [each], start: index * each }));
  return ((first, count, device) => {
    const packed = full([count, NF4_WORDS], 0, { dtype: 'i32', device });
    for (const { name, inPart, inRange, size } of overlaps(ofBlocks, first, count)) {
      using blocks = weights().readBlocks(name, inPart, size, device);
      using target = packed.view(inRange * NF4_WORDS, blocks.shape);
      native.copyInto(target.handle, blocks.handle);
    }
    return packed;
  }) satisfies BlockReader;
}

/** Makes each parameter read just the range that it is asked for. */
export function startFromFiles(decoder: PretrainedDecoder): void {
  const weights = briefly(decoder);
  for (const [parameter, stored] of decoder.names.parts) {
    const parts = stored.filter((part, index) => part.start !== stored[index - 1]?.start);
    const initializer: Initializer = ({ start, length, dtype, device }) => {
      const values = full([length], 0, { dtype, device });
      for (const { name, inPart, inRange, size } of overlaps(parts, start, length)) {
        using target = values.view(inRange, [size]);
        weights().readInto(name, inPart, target);
      }
      return values;
    };
    parameter.reset({ initializer });
    storedValues.set(parameter, initializer);
    const blocks = decoder.fileQuantization?.format === 'nf4' && storedBlocks(parameter, parts, weights);
    if (blocks) attachCodes(initializer, blocks);
  }
}

function withZeroRow(initializer: Initializer, row: number, width: number): Initializer {
  return (range) => {
    const values = initializer(range);
    const zeros = [{ name: '', shape: [width], start: row * width }];
    for (const { inRange, size } of overlaps(zeros, range.start, range.length)) {
      native.copyInto(values.view(inRange, [size]).handle, full([size], 0, values).handle);
    }
    return values;
  };
}

/** The modules have their own first values. Only the padding row's are an exception, as in transformers. */
export function startFromScratch({ input }: PretrainedDecoder): void {
  for (const { weight, paddingIndex } of [input.tokens, ...input.sideTables]) {
    if (paddingIndex === undefined) continue;
    weight.reset({ initializer: withZeroRow(weight.initializer, paddingIndex, weight.shape[1] ?? 0) });
  }
}
