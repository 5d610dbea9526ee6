import type { ChatMessage } from '../../text/chat/index.js';

/** The three forms that every row is brought to. */
export type Row =
  | { readonly form: 'tokens'; readonly tokens: readonly number[]; readonly labels: readonly number[] }
  /** The tokens within `prompt` are not targets. */
  | { readonly form: 'text'; readonly prompt?: string; readonly text: string }
  | {
      readonly form: 'chat';
      readonly messages: readonly ChatMessage[];
      readonly tools?: readonly unknown[];
      /** The places in `messages` of the assistant's turns that the row gives only as context. */
      readonly contextTurns?: ReadonlySet<number>;
      /** For a side of a pair that has a prompt: how many of the messages that is. */
      readonly promptTurns?: number;
      /** The row's own variables for the template. */
      readonly templateArgs?: Readonly<Record<string, unknown>>;
    };

export type ChatRow = Extract<Row, { form: 'chat' }>;

/** Texts that are tokenized one by one, with nothing added, and so become a row of tokens. */
export interface SegmentedRow {
  readonly form: 'segments';
  readonly segments: readonly { readonly text: string; readonly isTarget: boolean }[];
}
