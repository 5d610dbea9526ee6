// What a user's module of rewards or tools exports.
import type { ChatMessage } from '../text/chat/index.js';

/** What a reward is told of one sample. `Row` is the type of the data's rows. */
export interface RewardInput<Row = Record<string, unknown>> {
  /** The text that the model continued, or the chat that it answered. */
  readonly prompt: string | ChatMessage[];
  /** The model's own text, without the end token and without tools' results. Each turn starts a line. */
  readonly completion: string;
  /** The model's turns, with their `tool_calls` and the tools' results. */
  readonly messages: ChatMessage[];
  /** The whole row of the data, with fields such as the expected answer. */
  readonly row: Row;
}

/** A function that a module of rewards exports. It must give a finite number. */
export type Reward<Row = Record<string, unknown>> = (sample: RewardInput<Row>) => number | Promise<number>;

/** What a tool is told besides its arguments. */
export interface ToolContext<Row = Record<string, unknown>> {
  /** The row of the data that the model is answering. */
  readonly row: Row;
  /** Aborted when the call's time is up. */
  readonly signal: AbortSignal;
}

/** A schema of zod 4.2 or later, or of another library that has Standard Schema with its JSON Schema. */
export interface ToolSchema<Arguments> {
  /** The standard's interface. */
  readonly '~standard': { readonly types?: { readonly output: Arguments } | undefined };
}

/** A function that the model may call. */
export interface Tool<Arguments = Record<string, unknown>, Row = Record<string, unknown>> {
  /** What the model calls it. Default: the name under which it is exported. */
  readonly name?: string;
  /** Tells the model what it does. */
  readonly description: string;
  /** The schema of an object. Arguments that do not fit it never reach `execute`. Default: it takes none. */
  readonly parameters?: ToolSchema<Arguments> | Readonly<Record<string, unknown>>;
  /** Gives the result, or a promise of it. The model reads a string as it is, anything else as JSON, and an error's message. */
  execute(args: Arguments, context: ToolContext<Row>): unknown;
}

/** Gives `execute` the type of its arguments, from the schema. Export the result from the module that `tools` names. */
export function defineTool<Arguments = Record<string, unknown>, Row = Record<string, unknown>>(
  tool: Tool<Arguments, Row>,
): Tool<Arguments, Row> {
  return tool;
}
