import { scope, type Tensor, tensor } from '../../tensor/index.js';
import { concat, split } from '../../tensor/ops/general.js';
import { rotary, rotaryAngles } from '../../tensor/ops/layers.js';
import { membersOf } from '../members.js';
import type { AnyModule } from '../module.js';
import { type Documents, positionsOf } from './mixer.js';

/** A table of rotary frequencies. Mixers that share one share its angles, which a decoder works out once in a pass. */
export class Rotary {
  constructor(
    /** One for each pair of a head's elements, with any context scaling applied. With fewer, a head's end does not turn. */
    readonly inverseFrequencies: readonly number[],
    /** Multiplies the cosines and sines. */
    readonly scale = 1,
  ) {}

  /** Rotates `x [tokens, heads, headSize]` by its rows' positions. */
  rotate(x: Tensor, documents: Documents): Tensor {
    const [turning, size] = [2 * this.inverseFrequencies.length, x.dim(-1)];
    if (turning >= size) return this.#rotateWhole(x, documents);
    return scope(() => {
      const [start, rest] = split(x, [turning, size - turning], -1);
      return concat([this.#rotateWhole(start, documents), rest], -1);
    });
  }

  /** @internal Whether a position has other angles in a document of one length than in one of the other. */
  differsBetween(_length: number, _other: number): boolean {
    return false;
  }

  #rotateWhole(x: Tensor, documents: Documents): Tensor {
    const { positions, boundaries } = documents;
    const known = this.anglesIn(documents);
    if (known) return rotary(x, known);
    return scope(() =>
      rotary(
        x,
        this.anglesAt(positions ?? tensor(positionsOf(boundaries, x.dim(0)), { device: x.device }), boundaries),
      ),
    );
  }

  /** @internal Its angles, if a decoder has worked them out for this pass. */
  anglesIn({ tables }: Documents): Tensor | undefined {
    return tables?.find((table) => table.rotary === this)?.angles;
  }

  /** @internal For rows with these boundaries. `lengths` are those of their documents, if the rows are only parts. */
  anglesAt(positions: Tensor, _boundaries: readonly number[], _lengths?: readonly number[]): Tensor {
    using frequencies = tensor(this.inverseFrequencies, { device: positions.device });
    return rotaryAngles(positions, frequencies, this.scale);
  }
}

/** The tables that the modules in and below `root` hold, each once. */
export function rotariesIn(root: AnyModule): Rotary[] {
  const held = root.modules().flatMap((module) => membersOf(module, (value) => value instanceof Rotary));
  return [...new Set(held.map(([, table]) => table))];
}
