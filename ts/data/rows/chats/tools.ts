// Every vendor's tool calls and tool definitions, in the form that chat templates take.
import { badInput, quoted } from '../../../support/bad-input.js';
import { isRecord } from '../../../support/files.js';
import { asList, checkUnicode, type Field, isEmpty, structured } from '../fields.js';
import type { Reading } from '../reading.js';

export type Call = Record<string, unknown>;

/** Llama's and Cohere's, Gemini's and LangChain's, and Anthropic's. */
const OTHER_ARGUMENTS = ['parameters', 'args', 'input'];

/** OpenAI's API has the arguments as JSON in a string, which most templates would put in quotes once more. */
export function asCall(name: string, call: unknown, reading: Reading): Call {
  if (isRecord(call) && isRecord(call.function)) {
    checkUnicode(name, { ...call, function: null });
    return { ...call, function: asCall(name, call.function, reading) };
  }
  if (!isRecord(call) || typeof call.name !== 'string') {
    throw badInput(`${name} names no function. Write it as {"name": "...", "arguments": {...}}`);
  }
  const key = (isEmpty(call.arguments) && OTHER_ARGUMENTS.find((other) => call[other])) || 'arguments';
  const given = structured({ name: `"${key}" in ${name}`, value: call[key] }) || {};
  if (!isRecord(given)) throw badInput(`"${key}" in ${name} is ${quoted(given)}, but must be an object`);
  const read: Call = { ...call, arguments: given };
  if (key !== 'arguments') {
    reading.remark('renamed', `has a call with "${key}", read as its arguments`);
    delete read[key];
  }
  checkUnicode(name, read);
  return read;
}

export const asFunction = (given: unknown): unknown =>
  isRecord(given) && !('function' in given) ? { type: 'function', function: given } : given;

/** A vendor's call as OpenAI's chats have it. */
export function callOf(id: unknown, name: unknown, given: unknown): Call {
  return { ...(typeof id === 'string' && { id }), type: 'function', function: { name, arguments: given } };
}

/** Cohere's and LangChain's calls stand without a `function` around them, which many templates need. */
export function wrapped(call: unknown, reading: Reading): unknown {
  if (!isRecord(call) || call.function || call.arguments) return call;
  const given = call.parameters ?? call.args;
  if (!given) return call;
  reading.remark('renamed', 'has a call without "arguments", read as one of a function');
  return callOf(call.id, call.name, given);
}

/** Gemini writes a schema's types in capitals. The schema is changed in place, where its numbers keep their spelling. */
function lowerTypes(schema: unknown): unknown {
  if (Array.isArray(schema)) schema.forEach(lowerTypes);
  if (!isRecord(schema)) return schema;
  if (typeof schema.type === 'string') schema.type = schema.type.toLowerCase();
  lowerTypes([schema.items, schema.anyOf, ...Object.values(isRecord(schema.properties) ? schema.properties : {})]);
  return schema;
}

const SCHEMA_NAMES = ['input_schema', 'inputSchema', 'parametersJsonSchema', 'parameters_json_schema'];
const NOT_OF_THE_FUNCTION = ['type', 'cache_control'];

/** A definition whose schema has another name, or that stands beside its `type` as in OpenAI's Responses. */
function redefined(tool: Record<string, unknown>): unknown {
  const entries = Object.entries(tool).flatMap(([key, value]) => {
    if (NOT_OF_THE_FUNCTION.includes(key) || value === null) return [];
    // Bedrock has the schema under `json`.
    return [SCHEMA_NAMES.includes(key) ? ['parameters', (isRecord(value) && value.json) || value] : [key, value]];
  });
  return asFunction(Object.fromEntries(entries));
}

/** The definitions in one entry of a vendor's list, or nothing if the entry is not a vendor's. */
function vendorTools(name: string, tool: Record<string, unknown>): unknown[] | undefined {
  const declared = tool.functionDeclarations ?? tool.function_declarations;
  if (declared) {
    return asList({ name, value: declared }, 'functions').map((one) => {
      if (!isRecord(one)) throw badInput(`${name} declares ${quoted(one)}, but a function must be an object`);
      lowerTypes(one.parameters);
      return redefined(one);
    });
  }
  if (tool.cachePoint) return [];
  if (isRecord(tool.toolSpec)) return [redefined(tool.toolSpec)];
  if (tool.function || typeof tool.name !== 'string') return undefined;
  return tool.type === 'function' || SCHEMA_NAMES.some((key) => tool[key]) ? [redefined(tool)] : undefined;
}

/** Arrow cannot hold schemas that differ, so data sets often have each as JSON in a string. */
function parseSchema(name: string, tool: unknown, reading: Reading): void {
  const definition = isRecord(tool) && (tool.function ?? tool);
  if (!isRecord(definition) || typeof definition.parameters !== 'string') return;
  const schema = structured({ name: `"parameters" in ${name}`, value: definition.parameters });
  if (!isRecord(schema)) return;
  definition.parameters = schema;
  reading.remark('renamed', 'has a tool whose "parameters" are JSON in a string, read as an object');
}

function definitions(field: Field, reading: Reading): unknown[] {
  const given = structured(field);
  const list = asList({ ...field, value: isRecord(given) ? (given.tools ?? [given]) : given }, 'tools');
  return list.flatMap((value, at) => {
    const name = `${field.name}[${at}]`;
    const tool = structured({ name, value });
    const converted = isRecord(tool) ? vendorTools(name, tool) : undefined;
    if (converted) reading.remark('renamed', "has tools in a vendor's form, read as functions");
    const tools = converted ?? [tool];
    for (const one of tools) parseSchema(name, one, reading);
    checkUnicode(name, tools);
    return tools;
  });
}

/** OpenAI's older name, and Bedrock's. */
export const OTHER_TOOL_FIELDS: ReadonlySet<string> = new Set(['functions', 'tool_config']);

/** ShareGPT lists bare functions, and writes an empty list for a chat without tools. */
export function readTools(reading: Reading, isShareGpt: boolean): unknown[] | undefined {
  const field = reading.take('tools');
  let tools = field.value && field.value !== 'null' ? definitions(field, reading) : undefined;
  if (isShareGpt) tools = tools?.length ? tools.map(asFunction) : undefined;
  for (const other of reading.filled(OTHER_TOOL_FIELDS)) {
    // Gemini's `toolConfig` only says when to call.
    if (other.field === 'tool_config' && !JSON.stringify(other.value).includes('toolSpec')) continue;
    const known = new Set(tools?.map((tool) => JSON.stringify(asFunction(tool))));
    const more = definitions(reading.take(other.field), reading).map(asFunction);
    tools = [...(tools ?? []), ...more.filter((tool) => !known.has(JSON.stringify(tool)))];
    reading.remark('renamed', `has ${other.name}, read as its tools`);
  }
  return tools;
}

/** The name in a tool's definition, with or without a `function` around it. */
function nameOf(tool: unknown): unknown {
  const inner = isRecord(tool) && isRecord(tool.function) ? tool.function : tool;
  return isRecord(inner) ? inner.name : undefined;
}

/** A row's tools and a run's. Of two with one name the run's stays, since that is the one to be called. */
export function withTools(own: readonly unknown[], ofRun: readonly unknown[]): unknown[] {
  const names = ofRun.map(nameOf);
  return [...own.filter((tool) => !names.includes(nameOf(tool))), ...ofRun];
}
