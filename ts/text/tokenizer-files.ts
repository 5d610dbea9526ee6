// What a folder's files say about a tokenizer, read as transformers reads them.
import { readdirSync } from 'node:fs';
import { join, parse } from 'node:path';
import { option, ShardlineError } from '../native/index.js';
import { isFile, isFolder, readJsonObject, readText, withIoErrors } from '../support/files.js';
import { type Declarations, declaredTokens, namedEntries, TOKEN_NAMES } from './pretrained/declared-tokens.js';
import {
  type AddedToken,
  addedToken,
  type Fields,
  joinPipeline,
  listedTokens,
  type Pipeline,
  splitPipeline,
} from './pretrained/pipeline.js';
import { type TemplateSet, templatesOfField } from './pretrained/template-set.js';
import { classOf, stagesUnder } from './pretrained/tokenizer-class.js';

const TEMPLATE_FILE = 'chat_template.jinja';
/** Holds the templates other than the default one, each as NAME.jinja. */
export const TEMPLATES_FOLDER = 'additional_chat_templates';

export const templatePath = (name: string): string =>
  name === 'default' ? TEMPLATE_FILE : `${TEMPLATES_FOLDER}/${name}.jinja`;

/** Names the token that ends a plain text, in a tokenizer whose `eos_token` has become the end of a turn. */
export const END_OF_TEXT = 'end_of_text_token';

/** The files that make up a tokenizer. A model has some of them, and an export copies those. */
export const TOKENIZER_FILES: readonly string[] = [
  'tokenizer.json',
  'tokenizer_config.json',
  'special_tokens_map.json',
  'added_tokens.json',
  TEMPLATE_FILE,
  templatePath('tool_use'),
  'chat_template.json',
  'vocab.json',
  'merges.txt',
  'tokenizer.model',
];

/** All that decides a tokenizer, in a form that can go to another thread. */
export interface TokenizerSource {
  readonly folder: string;
  /** Where config.json is, if `folder` is an adapter's. */
  readonly modelFolder?: string;
  /** Special tokens beyond those of the folder. One that exists keeps its id, and the others take the next free ones. */
  readonly addTokens?: readonly string[];
}

type TokenOf = (id: number) => string | null | undefined;

export interface TokenizerFiles {
  /** Of tokenizer.json. */
  readonly path: string;
  /** Its text, with all that the other files and `addTokens` change. */
  readonly json: string;
  /** The same in parts. The ids of its added tokens are for the addon to give. */
  readonly pipeline: Pipeline;
  /** The stages that tokenizer.json has by itself. */
  readonly stored: Fields;
  readonly addedTokens: ReadonlyMap<string, AddedToken>;
  readonly declared: Declarations;
  /** The fields of config.json. */
  readonly model: Fields;
  /** The default template and the one for tools. */
  readonly templates: readonly (string | undefined)[];
  namedTokens(tokenOf: TokenOf): Record<string, string>;
}

export function optionalJson(folder: string, name: string): Record<string, unknown> {
  return isFile(join(folder, name)) ? readJsonObject(join(folder, name)) : {};
}

/** The paths within `folder` of the templates that have files of their own, by name. */
export function templateFiles(folder: string): [string, string][] {
  const inner = join(folder, TEMPLATES_FOLDER);
  const others = isFolder(inner) ? withIoErrors(`list ${inner}`, () => readdirSync(inner).sort()) : [];
  const names = ['default', ...others.filter((file) => file.endsWith('.jinja')).map((file) => parse(file).name)];
  return names.flatMap((name) => (isFile(join(folder, templatePath(name))) ? [[name, templatePath(name)]] : []));
}

/** As in transformers, files replace all that the config has. */
export function findTemplates(folder: string): TemplateSet {
  // Python reads text files with universal newlines.
  const read = (path: string) => readText(join(folder, path)).replace(/\r\n?/g, '\n');
  const files = templateFiles(folder);
  if (files.length > 0) return Object.fromEntries(files.map(([name, path]) => [name, read(path)]));
  return templatesOfField(
    optionalJson(folder, 'tokenizer_config.json').chat_template ??
      optionalJson(folder, 'chat_template.json').chat_template,
  );
}

