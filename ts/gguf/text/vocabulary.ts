// The settings from which llama.cpp makes its tokenizer.
import { z } from 'zod';
import { type AddedToken, type Fields, stepsOf } from '../../text/pretrained/pipeline.js';
import type { Tokenizer } from '../../text/tokenizer.js';
import { readTokenizerFiles, type TokenizerSource } from '../../text/tokenizer-files.js';
import type { Metadata } from '../file.js';
import {
  type Bpe,
  type Merge,
  preTokenizerOf,
  SPACE_MARK,
  type SpacePrefix,
  scoresOf,
  spacePrefixOf,
  splitsDifferently,
} from './splitting.js';

const KINDS = { normal: 1, unknown: 2, control: 3, added: 4, unused: 5, byte: 6 };

/** The addon has checked the file. */
const MODEL = z.looseObject({
  vocab: z.custom<Record<string, number>>(),
  merges: z.custom<(string | Merge)[]>().optional(),
});

function bpeOf(model: z.output<typeof MODEL>): Bpe {
  if (!model.merges) throw splitsDifferently(`its model is ${model.type ?? 'not BPE'}`);
  const odd = ['dropout', 'continuing_subword_prefix', 'end_of_word_suffix'].find((name) => model[name]);
  if (odd) throw splitsDifferently(`its model has ${odd}`);
  return {
    vocabulary: new Map(Object.entries(model.vocab)),
    merges: model.merges.map((merge) => (typeof merge === 'string' ? (merge.split(' ') as [string, string]) : merge)),
    ignoresMerges: model.ignore_merges === true,
  };
}

/** The tokens that keep the white space after them in a model called Phi-3. llama.cpp drops it after all others. */
const KEEP_SPACE = ['<unk>', '<s>', '<|endoftext|>'];

const stripsLikePhi = (added: ReadonlyMap<string, AddedToken>): boolean =>
  [...KEEP_SPACE, '</s>'].every((token) => added.has(token)) &&
  [...added.values()].every(({ content, rstrip }) => rstrip !== KEEP_SPACE.includes(content));

/** The stretches of a chat between its added tokens. White space that only this tokenizer would drop is refused. */
function stretchesOf(chat: string, added: ReadonlyMap<string, AddedToken>, isPhi: boolean): string[] {
  const present = [...added.keys()].filter((token) => chat.includes(token)).sort((a, b) => b.length - a.length);
  const escaped = present.map((token) => token.replace(/[^\w\s]/g, '\\$&'));
  const parts = present.length > 0 ? chat.split(new RegExp(`(${escaped.join('|')})`)) : [chat];
  return parts.flatMap((text, at) => {
    if (at % 2 === 1) return [];
    const [before, after] = [parts[at - 1], parts[at + 1]].map((token) => added.get(token ?? ''));
    const odd =
      (before?.rstrip && !isPhi && /^\s/.test(text) && before) || (after?.lstrip && /\s$/.test(text) && after);
    if (odd) throw splitsDifferently(`its token ${odd.content} drops the white space beside it in a chat`);
    return before?.rstrip ? text.trimStart() : text;
  });
}

/**
 * llama.cpp puts a space before every stretch or before none, so a chat decides. If just its first stretch has one, the
 * template must write that itself.
 */
function spacingOf(prefix: SpacePrefix, stretches: readonly string[] | undefined): 'every' | 'none' | 'first' {
  if (!stretches) return prefix === 'never' ? 'none' : 'every';
  const getsSpace = (text: string, at: number): boolean =>
    prefix === 'all' || (!text.startsWith(' ') && (prefix === 'always' || (prefix === 'first' && at === 0)));
  if (stretches.every((text, at) => !text || getsSpace(text, at))) return 'every';
  const last = stretches.findLastIndex((text, at) => text && getsSpace(text, at));
  if (last > 0) throw splitsDifferently("it puts a space after only some of a chat's special tokens");
  return last === 0 ? 'first' : 'none';
}

export interface VocabularyOptions {
  readonly source: TokenizerSource;
  readonly tokenizer: Tokenizer;
  /** Of the embedding. llama.cpp wants just as many tokens. */
  readonly rows: number;
  readonly architecture: string;
  /** A rendered chat, if the model has a template. Where llama.cpp cannot split all texts rightly, chats come first. */
  readonly chat: string | undefined;
  warn(message: string): void;
}

export interface Vocabulary {
  readonly metadata: Metadata;
  /** The token that llama.cpp puts before each prompt. */
  readonly addedStart: string | undefined;
  /** Whether a template must start with a space. */
  readonly needsSpace: boolean;
}

