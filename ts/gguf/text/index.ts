// All that says how to prompt a model and where it stops.
import { isDeepStrictEqual } from 'node:util';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { type SaveTextOptions, turnEnds } from '../../models/text-files.js';
import { packTemplates, unpackTemplates, withVariables } from '../../text/pretrained/template-set.js';
import { Tokenizer } from '../../text/tokenizer.js';
import { findTemplates, templatesOf } from '../../text/tokenizer-files.js';
import type { Metadata } from '../file.js';
import { type ChatForm, chatFormOf, sampleOf } from './chat-form.js';
import { vocabularyOf } from './vocabulary.js';

/** llama.cpp has no list of end tokens. It stops at the token of each of these settings. */
const END_SETTINGS = ['eos', 'eot', 'eom', 'fim_pad', 'fim_rep', 'fim_sep'];

export interface Texts {
  readonly metadata: Metadata;
  /** The chat as Ollama must write it. */
  readonly form: ChatForm | undefined;
  readonly stops: readonly string[];
}

function checkForm(form: ChatForm | undefined, warn: (message: string) => void): void {
  const instead = 'llama.cpp and node-llama-cpp run the template itself';
  if (!form) warn(`the chat template does not render a plain chat, so the Modelfile has none; ${instead}`);
  else if (!form.isExact) warn(`the Modelfile's template is exact only for a chat's first question; ${instead}`);
}

/** An adapter's template may be spelled otherwise than its base's, and still write the same chats. */
export function chatsLikeBase(decoder: PretrainedDecoder, { chatTemplateSource: own }: SaveTextOptions): boolean {
  if (own === undefined) return true;
  const base = findTemplates(decoder.folder).default;
  if (base === undefined) return false;
  using tokenizer = Tokenizer.load(decoder.folder);
  return isDeepStrictEqual(chatFormOf(tokenizer, own), chatFormOf(tokenizer, base));
}

export function textsOf(
  decoder: PretrainedDecoder,
  architecture: string,
  { chatTemplateSource, stopTokens = [] }: SaveTextOptions,
  warn: (message: string) => void,
): Texts {
  const [tokenizer, source, rows] = [decoder.tokenizer(), decoder.tokenizerSource, decoder.config.vocabularySize];
  const given = chatTemplateSource === undefined ? templatesOf(source) : unpackTemplates(chatTemplateSource);
  const packed = given.default === undefined ? undefined : packTemplates(given);
  const form = packed === undefined ? undefined : chatFormOf(tokenizer, packed);
  if (packed !== undefined) checkForm(form, warn);
  if (architecture === 'gemma4' && chatTemplateSource !== undefined)
    warn(
      "Ollama writes Gemma 4's chats in the released form, whatever the Modelfile says; llama.cpp runs this template",
    );
  const chat = form && sampleOf(form);
  const { metadata, addedStart, needsSpace } = vocabularyOf({ source, tokenizer, rows, architecture, chat, warn });

  const ofTurns = packed === undefined ? [] : turnEnds(tokenizer, packed).map(({ id }) => id);
  const ends = [...new Set([...ofTurns, ...stopTokens, ...decoder.eosTokens])].filter(
    (id) => id >= 0 && id < rows && tokenizer.tokenOf(id) !== undefined,
  );
  const stops = ends.map((id) => tokenizer.tokenOf(id) ?? '');
  if (ends.length === 0) warn('the model has no end token, so it will not stop by itself');
  if (ends.length > END_SETTINGS.length)
    warn(
      `llama.cpp has room for ${END_SETTINGS.length} end tokens; give it ${stops.slice(END_SETTINGS.length).join(' and ')} as stop strings`,
    );

  // llama.cpp gives a template only its own BOS and EOS, and that is now the end of a turn.
  const { bos_token: bos, eos_token: eos, ...others } = tokenizer.namedTokens;
  const named = { ...others, ...(eos !== stops[0] && { eos_token: eos ?? '' }), ...(!bos && { bos_token: '' }) };
  const templates = Object.entries(withVariables(given, named)).map(([name, text]) => [
    `tokenizer.chat_template${name === 'default' ? '' : `.${name}`}`,
    needsSpace ? `{{- ' ' -}}${text}` : text,
  ]);
  const opening = (text: string): string =>
    addedStart && text.startsWith(addedStart) ? text.slice(addedStart.length) : `${needsSpace ? ' ' : ''}${text}`;
  return {
    metadata: {
      ...metadata,
      ...Object.fromEntries(END_SETTINGS.map((name, at) => [`tokenizer.ggml.${name}_token_id`, ends[at]])),
      // Ollama's own engine reads this list.
      'tokenizer.ggml.eos_token_ids': ends.length > 0 ? Int32Array.from(ends) : undefined,
      ...Object.fromEntries(templates),
    },
    form: form && { ...form, start: opening(form.start), beforeSystem: opening(form.beforeSystem) },
    stops,
  };
}
