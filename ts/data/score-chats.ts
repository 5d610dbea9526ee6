// A reward model's scores of chats and texts, which get the tokens that they would have in training.
import { PretrainedDecoder } from '../models/pretrained.js';
import { scoreHere } from '../models/sharded/score-sequences.js';
import { checkOptions, ShardlineError } from '../native/index.js';
import type { ChatMessage } from '../text/chat/index.js';
import { RowReader } from './rows/forms.js';
import type { Row } from './rows/row.js';
import { RowEncoder } from './tokens/encoder.js';

/** Options of `scoreChats`. */
export interface ScoreOptions {
  /** The tools that the chats were offered, as the template takes them. */
  readonly tools?: readonly unknown[];
  /** Variables for the template, such as `{ enable_thinking: false }`. */
  readonly templateArgs?: Readonly<Record<string, unknown>>;
}

/**
 * The scores that an initialized reward model gives to chats that end with an answer, by its own tokenizer and template.
 * A string in place of a chat is a plain text, with its prompt.
 */
export function scoreChats(
  decoder: PretrainedDecoder,
  chats: readonly (readonly ChatMessage[] | string)[],
  options: ScoreOptions = {},
): number[] {
  checkOptions('scoreChats', options, ['tools', 'templateArgs']);
  if (!(decoder instanceof PretrainedDecoder))
    throw new ShardlineError('argument', 'scoreChats needs a decoder from loadDecoder that is not sharded');
  if (!(Array.isArray(chats) && chats.every((chat) => typeof chat === 'string' || Array.isArray(chat))))
    throw new ShardlineError('argument', 'scoreChats takes a list of chats, each of which is a list of messages');
  const { tools, templateArgs } = options;
  const reader = new RowReader({});
  const encoder = new RowEncoder(() => decoder.tokenizer(), { templateArgs, trainOn: 'last', maxLength: Infinity });
  const prepared = chats.map((chat, at) => {
    if (typeof chat !== 'string' && chat.at(-1)?.role !== 'assistant')
      throw new ShardlineError('argument', `scoreChats: chat ${at} must end with the assistant's answer`);
    const { row } = reader.read(typeof chat === 'string' ? { text: chat } : { messages: chat, tools });
    return encoder.prepare(row as Row).examples.slice(-1);
  });
  const sequences = encoder.encode(prepared.flat()).map(({ tokens }) => Int32Array.from(tokens));
  return scoreHere(decoder, sequences);
}
