import type { DecodeStream } from '../../text/tokenizer.js';

/** How many of the last characters could be the start of `stop`. */
function overlap(text: string, stop: string): number {
  let length = Math.min(text.length, stop.length - 1);
  while (!text.endsWith(stop.slice(0, length))) length--;
  return length;
}

/** The text of tokens as they come, up to the first of `stops`. */
export class TextUntil {
  #held = '';

  constructor(
    readonly stream: DecodeStream,
    readonly stops: readonly string[],
  ) {}

  /** Whether a stop has come. No more tokens should. */
  get isStopped(): boolean {
    return this.#firstStop() < Infinity;
  }

  /** The text that can no longer be part of a stop. */
  push(token: number): string {
    const held = this.#held + this.stream.push(token);
    this.#held = held;
    if (this.isStopped) return '';
    const safe = held.length - Math.max(0, ...this.stops.map((stop) => overlap(held, stop)));
    this.#held = held.slice(safe);
    return held.slice(0, safe);
  }

  /** The rest, after the last token. */
  flush(): string {
    this.#held += this.stream.flush();
    return this.#held.slice(0, this.#firstStop());
  }

  #firstStop(): number {
    return Math.min(...this.stops.map((stop) => this.#held.indexOf(stop)).filter((at) => at >= 0));
  }
}

/** All pieces of a `TextUntil`. One is empty while its text is held back. */
export function* textUntil(
  tokens: Iterable<number>,
  stream: DecodeStream,
  stops: readonly string[],
): Generator<string, void> {
  const text = new TextUntil(stream, stops);
  for (const token of tokens) {
    const piece = text.push(token);
    if (text.isStopped) break;
    yield piece;
  }
  yield text.flush();
}
