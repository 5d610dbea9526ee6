/*
 * Note: a place is reserved whole
 * A sequence starts only when the cache has room for all that it may become, so one that runs can always end. One that
 * rests between turns keeps its place, unless nothing else could run: then it is computed again when its next turn comes.
 *
 * Note: a prompt is shared up to its last token
 * Each sequence runs that token itself, which gives it the logits for its first one like those for any other.
 */
import { option, ShardlineError } from '../../native/index.js';
import type { Passes, Piece } from './passes.js';
import { Place } from './place.js';
import { type Host, OpenSequence, type SequenceOptions } from './sequence.js';

export interface Limits {
  readonly cacheTokens?: number;
  readonly maxSequences?: number;
  /** A longer text is run in pieces, and a pass takes this many tokens beside those of the sequences that decode. */
  readonly passTokens?: number;
  /** For kernels that round by their number of rows: a pass takes one piece, and a text that is computed again the same ones. */
  readonly runsAlone?: boolean;
}

const CACHE_TOKENS = 32768;
const USUAL = { cpu: { maxSequences: 64, passTokens: 512 }, cuda: { maxSequences: 256, passTokens: 4096 } };

/** All but the last token of a prompt, for the sequences that have it. */
interface Prompt {
  readonly key: string;
  readonly tokens: readonly number[];
  readonly sequences: Set<OpenSequence>;
  place?: Place;
}

interface Work {
  readonly place: Place;
  readonly piece: Piece;
  readonly sequence?: OpenSequence;
}

/** Decides which sequences have a place in the cache, and what each pass runs. It is synchronous, and local to a rank. */
export class Scheduler implements Host, Disposable {
  readonly vocabularySize: number;
  readonly expertsPerToken: number;
  /** Called when a turn begins. */
  onWork: (() => void) | undefined;
  readonly #passes: Passes;
  readonly #limits: Limits;
  /** Each sequence that is not over, with the prompt that it shares. */
  readonly #open = new Map<OpenSequence, Prompt | undefined>();
  /** Those that a new sequence can share. */
  readonly #prompts = new Map<string, Prompt>();
  readonly #places = new Map<OpenSequence, Place>();
  /** The sequences in a turn: those without a place in the order of their coming, and those with one. */
  readonly #waiting = new Set<OpenSequence>();
  readonly #running = new Set<OpenSequence>();
  #reserved = 0;

  constructor(passes: Passes, limits: Limits = {}) {
    this.#passes = passes;
    this.#limits = limits;
    this.vocabularySize = passes.decoder.config.vocabularySize;
    this.expertsPerToken = passes.expertsPerToken;
  }

  get hasWork(): boolean {
    return this.#waiting.size + this.#running.size > 0;
  }

