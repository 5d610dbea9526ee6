import { GenerationState } from '../../nn/mixers/generation-state.js';
import type { KeyCache } from '../../nn/mixers/key-cache.js';

/** A text takes this many of the cache's rows at a time, so that its keys lie close together. */
const RUN = 16;

/** What the model has computed of a text, and the room that is reserved for the rest. */
export class Place {
  state = new GenerationState().keep();
  /** How many of the text's tokens have been computed. */
  known = 0;
  /** The cache's row for each of those, and for some to come. The first are its prompt's. */
  readonly #rows: Int32Array;
  #taken: number;

  constructor(
    /** The number of tokens whose keys a prompt holds. */
    readonly borrowed: number,
    /** The number of tokens after those that there is room for. */
    readonly reserved: number,
    /** The length of the text for which these results hold, which matters under LongRoPE. */
    readonly length: number,
    /** The experts of the known tokens, pass by pass, if they are recorded. */
    readonly experts: Int32Array[] = [],
  ) {
    this.#rows = new Int32Array(borrowed + reserved);
    this.#taken = borrowed;
  }

  /** Goes on where its prompt ends. The last text to do so may take the state, and others copy it. */
  follow(prompt: Place, takesState: boolean): void {
    if (takesState) [this.state, prompt.state] = [prompt.state, this.state];
    else this.state.copyFrom(prompt.state);
    this.#rows.set(prompt.#rows);
    this.experts.push(...prompt.experts);
    this.known = prompt.known;
  }

  /** The rows of the first `tokens` tokens. `most` is what all places have reserved. */
  rowsOf(tokens: number, cache: KeyCache, most: number): Int32Array {
    if (tokens > this.#taken) {
      const end = Math.min(Math.max(tokens, this.#taken + RUN), this.#rows.length);
      this.#rows.set(cache.take(end - this.#taken, most), this.#taken);
      this.#taken = end;
    }
    return this.#rows.subarray(0, tokens);
  }

  free(cache: KeyCache): void {
    cache.giveBack([...this.#rows.subarray(this.borrowed, this.#taken)]);
    this.state.dispose();
  }
}
