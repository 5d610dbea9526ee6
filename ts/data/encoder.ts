// From rows to tokens and labels.
import type { Encoding, Tokenizer } from '../models/tokenizer.js';
import { AssistantTurns, type Span } from './assistant-turns.js';
import { ChatTemplate } from './chat-template.js';
import { MASKED } from './examples.js';
import { atPlace, type Place } from './problems.js';
import type { Row } from './rows.js';

/** Which tokens of a chat are targets: those of every assistant turn, those of the last one, or all. */
export type TrainOn = 'assistant' | 'last' | 'all';

export interface PlacedRow extends Place {
  readonly row: Row;
}

/** An example before it is checked and cut. */
export interface Draft extends Place {
  readonly tokens: Int32Array | readonly number[];
  readonly labels: Int32Array | readonly number[];
}

type ChatRow = Extract<Row, { form: 'chat' }>;

/** A text to tokenize, with the step from its tokens to an example. */
interface Job {
  readonly text: string;
  readonly finish: (encoding: Encoding) => Pick<Draft, 'tokens' | 'labels'>;
}

function labelSpans({ ids, starts, ends }: Encoding, spans: readonly Span[]): Int32Array {
  let next = 0;
  return ids.map((id, at) => {
    while ((starts[at] ?? 0) >= (spans[next]?.end ?? Number.POSITIVE_INFINITY)) next++;
    return (ends[at] ?? 0) > (spans[next]?.start ?? Number.POSITIVE_INFINITY) ? id : MASKED;
  });
}

/** Encodes rows, and loads the tokenizer and the chat template only once a row needs them. */
export class RowEncoder {
  readonly #loadTokenizer: () => Tokenizer;
  readonly #templateSource: string | undefined;
  readonly #trainOn: TrainOn;
  #tokenizer: Tokenizer | undefined;
  #template: ChatTemplate | undefined;
  #turns: AssistantTurns | undefined;

  constructor(loadTokenizer: () => Tokenizer, chatTemplate: string | undefined, trainOn: TrainOn) {
    this.#loadTokenizer = loadTokenizer;
    this.#templateSource = chatTemplate;
    this.#trainOn = trainOn;
  }

  get tokenizer(): Tokenizer {
    this.#tokenizer ??= this.#loadTokenizer();
    return this.#tokenizer;
  }

  /** Takes many rows at once, so that the tokenizer works on them in parallel. */
  encode(rows: readonly PlacedRow[]): Draft[] {
    const drafts: Draft[] = [];
    const texts: [number, Place, Job][] = [];
    const chats: [number, Place, Job][] = [];
    for (const [at, { row, ...place }] of rows.entries()) {
      if (row.form === 'tokens') drafts[at] = { ...place, tokens: row.tokens, labels: row.labels };
      else if (row.form === 'text') texts.push([at, place, this.#textJob(row.text, row.prompt)]);
      else chats.push([at, place, atPlace(place, () => this.#chatJob(row))]);
    }
    for (const jobs of [texts, chats].filter(({ length }) => length > 0)) {
      const inputs = jobs.map(([, , job]) => job.text);
      // A template writes its own special tokens.
      const encodings = this.tokenizer.encodeBatch(inputs, { addSpecialTokens: jobs === texts });
      for (const [index, [at, place, job]] of jobs.entries()) {
        drafts[at] = { ...place, ...job.finish(encodings[index] as Encoding) };
      }
    }
    return drafts;
  }

  #textJob(text: string, prompt: string | undefined): Job {
    const finish = ({ ids, ends }: Encoding) => {
      const { eosId } = this.tokenizer;
      const tokens = new Int32Array(ids.length + (eosId === undefined || ids.at(-1) === eosId ? 0 : 1));
      tokens.set(ids);
      const labels = tokens.map((id, at) => (prompt === undefined || (ends[at] ?? 0) > prompt.length ? id : MASKED));
      if (eosId !== undefined) tokens[tokens.length - 1] = labels[labels.length - 1] = eosId;
      return { tokens, labels };
    };
    return { text, finish };
  }

  #chatJob({ messages, tools }: ChatRow): Job {
    this.#template ??= new ChatTemplate(this.tokenizer, this.#templateSource);
    const text = this.#template.render(messages, { tools });
    if (this.#trainOn === 'all') return { text, finish: ({ ids }) => ({ tokens: ids, labels: ids }) };

    this.#turns ??= new AssistantTurns(this.#template, this.tokenizer.specialTokens);
    // A turn that opens the chat answers no generation prompt.
    const turns = messages.flatMap(({ role }, at) => (role === 'assistant' && at > 0 ? [at] : []));
    const spans = this.#turns.locate(text, messages, this.#trainOn === 'last' ? turns.slice(-1) : turns, tools);
    return { text, finish: (encoding) => ({ tokens: encoding.ids, labels: labelSpans(encoding, spans) }) };
  }
}
