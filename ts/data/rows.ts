// Recognizes the forms that rows come in, and brings them to three.
import { isRecord } from '../records/files.js';
import type { ChatMessage } from './chat-template.js';
import { MASKED } from './examples.js';
import { badInput, quoted } from './problems.js';

export type Row =
  | { readonly form: 'tokens'; readonly tokens: readonly number[]; readonly labels: readonly number[] }
  /** The tokens within `prompt` are not targets. */
  | { readonly form: 'text'; readonly prompt?: string; readonly text: string }
  | { readonly form: 'chat'; readonly messages: readonly ChatMessage[]; readonly tools?: readonly unknown[] };

export interface RowOptions {
  /** For each standard field, the name that it has in the files: `{ prompt: 'question' }`. */
  readonly columns?: Readonly<Record<string, string>>;
  /** Makes a prompt and a completion a user's and an assistant's turn. */
  readonly asChat?: boolean;
}

interface Field {
  /** As the file spells it, for messages. */
  readonly name: string;
  readonly value: unknown;
}

/** Looks up a standard field. Null counts as absent, as exported tables have it. */
type Fields = (field: string) => Field;

interface Form {
  readonly required: readonly string[];
  readonly optional: readonly string[];
  read(fields: Fields, asChat: boolean): Row;
}

const ROLE_ALIASES = new Map([
  ['human', 'user'],
  ['gpt', 'assistant'],
  ['chatgpt', 'assistant'],
  ['bot', 'assistant'],
  ['model', 'assistant'],
]);

function asText({ name, value }: Field): string {
  // A whole number has one spelling. Others (1.50, 1e3) have lost theirs in parsing.
  if (typeof value === 'string' || Number.isSafeInteger(value)) return String(value);
  throw badInput(`${name} is ${quoted(value)}, but must be a string`);
}

const optionalText = (field: Field) => (field.value === undefined ? '' : asText(field));

function asIds({ name, value }: Field): number[] {
  if (!Array.isArray(value)) throw badInput(`${name} is ${quoted(value)}, but must be a list of token ids`);
  const bad = value.findIndex((id) => !Number.isSafeInteger(id));
  if (bad >= 0) throw badInput(`${name}[${bad}] is ${quoted(value[bad])}, but must be a whole number`);
  return value;
}

/** Tables keep nested values as JSON in a string. */
function asList({ name, value }: Field, of: string): unknown[] {
  let list = value;
  try {
    if (typeof value === 'string') list = JSON.parse(value);
  } catch {
    // Refused below, as any other string.
  }
  if (!Array.isArray(list)) throw badInput(`${name} is ${quoted(value)}, but must be a list of ${of}`);
  return list;
}

function contentOf(name: string, value: unknown): string {
  if (!Array.isArray(value)) return asText({ name, value });
  const texts = value.map((part: unknown, at) => {
    if (isRecord(part) && typeof part.text === 'string') return part.text;
    throw badInput(`${name}[${at}] is not text, and only text can be trained on`);
  });
  return texts.join('');
}

function asMessage(name: string, turn: unknown): ChatMessage {
  const given = isRecord(turn) ? Object.entries(turn).filter(([, value]) => value !== null) : [];
  const { from, value, role = from, content = value, ...rest } = Object.fromEntries(given);
  if (typeof role !== 'string') throw badInput(`${name} has no role. Write it as {"role": "user", "content": "..."}`);
  const lower = role.trim().toLowerCase();
  const text = content === undefined && rest.tool_calls ? '' : contentOf(`the content of ${name}`, content);
  return { role: ROLE_ALIASES.get(lower) ?? lower, content: text, ...rest };
}

function asMessages(field: Field): ChatMessage[] {
  return asList(field, 'messages').map((turn, at) => asMessage(`${field.name}[${at}]`, turn));
}

function chat(fields: Fields, turns: ChatMessage[]): Row {
  if (turns.length === 0) throw badInput('the chat has no messages. Remove the row');
  const system = turns[0]?.role === 'system' ? '' : optionalText(fields('system'));
  const messages = system === '' ? turns : [{ role: 'system', content: system }, ...turns];
  const tools = fields('tools').value ? asList(fields('tools'), 'tools') : undefined;
  return { form: 'chat', messages, tools };
}

function readTokens(fields: Fields): Row {
  const tokens = asIds(fields('input_ids'));
  if (fields('labels').value === undefined) return { form: 'tokens', tokens, labels: tokens };
  const labels = asIds(fields('labels'));
  if (labels.length !== tokens.length) {
    const fix = `Give each token a label, and ${MASKED} to mask it`;
    throw badInput(`there are ${tokens.length} input_ids but ${labels.length} labels. ${fix}`);
  }
  return { form: 'tokens', tokens, labels };
}

