// One entry of a chat's list, in any trainer's or vendor's form, as the turns that it stands for.
import { badInput, quoted } from '../../../support/bad-input.js';
import { isRecord } from '../../../support/files.js';
import { asList, asText, checkUnicode, isEmpty, roleIn, structured } from '../fields.js';
import { isGood, MEDIA, refuseMedia } from '../foreign-fields.js';
import type { Reading } from '../reading.js';
import {
  bothMarks,
  checkIsNoMark,
  isMark,
  type Mark,
  type MarkedTurn,
  markIn,
  markOf,
  markOfParts,
  ratingOf,
} from './marks.js';
import { cohereResults, isData, isItem, type Part, partOf, partsOf, type ToolResult, textIn } from './parts.js';
import { asCall, asFunction, type Call, wrapped } from './tools.js';

export interface Turn extends MarkedTurn {
  /** A tool's result may be data, which a template prints in its own way. */
  content: unknown;
  reasoning?: string;
  calls?: Call[];
  /** Further fields, for the template. */
  rest?: Record<string, unknown>;
  /** Set if its form gives the pieces of one turn of the assistant as entries of their own. */
  piece?: 'reasoning' | 'text' | 'calls';
}

type Given = Record<string, unknown>;

const rolesOf = (names: Readonly<Record<string, string>>) =>
  new Map(Object.entries(names).flatMap(([role, others]) => others.split(' ').map((other) => [other, role] as const)));

/** A turn of the role 'call' holds the assistant's calls as its content. */
const SHAREGPT_ROLES = rolesOf({
  user: 'human',
  assistant: 'gpt chatgpt bot model',
  tool: 'observation function function_response',
  call: 'function_call',
});
const OTHER_ROLES = rolesOf({
  user: 'prompter',
  assistant: 'ai chatbot bard bing',
  tool: 'tool_response tool_responses tool_result tool_results tool_output function_result function_output observations',
  call: 'tool_call tool_calls tool_use function_calls',
});

export function roleOf(given: string, reading: Reading): { role: string; isCall?: boolean; isShareGpts?: boolean } {
  const lower = given.trim().toLowerCase();
  const usual = SHAREGPT_ROLES.get(lower);
  const plain = lower.replace(/[- ]/g, '_');
  const role = usual ?? SHAREGPT_ROLES.get(plain) ?? OTHER_ROLES.get(plain);
  if (role === undefined) return { role: lower };
  const meaning = role === 'call' ? "the assistant's calls" : `"${role}"`;
  reading.remark(usual ? 'form' : 'role', `has the role "${lower}", read as ${meaning}`);
  return role === 'call' ? { role: 'assistant', isCall: true, isShareGpts: Boolean(usual) } : { role };
}

const ROLE_KEYS = ['role', 'from', 'author', 'speaker', 'type'];
const CONTENT_KEYS = ['content', 'value', 'parts', 'text', 'message', 'refusal'];
const CALL_KEYS = ['tool_calls', 'function_call', 'toolCalls', 'tool_call'];
/** The first three are those that transformers reads. */
const REASONING_KEYS = ['reasoning_content', 'thinking', 'reasoning', 'reasoningContent', 'thought', 'thoughts'];
const isAbsent = (value: unknown): boolean => value === undefined || value === null;

/** A copy of an entry, from which fields are taken as they are read. */
class Entry {
  readonly rest: Given = Object.create(null);

  constructor(
    readonly name: string,
    given: Given,
    readonly reading: Reading,
  ) {
    for (const key of Object.keys(given)) if (given[key] !== null) this.rest[key] = given[key];
  }

  take(key: string | undefined): unknown {
    if (key === undefined) return undefined;
    const value = this.rest[key];
    delete this.rest[key];
    return value;
  }

  takeFirst(keys: readonly string[]): unknown {
    return this.take(keys.find((key) => key in this.rest));
  }

  takeCalls(): unknown[] {
    return CALL_KEYS.flatMap((key, at) => {
      const field = { name: `"${key}" in ${this.name}`, value: this.take(key) };
      if (!field.value) return [];
      if (at > 1) this.reading.remark('renamed', `has a message with "${key}", read as its calls`);
      const given = structured(field);
      if (key === 'tool_calls' && !isRecord(given)) return asList({ ...field, value: given }, 'calls');
      return [given].flat().map(asFunction);
    });
  }

