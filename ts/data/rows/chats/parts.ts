// A turn's content as a list of parts, in the forms of OpenAI, Anthropic, Gemini, Bedrock, Mistral and others.

import { option } from '../../../native/index.js';
import { badInput, quoted } from '../../../support/bad-input.js';
import { isRecord } from '../../../support/files.js';
import { templateValue, toJson } from '../../../text/jinja/json.js';
import { type Remark, unreadField } from '../../remarks.js';
import { asText, checkUnicode, isEmpty, structured } from '../fields.js';
import { NEEDS_OTHER_SENSES } from '../foreign-fields.js';
import type { Reading } from '../reading.js';
import { isMark, type Mark, markIn, WHOLE_TURNS } from './marks.js';
import { asFunction, callOf } from './tools.js';

type Given = Record<string, unknown>;

/** What a tool answered. */
export interface ToolResult {
  readonly kind: 'result';
  readonly text: string;
  readonly id?: unknown;
  readonly name?: unknown;
}

type Content =
  | { readonly kind: 'text' | 'reasoning'; readonly text: string }
  | { readonly kind: 'call'; readonly call: unknown }
  | ToolResult;

export type Part = Content & { readonly mark?: Mark };

const TEXT_TYPES: readonly unknown[] = ['text', 'input_text', 'output_text', 'summary_text', 'refusal'];
const REASONING_TYPES: readonly unknown[] = [
  ...['thinking', 'think', 'thought', 'reasoning', 'reasoning_content', 'reasoning_text'],
  ...['reasoning.text', 'reasoning.summary', 'redacted_thinking', 'reasoning.encrypted'],
];
const CALL_TYPES: readonly unknown[] = ['tool_use', 'tool_call', 'tool-call', 'function_call'];
const RESULT_TYPES: readonly unknown[] = ['tool_result', 'tool-result', 'tool_response', 'function_call_output'];
const MEDIA_TYPE = /^(input_|output_)?(image|audio|video|file)(_url|_file|_path)?$/;
const MEDIA_KEYS = [
  ...['image', 'image_url', 'audio', 'audio_url', 'input_audio', 'video', 'video_url'],
  ...['inlineData', 'inline_data', 'fileData', 'file_data'],
];
/** A part of Bedrock's or Gemini's may have nothing but one of these. */
const NO_CONTENT = ['cachePoint', 'thoughtSignature', 'thought_signature'];
/** Beside its text, a part may have these, which say nothing about training. */
const ASIDES = ['type', 'text', 'cache_control', 'annotations', 'logprobs', 'citations', 'index', 'id', ...NO_CONTENT];

const holdsOnly = (part: Given, keys: readonly string[]): boolean =>
  Object.keys(part).every((key) => keys.includes(key) || part[key] === null);

const WITHHELD: Remark = { kind: 'unread', text: 'has reasoning that its vendor withheld', mayMatter: true };
const PYTHONS = { asciiOnly: false, indent: undefined, itemSeparator: ', ', keySeparator: ': ', sortKeys: false };

/** Data as a tool would return it through an API that takes only text. */
function jsonText(name: string, data: unknown): string {
  checkUnicode(name, data);
  return typeof data === 'string' ? data : toJson(templateValue(data ?? null), PYTHONS);
}

/** Anthropic's and Bedrock's attachments. Cohere's documents are data, and have no source. */
const isDocument = ({ type, source, document }: Given): boolean =>
  type === 'document' ? isRecord(source) : isRecord(document) && isRecord(document.source);

/** The name of the picture, sound or file that a part is. */
function mediumOf(part: Given): string | undefined {
  if (isDocument(part)) return 'document';
  if (typeof part.type === 'string' && MEDIA_TYPE.test(part.type)) return part.type;
  return MEDIA_KEYS.find((key) => !isEmpty(part[key]));
}

/** The text in a value that is one, holds one or lists several. */
export function textIn(name: string, value: unknown, reading: Reading, between = ''): string {
  if (isRecord(value)) return textIn(name, value.parts ?? value.content ?? [value], reading);
  if (!Array.isArray(value)) return asText({ name, value });
  const texts = partsOf(name, value, reading).map((part, at) => {
    if (part.mark?.trains === false)
      throw badInput(`"${part.mark.key}" in ${part.mark.owner} leaves out only a part of its turn. ${WHOLE_TURNS}`);
    if (part.kind === 'text' || part.kind === 'reasoning') return part.text;
    throw badInput(`${name}[${at}] is a tool's ${part.kind}, but only text can stand there`);
  });
  return texts.join(between);
}

function reasoningOf(name: string, part: Given, reading: Reading): Content {
  const held = [part.thinking, part.think, part.reasoning, part.text, part.value, part.content].find(
    (one) => typeof one === 'string' || !isEmpty(one),
  );
  if (held !== undefined) return { kind: 'reasoning', text: textIn(name, held, reading) };
  if (!isEmpty(part.summary)) return { kind: 'reasoning', text: textIn(name, part.summary, reading, '\n\n') };
  reading.remarks.add(WITHHELD);
  return { kind: 'reasoning', text: '' };
}

