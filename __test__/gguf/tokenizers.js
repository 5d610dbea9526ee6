// Small tokenizers with the steps of released ones, and merges that are learned from a text.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';

export const TEXT =
  "The other theory isn't THERE'S then: 1234567 + 2024 = x_1;\n\n  if (theMother)\r\n\tthen  the théâtre 日本語の本 🙂 a/b\n";

/** GPT-2's letter for each byte. */
const isPrintable = (byte) => (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
const BYTES = Array.from({ length: 256 }, (_, byte) => byte);
const HIDDEN = BYTES.filter((byte) => !isPrintable(byte));
const LETTERS = BYTES.map((byte) => String.fromCharCode(isPrintable(byte) ? byte : 256 + HIDDEN.indexOf(byte)));

/** It merges across words too, so that a text that is cut in other places gets other tokens. */
function learn([...parts], count) {
  const merges = [];
  while (merges.length < count && parts.length > 1) {
    const pairs = parts.slice(1).map((part, at) => [parts[at], part]);
    const times = ([left, right]) => pairs.filter((pair) => pair[0] === left && pair[1] === right).length;
    const scores = pairs.map((pair) => times(pair) - pair.join('').length);
    const [left, right] = pairs[scores.indexOf(Math.max(...scores))];
    merges.push([left, right]);
    for (let at = 0; at < parts.length; at++)
      if (parts[at] === left && parts[at + 1] === right) parts.splice(at, 2, left + right);
  }
  return merges;
}

const numbered = (tokens) => Object.fromEntries([...new Set(tokens)].map((token, id) => [token, id]));
const joined = (merges) => merges.map((merge) => merge.join(''));
const BYTE_MERGES = learn(
  Array.from(Buffer.from(TEXT), (byte) => LETTERS[byte]),
  70,
);

const byteLevel = (use_regex) => ({ type: 'ByteLevel', add_prefix_space: false, trim_offsets: true, use_regex });
const sequence = (...pretokenizers) => ({ type: 'Sequence', pretokenizers });
const split = (Regex, behavior = 'Isolated') => ({
  type: 'Split',
  pattern: { Regex },
  behavior,
  invert: behavior === 'Removed',
});

const onBytes = (pre_tokenizer, model) => ({
  pre_tokenizer,
  decoder: byteLevel(true),
  model: { type: 'BPE', vocab: numbered([...LETTERS, ...joined(BYTE_MERGES)]), merges: BYTE_MERGES, ...model },
});
export const cutBy = (patterns, model) =>
  onBytes(sequence(...patterns.map((one) => split(one)), byteLevel(false)), model);

function inPieces(steps) {
  const letters = [...TEXT.replaceAll(' ', '▁').replace(/[\r\n🙂]/gu, '')];
  const pieces = [...new Set([...joined(learn(letters, 45)), ...letters])];
  const ways = (piece) => [...piece].map((_, at) => [piece.slice(0, at), piece.slice(at)]);
  const merges = pieces.flatMap(ways).filter((way) => way.every((part) => pieces.includes(part)));
  const bytes = BYTES.map((byte) => `<0x${byte.toString(16).padStart(2, '0').toUpperCase()}>`);
  const vocab = numbered(['<unk>', ...bytes, ...pieces]);
  return { ...steps, model: { type: 'BPE', vocab, merges, unk_token: '<unk>', byte_fallback: true } };
}
const marks = { type: 'Replace', pattern: { String: ' ' }, content: '▁' };
const metaspace = (prepend_scheme) =>
  inPieces({ pre_tokenizer: { type: 'Metaspace', replacement: '▁', prepend_scheme, split: false } });

const { raw } = String;
const LLAMA3 = raw`(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`;
const QWEN2 = LLAMA3.replace('{1,3}', '');
const O200K = raw`[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+`;
const DEEPSEEK =
  '[!"#$%&\'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+';
const WHOLE = { ignore_merges: true };

/** Those on bytes are under llama.cpp's names for their steps. */
export const TOKENIZERS = {
  'gpt-2': () => onBytes(byteLevel(true)),
  smollm: () => onBytes(sequence({ type: 'Digits', individual_digits: true }, byteLevel(true))),
  'llama-bpe': () => cutBy([LLAMA3], WHOLE),
  dbrx: () => onBytes(sequence(split(LLAMA3, 'Removed'), byteLevel(false))),
  qwen2: () => ({ ...cutBy([QWEN2]), normalizer: { type: 'NFC' } }),
  qwen35: () => cutBy([QWEN2.replace(raw`\p{L}+`, raw`[\p{L}\p{M}]+`).replace(raw`\s\p{L}`, raw`\s\p{L}\p{M}`)]),
  tekken: () => cutBy([O200K.replaceAll("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", '').replace('{1,3}', '')], WHOLE),
  'gpt-4o': () => cutBy([O200K], WHOLE),
  'deepseek-v3': () => cutBy([raw`\p{N}{1,3}`, '[一-龥\u3040-ゟ゠-ヿ]+', DEEPSEEK]),
  'pieces-gemma': () =>
    inPieces({
      normalizer: marks,
      pre_tokenizer: { type: 'Split', pattern: { String: ' ' }, behavior: 'MergedWithPrevious', invert: false },
    }),
  'pieces-legacy': () =>
    inPieces({ normalizer: { type: 'Sequence', normalizers: [{ type: 'Prepend', prepend: '▁' }, marks] } }),
  'pieces-first': () => metaspace('first'),
  'pieces-always': () => metaspace('always'),
};

export const TEMPLATE = `{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}`;

/** `flags` gives an added token's, by its text. The tokenizer puts `<s>` first. */
export function writeTokenizer(folder, stages, { template = TEMPLATE, flags = () => {} } = {}) {
  const { vocab } = stages.model;
  const contents = ['<s>', '</s>', '<|turn|>', '<|stop|>', '<|endoftext|>', '<think>', '<unk>'];
  const start = Object.keys(vocab).length;
  const added_tokens = contents.map((content, at) => ({
    id: vocab[content] ?? start + at,
    content,
    special: content !== '<think>',
    ...{ single_word: false, lstrip: false, rstrip: false, normalized: false, ...flags(content) },
  }));
  const single = [{ SpecialToken: { id: '<s>', type_id: 0 } }, { Sequence: { id: 'A', type_id: 0 } }];
  const special_tokens = { '<s>': { id: '<s>', ids: [start], tokens: ['<s>'] } };
  const post_processor = { type: 'TemplateProcessing', single, pair: single, special_tokens };
  const file = {
    version: '1.0',
    added_tokens,
    normalizer: null,
    pre_tokenizer: null,
    decoder: null,
    post_processor,
    ...stages,
  };
  const config = {
    tokenizer_class: 'PreTrainedTokenizerFast',
    bos_token: '<s>',
    eos_token: '</s>',
    chat_template: template,
  };
  writeFileSync(join(folder, 'tokenizer.json'), JSON.stringify(file));
  writeFileSync(join(folder, 'tokenizer_config.json'), JSON.stringify(config));
}