  /** `inParts` is the reasoning that the content holds. */
  takeReasoning(content: unknown, inParts: string | undefined): string | undefined {
    let found = inParts === undefined ? undefined : { key: 'content', text: inParts };
    for (const key of [...REASONING_KEYS, 'reasoning_details']) {
      const value = this.rest[key];
      // A switch or a setting may have the same name.
      const isText = typeof value === 'string' || Array.isArray(value) || (isRecord(value) && 'text' in value);
      if (!isText || this.reading.ignores(key)) continue;
      // OpenRouter repeats the reasoning in its details, and agents' logs repeat the start of the content as a thought.
      const isCopy =
        key === 'reasoning_details'
          ? found?.text
          : /^thought/.test(key) && typeof value === 'string' && `${content}`.includes(value);
      delete this.rest[key];
      if (isCopy) continue;
      const text = textIn(`"${key}" in ${this.name}`, value, this.reading);
      if (key !== 'reasoning_content' || typeof value !== 'string')
        this.reading.remark('renamed', `has a message with "${key}", read as its reasoning`);
      if (!found?.text.trim()) found = { key, text };
      else if (text.trim() && text.trim() !== found.text.trim()) {
        const fix = `Remove one, or keep the first with ${this.reading.without(key)}`;
        throw badInput(`${this.name} has one reasoning in "${found.key}" and another in "${key}". ${fix}`);
      }
    }
    return found?.text;
  }

  takeMark({ role, content, reasoning }: Turn): Mark | undefined {
    let mark: Mark | undefined;
    for (const key of role === 'assistant' ? Object.keys(this.rest) : []) {
      mark = bothMarks(mark, ratingOf(this.name, key, this.rest[key], this.reading));
      if (isGood(key, this.rest[key]) !== undefined) delete this.rest[key];
    }
    let ofReasoning: Mark | undefined;
    for (const key of Object.keys(this.rest).filter(isMark)) {
      const read = (text: unknown) =>
        markOf(this.name, key, this.take(key), typeof text === 'string' ? text : '', this.reading);
      if (key.startsWith('reasoning')) ofReasoning = read(reasoning);
      else mark = bothMarks(mark, read(content));
    }
    return ofReasoning ? markOfParts([ofReasoning, mark]) : mark;
  }

  /** What is left goes to the template. */
  leftOver(): Given | undefined {
    for (const key of Object.keys(this.rest)) {
      const field = { field: key, name: `"${key}" in ${this.name}`, value: this.rest[key] };
      if (this.reading.ignores(key)) delete this.rest[key];
      else if (!isEmpty(field.value)) {
        if (MEDIA.has(key)) throw refuseMedia(field, this.reading);
        checkIsNoMark(key, field, this.reading);
        checkUnicode(field.name, field.value);
        this.reading.leaveToTemplate(key);
      }
    }
    return Object.keys(this.rest).length > 0 ? this.rest : undefined;
  }
}

function resultTurn({ text, id, name, mark }: ToolResult & Part, source: number): Turn {
  const rest = { ...(!isAbsent(id) && { tool_call_id: id }), ...(!isAbsent(name) && { name }) };
  checkUnicode("a tool's result", rest);
  return { role: 'tool', content: text, rest, mark, sources: [source] };
}

/** Fills a turn from its parts. Tools' results among them are turns of their own, and may be all that there is. */
function fillFromParts(name: string, turn: Turn, parts: readonly Part[], reading: Reading): Turn[] {
  const own = parts.filter(({ kind }) => kind !== 'result');
  const joined = (kind: string) => own.map((part) => (part.kind === kind && 'text' in part ? part.text : '')).join('');
  turn.content = joined('text');
  if (own.some(({ kind }) => kind === 'reasoning')) {
    turn.reasoning = joined('reasoning');
    reading.remark('renamed', 'has reasoning among the parts of a message');
  }
  turn.calls = own.flatMap((part) => (part.kind === 'call' ? [asCall(`a call in ${name}`, part.call, reading)] : []));
  if (turn.role !== 'assistant' && own.some(({ kind }) => kind !== 'text'))
    throw badInput(`${name} has reasoning or a call, but the role ${quoted(turn.role)}. Give it the assistant's role`);
  const marks = own.filter((part) => !('text' in part) || part.text !== '').map(({ mark }) => mark);
  turn.mark = turn.role === 'assistant' ? markOfParts(marks) : (marks.find((mark) => mark?.trains) ?? marks[0]);
  if (turn.calls.length > 0 || own.length < parts.length) reading.remark('form', 'has calls or results as parts');
  if (own.length === parts.length) return [turn];
  const first = turn.content === '' && turn.calls.length === 0 ? undefined : own[0];
  return parts.flatMap((part) => {
    if (part.kind === 'result') return resultTurn(part, turn.sources[0] ?? 0);
    return part === first ? turn : [];
  });
}

function fillContent(entry: Entry, turn: Turn, content: unknown): Turn[] {
  const { name, reading } = entry;
  const field = { name: `the content of ${name}`, value: content };
  if (turn.role === 'tool' && (isRecord(content) || (Array.isArray(content) && isData(content)))) {
    checkUnicode(field.name, content);
    if (Array.isArray(content) && content.every((hit) => typeof hit?.text === 'string'))
      reading.remark('renamed', "has a tool's result that lists more than texts, read as data");
    turn.content = content;
    return [turn];
  }
  if (typeof content !== 'object') {
    turn.content = asText(field);
    return [turn];
  }
  const parts = isRecord(content) ? (content.parts ?? content) : content;
  return fillFromParts(name, turn, partsOf(field.name, [parts].flat(), reading), reading);
}

