import { byteTokenizer, load } from '../load.js';

/** Writes all that a chat can hold, so that two rows have the same tokens only if they are the same chat. */
const chatTemplateSource = `
{%- if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}
{%- if mood is defined %}<|start|>mood\n{{ mood | tojson }}<|end|>{% endif %}
{%- for m in messages %}<|start|>{{ m.role + '\\n' }}
{{- '[' + m.reasoning_content + ']' if m.reasoning_content }}
{{- '#' + m.tool_call_id + ' ' if m.tool_call_id }}
{{- m.content if m.content is string else m.content | tojson }}
{%- for call in m.tool_calls or [] %}{{ ' #' + call.id if call.id }} {{ call.function | tojson }}{% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant\n{% endif %}`;

export const user = (content, more) => ({ role: 'user', content, ...more });
export const assistant = (content, more) => ({ role: 'assistant', content, ...more });

/** Gives a function that loads rows. Its `texts` are short: `user:Q|assistant:«A|»`. */
export function reader(t) {
  const using = byteTokenizer(t);
  return async (rows, options) => {
    const found = await load(t, rows, { using, chatTemplateSource, ...options });
    const short = (text) => text.replace(/<\|start\|>(\w+)\n/g, '$1:').replaceAll('<|end|>', '|');
    const sequences = found.sequences.map((texts) => texts.map(short));
    return { ...found, sequences, texts: found.texts.map(short), kinds: found.report.remarks.map(({ kind }) => kind) };
  };
}

/** The options that a refusal offers, each set in the order of the message. */
export function offeredBy({ message }) {
  const offers = message.matchAll(/`columns` ([\w=,-]+)( `asChat`)?|`skipBadRows`|`asChat`|`trainOn` all/g);
  return Array.from(offers, ([flag, pairs, asChat]) => {
    if (!pairs) return flag === '`trainOn` all' ? { trainOn: 'all' } : { [flag.slice(1, -1)]: true };
    const columns = Object.fromEntries(pairs.match(/\w+=[\w-]+/g).map((pair) => pair.split('=')));
    return asChat ? { columns, asChat: true } : { columns };
  });
}
