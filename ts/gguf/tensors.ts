// From a decoder's parameters, or its adapter's, to the tensors that llama.cpp expects.
import { baseParameters, targetsOf } from '../models/adapters/names.js';
import { tableEntries } from '../models/adapters/tables.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import { PIECE_ELEMENTS } from '../models/weights/stream-parameters.js';
import { option, ShardlineError } from '../native/index.js';
import { Projection } from '../nn/layers/linear.js';
import { ZeroCenteredNorm } from '../nn/layers/norm.js';
import { CausalConvolution } from '../nn/mixers/convolution.js';
import type { Parameter } from '../nn/parameter.js';
import { scope, type Tensor, tensor } from '../tensor/index.js';
import { add, cast, indexSelect, mul, transpose } from '../tensor/ops/general.js';
import { type Shape, sizeOf } from '../tensor/tensor.js';
import type { Architecture, Place } from './families/architecture.js';
import type { GgufTensor } from './file.js';

/** The places of the parameter at a path, with their full names. */
function placesOf({ name: architecture, names }: Architecture, path: string): Place[] {
  const [, layer, key = ''] = /^(?:layers\.(\d+)\.)?(.*)$/.exec(path) ?? [];
  const ending = key in names ? '' : key.slice(key.lastIndexOf('.'));
  const found = names[key.slice(0, key.length - ending.length)];
  if (!found) throw new ShardlineError('unsupported', `llama.cpp's ${architecture} has no place for ${path}`);
  return [found].flat().map((given) => {
    const place = typeof given === 'string' ? { name: given } : given;
    return { ...place, name: `${layer ? `blk.${layer}.` : ''}${place.name}${ending}` };
  });
}

/** How to see a parameter as matrices of outputs by inputs. A vector is one column. */
interface Form {
  readonly shape: Shape;
  readonly isVector?: boolean;
  readonly isTransposed?: boolean;
}

const pick = (matrix: Tensor, dim: number, indices?: readonly number[]): Tensor =>
  indices ? indexSelect(matrix, dim, tensor(Int32Array.from(indices), { device: 'cpu' })) : matrix;

function tensorOf(parameter: Parameter, { shape, isVector, isTransposed }: Form, place: Place): GgufTensor {
  const matrices = isVector ? [...shape, 1] : shape;
  const [stack, stored] = [matrices.slice(0, -2), matrices.slice(-2)];
  const [outputs = 1, inputs = 1] = isTransposed ? stored.toReversed() : stored;
  const [rows, columns] = [place.rows?.(outputs), place.columns?.(inputs)];
  const movesValues = isTransposed || rows || columns;
  // What is rearranged is read a matrix at a time, and the rest a few rows at a time.
  const step = movesValues ? outputs * inputs : Math.ceil(PIECE_ELEMENTS / inputs) * inputs;
  const arrange = (matrix: Tensor): Tensor =>
    pick(pick(isTransposed ? transpose(matrix) : matrix, 0, rows), 1, columns);
  return {
    name: place.name,
    shape: place.shape ?? [...stack, rows?.length ?? outputs, ...(isVector ? [] : [inputs])],
    read(take) {
      const { size, path } = parameter;
      for (let start = 0; start < size; start += step) {
        scope(() => {
          const length = Math.min(step, size - start);
          const piece = cast(
            parameter.initializer({ start, length, dtype: 'f32', device: 'cpu', seed: 0, path }),
            'f32',
          );
          const values = movesValues ? arrange(piece.reshape(stored)) : piece;
          take(place.change?.(values) ?? values);
        });
      }
    },
  };
}

/** The decoder has no values, so each tensor is read from where its parameter would start. */
export function modelTensors(decoder: PretrainedDecoder, architecture: Architecture): GgufTensor[] {
  const modules = new Map(decoder.modules().map((module) => [module.path, module]));
  const weights = decoder.parameters().flatMap((parameter) => {
    const { path, shape } = parameter;
    const [owner, isVector] = [modules.get(path.slice(0, path.lastIndexOf('.'))), path.endsWith('.bias')];
    const form = {
      shape: owner instanceof CausalConvolution ? [sizeOf(shape.slice(0, -1)), ...shape.slice(-1)] : shape,
      isVector: isVector || shape.length === 1,
      isTransposed: !isVector && owner instanceof Projection && owner.weightLayout === 'in-out',
    };
    const gain = owner instanceof ZeroCenteredNorm && { change: (weight: Tensor) => add(weight, 1) };
    return placesOf(architecture, path).map((place) => tensorOf(parameter, form, { ...place, ...gain }));
  });
  const { weight } = decoder.head;
  const head = decoder.config.tied && architecture.needsHead && tensorOf(weight, weight, { name: 'output.weight' });
  const tables = Object.entries(architecture.rotary?.tables ?? {}).map(
    ([name, values]): GgufTensor => ({
      name: `${name}.weight`,
      shape: [values.length],
      read: (take) => scope(() => take(tensor(Float32Array.from(values), { device: 'cpu' }))),
    }),
  );
  return [...tables, ...weights, ...(head ? [head] : [])];
}

export const needsMerging = (cause: string): ShardlineError =>
  new ShardlineError('unsupported', `${cause}; add ${option('merge')} to write a whole model with the adapter in it`);

/** llama.cpp multiplies each product by one `alpha` over its rank, so B makes up for a layer with another scale. */
export function adapterTensors(decoder: PretrainedDecoder, architecture: Architecture) {
  const trained = [...baseParameters(decoder)].find(([, { trainable }]) => trainable)?.[0];
  const whole = tableEntries(decoder).entries[0]?.name ?? trained;
  if (whole) throw needsMerging(`a GGUF adapter holds only the blocks' LoRA matrices, and this one also has ${whole}`);
  const adapted = targetsOf(decoder).flatMap(({ layer: { lora, path }, key }) => (lora ? { lora, path, key } : []));
  const alpha = (adapted[0] && adapted[0].lora.scale * adapted[0].lora.rank) || 1;
  const tensors = adapted.flatMap(({ lora: { a, b, scale, rank }, path, key }) =>
    placesOf(architecture, `${path}.weight`).flatMap(({ name, rows, columns, ignoresAdapter }) => {
      if (ignoresAdapter) throw needsMerging(`llama.cpp cannot apply an adapter to ${key}`);
      const change = (values: Tensor): Tensor => mul(values, (scale * rank) / alpha);
      return [
        tensorOf(a, a, { name: `${name}.lora_a`, columns }),
        tensorOf(b, b, { name: `${name}.lora_b`, rows, change }),
      ];
    }),
  );
  return { alpha, tensors };
}
