// From rows to tokens and labels.

import { option } from '../../native/index.js';
import { badInput, quoted } from '../../support/bad-input.js';
import { type ChatExample, Chats } from '../../text/chat/index.js';
import { type Encoding, ESCAPE, type Tokenizer } from '../../text/tokenizer.js';
import { MASKED, type Prompt } from '../examples.js';
import type { Remark } from '../remarks.js';
import { withTools } from '../rows/chats/tools.js';
import type { ChatRow, Row } from '../rows/row.js';
import { beyondTest, encodeStart, isLong } from './long-texts.js';

/** Which tokens of a chat are targets: those of every assistant turn, those of the last one, or all. */
export type TrainOn = 'assistant' | 'last' | 'all';

/** An example before it is checked and cut. */
export interface Draft {
  readonly tokens: Int32Array | readonly number[];
  readonly labels: Int32Array | readonly number[];
  /** What follows `tokens` in a text so long that only its start was tokenized. The number is an estimate. */
  readonly rest?: { readonly tokens: number; readonly hasTargets: boolean };
}

/** A text to tokenize, with the step from its tokens to an example. */
interface Job {
  readonly text: string;
  /** A chat's template writes its own special tokens, and its text may have escapes. */
  readonly isChat: boolean;
  /** Where the last target ends in the text. */
  readonly targetsEnd: number;
  readonly finish: (encoding: Encoding) => Draft;
}

export type Prepared = Draft | Job;

/** The examples that one row becomes, and what was done to it. */
export interface PreparedRow {
  readonly examples: readonly Prepared[];
  readonly remarks: readonly Remark[];
  readonly prompt?: Omit<Prompt, 'row'>;
}

export interface EncoderOptions {
  /** A longer row loses its end; plain text is split into pieces of this length. */
  readonly maxLength: number;
  /** Jinja source to use in place of the model's template. */
  readonly chatTemplateSource?: string;
  /** Variables for the chat template. A row's own win. */
  readonly templateArgs?: Readonly<Record<string, unknown>>;
  /** Default: 'assistant'. */
  readonly trainOn?: TrainOn;
  /** The definitions of the run's tools, which every prompt gets beside its own. */
  readonly tools?: readonly unknown[];
  /** Lets the template frame turns with tokens that the tokenizer lacks. */
  readonly spellsOutFrames?: boolean;
}

/** The tokenizer needs some hundred bytes for each token, and split chats make more text than their rows have. */
const CHARACTERS_AT_ONCE = 1 << 19;

function labelsOf({ ids, starts, ends }: Encoding, { spans }: ChatExample): Int32Array {
  const labels = new Int32Array(ids.length).fill(MASKED);
  let at = 0;
  for (const { start, end } of spans) {
    while (at < ids.length && (ends[at] as number) <= start) at++;
    for (; at < ids.length && (starts[at] as number) < end; at++) labels[at] = ids[at] as number;
  }
  return labels;
}

const unlabelled = (tokens: Draft['tokens']): Draft => ({ tokens, labels: new Int32Array(tokens.length).fill(MASKED) });

/** The tokenizer's own BOS covers no text, and is one too many before a text that starts with it. */
const spareTokens = ({ ids, ends }: Encoding, text: string): number =>
  Number(ends[0] === 0 && ids[0] === ids[1] && text !== '');

/** Encodes rows, and loads the tokenizer and the chat template only once a row needs them. */
export class RowEncoder {
  readonly #loadTokenizer: () => Tokenizer;
  readonly #options: EncoderOptions;
  #tokenizer: Tokenizer | undefined;
  #loadedChats: Chats | undefined;

  constructor(loadTokenizer: () => Tokenizer, options: EncoderOptions) {
    this.#loadTokenizer = loadTokenizer;
    this.#options = options;
  }

  get tokenizer(): Tokenizer {
    this.#tokenizer ??= this.#loadTokenizer();
    return this.#tokenizer;
  }

  /** Loads what this row needs. What fails here is the model's fault, and would fail for any row of the form. */
  loadFor(row: Row): void {
    if (row.form === 'text') void this.tokenizer;
    if (row.form === 'chat') this.#chats.check(row, this.#options.trainOn === 'all', this.#options.spellsOutFrames);
  }

