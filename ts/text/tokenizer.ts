import { checkOptions, native } from '../native/index.js';
import { END_OF_TEXT, optionalJson, readTokenizerFiles, type TokenizerSource } from './tokenizer-files.js';

/** A text's tokens, with their places in it. */
export interface Encoding {
  /** The token ids. */
  readonly ids: Int32Array;
  /** Token i stands for `text.slice(starts[i], ends[i])`. Both are 0 for a token that the tokenizer adds. */
  readonly starts: Int32Array;
  /** Where each token ends in the text. */
  readonly ends: Int32Array;
}

/** Options of `encode` and `encodeBatch`. */
export interface EncodeOptions {
  /** Whether the tokenizer adds its own special tokens, such as BOS. Default: true. */
  readonly addSpecialTokens?: boolean;
}

/** Options of `decode` and `decodeStream`. */
export interface DecodeOptions {
  /** Default: false. */
  readonly skipSpecialTokens?: boolean;
}

/** Turns tokens into text as they come. */
export interface DecodeStream {
  /** The text that this token completes; empty while a character is unfinished. */
  push(id: number): string;
  /** Whatever is still held back. */
  flush(): string;
}

/** For `encodeEscaped`. Unicode keeps this character for a program's own use. */
export const ESCAPE = '\uFDD0';

/** A Hugging Face tokenizer. */
export class Tokenizer implements Disposable {
  readonly #native: ReturnType<typeof native.parseTokenizer>;
  /** @internal `bos_token`, `eos_token` and the like, under the names by which chat templates know them. */
  readonly namedTokens: Readonly<Record<string, string>>;
  /** The token that begins a text, if there is one. */
  readonly bosId: number | undefined;
  /** The token that ends a text, if there is one. */
  readonly eosId: number | undefined;
  /** @internal The Jinja source of the model's chat template. */
  readonly chatTemplate: string | undefined;
  /** @internal Its `tool_use` template, if it has one for chats with tools. */
  readonly toolTemplate: string | undefined;

  /** @internal Those that were asked for beyond the folder's. */
  readonly requestedTokens: readonly string[];
  readonly #isSerial: boolean;
  readonly #modelFolder: string;

  private constructor(source: TokenizerSource, isSerial = false) {
    this.#isSerial = isSerial;
    const files = readTokenizerFiles(source);
    this.#native = native.parseTokenizer(files.json, files.path);
    this.namedTokens = files.namedTokens((id) => native.tokenOfId(this.#native, id));
    this.bosId = this.idOf(this.namedTokens.bos_token);
    this.eosId = this.idOf(this.namedTokens[END_OF_TEXT] ?? this.namedTokens.eos_token);
    [this.chatTemplate, this.toolTemplate] = files.templates;
    this.requestedTokens = source.addTokens ?? [];
    this.#modelFolder = source.modelFolder ?? source.folder;
  }

  /** Loads the tokenizer of a model folder. It never truncates or pads, whatever its file asks for. */
  static load(folder: string): Tokenizer {
    return new Tokenizer({ folder });
  }

  /** @internal With `isSerial` it starts no threads, for a caller that has one on each core already. */
  static from(source: TokenizerSource, isSerial = false): Tokenizer {
    return new Tokenizer(source, isSerial);
  }

  /** The number of ids, added tokens included. A model may have more rows. */
  get vocabularySize(): number {
    return native.vocabularySize(this.#native);
  }

  /** @internal The text of every token that marks structure rather than content. */
  get specialTokens(): string[] {
    return [...new Set([...native.addedTokens(this.#native, true), ...Object.values(this.namedTokens)])];
  }

  /** @internal Every token that a text is searched for, special or not. */
  get addedTokens(): string[] {
    return native.addedTokens(this.#native, false);
  }

  /** @internal BOS, EOS, and the other added tokens at which the model's generation_config.json stops. */
  get boundaryTokens(): string[] {
    const stops = [optionalJson(this.#modelFolder, 'generation_config.json').eos_token_id].flat();
    const ids = new Set([this.bosId, this.eosId, this.idOf(this.namedTokens.eos_token), ...stops]);
    return this.addedTokens.filter((token) => ids.has(this.idOf(token)));
  }

  /** @internal The id of a token of the vocabulary. */
  idOf(token: string | undefined): number | undefined {
    return token === undefined ? undefined : (native.idOfToken(this.#native, token) ?? undefined);
  }

  /** @internal The vocabulary's token with an id. */
  tokenOf(id: number): string | undefined {
    return native.tokenOfId(this.#native, id) ?? undefined;
  }

  /** The token ids of one text. */
  encode(text: string, options: EncodeOptions = {}): Int32Array {
    checkOptions('encode', options, ['addSpecialTokens']);
    const { addSpecialTokens = true } = options;
    return native.encodeTexts(this.#native, [text], addSpecialTokens, true).ids;
  }

  /** @internal Encodes many texts in parallel, with the place of each token in its text. */
  encodeBatch(texts: readonly string[], options: EncodeOptions = {}): Encoding[] {
    checkOptions('encodeBatch', options, ['addSpecialTokens']);
    const { addSpecialTokens = true } = options;
    const { counts, ids, starts, ends } = native.encodeTexts(
      this.#native,
      [...texts],
      addSpecialTokens,
      this.#isSerial,
    );
    let to = 0;
    return Array.from(counts, (count) => {
      const from = to;
      to += count;
      return { ids: ids.subarray(from, to), starts: starts.subarray(from, to), ends: ends.subarray(from, to) };
    });
  }

  /**
   * @internal Adds no special tokens, and spells out each added token that has `ESCAPE` after its first character. The
   * character itself is written twice.
   */
  encodeEscaped(text: string): Encoding {
    return native.encodeEscaped(this.#native, text, ESCAPE);
  }

  /** The text of some tokens. Ids beyond the vocabulary give none. */
  decode(ids: Iterable<number>, options: DecodeOptions = {}): string {
    checkOptions('decode', options, ['skipSpecialTokens']);
    const { skipSpecialTokens = false } = options;
    return native.decodeTokens(this.#native, [...ids], skipSpecialTokens);
  }

  /** @internal Decodes token by token, and never gives out part of a character. */
  decodeStream(options: DecodeOptions = {}): DecodeStream {
    checkOptions('decodeStream', options, ['skipSpecialTokens']);
    // A token's text can depend on the one before it (a leading space, say), so those last shown stay as context.
    let shown: number[] = [];
    let held: number[] = [];
    const take = (whole: (text: string) => boolean) => {
      const text = this.decode([...shown, ...held], options).slice(this.decode(shown, options).length);
      if (!whole(text)) return '';
      [shown, held] = [held, []];
      return text;
    };
    return {
      push: (id) => {
        held.push(id);
        return take((text) => text !== '' && !text.endsWith('\uFFFD'));
      },
      flush: () => take(() => true),
    };
  }

  /** Frees the tokenizer's memory now, rather than when it is collected. */
  dispose(): void {
    native.closeTokenizer(this.#native);
  }

  /** Calls `dispose`, for `using`. */
  [Symbol.dispose](): void {
    this.dispose();
  }
}
