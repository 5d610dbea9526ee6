// A model that says what a test wants it to: its next token depends on its last one alone.
import { copyFileSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { loadDecoder, saveDecoder, scope, setFullTensor, Tokenizer, tensor } from '../../dist/index.js';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { scratchFolder } from '../support/scratch.js';
import { writeRows } from '../trainer/support.js';

const SIZE = 272;
/** One token each, as is everything in `ADDED`. */
export const CALL = '\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n';
const SPECIAL = ['<|im_start|>', '<|im_end|>', '<|other_end|>', '<|mark|>'];
const ADDED = [...SPECIAL, '<tool_call>', '</tool_call>', CALL, '<think>', '</think>'];

/** Every turn of a chat follows a line feed. */
export const CALLING = { '<tool_call>': CALL, [CALL]: '</tool_call>', '</tool_call>': '<|im_end|>' };

function writeTokenizer(folder) {
  writeByteTokenizer(folder);
  const path = join(folder, 'tokenizer.json');
  const json = JSON.parse(readFileSync(path, 'utf8'));
  const [like] = json.added_tokens;
  const added = ADDED.map((content, at) => ({ ...like, id: 258 + at, content, special: SPECIAL.includes(content) }));
  writeFileSync(path, JSON.stringify({ ...json, added_tokens: [...json.added_tokens, ...added] }));
  copyFileSync(new URL('../fixtures/templates/qwen2_5.jinja', import.meta.url), join(folder, 'chat_template.jinja'));
}

/** `next` gives for a token the one that follows, or several that are equally likely. After any other, a turn ends. */
export async function writeScripted(folder, next, fields = {}) {
  mkdirSync(folder, { recursive: true });
  writeTokenizer(folder);
  const sizes = { vocab_size: SIZE, hidden_size: SIZE, intermediate_size: 4, num_hidden_layers: 1, head_dim: 4 };
  const config = { model_type: 'llama', ...sizes, num_attention_heads: 1, max_position_embeddings: 4096, ...fields };
  writeFileSync(join(folder, 'config.json'), JSON.stringify({ ...config, eos_token_id: 256 }));
  const tokenizer = Tokenizer.load(folder);
  const idOf = (text) => tokenizer.encode(text)[0];
  const given = new Map(Object.entries(next).map(([token, after]) => [idOf(token), [after].flat().map(idOf)]));
  const [embedding, head] = [new Float32Array(SIZE * SIZE), new Float32Array(SIZE * SIZE)];
  for (let token = 0; token < SIZE; token++) {
    embedding[token * SIZE + token] = 1;
    for (const after of given.get(token) ?? [idOf('<|im_end|>')]) head[after * SIZE + token] = 3;
  }
  const decoder = (await loadDecoder(folder, { fromScratch: true })).initialize({ device: 'cpu' });
  const tables = new Map([
    [decoder.parameters()[0], embedding],
    [decoder.head.weight, head],
  ]);
  for (const parameter of decoder.parameters().filter(({ shape }) => shape.length > 1)) {
    const values = tables.get(parameter) ?? new Float32Array(parameter.size);
    scope(() => setFullTensor(parameter, tensor(values, { shape: parameter.shape, device: 'cpu' })));
  }
  saveDecoder(decoder, folder);
  decoder.dispose();
  return folder;
}

/** `file(name, text)` writes into the test's folder, and gives the path. */
export async function scripted(t, next, rows, fields) {
  const folder = scratchFolder(t);
  const at = (...names) => join(folder, ...names);
  const file = (name, text) => {
    writeFileSync(at(name), text);
    return at(name);
  };
  const [model, data] = [await writeScripted(at('model'), next, fields), writeRows(at('rows.jsonl'), rows)];
  return { at, file, options: { model, data, device: 'cpu' } };
}

export const asked = (content, more) => ({ messages: [{ role: 'user', content }], ...more });

export const ADDER = `export const add = {
  description: 'Adds.',
  parameters: { type: 'object', properties: { a: { type: 'number' }, b: { type: 'number' } } },
  execute({ a, b }, { row }) {
    if (row.fails) throw new Error('out of order');
    return row.isHuge ? 'x'.repeat(2 ** 20) : (row.says ?? a + b);
  },
};`;

export const distinct = (values) => [...new Set(values)].sort();

export const linesOf = (path) =>
  readFileSync(path, 'utf8')
    .split('\n')
    .slice(0, -1)
    .map((line) => JSON.parse(line));
