// The bodies of OpenAI's requests. A field that would change the answer, and is not implemented, is refused.
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { isRecord } from '../support/files.js';
import { invalid, unsupported } from './errors.js';

const MOST_CHOICES = 128;

const someText = z.string().refine((text) => text.isWellFormed(), 'has half of a surrogate pair');
const oneOrMany = <T extends z.ZodType>(type: T, most: number) =>
  z.preprocess((value) => (Array.isArray(value) ? value : [value]), z.array(type).max(most));

const SAMPLING = {
  model: z.string().optional(),
  max_tokens: z.int().min(1).optional(),
  temperature: z.number().min(0).max(2).default(1),
  top_p: z.number().min(0).max(1).default(1),
  // vLLM's clients send -1 for all.
  top_k: z
    .int()
    .min(-1)
    .max(2 ** 31)
    .default(0),
  repetition_penalty: z.number().min(0.01).max(100).default(1),
  n: z.int().min(1).max(MOST_CHOICES).default(1),
  seed: z.number().refine(Number.isInteger, 'must be a whole number').optional(),
  stop: oneOrMany(someText.min(1).max(256), 16).default([]),
  stream: z.boolean().default(false),
  stream_options: z.object({ include_usage: z.boolean().nullish() }).optional(),
};

const TEXT_PART = z.object({ type: z.literal('text', 'only text is supported'), text: someText });
const CONTENT = z.preprocess(
  (content) => (typeof content === 'string' ? [{ type: 'text', text: content }] : content),
  z.array(TEXT_PART, 'must be text, or a list of parts').transform((parts) => parts.map(({ text }) => text).join('')),
);
const FUNCTION = z.literal('function', 'only functions are supported');
const CALL = z.object({
  id: z.string().optional(),
  type: FUNCTION.default('function'),
  function: z.object({ name: z.string(), arguments: z.unknown().optional() }),
});
const name = z.string().nullish();

/** Clients send back what they got, and their own additions. Those are dropped. */
const MESSAGE = z.discriminatedUnion('role', [
  z.object({ role: z.enum(['system', 'developer', 'user']), content: CONTENT, name }),
  z.object({ role: z.literal('tool'), content: CONTENT, tool_call_id: name, name }),
  z.object({
    role: z.literal('assistant'),
    content: CONTENT.nullish(),
    reasoning_content: name,
    reasoning: name,
    tool_calls: z.array(CALL).nullish(),
    function_call: z.null('is not supported; use tool_calls').optional(),
    name,
  }),
]);

const NAMED = z.object({ type: FUNCTION, function: z.object({ name: z.string().regex(/^[\w.-]{1,128}$/) }) });
const TOOL = NAMED.extend({
  function: NAMED.shape.function.extend({
    strict: z.literal(false, 'is not supported, since nothing holds the model to a schema').nullish(),
  }),
});
export type Tool = z.output<typeof NAMED>;

/** Checks a value, but keeps it as it was given, with the order of its keys and the spelling of its numbers. */
const asGiven = <T extends z.ZodType>(type: T) =>
  z.custom<z.output<T>>().superRefine((value, context) => {
    for (const { message, path } of type.safeParse(value).error?.issues ?? [])
      context.addIssue({ code: 'custom', message, path });
  });

const CHAT = z.object({
  ...SAMPLING,
  messages: z.array(MESSAGE).min(1),
  max_completion_tokens: SAMPLING.max_tokens,
  tools: asGiven(z.array(TOOL)).optional(),
  tool_choice: z
    .union([z.enum(['none', 'auto', 'required']), NAMED], 'must be none, auto, required or a function')
    .default('auto'),
  parallel_tool_calls: z.boolean().default(true),
  reasoning_effort: z
    .string()
    .regex(/^[a-z]{1,16}$/)
    .optional(),
  chat_template_kwargs: asGiven(z.record(z.string(), z.unknown())).optional(),
});

const isToken = (value: unknown): boolean => typeof value === 'number';
const COMPLETION = z.object({
  ...SAMPLING,
  prompt: z.preprocess(
    (prompt) => (Array.isArray(prompt) && !prompt.some(isToken) ? prompt : [prompt]),
    z
      .array(z.union([someText, z.array(z.int().min(0))], 'must be text or token ids'))
      .min(1)
      .max(MOST_CHOICES),
  ),
  echo: z.boolean().default(false),
});

export type SamplingRequest = z.output<z.ZodObject<typeof SAMPLING>>;
export type ChatRequest = z.output<typeof CHAT>;
export type CompletionRequest = z.output<typeof COMPLETION>;

/** These only label a request, for OpenAI's own records. */
const LABELS = new Set(['user', 'metadata', 'safety_identifier', 'prompt_cache_key', 'service_tier']);

/** The values with which a field that is not implemented asks for nothing. Many clients always send them. */
const IDLE = new Map<string, unknown>(
  Object.entries({
    ...{ frequency_penalty: 0, presence_penalty: 0, logit_bias: {}, logprobs: false, top_logprobs: 0 },
    ...{ response_format: { type: 'text' }, modalities: ['text'], store: false, best_of: 1, suffix: '' },
  }),
);

function parsed<S extends z.ZodObject>(schema: S, body: unknown): z.output<S> {
  if (!isRecord(body)) throw invalid(null, 'the body must be a JSON object');
  const given = Object.entries(body).filter(([, value]) => value !== null);
  for (const [field, value] of given) {
    if (Object.hasOwn(schema.shape, field) || LABELS.has(field) || isDeepStrictEqual(value, IDLE.get(field))) continue;
    const other = IDLE.has(field) ? `, or give ${JSON.stringify(IDLE.get(field))}` : '';
    throw unsupported(field.slice(0, 100), `leave it out${other}`);
  }
  const { data, error } = schema.safeParse(Object.fromEntries(given));
  const [issue] = error?.issues ?? [];
  if (!issue) return data as z.output<S>;
  const param = z.core.toDotPath(issue.path);
  throw invalid(param, `${param}: ${issue.message}`);
}

export const chatRequest = (body: unknown): ChatRequest => parsed(CHAT, body);
export const completionRequest = (body: unknown): CompletionRequest => parsed(COMPLETION, body);
