// The tools that a job's option names: a JSON list that is only shown to the model, or a module whose tools run.
import { z } from 'zod';
import { option } from '../native/index.js';
import { badInput } from '../support/bad-input.js';
import { isFile, readText } from '../support/files.js';
import { parseWithSpelling } from '../text/jinja/json.js';
import { HostedModule } from './modules/hosted-module.js';

export const DEFAULT_CALL_SECONDS = 60;

export const isModule = (path: string): boolean => /\.[cm]?[jt]s$/.test(path);

export interface ToolSettings {
  readonly tools?: string;
  /** In seconds. */
  readonly callTimeout?: number;
}

export interface ToolResult {
  /** What the model reads. */
  readonly content: string;
  readonly isError: boolean;
}

export const toolError = (problem: string): ToolResult => ({ content: `Error: ${problem}`, isError: true });

export class Tools implements Disposable {
  readonly #module: HostedModule;
  readonly #names: readonly string[];

  private constructor(
    module: HostedModule,
    names: readonly string[],
    /** As chat templates take them. */
    readonly definitions: unknown[],
  ) {
    [this.#module, this.#names] = [module, names];
  }

  static async open(path: string, seconds = DEFAULT_CALL_SECONDS): Promise<Tools> {
    if (!isFile(path)) throw badInput(`${option('tools')} ${path} is not there; give the path of a module that exists`);
    const module = new HostedModule({ path, kind: 'tools', seconds });
    const offers = await module.offers();
    const [names, definitions] = [offers.map(({ name }) => name), offers.map(({ definition }) => definition)];
    return new Tools(module, names, definitions);
  }

  /** What goes wrong is for the model to read. `row` is JSON. */
  async call(name: string, args: unknown, row: string): Promise<ToolResult> {
    if (!this.#names.includes(name))
      return toolError(`there is no tool ${JSON.stringify(name)}; the tools are ${this.#names.join(', ')}`);
    const outcome = await this.#module.call({ name, input: args, row });
    const { content, isError } =
      'failure' in outcome ? toolError(`${name} ${outcome.failure}`) : { content: `${outcome.value}`, isError: false };
    // A text that was cut by its length may end in half a character, which no tokenizer takes.
    return { content: Buffer.from(content).toString(), isError };
  }

  [Symbol.dispose](): void {
    this.#module[Symbol.dispose]();
  }
}

/** The definitions that go into prompts. */
export async function toolSchemasOf(settings: ToolSettings): Promise<unknown[] | undefined> {
  const { tools: path, callTimeout } = settings;
  if (path === undefined) return undefined;
  if (isModule(path)) {
    using tools = await Tools.open(path, callTimeout);
    return tools.definitions;
  }
  const json = readText(path);
  try {
    return z.array(z.unknown()).parse(parseWithSpelling(json));
  } catch {
    const forms = 'a JSON list, such as [{"type": "function", "function": {...}}], or be a module that ends in .js';
    throw badInput(`${option('tools')} ${path} must hold ${forms}`);
  }
}
