// The three ways in which a program writes an algorithm: by elements, with whole matrices, and by blocks.
import { checkOptions, native, ShardlineError } from '../../native/index.js';
import type { Parameter } from '../../nn/parameter.js';
import { checkChoice } from '../../tensor/choices.js';
import { DTYPE_BYTES, type DType, type Tensor } from '../../tensor/tensor.js';
import type { Algorithm, AlgorithmOptions } from '../algorithms.js';
import type { BlockSlot } from '../slot-layout.js';

/** Tensors that stand for the same elements of a parameter. Unless they are blocks, they are flat, f32 and of one size. */
export interface UpdateElements<Slot extends string> {
  /** In f32: the master, if there is one. */
  readonly weight: Tensor;
  /** One tensor for each slot. */
  readonly state: Readonly<Record<Slot, Tensor>>;
}

/** A piece of a parameter, before the step. */
export interface UpdateInput<Slot extends string> extends UpdateElements<Slot> {
  /** Already unscaled and clipped. */
  readonly gradient: Tensor;
  /** This step's learning rate. */
  readonly lr: number;
  /** It counts from 1. */
  readonly step: number;
}

/** Gives the new weight and state. */
export type ElementwiseUpdate<Slot extends string> = (current: UpdateInput<Slot>) => UpdateElements<Slot>;

/** What `defineAlgorithm` takes. */
export interface AlgorithmDefinition<Slot extends string> {
  /** Records hold it, and a restore compares it. */
  name: string;
  /** What `update` depends on, for records and for the check that all ranks agree. */
  options?: AlgorithmOptions;
  /** Each starts at zero. */
  slots: readonly Slot[];
  /** By default 1e-3. */
  defaultLr?: number;
  /** Is called twice on each piece of any size, so it must be elementwise, and depend on nothing but its argument. */
  update: ElementwiseUpdate<Slot>;
}

/** What `defineMatrixAlgorithm` takes. */
export interface MatrixAlgorithmDefinition<Slot extends string> extends Omit<AlgorithmDefinition<Slot>, 'update'> {
  /** Gives a piece's elements of the matrix that `transform` is to see. It must be elementwise. */
  prepare: (current: UpdateInput<Slot>) => Tensor;
  /** Takes one whole f32 matrix, which is a parameter's last two dimensions, and gives another of that shape. */
  transform: (matrix: Tensor, parameter: Parameter) => Tensor;
  /** As for `defineAlgorithm`, with the piece's elements of what `transform` gave. */
  update: (current: UpdateInput<Slot> & { readonly transformed: Tensor }) => UpdateElements<Slot>;
  /** Transforms each matrix once in place of twice, for as much memory during the step as the gradients take. */
  keepTransformed?: boolean;
}

/** What `defineBlockAlgorithm` takes. */
export interface BlockAlgorithmDefinition<Slot extends string>
  extends Omit<AlgorithmDefinition<Slot>, 'slots' | 'update'> {
  /** How many of a parameter's logical flat elements make a block. Zeros fill the last one. */
  blockSize: number;
  /** Each starts at zero. */
  slots: Readonly<Record<Slot, BlockSlot>>;
  /** Each tensor has a row for each block, and a row's results may depend on that row alone. */
  update: (current: UpdateInput<Slot>) => UpdateElements<Slot>;
}

export interface MatrixStage
  extends Pick<MatrixAlgorithmDefinition<string>, 'prepare' | 'transform' | 'keepTransformed'> {
  /** Only a lack of memory can make it fail, so rehearsing one matrix says all about others of its shape. */
  readonly failsByShape?: boolean;
}

const COMMON = ['name', 'options', 'slots', 'defaultLr', 'update'] as const;

function checkFunctions(caller: string, name: string, functions: Readonly<Record<string, unknown>>): void {
  const missing = Object.keys(functions).find((key) => typeof functions[key] !== 'function');
  if (missing) throw new ShardlineError('argument', `${caller}: ${name} needs a function as ${missing}`);
}

function checkCount(name: string, what: string, value: number): number {
  if (Number.isSafeInteger(value) && value > 0) return value;
  const problem = `${what} is ${value}, but must be a whole number above 0`;
  throw new ShardlineError('argument', `defineBlockAlgorithm: for ${name}, ${problem}`);
}

/** The ranks' vote compares the name in the `spec`, so that holds the `settings` too. */
function custom(caller: string, definition: AlgorithmDefinition<string>, settings: object): Algorithm {
  const { name, options = {}, slots, defaultLr = 1e-3, update } = definition;
  if (typeof update !== 'function' || !Array.isArray(slots) || new Set(slots).size !== slots.length) {
    throw new ShardlineError('argument', `${caller}: ${name} needs an update function and distinct slot names`);
  }
  const spec = { name: `${name} ${JSON.stringify([options, settings])}`, customSlots: [...slots] };
  return { name, options, slots: native.algorithmSlots(spec), defaultLr, spec, update };
}

/** An algorithm written with tensor ops. It shards, clips, and saves its state as the built-in ones do. */
export function defineAlgorithm<const Slot extends string>(definition: AlgorithmDefinition<Slot>): Algorithm {
  checkOptions('defineAlgorithm', definition, COMMON);
  return custom('defineAlgorithm', definition, {});
}

/** An algorithm with a stage in which one rank sees each matrix whole, as Muon has. Its state stays sharded. */
export function defineMatrixAlgorithm<const Slot extends string>(
  definition: MatrixAlgorithmDefinition<Slot>,
): Algorithm {
  const caller = 'defineMatrixAlgorithm';
  checkOptions(caller, definition, [...COMMON, 'prepare', 'transform', 'keepTransformed']);
  const { name, prepare, transform, keepTransformed = false } = definition;
  checkFunctions(caller, name, { prepare, transform });
  // Its update is only ever called with `transformed`.
  const update = definition.update as ElementwiseUpdate<Slot>;
  const elementwise = custom(caller, { ...definition, update }, { keepTransformed });
  return { ...elementwise, matrices: { prepare, transform, keepTransformed } };
}

/** An algorithm whose state is kept by blocks, in any types, as 8-bit AdamW keeps codes with a scale. */
export function defineBlockAlgorithm<const Slot extends string>(definition: BlockAlgorithmDefinition<Slot>): Algorithm {
  const caller = 'defineBlockAlgorithm';
  checkOptions(caller, definition, [...COMMON, 'blockSize']);
  const { name } = definition;
  const slots = Object.entries<BlockSlot>(definition.slots ?? {}).map(([key, slot]) => {
    checkOptions(`${caller}: the slot ${key}`, slot, ['dtype', 'width']);
    checkChoice(caller, `the dtype of ${key}`, slot?.dtype, Object.keys(DTYPE_BYTES) as DType[]);
    return [key, { dtype: slot.dtype, width: checkCount(name, `the width of ${key}`, slot.width) }] as const;
  });
  const blocks = { size: checkCount(name, 'blockSize', definition.blockSize), slots: Object.fromEntries(slots) };
  const algorithm = custom(caller, { ...definition, slots: Object.keys(blocks.slots) }, blocks);
  // The native step makes only slots that lie as the weight does.
  return { ...algorithm, spec: { ...algorithm.spec, customSlots: [] }, blocks };
}