/** An adapter that has a tokenizer but no template takes its model's. */
export function templatesOf({ folder, modelFolder = folder }: TokenizerSource): TemplateSet {
  const own = findTemplates(folder);
  return Object.keys(own).length > 0 ? own : findTemplates(modelFolder);
}

function findNamedTokens(declared: Declarations, model: Fields, tokenOf: TokenOf): Record<string, string> {
  const named = { ...declared.map, ...namedEntries(declared) };
  const names = [...TOKEN_NAMES, ...Object.keys(namedEntries(declared))];
  const entries = names.map((name) => {
    if (name in named) return [name, addedToken(named[name], true)?.content];
    const [id] = [model[`${name}_id`]].flat();
    return [name, Number.isInteger(id) && Number(id) >= 0 && tokenOf(Number(id))];
  });
  return Object.fromEntries(entries.filter(([, token]) => token));
}

/** Whether tokenizer.json has the token, and not as one that was added beyond the model's rows. */
function hasToken({ stages, tail }: Pipeline, { vocab_size: rows }: Fields, token: string): boolean {
  const added = listedTokens(stages).find(({ content }) => content === token);
  if (!added) return tail.includes(JSON.stringify(token));
  return typeof rows !== 'number' || Number(added.id) < rows;
}

function newToken(content: string): AddedToken {
  // A piece of a JSON list, or tokens with spaces in place of commas.
  const isList = /^\[\s*["']|[>\]]\s+[<[]/.test(content);
  const token = content.trim() !== '' && !isList && addedToken(content, true);
  if (token) return token;
  const fault = isList ? 'a list' : 'blank';
  const fix = `name each one, as in ${option('addTokens')} '<|im_start|>,<|im_end|>'`;
  throw new ShardlineError(
    'argument',
    `a token to add cannot be ${fault}, but one is ${JSON.stringify(content)}; ${fix}`,
  );
}

export function readTokenizerFiles({ folder, modelFolder = folder, addTokens = [] }: TokenizerSource): TokenizerFiles {
  const path = join(folder, 'tokenizer.json');
  if (!isFile(path)) {
    const fix = ['tokenizer.model', 'vocab.json'].some((name) => isFile(join(folder, name)))
      ? 'Convert its older tokenizer files by loading them with AutoTokenizer in transformers and calling save_pretrained'
      : "Copy the model's tokenizer files there, or use data that has input_ids";
    throw new ShardlineError('input', `${folder} has no tokenizer.json. ${fix}`);
  }
  const text = readText(path);
  const split = splitPipeline(text);
  const { stages: stored, tail } = split ?? { stages: {}, tail: '' };
  const [config, model] = [optionalJson(folder, 'tokenizer_config.json'), optionalJson(modelFolder, 'config.json')];
  const declared: Declarations = {
    config,
    map: optionalJson(folder, 'special_tokens_map.json'),
    ids: optionalJson(folder, 'added_tokens.json'),
    className: classOf(config, model, stored),
    has: (token) => hasToken({ stages: stored, tail }, model, token),
  };
  const addedTokens = declaredTokens(declared, stored);
  for (const content of addTokens) addedTokens.set(content, newToken(content));
  const listed = [...addedTokens.values()].map((token) => ({ id: 0, ...token }));
  const pipeline = { stages: { ...stagesUnder(declared.className, config, stored), added_tokens: listed }, tail };
  const { default: main, tool_use: withTools } = templatesOf({ folder, modelFolder });
  return {
    path,
    json: split ? joinPipeline(pipeline) : text,
    pipeline,
    stored,
    addedTokens,
    declared,
    model,
    templates: [main, withTools],
    namedTokens: (tokenOf) => findNamedTokens(declared, model, tokenOf),
  };
}
