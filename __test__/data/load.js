import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { loadExamples } from '../../dist/data/index.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { Tokenizer } from '../../dist/text/tokenizer.js';
import { scratchFolder } from '../support/scratch.js';

export const jsonLines = (rows) => rows.map((row) => `${JSON.stringify(row)}\n`).join('');
export const turns = (...contents) => contents.map((content, at) => ({ role: at % 2 ? 'assistant' : 'user', content }));

/** The byte tokenizer, with changes to its tokenizer.json. */
export function byteTokenizer(t, changes = {}) {
  const folder = scratchFolder(t);
  const path = join(folder, 'tokenizer.json');
  writeByteTokenizer(folder);
  writeFileSync(path, JSON.stringify({ ...JSON.parse(readFileSync(path)), ...changes }));
  return Tokenizer.load(folder);
}

/** An example as text, with each run of targets in «». */
function marked(tokenizer, { tokens, labels }) {
  const runs = [];
  for (const [at, token] of tokens.entries()) {
    const target = labels[at] !== -100;
    if (runs.at(-1)?.target !== target) runs.push({ target, ids: [] });
    runs.at(-1).ids.push(token);
  }
  return runs.map(({ target, ids }) => (target ? `«${tokenizer.decode(ids)}»` : tokenizer.decode(ids))).join('');
}

/** Loads a list of rows, or a file's content. */
export async function load(t, content, { name = 'data.jsonl', using = byteTokenizer(t), ...options } = {}) {
  const path = join(scratchFolder(t), name);
  writeFileSync(path, Array.isArray(content) ? jsonLines(content) : content);
  const defaults = { tokenizer: () => using, maxLength: 2048, vocabularySize: using.vocabularySize };
  const { examples, report } = await loadExamples([path], { ...defaults, ...options });
  const all = Array.from({ length: examples.length }, (_, index) => examples.get(index));
  const arrays = all.map(({ tokens, labels }) => ({ tokens: [...tokens], labels: [...labels] }));
  const sequences = all.map(({ tokens, labels, boundaries = [0, tokens.length] }) =>
    boundaries.slice(1).map((end, at) => {
      const span = [boundaries[at], end];
      return marked(using, { tokens: tokens.slice(...span), labels: labels.slice(...span) });
    }),
  );
  return { report, all, sequences, arrays, texts: all.map((example) => marked(using, example)) };
}

export const refused = (t, content, message, options) =>
  t.throwsAsync(load(t, content, options), { code: 'input', message });