function callIn(name: string, part: Given): unknown {
  const nested = part.functionCall ?? part.function_call ?? part.toolUse ?? part.tool_call ?? part.value;
  const call = nested === undefined || nested === null ? part : structured({ name, value: nested });
  if (!isRecord(call) || isRecord(call.function)) return asFunction(call);
  const given = call.arguments ?? call.input ?? call.args ?? call.parameters;
  return callOf(call.call_id ?? call.toolUseId ?? call.toolCallId ?? call.id, call.name ?? call.toolName, given);
}

function resultIn(name: string, part: Given, reading: Reading): ToolResult {
  const nested = part.functionResponse ?? part.function_response ?? part.toolResult;
  const result = isRecord(nested) ? nested : part;
  const given = result.response ?? result.content ?? result.output ?? result.result ?? result.value ?? '';
  if (result.is_error === true || result.status === 'error' || result.status === 'failed') {
    reading.remarks.add(unreadField(result.is_error ? 'is_error' : 'status', "a tool's result"));
  }
  const isBedrocks = part.toolResult !== undefined && given === result.content;
  const isParts = Array.isArray(given) && (given.length > 0 ? isBedrocks || !isData(given) : given === result.content);
  const text = isParts ? textIn(name, given, reading) : jsonText(name, given);
  const id = result.tool_use_id ?? result.toolUseId ?? result.call_id ?? result.toolCallId ?? result.id;
  return { kind: 'result', text, id, name: result.name ?? result.toolName };
}

/** The `tool_results` of Cohere's first API, as parts. */
export function cohereResults(results: unknown): unknown[] | undefined {
  if (!Array.isArray(results) || !results.every((result) => result?.outputs)) return undefined;
  return results.map(({ call, outputs }) => ({ type: 'tool_result', name: call?.name, output: outputs }));
}

const isResult = (part: Given): boolean =>
  RESULT_TYPES.includes(part.type) || Boolean(part.functionResponse ?? part.function_response ?? part.toolResult);

/** Whether a tool's list is its data, such as hits of a search, and not parts of a message. */
export function isData(list: readonly unknown[]): boolean {
  const isMedium = (part: Given) =>
    mediumOf(part) !== undefined &&
    Object.keys(part).every((key) => [...MEDIA_KEYS, 'type', 'source', 'data', 'mimeType', 'url'].includes(key));
  const isText = (part: Given) =>
    TEXT_TYPES.includes(part.type)
      ? typeof (part.text ?? part.value) === 'string'
      : typeof part.text === 'string' && holdsOnly(part, ASIDES);
  if (list.some((part) => isRecord(part) && (isResult(part) || isMedium(part) || isDocument(part)))) return false;
  return !list.every((part) => isRecord(part) && isText(part));
}

function contentOf(name: string, part: Given, reading: Reading): Content {
  const { type } = part;
  const medium = mediumOf(part);
  if (medium !== undefined) {
    const fix = `Leave such rows out with ${option('skipBadRows')}`;
    throw badInput(`${name} is not text but ${quoted(medium)}, which ${NEEDS_OTHER_SENSES}. ${fix}`);
  }
  if (REASONING_TYPES.includes(type) || part.thought === true) return reasoningOf(name, part, reading);
  if (isRecord(part.reasoningContent)) {
    const { reasoningText } = part.reasoningContent;
    return reasoningOf(name, isRecord(reasoningText) ? reasoningText : part.reasoningContent, reading);
  }
  if (isResult(part)) return resultIn(name, part, reading);
  if (CALL_TYPES.includes(type) || part.functionCall || part.function_call || part.toolUse)
    return { kind: 'call', call: callIn(name, part) };
  if (part.json) return { kind: 'text', text: jsonText(name, part.json) };
  if (NO_CONTENT.some((key) => part[key]) && holdsOnly(part, NO_CONTENT)) return { kind: 'text', text: '' };
  const mayBeText = type === undefined || type === null || TEXT_TYPES.includes(type);
  const text = part.text ?? (mayBeText ? (part.value ?? part.content ?? part.refusal) : undefined);
  if (text === undefined) {
    const what = type
      ? `Its type is ${quoted(type)}`
      : `It has ${Object.keys(part).slice(0, 5).map(quoted).join(', ')}`;
    throw badInput(`${name} is not text, reasoning, a call or a result. ${what}. Write it as {"text": "..."}`);
  }
  if (typeof part.text !== 'string') reading.remark('form', 'has parts whose text is not in "text"');
  return { kind: 'text', text: asText({ name, value: isRecord(text) ? text.value : text }) };
}

export function partOf(name: string, part: unknown, reading: Reading): Part {
  if (!isRecord(part)) return { kind: 'text', text: asText({ name, value: part }) };
  const content = contentOf(name, part, reading);
  const text = 'text' in content ? content.text : '';
  for (const [key, value] of content.kind === 'text' ? Object.entries(part) : []) {
    const isRead = isMark(key) || ASIDES.includes(key) || key === 'json' || value === text;
    if (!isRead && value !== false && !isEmpty(value)) reading.remarks.add(unreadField(key, 'a part'));
  }
  const mark = markIn(name, part, text, reading);
  return mark ? { ...content, mark } : content;
}

export function partsOf(name: string, parts: readonly unknown[], reading: Reading): Part[] {
  return parts.map((part, at) => partOf(`${name}[${at}]`, part, reading));
}

/** An item of OpenAI's Responses that stands for a part of a turn, and has no role of its own. */
export const isItem = ({ type }: Given): boolean =>
  type === 'reasoning' || CALL_TYPES.includes(type) || RESULT_TYPES.includes(type);