/** XTuner's and ms-swift's entries, which hold a request and its answer under the names of their roles. */
function turnsOfExchange(name: string, given: Given, source: number, reading: Reading): Turn[] | undefined {
  const [request, answer] = [
    ['human', 'user', 'input'],
    ['assistant', 'gpt', 'bot', 'output'],
  ].map((keys) => keys.find((key) => !isAbsent(given[key])));
  if (request === undefined || answer === undefined) return undefined;
  const { system, [request]: asked, [answer]: answered, ...rest } = given;
  reading.remark('form', 'has a request and its answer in one message');
  return [
    ...(isEmpty(system) ? [] : [{ role: 'system', content: system }]),
    { role: 'user', content: asked },
    { ...rest, role: 'assistant', content: answered },
  ].flatMap((turn) => turnsOf(name, turn, source, reading));
}

function turnsOfItem(name: string, item: Given, source: number, reading: Reading): Turn[] {
  const part = partOf(name, item, reading);
  const piece = part.kind === 'call' ? 'calls' : 'reasoning';
  return fillFromParts(name, { role: 'assistant', content: '', sources: [source], piece }, [part], reading);
}

/** Reasoning may be an entry of its own, under such a role or in the channel that OpenAI's Harmony has for it. */
function asItem(entry: Given): Given | undefined {
  const role = roleIn(entry);
  if (role === undefined) return isItem(entry) ? entry : undefined;
  const isReasoning =
    /^(reasoning|thinking|thought)$/i.test(role) || (role === 'assistant' && entry.channel === 'analysis');
  return isReasoning && !entry.recipient && !entry.tool_calls ? { ...entry, type: 'reasoning' } : undefined;
}

/** `source` is the entry's place in the row's list. */
export function turnsOf(name: string, given: unknown, source: number, reading: Reading): Turn[] {
  const fields = isRecord(given) ? given : {};
  const item = asItem(fields);
  if (item) return turnsOfItem(name, item, source, reading);
  const roleKey = ROLE_KEYS.find((key) => !isAbsent(fields[key]));
  const entry = new Entry(name, fields, reading);
  // Gemini's default role is the user's.
  const named = entry.take(roleKey) ?? (fields.parts ? 'user' : undefined);
  const exchange = named === undefined && turnsOfExchange(name, fields, source, reading);
  if (exchange) return exchange;
  if (typeof named !== 'string') throw badInput(`${name} has no role. Write it as {"role": "user", "content": "..."}`);
  const { role, isCall, isShareGpts } = roleOf(named, reading);
  if (roleKey === 'type' && !['system', 'user', 'assistant', 'tool'].includes(role))
    throw badInput(`${name} has the type ${quoted(named)} and no role. Write it as {"role": "user", "content": "..."}`);
  checkUnicode(`the role of ${name}`, role);

  let content = entry.takeFirst(CONTENT_KEYS) ?? cohereResults(entry.take('tool_results'));
  for (const copy of ['from', 'value']) entry.take(copy);
  if (entry.rest.type === 'message') entry.take('type');
  const turn: Turn = { role, content: '', sources: [source] };
  // ms-swift, whose marks these are, makes one turn of the assistant's entries that follow each other.
  if (role === 'assistant' && ('loss' in entry.rest || 'loss_scale' in entry.rest)) turn.piece = 'text';
  const calls = entry.takeCalls();
  if (isCall) {
    if (calls.length === 0 || !isEmpty(content))
      calls.push(...[structured({ name: `the call in ${name}`, value: content ?? {} })].flat().map(asFunction));
    [content, turn.piece] = ['', isShareGpts ? undefined : 'calls'];
  }
  const saysMore = calls.length > 0 || REASONING_KEYS.some((key) => key in entry.rest);
  const turns = fillContent(entry, turn, content ?? (saysMore ? '' : undefined));
  const listed = calls.map((call, at) => asCall(`call ${at + 1} of ${name}`, wrapped(call, reading), reading));
  // LangChain has an Anthropic model's calls both as parts and in a list.
  if (listed.length > 0) turn.calls = listed;
  if (role === 'assistant') turn.reasoning = entry.takeReasoning(turn.content, turn.reasoning);
  turn.mark = bothMarks(entry.takeMark(turn), turn.mark);
  const ofCalls = calls.map((call, at) => markIn(`call ${at + 1} of ${name}`, call, '', reading));
  if (ofCalls.some(Boolean)) {
    const pieces = turn.content || turn.reasoning ? [undefined, ...ofCalls] : ofCalls;
    turn.mark = markOfParts(pieces.map((mark) => bothMarks(mark, turn.mark)));
  }
  turn.rest = entry.leftOver();
  // What an entry of results alone says of itself, it says of them.
  if (!turns.includes(turn)) for (const result of turns) result.rest = { ...turn.rest, ...result.rest };
  return turns;
}
