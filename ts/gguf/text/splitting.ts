// llama.cpp does not read a tokenizer's steps. It has a few of its own, of which one must do the same.
import type { ShardlineError } from '../../native/index.js';
import { type Fields, stepsOf } from '../../text/pretrained/pipeline.js';
import { notForLlamaCpp } from '../families/index.js';

export const splitsDifferently = (cause: string): ShardlineError =>
  notForLlamaCpp(`llama.cpp would split texts into other tokens than this tokenizer does, since ${cause}`);

const { raw } = String;
const ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD = raw`[^\r\n\p{L}\p{N}]?`;
const SPACES = raw`\s*[\r\n]+|\s+(?!\S)|\s+`;
const [UPPER, LOWER] = [raw`[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`, raw`[\p{Ll}\p{Lm}\p{Lo}\p{M}]`];
const GPT2 = raw`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`;

const words = (digits: string): string => raw`${ENDINGS}|${LEAD}\p{L}+|${digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|${SPACES}`;
const casedWords = (ending: string, digits: string): string =>
  raw`${LEAD}${UPPER}*${LOWER}+${ending}|${LEAD}${UPPER}+${LOWER}*${ending}|${digits}| ?[^\s\p{L}\p{N}]+[\r\n/]*|${SPACES}`;

/** By llama.cpp's names. With `wholeWords`, a word that is a token is taken without merging, as by `ignore_merges`. */
const PRE_TOKENIZERS: Readonly<Record<string, { patterns: readonly string[]; wholeWords?: boolean }>> = {
  'gpt-2': { patterns: [GPT2] },
  smollm: { patterns: [raw`\p{N}`, GPT2] },
  'llama-bpe': { patterns: [words(raw`\p{N}{1,3}`)], wholeWords: true },
  dbrx: { patterns: [words(raw`\p{N}{1,3}`)] },
  qwen2: { patterns: [words(raw`\p{N}`)] },
  qwen35: { patterns: [raw`${ENDINGS}|${LEAD}[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|${SPACES}`] },
  tekken: { patterns: [casedWords('', raw`\p{N}`)], wholeWords: true },
  'gpt-4o': { patterns: [casedWords(`${ENDINGS}?`, raw`\p{N}{1,3}`)] },
  'deepseek-v3': {
    patterns: [
      raw`\p{N}{1,3}`,
      '[一-龥\u3040-ゟ゠-ヿ]+',
      raw`[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_${'`'}{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|${SPACES}`,
    ],
  },
};

const patternOf = ({ pattern }: Fields): Fields => Object(pattern);

/** The expressions by which a step cuts a text into words. */
function cutsOf(step: Fields): string[] {
  const { type, behavior, invert } = step;
  const expression = patternOf(step).Regex;
  if (type === 'ByteLevel' && step.add_prefix_space) throw splitsDifferently('it has add_prefix_space');
  if (type === 'ByteLevel') return step.use_regex === false ? [] : [GPT2];
  if (type === 'Digits' && step.individual_digits) return [raw`\p{N}`];
  if (type === 'Split' && typeof expression === 'string') {
    // Where every character is matched, to keep only the matches is to isolate them.
    const keepsAll = behavior === 'Removed' && invert && expression.endsWith(raw`|\s+`);
    if (behavior === 'Isolated' || keepsAll) return [expression.replaceAll('\r', raw`\r`).replaceAll('\n', raw`\n`)];
  }
  throw splitsDifferently(`its pre-tokenizer has the step ${JSON.stringify(step)}`);
}

export type Merge = readonly [left: string, right: string];

export interface Bpe {
  readonly vocabulary: ReadonlyMap<string, number>;
  readonly merges: readonly Merge[];
  readonly ignoresMerges: boolean;
}

