// What a chat template writes around the texts of a plain chat, found by rendering one.
import { isBadInput } from '../../support/bad-input.js';
import { ChatTemplate } from '../../text/chat/template.js';
import type { Tokenizer } from '../../text/tokenizer.js';

export interface ChatForm {
  /** Before the first question, in a chat without a system message. */
  readonly start: string;
  /** Otherwise, around that message. */
  readonly beforeSystem: string;
  readonly afterSystem: string;
  readonly beforeAnswer: string;
  /** Up to the next question. */
  readonly afterAnswer: string;
  /** After the last question. */
  readonly end: string;
  /** Whether longer chats are just these parts, too. */
  readonly isExact: boolean;
}

const MARK = 'Zq7text';

/** Undefined for a template that rejects or loses a question or an answer. */
export function chatFormOf(tokenizer: Tokenizer, source: string): ChatForm | undefined {
  const template = new ChatTemplate(tokenizer, source);
  const around = (...roles: string[]): string[] => {
    try {
      const messages = roles.map((role) => ({ role, content: MARK }));
      const parts = template.render(messages, { generationPrompt: true }).split(MARK);
      return parts.length === roles.length + 1 ? parts : [];
    } catch (error) {
      if (isBadInput(error)) return [];
      throw error;
    }
  };
  const [start, end] = around('user');
  const [, beforeAnswer, afterAnswer] = around('user', 'assistant', 'user');
  if (start === undefined || end === undefined || beforeAnswer === undefined || afterAnswer === undefined)
    return undefined;
  // Where there is no such role, the message opens the first question.
  const [beforeSystem = start, afterSystem = '\n\n'] = around('system', 'user');
  const turns = ['user', 'assistant', 'user', 'assistant', 'user'];
  const rest = [beforeAnswer, afterAnswer, beforeAnswer, afterAnswer, end];
  const [plain, withSystem] = [around(...turns), around('system', ...turns)].map((parts) => parts.join(MARK));
  const isExact =
    plain === [start, ...rest].join(MARK) &&
    [[beforeSystem, afterSystem, ...rest].join(MARK), ''].includes(withSystem ?? '');
  return { start, beforeSystem, afterSystem, beforeAnswer, afterAnswer, end, isExact };
}

/** A short chat in that form. */
export const sampleOf = ({ start, beforeAnswer, afterAnswer, end }: ChatForm): string =>
  [start, beforeAnswer, afterAnswer, end].join(MARK);