/** What the tokenizer puts before a text, unless the template does without it. */
function startOf({ tokenizer, chat }: VocabularyOptions): number | undefined {
  const [framed, bare] = [true, false].map((addSpecialTokens) => tokenizer.encode('a', { addSpecialTokens }));
  const first = framed?.[0];
  if (first === undefined || first === bare?.[0]) return undefined;
  return chat === undefined || chat.startsWith(tokenizer.tokenOf(first) ?? '') ? first : undefined;
}

export function vocabularyOf(options: VocabularyOptions): Vocabulary {
  const { source, tokenizer, rows, architecture, chat, warn } = options;
  const { pipeline, addedTokens: added } = readTokenizerFiles(source);
  const { stages } = pipeline;
  const model = MODEL.parse((JSON.parse(`{${pipeline.tail}`) as Fields).model);
  const bpe = bpeOf(model);
  const wordOnly = [...added.values()].find(({ single_word }) => single_word);
  if (wordOnly) throw splitsDifferently(`its token ${wordOnly.content} has single_word`);

  const isOnBytes = stepsOf(stages.pre_tokenizer).some(({ type }) => type === 'ByteLevel');
  const known = Array.from({ length: rows }, (_, id) => tokenizer.tokenOf(id));
  const tokens = known.map((token, id) => token ?? `[UNUSED_ROW_${id}]`);
  const kinds = Int32Array.from(known, (token) => {
    if (token === undefined) return KINDS.unused;
    if (token === model.unk_token && !isOnBytes) return KINDS.unknown;
    if (added.get(token)?.special) return KINDS.control;
    // Runs of marked spaces, which Gemma lists as added, come from merging and stand for spaces.
    if (added.has(token) && (isOnBytes || !token.includes(SPACE_MARK))) return KINDS.added;
    return !isOnBytes && /^<0x[0-9A-F]{2}>$/.test(token) ? KINDS.byte : KINDS.normal;
  });

  const isPhi = stripsLikePhi(added);
  const stretches = chat === undefined ? undefined : stretchesOf(chat, added, isPhi);
  const stripping = [...added.values()].find(({ lstrip, rstrip }) => lstrip || (rstrip && !isPhi));
  if (stripping)
    warn(`llama.cpp keeps the white space beside tokens such as ${stripping.content}, so trim each message`);
  if (stepsOf(stages.normalizer).some(({ type }) => type === 'NFC'))
    warn("this tokenizer composes accents and llama.cpp does not, so give it texts in Unicode's NFC form");

  const start = startOf(options);
  const merges = (): string[] => bpe.merges.map((merge) => merge.join(' '));
  const withModel = (own: Metadata, needsSpace = false): Vocabulary => {
    const all = {
      tokens,
      token_type: kinds,
      ...own,
      bos_token_id: start ?? tokenizer.bosId,
      unknown_token_id: tokenizer.idOf(tokenizer.namedTokens.unk_token),
      padding_token_id: tokenizer.idOf(tokenizer.namedTokens.pad_token),
      add_bos_token: start !== undefined,
      add_eos_token: false,
      clean_spaces: false,
    };
    const metadata = Object.fromEntries(Object.entries(all).map(([key, value]) => [`tokenizer.ggml.${key}`, value]));
    const addedStart = start === undefined ? undefined : tokens[start];
    return { metadata: { 'general.name': isPhi ? 'Phi-3' : undefined, ...metadata }, addedStart, needsSpace };
  };
  if (isOnBytes) return withModel({ model: 'gpt2', pre: preTokenizerOf(stages, bpe, added), merges: merges() });

  const prefix = spacePrefixOf(stages);
  if (!model.byte_fallback) throw splitsDifferently('its model has no byte_fallback');
  if (bpe.ignoresMerges) throw splitsDifferently('its model has ignore_merges');
  // Gemma 4's readers expect its merges. They always put BOS first, and never a space.
  if (architecture === 'gemma4' && prefix === 'never' && start !== undefined)
    return withModel({ model: 'gemma4', merges: merges(), add_space_prefix: false });
  const spacing = spacingOf(prefix, stretches);
  if (prefix !== 'never' && spacing !== 'every')
    warn('chats get the right tokens in llama.cpp, but a prompt without the template must start with a space');
  else if (prefix !== 'all' && spacing === 'every')
    warn('llama.cpp doubles a space that starts a text or follows a special token, so leave such spaces out');
  const scores = scoresOf(tokens, bpe, (id) => kinds[id] === KINDS.normal && !added.has(tokens[id] ?? ''));
  return withModel(
    { model: 'llama', pre: 'default', scores, add_space_prefix: spacing === 'every' },
    spacing === 'first',
  );
}