  /** All the work on a row that comes before the tokenizer's. */
  prepare(row: Row): PreparedRow {
    if (row.form === 'chat') return this.#prepareChat(row);
    return { examples: [row.form === 'text' ? this.#textJob(row.text, row.prompt) : row], remarks: [] };
  }

  /** A row with the run's tools, if it is a prompt. */
  withTools(row: Row): Row {
    const { tools = [] } = this.#options;
    if (tools.length === 0) return row;
    if (row.form === 'chat') return { ...row, tools: withTools(row.tools ?? [], tools) };
    const fix = row.form === 'text' ? `Add ${option('asChat')}` : 'Give it as messages';
    throw badInput(`the prompt is not a chat, so it has no place for ${option('tools')}. ${fix}`);
  }

  /** Like `prepare`, for a row that is all prompt. */
  preparePrompt(row: Row): PreparedRow {
    if (row.form === 'tokens') return { examples: [unlabelled(row.tokens)], remarks: [], prompt: {} };
    if (row.form === 'text') {
      const { text } = row;
      const finish = (encoding: Encoding) => {
        // Some tokenizers close every text with EOS, after which a model would start another.
        const end = encoding.ends.findLastIndex((at) => at > 0) + 1;
        return unlabelled(encoding.ids.subarray(spareTokens(encoding, text), end));
      };
      return { examples: [{ text, isChat: false, targetsEnd: 0, finish }], remarks: [], prompt: { text } };
    }
    const remarks = this.#unreadVariables(row);
    const text = this.#chats.checkedPrompt(row, (kind, text) => remarks.push({ kind, text }));
    const { messages, tools } = row;
    const templateArgs = { ...this.#options.templateArgs, ...row.templateArgs };
    const prompt = {
      messages,
      ...(messages.at(-1)?.role === 'assistant' && { continues: true as const }),
      ...(tools && { tools }),
      ...(Object.keys(templateArgs).length > 0 && { templateArgs }),
    };
    return { examples: [{ text, isChat: true, targetsEnd: 0, finish: ({ ids }) => unlabelled(ids) }], remarks, prompt };
  }

  /** Takes many rows at once, so that the tokenizer works on them in parallel. */
  encode(rows: readonly Prepared[]): Draft[] {
    const drafts = rows.map((row) => ('finish' in row ? this.#encodeAlone(row) : row));
    for (const isChat of [false, true]) {
      const places = [...rows.keys()].filter((at) => !drafts[at] && (rows[at] as Job).isChat === isChat);
      for (let from = 0; from < places.length; ) {
        const jobs: Job[] = [];
        for (let size = 0; size < CHARACTERS_AT_ONCE && from + jobs.length < places.length; ) {
          jobs.push(rows[places[from + jobs.length] as number] as Job);
          size += jobs.at(-1)?.text.length ?? 0;
        }
        const encodings = this.tokenizer.encodeBatch(
          jobs.map(({ text }) => text),
          { addSpecialTokens: !isChat },
        );
        for (const [at, { finish }] of jobs.entries())
          drafts[places[from++] as number] = finish(encodings[at] as Encoding);
      }
    }
    return drafts as Draft[];
  }

  get #chats(): Chats {
    this.#loadedChats ??= new Chats(this.tokenizer, this.#options.chatTemplateSource, this.#options.templateArgs);
    return this.#loadedChats;
  }

  /** Gives nothing for the usual text, which a batch can take. */
  #encodeAlone({ text, isChat, targetsEnd, finish }: Job): Draft | undefined {
    const { tokenizer } = this;
    const { maxLength } = this.#options;
    const encode = (start: string) =>
      isChat ? tokenizer.encodeEscaped(start) : (tokenizer.encodeBatch([start])[0] as Encoding);
    if (!isLong(text, maxLength)) return isChat && text.includes(ESCAPE) ? finish(encode(text)) : undefined;
    const { encoding, length } = encodeStart(text, maxLength, encode);
    const draft = finish(encoding);
    if (length === text.length) return draft;
    const tokens = Math.ceil((encoding.ids.length * (text.length - length)) / length);
    return { ...draft, rest: { tokens, hasTargets: targetsEnd > length } };
  }

  #textJob(text: string, prompt: string | undefined): Job {
    const finish = (encoding: Encoding) => {
      const { eosId } = this.tokenizer;
      const start = spareTokens(encoding, text);
      const [ids, ends] = [encoding.ids.slice(start), encoding.ends.slice(start)];
      const tokens = new Int32Array(ids.length + (eosId === undefined || ids.at(-1) === eosId ? 0 : 1));
      tokens.set(ids);
      const labels = tokens.map((id, at) => (prompt === undefined || (ends[at] ?? 0) > prompt.length ? id : MASKED));
      if (eosId !== undefined) tokens[tokens.length - 1] = labels[labels.length - 1] = eosId;
      return { tokens, labels };
    };
    return { text, isChat: false, targetsEnd: Number.POSITIVE_INFINITY, finish };
  }

  #unreadVariables(row: ChatRow): Remark[] {
    const remarks: Remark[] = [];
    for (const name in { ...this.#options.templateArgs, ...row.templateArgs }) {
      const text = `has the template's variable ${quoted(name)}, which the chat template does not read`;
      if (!this.#chats.template.mentions(name)) remarks.push({ kind: 'unread', text, mayMatter: true });
    }
    return remarks;
  }

  #prepareChat(row: ChatRow): PreparedRow {
    const { messages, contextTurns } = row;
    const { trainOn = 'assistant', maxLength } = this.#options;
    const isAll = trainOn === 'all';
    const answers: number[] = [];
    // A turn that opens the chat answers no generation prompt.
    for (let at = 1; at < messages.length; at++) if (messages[at]?.role === 'assistant') answers.push(at);
    const turns = (trainOn === 'last' ? answers.slice(-1) : answers).filter((at) => !contextTurns?.has(at));
    const isBeyond = beyondTest(maxLength, (text) => this.tokenizer.encodeEscaped(text));
    const remarks = this.#unreadVariables(row);
    const targets = { turns, isAll, isBeyond };
    const examples = this.#chats.examples(row, targets, (kind, text) => remarks.push({ kind, text }));
    const jobs = examples.map((example) => ({
      text: example.text,
      isChat: true,
      targetsEnd: isAll ? example.text.length : (example.spans.at(-1)?.end ?? 0),
      finish: (encoding: Encoding) => ({
        tokens: encoding.ids,
        labels: isAll ? encoding.ids : labelsOf(encoding, example),
      }),
    }));
    return { examples: jobs, remarks };
  }
}
