// Finds the rewards or the tools among a module's exports, in the module's own process.
import { parse } from 'node:path';
import { inspect } from 'node:util';
import { messageOf, option } from '../../native/index.js';
import { badInput } from '../../support/bad-input.js';
import { isRecord } from '../../support/files.js';
import type { Tool, ToolContext } from '../definitions.js';
import type { Offer, Outcome } from './protocol.js';

export interface Callable extends Offer {
  run(input: unknown, context: ToolContext): Promise<Outcome>;
}

type Exports = Record<string, unknown>;
type Issue = { message: string; path?: (PropertyKey | { key: PropertyKey })[] };
type Checked = { value: Record<string, unknown>; issues?: undefined } | { issues: Issue[] };

/** What is used of https://standardschema.dev. */
interface Standard {
  validate(value: unknown): Checked | Promise<Checked>;
  jsonSchema?: { input(options: { target: string }): Record<string, unknown> };
}

const TOOL_FIELDS = ['name', 'description', 'parameters', 'execute'];
const TOOL_FORM = 'export const NAME = defineTool({ description, parameters, execute })';
const NO_PARAMETERS = { type: 'object', properties: {} };

const brief = (value: unknown): string =>
  inspect(value, { depth: 1, maxStringLength: 60, maxArrayLength: 5, breakLength: Infinity });

export const describeThrown = (error: unknown): string =>
  error instanceof Error ? `${error.name}: ${error.message}` : brief(error);

/** A default export has its file's name. One that is exported by name too counts once. */
function named(exports: Exports, path: string): [string, unknown][] {
  // Node gives a CommonJS module's exports once more under this name.
  const { default: main, 'module.exports': _, ...others } = exports;
  const entries = Object.entries(others);
  const isOwn = main !== undefined && !entries.some(([, value]) => value === main);
  return isOwn ? [...entries, [parse(path).name, main]] : entries;
}

export function rewardsIn(exports: Exports, path: string): Callable[] {
  const rewards = named(exports, path).flatMap(([name, reward]) => {
    if (typeof reward !== 'function') return [];
    const run: Callable['run'] = async (input, { row }) => {
      const value: unknown = await reward({ ...(input as object), row });
      if (typeof value === 'number' && Number.isFinite(value)) return { value };
      const fix = typeof value === 'boolean' ? ', such as 1 for true and 0 for false' : '';
      return { failure: `returned ${brief(value)}, but must return a finite number${fix}` };
    };
    return { name, run };
  });
  if (rewards.length > 0) return rewards;
  const form = 'export const NAME = ({ prompt, completion, messages, row }) => 1';
  throw badInput(`${option('reward')} ${path} exports no function. Write each reward as \`${form}\``);
}

/** zod gives every integer these bounds, which would only lengthen the prompts. */
const isNoise = (key: string, value: unknown): boolean =>
  key === '$schema' || (/^m(in|ax)imum$/.test(key) && Math.abs(value as number) === Number.MAX_SAFE_INTEGER);

async function schemaOf(parameters: object): Promise<{ json: Record<string, unknown>; standard: Standard }> {
  const standardOf = (schema: object) => (schema as { '~standard': Standard })['~standard'];
  if (!('~standard' in parameters)) {
    const { z } = await import('zod');
    return { json: { ...parameters }, standard: standardOf(z.fromJSONSchema({ ...parameters })) };
  }
  const standard = standardOf(parameters);
  if (!standard.jsonSchema) throw new Error('they give no JSON Schema. Use zod 4.2 or later, or write the JSON Schema');
  const json = standard.jsonSchema.input({ target: 'draft-2020-12' });
  return {
    json: JSON.parse(JSON.stringify(json, (key, value) => (isNoise(key, value) ? undefined : value))),
    standard,
  };
}

function describeIssue({ message, path = [] }: Issue): string {
  const place = path.map((part) => String(typeof part === 'object' ? part.key : part)).join('.');
  return place ? `${place}: ${message}` : message;
}

async function asCallable(exported: string, given: Record<string, unknown>, path: string): Promise<Callable> {
  const refuse = (problem: string) => badInput(`the tool "${exported}" in ${path} ${problem}`);
  const odd = Object.keys(given).find((field) => !TOOL_FIELDS.includes(field));
  if (odd) throw refuse(`has "${odd}", but a tool's fields are ${TOOL_FIELDS.join(', ')}`);
  const tool = given as unknown as Tool;
  const { name = exported, description, parameters = NO_PARAMETERS } = tool;
  if (typeof tool.execute !== 'function' || typeof description !== 'string')
    throw refuse(`needs a text as its description and a function as its execute: \`${TOOL_FORM}\``);
  if (typeof name !== 'string' || !/^[\w.$-]+$/.test(name)) throw refuse('needs a name of letters, digits, _, . or -');
  const { json, standard } = await schemaOf(Object(parameters)).catch((error: unknown) => {
    throw refuse(`has parameters that cannot be used: ${messageOf(error)}`);
  });
  if (json.type !== 'object')
    throw refuse("must take an object: give parameters as z.object({ ... }), or { type: 'object', properties }");
  return {
    name,
    definition: { type: 'function', function: { name, description, parameters: json } },
    async run(input, context) {
      const checked = await standard.validate(input);
      if (checked.issues) return { failure: `got wrong arguments: ${checked.issues.map(describeIssue).join('; ')}` };
      const result = await tool.execute(checked.value, context);
      if (typeof result === 'number' || typeof result === 'bigint') return { value: String(result) };
      return { value: typeof result === 'string' ? result : (JSON.stringify(result) ?? '') };
    },
  };
}

export async function toolsIn(exports: Exports, path: string): Promise<Callable[]> {
  const found = named(exports, path).flatMap(([name, value]) =>
    isRecord(value) && ('execute' in value || 'parameters' in value) ? asCallable(name, value, path) : [],
  );
  const tools = await Promise.all(found);
  if (tools.length === 0) throw badInput(`${option('tools')} ${path} exports no tool. Write each as \`${TOOL_FORM}\``);
  const twin = tools.find(({ name }, at) => tools.findIndex((other) => other.name === name) < at);
  if (twin) throw badInput(`${path} has two tools that are named "${twin.name}"; rename one`);
  return tools;
}
