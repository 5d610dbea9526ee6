// Sequences of two turns with a tool's result between them, and what the training pass makes of their tokens.
import { setImmediate } from 'node:timers/promises';
import { noGrad, ops, scope } from '../../dist/index.js';
import { packed } from '../models/support.js';

export const TEMPERATURE = 0.7;
const PROMPTS = [[3, 9, 4, 1, 7, 7, 2], [5], [8, 2, 11]];

/** Three samples of each prompt, with turns of different lengths. */
export const REQUESTS = PROMPTS.flatMap((prompt, index) =>
  [0, 1, 2].map((sample) => ({ prompt, key: [index, sample], firstTurn: 1 + sample, maxTokens: 9 + index })),
);

async function episodeOf(sampler, { prompt, key, firstTurn, maxTokens }) {
  const sequence = sampler.open(prompt, { seed: 3, key, maxTokens, temperature: TEMPERATURE });
  const [result, tokens, sampled, logProbabilities] = [[6, 0, 13], [...prompt], [], []];
  const add = (turn) => {
    for (const token of turn.tokens) sampled.push(tokens.push(token) - 1);
    logProbabilities.push(...turn.logProbabilities);
  };
  let count = 0;
  add(await sequence.turn({ stopTokens: [], onToken: () => ++count === firstTurn }));
  await setImmediate();
  sequence.append(result);
  tokens.push(...result);
  add(await sequence.turn({ stopTokens: [] }));
  sequence[Symbol.dispose]();
  return { tokens, sampled, logProbabilities, experts: [...(sequence.experts ?? [])] };
}

export const episodesOf = (sampler, requests) =>
  sampler.serve(() => Promise.all(requests.map((request) => episodeOf(sampler, request))));

/** Under LongRoPE a token's probability depends on the length of its document, which was shorter when it was sampled. */
export function inTraining(decoder, { tokens, sampled }) {
  const upTo = (length) =>
    scope(() =>
      noGrad(() => {
        const { hidden } = decoder.call(packed([tokens.slice(0, length)]));
        const options = { softcap: decoder.head.softcap, temperature: TEMPERATURE };
        const labels = tokens.slice(1, length + 1);
        const losses = decoder.head.project(hidden, (rows, weight) =>
          ops.linearCrossEntropyRows(rows, weight, labels, options),
        );
        return losses.toArray().map((loss) => -loss);
      }),
    );
  const all = upTo(tokens.length - 1);
  return sampled.map((at) => (decoder.differsBetween(at, tokens.length - 1) ? upTo(at) : all)[at - 1]);
}

/** Counts the rows of each pass from now on. */
export function rowsOfPasses({ input }) {
  const [rows, { forward }] = [[], input];
  input.forward = (tokens, ...rest) => {
    rows.push(tokens.size);
    return forward.call(input, tokens, ...rest);
  };
  return rows;
}

export const total = (values) => values.reduce((sum, value) => sum + value, 0);
