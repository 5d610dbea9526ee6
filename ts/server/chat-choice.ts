// A sampled turn as OpenAI's message, and as the deltas that add up to it.
import { randomBytes } from 'node:crypto';
import type { Dialogue, ToolCall } from '../text/chat/index.js';
import type { Chat } from '../text/chat/template.js';
import { templateValue, toJson } from '../text/jinja/json.js';
import type { Choice } from './answer.js';

const COMPACT = { asciiOnly: false, indent: undefined, itemSeparator: ',', keySeparator: ':', sortKeys: false };

function asCall(call: ToolCall) {
  if ('error' in call) return [];
  // Mistral's templates take only ids of nine letters and digits.
  const id = randomBytes(5).toString('hex').slice(1);
  return {
    id,
    type: 'function',
    function: { name: call.name, arguments: toJson(templateValue(call.arguments), COMPACT) },
  };
}

/** Gives what is new of a text that grows. */
class Growing {
  #sent = '';

  news(text: string): string {
    // A turn's text is trimmed once it has a call, and starts anew if it proves to have been reasoning.
    const sent = [this.#sent, this.#sent.trimStart()].find((start) => text.startsWith(start)) ?? '';
    if (text === '') return '';
    this.#sent = text;
    return text.slice(sent.length);
  }
}

/** `start` is the part of the turn that the prompt has written. */
export function chatChoice(
  dialogue: Dialogue,
  chat: Chat,
  { start, mostCalls }: { start: string; mostCalls: number },
): Pick<Choice, 'add' | 'events' | 'end'> {
  const [reasoning, content] = [new Growing(), new Growing()];
  let [text, hasBegun] = [start, false];
  const deltas = (parts: { reasoning_content?: unknown; content: string }) => {
    const news = {
      reasoning_content: reasoning.news(`${parts.reasoning_content ?? ''}`),
      content: content.news(parts.content),
    };
    return Object.entries(news).flatMap(([field, piece]) => (piece === '' ? [] : { delta: { [field]: piece } }));
  };
  return {
    add(piece) {
      text += piece;
    },
    events() {
      if (hasBegun) return deltas(dialogue.readSoFar(chat, text));
      hasBegun = true;
      return [{ delta: { role: 'assistant', content: '' } }];
    },
    end({ isCut }) {
      const turn = dialogue.readText(chat, text);
      const calls = turn.calls.flatMap(asCall).slice(0, mostCalls);
      const finish_reason = isCut ? 'length' : calls.length > 0 ? 'tool_calls' : 'stop';
      const ofCalls = calls.map((call, index) => ({ delta: { tool_calls: [{ index, ...call }] } }));
      const message = {
        ...turn.message,
        ...(calls.length > 0 && { content: turn.message.content || null, tool_calls: calls }),
        refusal: null,
      };
      const events = [...deltas(turn.message), ...ofCalls, { delta: {}, finish_reason }];
      return { events, whole: { message, finish_reason } };
    },
  };
}
