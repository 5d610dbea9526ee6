// A chat's list of entries as the messages that chat templates take.
import { badInput } from '../../../support/bad-input.js';
import { isRecord } from '../../../support/files.js';
import type { ChatMessage } from '../../../text/chat/index.js';
import { asList, type Field } from '../fields.js';
import type { Reading } from '../reading.js';
import { bothMarks, markOfParts } from './marks.js';
import { roleOf, type Turn, turnsOf } from './turns.js';

const MAX_MESSAGES = 65_536;

export function checkCount(messages: number): void {
  if (messages > MAX_MESSAGES) throw badInput(`the chat has more than ${MAX_MESSAGES} messages. Split it`);
}

/** Most entries are a role and a text, which need no second look. */
function plainTurn(entry: unknown, source: number, reading: Reading): Turn | undefined {
  if (!isRecord(entry)) return undefined;
  const role = entry.role ?? entry.from;
  const content = entry.content ?? entry.value;
  if (typeof content !== 'string' || !content.isWellFormed()) return undefined;
  let filled = 0;
  for (const key in entry) if (entry[key] !== null) filled++;
  if (filled > 2) return undefined;
  if (role === 'user' || role === 'assistant' || role === 'system') return { role, content, sources: [source] };
  return role === 'human' || role === 'gpt'
    ? { role: roleOf(role, reading).role, content, sources: [source] }
    : undefined;
}

/** Whether `next` goes on with the assistant's turn: reasoning comes first, then text, and then calls. */
function continues(last: Turn | undefined, next: Turn): last is Turn {
  if (last?.role !== 'assistant' || next.role !== 'assistant') return false;
  if (last.piece === 'reasoning' || next.piece === 'calls') return true;
  return (last.piece === 'text' || next.piece === 'text') && !last.calls?.length && next.reasoning === undefined;
}

function append(last: Turn, next: Turn, reading: Reading): void {
  // A mark on one of several calls is about all of them.
  const isOnePiece = last.piece === 'reasoning' || (last.content === '' && !last.reasoning);
  const isInherited = last.piece === 'calls' && !next.mark;
  last.mark = isOnePiece || isInherited ? bothMarks(last.mark, next.mark) : markOfParts([last.mark, next.mark]);
  last.content = `${last.content}${next.content}`;
  if (next.reasoning !== undefined) last.reasoning = (last.reasoning ? `${last.reasoning}\n\n` : '') + next.reasoning;
  last.calls ??= [];
  for (const call of next.calls ?? []) last.calls.push(call);
  if (next.rest) last.rest = Object.assign(last.rest ?? Object.create(null), next.rest);
  last.sources.push(...next.sources);
  last.piece = next.piece;
  reading.remark('renamed', "has the assistant's entries that follow each other, read as one turn");
}

/** `before` is the number of entries that the row has before these. */
export function readTurns(field: Field, reading: Reading, before = 0): Turn[] {
  const entries = asList(field, 'messages');
  checkCount(entries.length);
  const turns: Turn[] = [];
  for (let at = 0; at < entries.length; at++) {
    const entry = entries[at];
    const plain = plainTurn(entry, before + at, reading);
    for (const turn of plain ? [plain] : turnsOf(`${field.name}[${at}]`, entry, before + at, reading)) {
      const last = turns.at(-1);
      if (continues(last, turn)) append(last, turn, reading);
      else turns.push(turn);
    }
  }
  return turns;
}

export function asMessage({ role, content, rest, reasoning, calls }: Turn): ChatMessage {
  const message: Record<string, unknown> = rest ? { role, content, ...rest } : { role, content };
  if (reasoning !== undefined) message.reasoning_content = reasoning;
  // Templates ask whether a turn has `tool_calls`, so an empty list must not stay.
  if (calls?.length) message.tool_calls = calls;
  return message as ChatMessage;
}
