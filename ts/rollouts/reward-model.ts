// A reward model as one of the rewards. It reads an episode's text with its own tokenizer and template.
import { basename, resolve } from 'node:path';
import type { Prompt } from '../data/examples.js';
import type { Row } from '../data/rows/row.js';
import { RowEncoder } from '../data/tokens/encoder.js';
import { exchangeJson } from '../distributed/job/exchange-json.js';
import type { Mesh } from '../distributed/mesh.js';
import type { PretrainedDecoder } from '../models/pretrained.js';
import { scoreHeadOf } from '../models/score-head.js';
import { scoreSequences } from '../models/sharded/score-sequences.js';
import type { ShardedDecoder } from '../models/sharded/sharded-decoder.js';
import { messageOf, option } from '../native/index.js';
import { isBadInput } from '../support/bad-input.js';
import type { ChatMessage } from '../text/chat/index.js';
import { type Episode, RolloutError } from './episode.js';
import { asName, badReward, type Scored } from './rewards.js';

export type OtherModel = ShardedDecoder & { readonly model: PretrainedDecoder };

function rowOf({ messages, continues, tools, text = '' }: Prompt, turns: readonly ChatMessage[]): Row {
  const [first, ...later] = turns as [ChatMessage, ...ChatMessage[]];
  if (!messages) return { form: 'text', prompt: text, text: text + first.content };
  if (!continues) return { form: 'chat', messages: [...messages, ...turns], tools };
  const begun = { ...first, content: `${messages.at(-1)?.content}${first.content}` };
  return { form: 'chat', messages: [...messages.slice(0, -1), begun, ...later], tools };
}

export class RewardModel {
  readonly name: string;
  readonly #encoder: RowEncoder;

  constructor(
    readonly path: string,
    readonly sharded: OtherModel,
    readonly mesh: Mesh,
  ) {
    const { model } = sharded;
    this.name = asName(basename(resolve(path)));
    scoreHeadOf(model, `give ${option('reward')} a reward model in place of ${path}`);
    // The same steps as for an answer of a pair, so that the score is the one that the model was trained to give.
    this.#encoder = new RowEncoder(() => model.tokenizer(), { maxLength: Infinity, trainOn: 'last' });
  }

  /** What it scores of an episode. Where its template has no place for reasoning or calls, that is the completion. */
  tokensOf({ messages, completion }: Episode, about: Scored): Int32Array {
    const { prompt } = about;
    const asRead = this.#encode(rowOf(prompt, messages));
    const asText = [{ role: 'assistant', content: completion }];
    const tokens = typeof asRead === 'string' ? this.#encode(rowOf({ ...prompt, tools: undefined }, asText)) : asRead;
    if (typeof tokens === 'string') throw badReward(this.name, this.path, `cannot read a sample (${tokens})`, about);
    const { maxPositions } = this.sharded.model.config;
    if (tokens.length <= maxPositions) return tokens;
    const problem = `takes at most ${maxPositions} tokens, but a sample has ${tokens.length}`;
    throw badReward(this.name, this.path, `${problem} (lower ${option('maxNewTokens')})`, about);
  }

  /** Collective. Each rank gives its own episodes' tokens. A score that is not finite is thrown on all. */
  score(own: readonly { readonly tokens: Int32Array; readonly about: Scored }[]): number[] {
    const scores = scoreSequences(
      this.sharded,
      this.mesh,
      own.map(({ tokens }) => tokens),
    );
    const at = scores.findIndex((score) => !Number.isFinite(score));
    const bad = own[at] && badReward(this.name, this.path, `gave ${scores[at]}`, own[at].about);
    const message = exchangeJson(this.mesh.world, 'bad scores', bad ? messageOf(bad) : null).find(Boolean);
    if (message) throw new RolloutError(message);
    return scores;
  }

  /** Or why it cannot. */
  #encode(row: Row): Int32Array | string {
    try {
      const { examples } = this.#encoder.prepare(row);
      return Int32Array.from(this.#encoder.encode(examples.slice(-1))[0]?.tokens ?? []);
    } catch (error) {
      if (isBadInput(error)) return messageOf(error);
      throw error;
    }
  }
}
