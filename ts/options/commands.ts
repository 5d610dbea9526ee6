// Which options each command takes, and those that are its own.

import { z } from 'zod';
import { isRepoName } from '../hub/cache.js';
import { option } from '../native/option-names.js';
import { DATA_OPTIONS } from './data-options.js';
import { type Declaration, declarationOf, otherOptions } from './declaration.js';
import { BACKWARD_OPTIONS, LAYOUT_OPTIONS, OUTPUT_OPTIONS } from './layout-options.js';
import { LORA_OPTIONS, MODEL_OPTIONS, NEW_MODEL_OPTIONS } from './model-options.js';
import { OBJECTIVE_OPTIONS } from './objective-options.js';
import { amount, fraction, listOf, oneOf, paths, positive, text, toggle, wholeFrom } from './option-types.js';
import { ANSWER_OPTIONS, SAMPLING_OPTIONS } from './sampling-options.js';
import { EVALUATION_OPTIONS, TRAINING_OPTIONS } from './training-options.js';

export const EVAL_SCHEMA = z.strictObject({
  ...MODEL_OPTIONS,
  ...DATA_OPTIONS,
  ...OBJECTIVE_OPTIONS,
  ...SAMPLING_OPTIONS,
  seed: TRAINING_OPTIONS.seed,
  ...LAYOUT_OPTIONS,
});

export const TRAIN_SCHEMA = z.strictObject({
  ...MODEL_OPTIONS,
  ...NEW_MODEL_OPTIONS,
  ...DATA_OPTIONS,
  ...OBJECTIVE_OPTIONS,
  ...SAMPLING_OPTIONS,
  ...TRAINING_OPTIONS,
  ...LORA_OPTIONS,
  ...EVALUATION_OPTIONS,
  ...ANSWER_OPTIONS,
  ...OUTPUT_OPTIONS,
  ...LAYOUT_OPTIONS,
  ...BACKWARD_OPTIONS,
});

const run = TRAIN_SCHEMA.shape;

/** One of a run's options, which means something a little different to another command. */
const reworded = <Type extends z.ZodType>(type: Type, help: string, defaultText?: string): Declaration<Type> => ({
  ...declarationOf(type),
  type,
  help,
  defaultText,
});

const optional = <Type extends z.ZodType>(type: Type, help: string, defaultText?: string) => ({
  ...reworded(type, help, defaultText),
  type: type.optional(),
});

export const PLAN_SCHEMA = z.strictObject({
  ...run,
  ...otherOptions({
    data: optional(run.data, 'plan for the lengths of this data', `every example has ${option('maxLength')} tokens`),
    out: optional(run.out, "accepted, so that train's flags can be given unchanged; nothing is written"),
    hosts: { type: wholeFrom(1).default(1), value: 'N', help: 'the hosts that the ranks are spread over' },
    memory: {
      type: positive.optional(),
      value: 'GIB',
      help: 'plan for hosts, or GPUs, of this much memory',
      defaultText: "this machine's",
    },
    hostMemory: {
      type: positive.optional(),
      value: 'GIB',
      help: `the memory of a host with GPUs, for ${option('offload')}`,
      defaultText: `this machine's, or with ${option('memory')} enough`,
    },
  }),
});

export const DATA_SCHEMA = z.strictObject({
  model: run.model,
  revision: run.revision,
  import: run.import,
  ...DATA_OPTIONS,
  objective: run.objective,
  onPolicy: run.onPolicy,
  tools: run.tools,
  ...otherOptions({
    adapter: reworded(run.adapter, 'an adapter, whose tokenizer and chat template then apply'),
    show: { type: wholeFrom(0).default(3), value: 'N', help: 'show the first N examples, of each source in a mixture' },
    examples: {
      type: listOf(wholeFrom(1)).optional(),
      value: 'A,B',
      help: 'show these examples instead, counted from 1',
    },
    tokens: { type: toggle.default(false), help: 'give each token a line, with its id' },
    json: { type: toggle.default(false), help: 'print one line of JSON' },
  }),
});

export const EXPORT_SCHEMA = z.strictObject({
  ...otherOptions({
    out: reworded(run.out, 'the new folder to write'),
    format: {
      type: oneOf('safetensors', 'gguf').default('safetensors'),
      help: 'for transformers and PEFT, or for llama.cpp and Ollama',
    },
    exportDtype: {
      ...reworded(run.exportDtype, "the weights' type; q8_0 is for GGUF", "the run's, or that of the model's files"),
      type: oneOf('f32', 'bf16', 'f16', 'q8_0').optional(),
    },
    merge: { type: toggle.default(false), help: 'write a whole model, with the adapter added into its weights' },
    model: optional(run.model, "the run's base model, if it has moved"),
    adapter: reworded(run.adapter, 'the adapter that the run started from, if it has moved'),
    chatTemplate: reworded(run.chatTemplate, "in place of the run's: a Jinja file, chatml, or a model's id or folder"),
    quantize: reworded(
      run.quantize,
      "merge an adapter's folder into 4-bit values, or into the plain ones",
      'as it was trained',
    ),
  }),
  import: run.import,
});