/** A word of the vocabulary that merging does not make. Only at those does `ignore_merges` matter. */
function unreachedWord({ vocabulary, merges }: Bpe, added: ReadonlyMap<string, unknown>): string | undefined {
  const ranks = new Map(merges.map(([left, right], rank) => [`${left} ${right}`, rank]));
  const isReached = (word: string): boolean => {
    const parts = [...word];
    while (parts.length > 1) {
      const found = parts.slice(1).map((part, at) => ranks.get(`${parts[at]} ${part}`) ?? Infinity);
      const at = found.indexOf(Math.min(...found));
      if (found[at] === Infinity) return false;
      parts.splice(at, 2, `${parts[at]}${parts[at + 1]}`);
    }
    return true;
  };
  return [...vocabulary.keys()].find((word) => !added.has(word) && !isReached(word));
}

/** The name of llama.cpp's steps for a tokenizer that works on bytes. */
export function preTokenizerOf(stages: Fields, bpe: Bpe, added: ReadonlyMap<string, unknown>): string {
  const odd = stepsOf(stages.normalizer).find(({ type }) => type !== 'NFC');
  if (odd) throw splitsDifferently(`it has the normalizer ${odd.type}`);
  const cuts = stepsOf(stages.pre_tokenizer).flatMap(cutsOf);
  const fitting = Object.entries(PRE_TOKENIZERS).filter(([, { patterns }]) => patterns.join('\n') === cuts.join('\n'));
  const exact = fitting.find(([, { wholeWords = false }]) => wholeWords === bpe.ignoresMerges);
  const [name] = exact ?? fitting[0] ?? [];
  if (!name) throw splitsDifferently(`it cuts words by ${cuts.join(' and ') || 'no pattern'}`);
  const word = exact ? undefined : unreachedWord(bpe, added);
  if (word === undefined) return name;
  throw splitsDifferently(`its ignore_merges is ${bpe.ignoresMerges}, and no merges lead to its token ${word}`);
}

export const SPACE_MARK = '▁';

/** Before which stretches of text a space is put. Only with `all` also before one that starts with a space. */
export type SpacePrefix = 'never' | 'first' | 'always' | 'all';

/** For a tokenizer in SentencePiece's style, which marks spaces and then merges characters across a whole text. */
export function spacePrefixOf({ normalizer, pre_tokenizer: cutter }: Fields): SpacePrefix {
  let [prefix, marks]: [SpacePrefix, boolean] = ['never', false];
  for (const step of [normalizer, cutter].flatMap(stepsOf)) {
    const isAtSpaces = patternOf(step).String === ' ';
    if (step.type === 'Prepend' && step.prepend === SPACE_MARK) prefix = 'all';
    else if (step.type === 'Replace' && isAtSpaces && step.content === SPACE_MARK) marks = true;
    else if (step.type === 'Metaspace' && step.replacement === SPACE_MARK && step.split === false)
      [prefix, marks] = [(step.prepend_scheme ?? 'always') as SpacePrefix, true];
    // Gemma's cuts at spaces when none is left.
    else if (!(step.type === 'Split' && isAtSpaces && marks))
      throw splitsDifferently(`it has the step ${JSON.stringify(step)}`);
  }
  if (!marks) throw splitsDifferently(`it neither works on bytes nor marks spaces with ${SPACE_MARK}`);
  return prefix;
}

/**
 * For such a tokenizer llama.cpp joins any two neighbours that make a token, that of the highest score first. So the
 * merges must have every way to make each token, as those from a SentencePiece model do.
 */
export function scoresOf(tokens: readonly string[], { vocabulary, merges }: Bpe, isPlain: (id: number) => boolean) {
  const scores = new Float32Array(tokens.length).fill(-merges.length);
  const ways = new Int32Array(tokens.length);
  for (const [rank, [left, right]] of merges.entries()) {
    const id = vocabulary.get(left + right) ?? tokens.length;
    if (ways[id] === 0) scores[id] = -rank;
    ways[id] = (ways[id] ?? 0) + 1;
  }
  const lacksWay = (token: string, id: number): boolean => {
    let possible = 0;
    for (let at = 1; at < token.length; at++)
      if (vocabulary.has(token.slice(0, at)) && vocabulary.has(token.slice(at))) possible++;
    return possible > (ways[id] ?? 0);
  };
  const odd = tokens.find((token, id) => isPlain(id) && lacksWay(token, id));
  if (odd) throw splitsDifferently(`its merges, unlike SentencePiece's, lack a way to make its token ${odd}`);
  return scores;
}
