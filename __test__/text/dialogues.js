// Checks that what a template writes for a turn is read back, and that its results are added as the template has them.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { writeByteTokenizer } from '../../dist/text/byte-tokenizer.js';
import { Chats, Dialogue } from '../../dist/text/chat/index.js';
import { Tokenizer } from '../../dist/text/tokenizer.js';

const SPECIAL = /<[|｜][^\s<>'+]{1,30}>|<\w+\|>|\[\/?[A-Z_]{4,}\]|<(start|end)_of_turn>|<\/assistant>/g;
const TAGS = /<\/?(think|tool_call|tool_response)>/g;

/** A tokenizer of bytes and of the tokens that `text` has, written to `folder`. */
export function tokenizerFor(text, folder) {
  const special = new Set(['<s>', '</s>', ...(text.match(SPECIAL) ?? [])]);
  const path = join(folder, 'tokenizer.json');
  writeByteTokenizer(folder);
  const bytes = JSON.parse(readFileSync(path));
  const added_tokens = [...new Set([...special, ...(text.match(TAGS) ?? [])])].map((content, at) => {
    return { ...bytes.added_tokens[0], id: 256 + at, content, special: special.has(content) };
  });
  writeFileSync(path, JSON.stringify({ ...bytes, added_tokens }));
  const config = { tokenizer_class: 'PreTrainedTokenizerFast', bos_token: '<s>', eos_token: '</s>' };
  writeFileSync(join(folder, 'tokenizer_config.json'), JSON.stringify(config));
  return Tokenizer.load(folder);
}

const types = { a: 'string', b: 'number', c: 'object', d: 'string', e: 'boolean' };
const properties = Object.fromEntries(Object.entries(types).map(([name, type]) => [name, { type, description: name }]));
const parameters = { type: 'object', properties, required: [] };
export const TOOLS = [{ type: 'function', function: { name: 'calc', description: 'Computes', parameters } }];
export const ASKED = { messages: [{ role: 'user', content: 'Q' }], tools: TOOLS };

export const call = (given, number = 0) => ({
  id: `call0000${number}`,
  type: 'function',
  function: { name: 'calc', arguments: given },
});
const awkward = call({ a: 'it\'s "1"\n x', b: -5.5, c: { x: [true, 'y', null] }, d: '7', e: false });

const TURNS = {
  text: { content: 'A' },
  reasoning: { content: 'A', reasoning_content: 'T' },
  call: { content: '', tool_calls: [awkward] },
  calls: { content: '', tool_calls: [awkward, call({}, 1)] },
  'reasoning and a call': { content: '', reasoning_content: 'T', tool_calls: [awkward] },
  'text and a call': { content: 'A', tool_calls: [awkward] },
};

/** The kinds of turn that make the round trip, and what went wrong with others that the template can write. */
export function roundTrips(source, tokenizer) {
  const [chats, dialogue] = [new Chats(tokenizer, source), new Dialogue(tokenizer, { chatTemplateSource: source })];
  dialogue.checkTools(ASKED);
  const [passed, faults] = [[], []];
  for (const [kind, fields] of Object.entries(TURNS)) {
    const turn = { role: 'assistant', ...fields };
    const messages = [...ASKED.messages, turn];
    let example;
    try {
      [example] = chats.examples({ messages, tools: TOOLS }, { turns: [1], isAll: false }, () => {});
    } catch (error) {
      if (error.code === 'input') continue;
      throw error;
    }
    const [{ start, end }] = example.spans;
    const [prompt, sampled] = [example.text.slice(0, start), example.text.slice(start, end)].map(
      (text) => tokenizer.encodeEscaped(text).ids,
    );
    const read = dialogue.read(ASKED, prompt, sampled);
    const known = faults.length;
    // A template may write the text before a call as reasoning.
    const { reasoning_content: thought, ...rest } = read.message;
    const message = kind === 'text and a call' && thought ? { ...rest, content: thought } : read.message;
    if (!isDeepStrictEqual({ ...message, content: message.content.trim() }, turn))
      faults.push(`${kind}: read as ${JSON.stringify(read.message)}`);
    if (kind.startsWith('call')) {
      const next = dialogue.after(ASKED, read, ['R0', 'R1'], sampled.at(-1));
      const added = tokenizer.decode(next.tokens);
      const whole = chats.prompt({ messages: [...messages, ...next.messages], tools: TOOLS });
      // A template may end a past turn with another token than the one that a model stops at.
      const before = whole.slice(0, whole.length - added.length);
      const followsEnd = dialogue.stopTokens(ASKED).some((id) => before.endsWith(tokenizer.decode([id])));
      if (!whole.endsWith(added) || !followsEnd || !added.includes('R0'))
        faults.push(`${kind}: goes on with ${JSON.stringify(added)}`);
    }
    if (faults.length === known) passed.push(kind);
  }
  return { passed, faults };
}
