// What chats and completions share: choices that are sampled together, and sent whole or as a stream of events.
import { randomUUID } from 'node:crypto';
import type { Response } from 'express';
import type { SamplingRequest } from './requests.js';
import type { Draft, Sampled, ServedModel } from './served-model.js';

/** The fields of a choice, but for its index. */
type Fields = Record<string, unknown>;

export interface Choice extends Omit<Draft, 'onText'> {
  /** Takes more of the text. */
  add(piece: string): void;
  /** The events that have become due. */
  events(): Fields[];
  /** The last events, and all of the choice. */
  end(sampled: Sampled): { events: Fields[]; whole: Fields };
}

export interface Answer {
  readonly request: SamplingRequest;
  readonly names: { readonly id: string; readonly whole: string; readonly event: string };
  /** `n` for each prompt. */
  readonly choices: readonly Choice[];
}

export function sendEvent(response: Response, data: unknown): void {
  if (!response.writableEnded) response.write(`data: ${JSON.stringify(data)}\n\n`);
}

export async function sendAnswer(
  model: ServedModel,
  { request, names, choices }: Answer,
  response: Response,
  signal: AbortSignal,
): Promise<void> {
  const { stream, stream_options, n } = request;
  const head = {
    id: `${names.id}-${randomUUID()}`,
    object: stream ? names.event : names.whole,
    created: Math.floor(Date.now() / 1000),
    model: model.settings.name,
  };
  const tail = stream_options?.include_usage ? { usage: null } : {};
  const emit = (index: number, events: readonly Fields[]): void => {
    for (const fields of events)
      sendEvent(response, { ...head, choices: [{ index, logprobs: null, finish_reason: null, ...fields }], ...tail });
  };
  if (stream) {
    response.set({ 'content-type': 'text/event-stream', 'cache-control': 'no-cache' }).flushHeaders();
    for (const [index, choice] of choices.entries()) emit(index, choice.events());
  }

  const drafts = choices.map((choice, index) => ({
    ...choice,
    onText(piece: string): void {
      choice.add(piece);
      if (stream && piece !== '') emit(index, choice.events());
    },
  }));
  const wholes: Fields[] = [];
  let sampledTokens = 0;
  await model.sample(request, drafts, signal, (index, sampled) => {
    const { events, whole } = (choices[index] as Choice).end(sampled);
    sampledTokens += sampled.tokens;
    wholes[index] = { index, logprobs: null, ...whole };
    if (stream) emit(index, events);
  });

  const promptTokens = choices.reduce((total, { prompt }) => total + prompt.length, 0) / n;
  const usage = {
    prompt_tokens: promptTokens,
    completion_tokens: sampledTokens,
    total_tokens: promptTokens + sampledTokens,
  };
  if (!stream) return void response.json({ ...head, choices: wholes, usage });
  if (stream_options?.include_usage) sendEvent(response, { ...head, choices: [], usage });
  response.end('data: [DONE]\n\n');
}