  /** The sequences in a turn that have no place yet. */
  get waiting(): OpenSequence[] {
    return [...this.#waiting];
  }

  open(prompt: readonly number[], options: SequenceOptions): OpenSequence {
    const limit = Math.min(prompt.length + options.maxTokens, this.#passes.decoder.config.maxPositions);
    const { cacheTokens = Infinity } = this.#limits;
    if (limit > cacheTokens) {
      const size = `a prompt of ${prompt.length} tokens with ${limit - prompt.length} to follow`;
      const fix = `raise it to ${limit} or more, or sample fewer tokens`;
      throw new ShardlineError('argument', `${size} does not fit in ${option('cacheTokens')} ${cacheTokens}; ${fix}`);
    }
    const sequence = new OpenSequence(this, prompt, options, limit);
    if (!sequence.isOver) this.#attach(sequence, this.#passes.isCausal ? prompt.slice(0, -1) : []);
    return sequence;
  }

  wants(sequence: OpenSequence): void {
    (this.#places.has(sequence) ? this.#running : this.#waiting).add(sequence);
    this.onWork?.();
  }

  rests(sequence: OpenSequence): void {
    this.#waiting.delete(sequence);
    this.#running.delete(sequence);
    if (!sequence.isOver) return;
    this.#evict(sequence);
    this.#detach(sequence);
    this.#open.delete(sequence);
  }

  /** Collective. Runs one pass, even if this rank has nothing for it. */
  step(): void {
    for (const sequence of [...this.#running]) {
      if (this.#isOutdated((this.#places.get(sequence) as Place).length, sequence)) this.#evict(sequence);
    }
    this.#admit();
    const work = this.#nextWork();
    const results = this.#passes.run(work.map(({ piece }) => piece));
    for (const [index, { place, piece, sequence }] of work.entries()) {
      const { choice, experts } = results[index] ?? {};
      place.known += piece.tokens.length;
      if (experts) place.experts.push(experts);
      if (sequence) sequence.recorded = place.experts;
      if (choice) sequence?.accept(choice);
    }
  }

  /** Frees all memory. Sequences stay open, and are computed again if they go on, with the weights of that time. */
  clear(): void {
    for (const sequence of [...this.#places.keys()]) this.#evict(sequence);
    this.#evictPrompts();
    this.#passes.release();
  }

  /** Closes all sequences, and rejects their turns. */
  fail(error: unknown): void {
    for (const sequence of [...this.#open.keys()]) sequence.fail(error);
  }

  /** Closes all sequences, and ends their turns. */
  close(): void {
    for (const sequence of [...this.#open.keys()]) sequence[Symbol.dispose]();
  }

  [Symbol.dispose](): void {
    this.close();
    this.clear();
  }

  #isOutdated(length: number, { tokens }: OpenSequence): boolean {
    return this.#passes.decoder.differsBetween(length, tokens.length);
  }

  #attach(sequence: OpenSequence, tokens: readonly number[]): void {
    const key = tokens.join();
    const prompt = tokens.length > 0 ? (this.#prompts.get(key) ?? { key, tokens, sequences: new Set() }) : undefined;
    prompt?.sequences.add(sequence);
    if (prompt) this.#prompts.set(key, prompt);
    this.#open.set(sequence, prompt);
  }

  #detach(sequence: OpenSequence): void {
    const prompt = this.#open.get(sequence);
    if (!prompt) return;
    this.#open.set(sequence, undefined);
    prompt.sequences.delete(sequence);
    if (prompt.sequences.size > 0) return;
    this.#evictPrompt(prompt);
    this.#withdraw(prompt);
  }

  /** No further sequence can share it. */
  #withdraw(prompt: Prompt): void {
    if (this.#prompts.get(prompt.key) === prompt) this.#prompts.delete(prompt.key);
  }

  #admit(): void {
    const { cacheTokens = CACHE_TOKENS, maxSequences = USUAL[this.#passes.device].maxSequences } = this.#limits;
    const isStalled = this.#running.size === 0;
    for (const sequence of this.#waiting) {
      const prompt = this.#promptFor(sequence);
      // The last token is never run.
      const [borrowed, rows] = [prompt?.tokens.length ?? 0, sequence.limit - 1];
      const fits = (): boolean =>
        this.#places.size < maxSequences && this.#reserved + rows - (prompt?.place ? borrowed : 0) <= cacheTokens;
      if (isStalled) this.#makeRoom(fits, prompt);
      // Only the default budget can be too small for one sequence, which then runs alone.
      if (!fits() && this.#running.size > 0) return;
      if (prompt) prompt.place ??= this.#reserve(0, borrowed, borrowed + 1);
      this.#places.set(sequence, this.#reserve(borrowed, rows - borrowed, sequence.tokens.length));
      this.#waiting.delete(sequence);
      this.#running.add(sequence);
    }
  }

  /** A sequence that is computed again may have outgrown its prompt's results, or have taken their state. */
  #promptFor(sequence: OpenSequence): Prompt | undefined {
    const prompt = this.#open.get(sequence);
    if (!prompt) return undefined;
    const isOutdated = this.#isOutdated(prompt.tokens.length + 1, sequence);
    if (!isOutdated && this.#prompts.get(prompt.key) === prompt) return prompt;
    this.#detach(sequence);
    if (!isOutdated) this.#attach(sequence, prompt.tokens);
    return this.#open.get(sequence);
  }

  #makeRoom(fits: () => boolean, wanted: Prompt | undefined): void {
    if (fits()) return;
    this.#evictPrompts(wanted);
    for (const sequence of [...this.#places.keys()].reverse()) {
      if (fits()) return;
      if (this.#running.has(sequence)) continue;
      this.#evict(sequence);
      const prompt = this.#open.get(sequence);
      if (prompt && prompt !== wanted) this.#evictPrompt(prompt);
    }
  }

  #reserve(borrowed: number, rows: number, length: number): Place {
    this.#reserved += rows;
    return new Place(borrowed, rows, length);
  }

  #free(place: Place | undefined): void {
    place?.free(this.#passes.cache);
    this.#reserved -= place?.reserved ?? 0;
  }

  #evict(sequence: OpenSequence): void {
    this.#free(this.#places.get(sequence));
    this.#places.delete(sequence);
    if (this.#running.delete(sequence)) this.#waiting.add(sequence);
  }

  /** Only if no sequence with a place reads its keys. */
  #evictPrompt(prompt: Prompt): void {
    if (!prompt.place || [...prompt.sequences].some((sequence) => this.#places.has(sequence))) return;
    this.#free(prompt.place);
    prompt.place = undefined;
  }

  #evictPrompts(but?: Prompt): void {
    for (const prompt of this.#open.values()) if (prompt && prompt !== but) this.#evictPrompt(prompt);
  }

  /** A text's pieces do not depend on its neighbours, since a family's own mixer may round by them. */
  #nextWork(): Work[] {
    const { cache, batches, isCausal, device } = this.#passes;
    const { passTokens = USUAL[device].passTokens, runsAlone } = this.#limits;
    const work = new Map<Place, Work>();
    let room = passTokens;
    for (const sequence of this.#running) {
      const [place, text, total] = this.#nextText(sequence);
      const isOwn = text === sequence.tokens;
      const cut = runsAlone && isOwn ? sequence.sampled.find((at) => at > place.known) : undefined;
      const count = Math.min((cut ?? text.length) - place.known, isCausal ? passTokens : Infinity);
      if (work.has(place) || (count > 1 && count > room && room < passTokens)) continue;
      if (count > 1) room -= count;
      const [{ state, known }, end] = [place, place.known + count];
      const rows = batches ? place.rowsOf(end, cache, this.#reserved) : undefined;
      const draw = isOwn && end === text.length ? sequence.draw() : undefined;
      const piece = { tokens: text.slice(known, end), state, length: known, total, rows, draw };
      work.set(place, { place, piece, sequence: isOwn ? sequence : undefined });
      if (!batches || runsAlone) break;
    }
    return [...work.values()];
  }

  /** What a running sequence waits for: its prompt, and then its own tokens. */
  #nextText(sequence: OpenSequence): [place: Place, tokens: readonly number[], total: number] {
    const [prompt, place] = [this.#open.get(sequence), this.#places.get(sequence) as Place];
    if (prompt?.place && place.known === 0) {
      if (prompt.place.known < prompt.tokens.length) return [prompt.place, prompt.tokens, prompt.place.length];
      const hasStarted = (other: OpenSequence): boolean => other === sequence || !!this.#places.get(other)?.known;
      const takesState = !prompt.place.state.isEmpty && [...prompt.sequences].every(hasStarted);
      place.follow(prompt.place, takesState);
      if (takesState) this.#withdraw(prompt);
    }
    return [place, sequence.tokens, sequence.tokens.length];
  }
}