function readPair(fields: Fields, asChat: boolean): Row {
  const [prompt, completion] = [fields('prompt'), fields('completion')];
  if (!asChat && !Array.isArray(prompt.value) && !Array.isArray(completion.value)) {
    return { form: 'text', prompt: asText(prompt), text: asText(prompt) + asText(completion) };
  }
  const turns = (role: string, field: Field) =>
    Array.isArray(field.value) ? asMessages(field) : [{ role, content: asText(field) }];
  return chat(fields, [...turns('user', prompt), ...turns('assistant', completion)]);
}

function readAlpaca(fields: Fields): Row {
  const request = [asText(fields('instruction')), optionalText(fields('input'))].filter((part) => part !== '');
  return chat(fields, [
    { role: 'user', content: request.join('\n\n') },
    { role: 'assistant', content: asText(fields('output')) },
  ]);
}

const CHAT_EXTRAS = ['system', 'tools'];

/** `text` is last, because data sets often carry a rendered copy of their other fields under that name. */
const FORMS: readonly Form[] = [
  { required: ['input_ids'], optional: ['labels'], read: readTokens },
  ...['messages', 'conversations'].map((field) => ({
    required: [field],
    optional: CHAT_EXTRAS,
    read: (fields: Fields) => chat(fields, asMessages(fields(field))),
  })),
  { required: ['prompt', 'completion'], optional: CHAT_EXTRAS, read: readPair },
  { required: ['instruction', 'output'], optional: ['input', ...CHAT_EXTRAS], read: readAlpaca },
  { required: ['text'], optional: [], read: (fields) => ({ form: 'text', text: asText(fields('text')) }) },
];

const fieldsOf = (form: Form) => [...form.required, ...form.optional];

/** The forms that can use all of the mapped fields. */
function formsFor(mapped: readonly string[]): Form[] {
  const known = [...new Set(FORMS.flatMap(fieldsOf))];
  const unknown = mapped.find((field) => !known.includes(field));
  if (unknown !== undefined) {
    const fix = `Write FIELD=YOUR_NAME, where FIELD is one of ${known.join(', ')}`;
    throw badInput(`--columns maps ${quoted(unknown)}, which is not a field that Shardline reads. ${fix}`);
  }
  const forms = FORMS.filter((form) => mapped.every((field) => fieldsOf(form).includes(field)));
  if (forms.length === 0) throw badInput(`--columns maps ${mapped.join(' and ')}, but no row form has them together`);
  return forms;
}

function unknownForm(row: Record<string, unknown>, wanted: readonly (readonly string[])[]): Error {
  const names = Object.keys(row).map((name) => (row[name] === null ? `${quoted(name)} (null)` : quoted(name)));
  const found = names.length === 0 ? 'no fields' : `the fields ${names.slice(0, 20).join(', ')}`;
  const [first, second] = Object.keys(row).filter((name) => typeof row[name] === 'string' && !/(^|_)id$/i.test(name));
  const guess = second ? `prompt=${first},completion=${second}` : `text=${first ?? 'FIELD'}`;
  const needed = wanted.map((fields) => fields.map(quoted).join(' and ')).join(', or ');
  return badInput(
    `the row has ${found}, but needs ${needed}. Map other names with --columns, as in --columns ${guess}`,
  );
}

/** Makes the function that reads a parsed row. */
export function rowReader({ columns = {}, asChat = false }: RowOptions): (value: unknown) => Row {
  const forms = formsFor(Object.keys(columns));
  const nameOf = (field: string) => columns[field] ?? field;
  // A mapped name is required even for an optional field, or a typing mistake would drop that field silently.
  const wanted = (form: Form) => [...new Set([...form.required, ...Object.keys(columns)])].map(nameOf);
  return (row) => {
    if (!isRecord(row)) throw badInput(`the row is ${quoted(row)}, but must be an object, such as {"text": "..."}`);
    const fields: Fields = (field) => {
      const name = nameOf(field);
      return { name: `"${name}"`, value: (Object.hasOwn(row, name) ? row[name] : null) ?? undefined };
    };
    const mappedPresent = Object.values(columns).every((name) => Object.hasOwn(row, name));
    const form = forms.find(({ required }) => required.every((field) => fields(field).value !== undefined));
    if (!form || !mappedPresent) throw unknownForm(row, forms.map(wanted));
    return form.read(fields, asChat);
  };
}
