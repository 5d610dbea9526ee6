// The buffers that a record holds, and their names in the shard files.
import { blocksStartingIn, scaled } from '../../optim/slot-layout.js';
import type { DType, Tensor } from '../../tensor/index.js';
import type { Manifest, Piece, StoredParameter, StoredPart, StoredWhole } from './manifest.js';

export interface StoredBuffer {
  readonly name: string;
  readonly dtype: DType;
  readonly pieces: readonly Piece[];
}

/** A buffer, and the tensor that has this rank's range of it. */
export interface HeldBuffer {
  readonly buffer: StoredBuffer;
  readonly values: Tensor | undefined;
  /** Where in `values` the range starts, if not at 0. */
  readonly offset?: number;
}

export interface ParameterBuffers {
  readonly weight: StoredBuffer;
  /** The pending sum of each replica. */
  readonly gradients: readonly StoredBuffer[];
  /** Each piece is one rank's own sum, of all the elements that it computes with. */
  readonly unreduced: StoredBuffer | undefined;
  readonly master: StoredBuffer | undefined;
  readonly slots: ReadonlyMap<string, StoredBuffer>;
}

/** A block's state is in the file that has the block's first weight. */
function piecesOfBlocks(ofWeight: readonly Piece[], size: number, width: number): Piece[] {
  return ofWeight.flatMap(([file, from, count]): Piece[] => {
    const { start, length } = scaled(blocksStartingIn({ start: from, length: count }, size), width);
    return length > 0 ? [[file, start, length]] : [];
  });
}

export function buffersOf({ path, dtype, pieces, gradient, state }: StoredParameter): ParameterBuffers {
  const inState = (kind: string): StoredBuffer => ({ name: `${kind}/${path}`, dtype: 'f32', pieces });
  const ofSlot = (name: string): StoredBuffer => {
    const [buffer, slot] = [inState(`state/${name}`), state?.blocks?.slots[name]];
    if (!state?.blocks || !slot) return buffer;
    return { ...buffer, dtype: slot.dtype, pieces: piecesOfBlocks(pieces, state.blocks.size, slot.width) };
  };
  const byReplica = gradient ? [gradient.pieces, ...(gradient.otherReplicas ?? [])] : [];
  return {
    weight: { name: `weight/${path}`, dtype, pieces },
    gradients: gradient
      ? byReplica.map((own) => ({ name: `gradient/${path}`, dtype: gradient.dtype, pieces: own }))
      : [],
    unreduced: gradient?.unreduced && { name: `unreduced/${path}`, dtype: gradient.dtype, pieces: gradient.unreduced },
    master: state?.master ? inState('master') : undefined,
    slots: new Map(state?.slots.map((slot) => [slot, ofSlot(slot)])),
  };
}

/** Of one of the caller's whole tensors. */
export function wholeBuffer({ name, dtype, pieces }: StoredWhole): StoredBuffer {
  return { name: `tensor/${name}`, dtype, pieces };
}

/** Of what the caller keeps under `name` for one parameter. */
export function shardedBuffer(name: string, { path, dtype, pieces }: StoredPart): StoredBuffer {
  return { name: `sharded/${name}/${path}`, dtype, pieces };
}

export function allBuffersOf({ parameters, tensors = [], shardedTensors = [] }: Manifest): StoredBuffer[] {
  return [
    ...parameters.map(buffersOf).flatMap(({ weight, gradients, unreduced, master, slots }) => {
      return [weight, ...gradients, unreduced ?? [], master ?? [], ...slots.values()].flat();
    }),
    ...tensors.map(wholeBuffer),
    ...shardedTensors.flatMap(({ name, parts }) => parts.map((part) => shardedBuffer(name, part))),
  ];
}
