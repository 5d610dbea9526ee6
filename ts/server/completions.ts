// /v1/completions: texts that the model goes on with.
import { TextUntil } from '../models/generation/stop-texts.js';
import type { DecodeStream, Tokenizer } from '../text/tokenizer.js';
import type { Answer, Choice } from './answer.js';
import type { CompletionRequest } from './requests.js';
import type { ServedModel } from './served-model.js';

const NAMES = { id: 'cmpl', whole: 'text_completion', event: 'text_completion' };
/** OpenAI's default. */
const MAX_TOKENS = 16;
/** Enough to tell whether a text goes on inside a character or after a space. */
const CONTEXT_TOKENS = 8;

/** Decodes what follows `prompt`. Some tokenizers drop the space before a text's first word. */
export function streamAfter(tokenizer: Tokenizer, prompt: Int32Array, skipSpecialTokens: boolean): DecodeStream {
  const stream = tokenizer.decodeStream({ skipSpecialTokens });
  for (const token of prompt.slice(-CONTEXT_TOKENS)) stream.push(token);
  stream.flush();
  return stream;
}

export function answerCompletion(model: ServedModel, request: CompletionRequest): Answer {
  const { decoder, endTokens } = model.settings;
  const { stop, n, echo } = request;
  const tokenizer = decoder.tokenizer();
  // Special tokens have no text, so a stop string that is one is known by its id.
  const special = stop.flatMap((text) => (tokenizer.specialTokens.includes(text) ? (tokenizer.idOf(text) ?? []) : []));
  model.checkQueue(request.prompt.length * n);

  const choices = request.prompt.flatMap((given) => {
    const tokens = typeof given === 'string' ? tokenizer.encode(given) : given;
    const maxTokens = model.roomAfter(tokens, 'prompt', request.max_tokens, MAX_TOKENS);
    const prompt = Int32Array.from(tokens);
    const start = !echo ? '' : typeof given === 'string' ? given : tokenizer.decode(prompt);
    return Array.from({ length: n }, (): Choice => {
      let [text, sent] = [start, 0];
      const news = (): string => {
        const from = sent;
        sent = text.length;
        return text.slice(from);
      };
      return {
        ...{ prompt, maxTokens, stopTokens: [...endTokens, ...special] },
        text: new TextUntil(streamAfter(tokenizer, prompt, true), stop),
        add(piece) {
          text += piece;
        },
        events: () => (sent < text.length ? [{ text: news() }] : []),
        end({ isCut }) {
          const finish_reason = isCut ? 'length' : 'stop';
          return { events: [{ text: news(), finish_reason }], whole: { text, finish_reason } };
        },
      };
    });
  });
  return { request, names: NAMES, choices };
}