export const GENERATE_SCHEMA = z.strictObject({
  ...MODEL_OPTIONS,
  ...otherOptions({
    prompt: { type: text, value: 'TEXT', help: "a user's turn, or text to continue if the model has no chat template" },
    system: {
      type: text.optional(),
      value: 'TEXT',
      help: 'a system message before the prompt',
      otherNames: ['default_system system_prompt'],
    },
    tools: {
      type: text.optional(),
      value: 'FILE',
      help: 'an ES module of tools that run when the model calls them, or a JSON list of their schemas',
    },
    raw: { type: toggle.default(false), help: 'continue the prompt as it is, without the chat template' },
    templateArgs: reworded(run.templateArgs, 'variables for the chat template'),
    maxNewTokens: { type: wholeFrom(1).default(256), value: 'N', help: 'the longest sample' },
    stop: {
      type: z.union([text, z.array(text).readonly()], { error: 'texts that are not empty' }).optional(),
      value: 'TEXT...',
      help: 'also end before any of these texts or special tokens',
    },
    sample: {
      type: toggle.default(false),
      help: "sample with the settings in the model's generation_config.json",
      otherNames: ['do_sample'],
    },
    temperature: {
      type: amount.optional(),
      value: 'X',
      help: '0 takes the likeliest token',
      defaultText: `0, or 1 with ${option('topK')}, ${option('topP')} or ${option('samples')}`,
    },
    topK: {
      type: wholeFrom(0).optional(),
      value: 'N',
      help: 'sample among this many of the likeliest tokens; 0 keeps all',
    },
    topP: {
      type: fraction.refine((value) => value > 0, { error: 'a number above 0 and at most 1' }).optional(),
      value: 'X',
      help: 'sample among the likeliest tokens that add up to this probability',
    },
    repetitionPenalty: {
      type: positive.optional(),
      value: 'X',
      help: 'above 1, makes tokens that have occurred less likely',
    },
    seed: reworded(run.seed, 'seeds the sampling'),
    threads: reworded(run.threads, "this process's CPU threads", 'one per core'),
  }),
  chatTemplate: run.chatTemplate,
  device: run.device,
  callTimeout: run.callTimeout,
});

export const GENERATE_ROWS_SCHEMA = z.strictObject({
  ...GENERATE_SCHEMA.omit({ prompt: true, system: true, raw: true }).shape,
  ...z.object(DATA_OPTIONS).omit({ trainOn: true, addTokens: true, maxLength: true, templateArgs: true }).shape,
  ...z.object(LAYOUT_OPTIONS).omit({ contextParallel: true }).shape,
  cacheTokens: run.cacheTokens,
  ...otherOptions({
    out: { type: text, value: 'FILE', help: 'the new file of JSON Lines to write' },
    resume: { type: toggle.default(false), help: 'keep the rows that an attempt has written before it was stopped' },
    samples: { type: wholeFrom(1).default(1), value: 'N', help: 'completions for each row, each on a line of its own' },
    reward: reworded(run.reward, "also write each completion's `rewards`, from these modules or reward models"),
  }),
});

/** The command has the flags of both, and takes a prompt or else data. */
const GENERATE_FLAGS = z.strictObject({ ...GENERATE_SCHEMA.shape, ...GENERATE_ROWS_SCHEMA.shape });

const isOrigin = (value: string): boolean => /^[a-z][\w+.-]*:\/\/[^\s/*A-Z]+$/.test(value);

export const SERVE_SCHEMA = z.strictObject({
  ...MODEL_OPTIONS,
  chatTemplate: run.chatTemplate,
  device: run.device,
  templateArgs: GENERATE_SCHEMA.shape.templateArgs,
  threads: GENERATE_SCHEMA.shape.threads,
  ...otherOptions({
    adapter: {
      type: paths.optional(),
      value: 'DIR...',
      help: 'adapters to serve beside the model, each as DIR or NAME=DIR',
    },
    name: { type: text.optional(), value: 'NAME', help: 'what requests call the model', defaultText: option('model') },
    host: {
      type: text.default('127.0.0.1'),
      value: 'H',
      help: 'the address to listen on; any but loopback needs a key in SHARDLINE_API_KEY',
    },
    port: {
      type: wholeFrom(0)
        .refine((port) => port < 2 ** 16, { error: 'a port from 0 to 65535' })
        .default(8000),
      value: 'N',
      help: '0 takes any free port',
    },
    allowOrigin: {
      type: listOf(
        text.refine(isOrigin, { error: 'origins such as http://localhost:5173, without a path' }),
      ).optional(),
      value: 'A,B',
      help: 'origins whose pages may call the server from a browser',
    },
    maxNewTokens: {
      type: wholeFrom(1).default(2048),
      value: 'N',
      help: "a chat's longest answer, unless its request says",
    },
    cacheTokens: {
      type: wholeFrom(2).default(32768),
      value: 'N',
      help: "for each model, the most tokens whose keys are kept; it limits a request's length too",
    },
    maxQueue: {
      type: wholeFrom(1).default(256),
      value: 'N',
      help: 'for each model, the most answers that run or wait',
    },
  }),
});

export const PUSH_SCHEMA = z.strictObject(
  otherOptions({
    repo: {
      type: text.refine((name) => isRepoName(name) && name.includes('/'), { error: 'a name such as me/tuned' }),
      value: 'OWNER/NAME',
      help: 'the repository, which is made if there is none',
    },
    public: { type: toggle.default(false), help: 'make a public repository, or allow one that is public already' },
    from: {
      type: text.optional(),
      value: 'DIR',
      help: 'for the card of an export: the run, checkpoint or result that it was made from',
    },
    base: {
      type: text.refine(isRepoName, { error: "a model's id on the Hub" }).optional(),
      value: 'ID',
      help: "the base model's id on the Hub, if the run had it in a local folder",
    },
    dryRun: { type: toggle.default(false), help: 'show the files and the card, and send nothing' },
  }),
);

export const SCHEMAS = {
  train: TRAIN_SCHEMA,
  eval: EVAL_SCHEMA,
  generate: GENERATE_FLAGS,
  data: DATA_SCHEMA,
  plan: PLAN_SCHEMA,
  export: EXPORT_SCHEMA,
  serve: SERVE_SCHEMA,
  push: PUSH_SCHEMA,
};
