// A plain-text file is encoded like one `text` row, a section at a time, and split into pieces.
import type { Tokenizer } from '../models/tokenizer.js';

const SECTION_CHARACTERS = 1 << 14;
const SECTIONS_AT_ONCE = 32;

/** Tokenizers break at a space between two letters, so a cut there changes no token. The next best is a line's end. */
const CUTS = [/^.*\p{L}(?= \p{L})/su, /^.*\S\n(?=\S)/su, /^.*[^\uD800-\uDBFF\r](?=.)/s];

interface Section {
  /** Starts with the character before the section, so that a tokenizer does not treat it as the start of a text. */
  readonly text: string;
  /** The length of that character. */
  readonly context: number;
}

async function* sectionsOf(chunks: AsyncIterable<string>): AsyncGenerator<Section[]> {
  let sections: Section[] = [];
  let rest = '';
  let before = '';
  const cutOff = (text: string) => {
    const clean = text.replace(/\r\n?/g, '\n');
    sections.push({ text: before + clean, context: before.length });
    rest = rest.slice(text.length);
    before = /[\p{L}\n]$/u.exec(clean.slice(-2))?.[0] ?? '';
  };
  for await (const chunk of chunks) {
    rest += chunk;
    while (rest.length > SECTION_CHARACTERS) {
      const window = rest.slice(0, SECTION_CHARACTERS);
      cutOff(CUTS.reduce<string | undefined>((found, cut) => found ?? cut.exec(window)?.[0], undefined) ?? window);
    }
    if (sections.length >= SECTIONS_AT_ONCE) {
      yield sections;
      sections = [];
    }
  }
  if (rest !== '') cutOff(rest);
  if (sections.length > 0) yield sections;
}

/** The tokens that the tokenizer puts before any text, such as BOS. */
function openingTokens(tokenizer: Tokenizer): number[] {
  const [first] = tokenizer.encode('a', { addSpecialTokens: false });
  const framed = [...tokenizer.encode('a')];
  return first === undefined ? [] : framed.slice(0, framed.indexOf(first));
}

/** Yields the tokens of a text in pieces of `maxLength`; the last may be shorter. */
export async function* piecesOf(
  chunks: AsyncIterable<string>,
  loadTokenizer: () => Tokenizer,
  maxLength: number,
): AsyncGenerator<number[]> {
  let piece: number[] | undefined;
  for await (const sections of sectionsOf(chunks)) {
    const tokenizer = loadTokenizer();
    const texts = sections.map(({ text }) => text);
    piece ??= openingTokens(tokenizer);
    for (const [index, { ids, ends }] of tokenizer.encodeBatch(texts, { addSpecialTokens: false }).entries()) {
      const context = sections[index]?.context ?? 0;
      for (const id of ids.subarray(context === 0 ? 0 : ends.findLastIndex((end) => end <= context) + 1)) {
        if (piece.length >= maxLength) {
          yield piece;
          piece = [];
        }
        piece.push(id);
      }
    }
  }
  if (!piece) return;
  const { eosId } = loadTokenizer();
  if (eosId !== undefined && piece.at(-1) !== eosId && piece.length < maxLength) piece.push(eosId);
  // A token alone has nothing to be predicted from.
  if (piece.length > 1) yield piece;
}
