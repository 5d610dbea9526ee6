// Linear layers that share an input, with their adapters, as one node and one call into the addon each way.
import { type Handle, type LinearLayer, type MatmulOut, native, ShardlineError } from '../../../native/index.js';
import { withGradient } from '../../autograd/function.js';
import type { SavedTensors } from '../../autograd/graph.js';
import { Tensor } from '../../tensor.js';
import { zeros } from '../general/create.js';
import type { DropoutOptions } from '../layers/random.js';
import { destinationOf } from '../support/gemm.js';

/** @internal Adds `scale × dropout(x)·aᵀ·bᵀ` for `a [rank, in]` and `b [out, rank]`, computed in the type of `x`. */
export interface AdapterOperands {
  readonly a: Tensor;
  readonly b: Tensor;
  readonly scale: number;
  readonly mask?: DropoutOptions;
}

/** @internal */
export interface LinearOperands {
  readonly weight: Tensor;
  readonly inputs: number;
  readonly outputs: number;
  /** A weight in NF4 is frozen, and stands for one that is 'out-in'. */
  readonly layout: 'out-in' | 'in-out' | 'nf4';
  readonly bias?: Tensor;
  readonly adapter?: AdapterOperands;
}

/** A node's inputs are `x`, and then this many for each layer: its weight, its bias, and its adapter's `a` and `b`. */
const PER_LAYER = 4;
const MOST_JOINED = 4;

/** @internal Whether `joinedLinear` takes these. Where the weights lie plays no part, so a resumed run decides alike. */
export function canJoin(x: Tensor, layers: readonly LinearOperands[]): boolean {
  const first = layers[0];
  if (x.device !== 'cuda' || x.dtype === 'f64' || !first || layers.length > MOST_JOINED) return false;
  const suits = ({ layout, bias, adapter }: LinearOperands): boolean =>
    layout === first.layout && !bias === !first.bias && !adapter?.mask && adapter?.a.dtype !== 'f64';
  return first.layout !== 'in-out' && layers.every(suits);
}

/** The names that each layer's tensors are saved under. Spelling them anew would cost more than the rest of the op. */
const NAMES: Readonly<Record<'weight' | 'a' | 'b' | 'rowKeys' | 'narrow', string>>[] = [];

function namesOf(i: number) {
  NAMES[i] ??= { weight: `weight${i}`, a: `a${i}`, b: `b${i}`, rowKeys: `rowKeys${i}`, narrow: `narrow${i}` };
  return NAMES[i];
}

/** The layers for the addon, with the tensors that `saved` has for them. Only the forward pass needs their biases. */
function describe(layers: readonly LinearOperands[], saved: SavedTensors, isForward: boolean): LinearLayer[] {
  const described: LinearLayer[] = [];
  for (let i = 0; i < layers.length; i++) {
    const { weight, outputs, layout, bias, adapter } = layers[i] as LinearOperands;
    const names = namesOf(i);
    described.push({
      weight: (isForward ? weight : saved[names.weight])?.handle,
      outputs,
      transposed: layout !== 'in-out',
      packed: layout === 'nf4',
      bias: isForward ? bias?.handle : undefined,
      adapter: adapter && {
        a: saved[names.a]?.handle as Handle,
        b: saved[names.b]?.handle as Handle,
        scale: adapter.scale,
        dropout: adapter.mask && { ...adapter.mask, rowKeys: saved[names.rowKeys]?.handle as Handle },
      },
    });
  }
  return described;
}

/** Moves the weights side by side, and the biases, which lasts until they are next replaced or gathered. */
function adjoin(layers: readonly LinearLayer[]): void {
  if (layers.length === 1) return;
  if (layers[0]?.weight !== undefined && !layers[0].packed) native.adjoin(layers.map(({ weight }) => weight as Handle));
  if (layers[0]?.bias !== undefined) native.adjoin(layers.map(({ bias }) => bias as Handle));
}

/** What the backward pass needs of the operands. */
function operandsToSave(x: Tensor, layers: readonly LinearOperands[], needs: readonly boolean[]) {
  const saved: Record<string, Tensor> = {};
  for (let i = 0, first = 1; i < layers.length; i++, first += PER_LAYER) {
    const { weight, adapter } = layers[i] as LinearOperands;
    const names = namesOf(i);
    if (needs[first] || needs[first + 2] || needs[first + 3]) saved.x = x;
    if (needs[0]) saved[names.weight] = weight;
    if (!adapter) continue;
    saved[names.a] = adapter.a;
    saved[names.b] = adapter.b;
    if (adapter.mask) saved[names.rowKeys] = adapter.mask.rowKeys;
  }
  return saved;
}

function apply(x: Tensor, layers: readonly LinearOperands[], isJoined: boolean): readonly Tensor[] {
  const width = x.shape.at(-1) ?? 0;
  const inputs: (Tensor | undefined)[] = [x];
  for (let i = 0; i < layers.length; i++) {
    const { weight, layout, bias, adapter, inputs: size } = layers[i] as LinearOperands;
    if (layout === 'nf4' && width !== size) {
      throw new ShardlineError('shape', `linear: x is ${x}, but its last size must be ${size}`);
    }
    inputs.push(weight, bias, adapter?.a, adapter?.b);
  }
  const results: Tensor[] = [];
  let narrowCount = 0;
  return withGradient({
    name: 'linear',
    inputs,
    forward(needs) {
      const saved = operandsToSave(x, layers, needs);
      const described = describe(layers, saved, true);
      if (isJoined) adjoin(described);
      const { outputs, narrow } = native.linears(x.handle, described, isJoined);
      for (let i = 0; i < outputs.length; i++) results.push(new Tensor(outputs[i] as Handle));
      narrowCount = narrow.length;
      for (let i = 0; i < narrowCount; i++) saved[namesOf(i).narrow] = new Tensor(narrow[i] as Handle);
      return { output: results, saved };
    },
    backward({ grad, saved, target }) {
      const described = describe(layers, saved, false);
      if (isJoined) adjoin(described);
      const narrow: Handle[] = [];
      for (let i = 0; i < narrowCount; i++) narrow.push(saved[namesOf(i).narrow]?.handle as Handle);
      // An output that the loss does not use counts as zeros, as it must when the outputs are one tensor.
      const gradients = results.map((result, i) => (grad[i] ?? zeros(result.shape, result)).handle);
      const wanted: (MatmulOut | undefined)[] = [];
      for (let i = 0; i < inputs.length; i++) {
        const to = inputs[i] && target(i);
        wanted.push(to && destinationOf(x, to));
      }
      return native
        .linearsBackward(described, width, isJoined, { x: saved.x?.handle, narrow, gradients, wanted })
        .map((handle, i) => (typeof handle === 'number' ? new Tensor(handle) : wanted[i] && target(i)?.existing));
    },
  });
}

/** @internal `x [..., in]` through each layer. */
export const linears = (x: Tensor, layers: readonly LinearOperands[]): readonly Tensor[] => apply(x, layers, false);

/** @internal The same as one product, whose rows hold each layer's results in turn. */
export const joinedLinear = (x: Tensor, layers: readonly LinearOperands[]): Tensor =>
  apply(x, layers, true)[0] as Tensor;
