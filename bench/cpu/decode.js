// Times the decoding of many sequences on the SmolLM2-135M shape, beside the forward pass over as many tokens.
import { loadDecoder, noGrad, ops, Sampler, scope, setThreads } from '../../dist/index.js';
import { median, printTable } from '../measure.js';

const [PROMPT_TOKENS, NEW_TOKENS] = [64, 64];
/** Sequences, and how many of them have each prompt. */
const CASES = [
  [1, 1],
  [8, 8],
  [32, 1],
  [32, 8],
  [64, 8],
];
const FORWARD_DOCUMENTS = 4;

const textOf = (length, seed, { config }) =>
  Int32Array.from({ length }, (_, at) => (Math.imul(1 + at + seed * length, 0x9e3779b1) >>> 0) % config.vocabularySize);

/** Tokens per second, with every token's log-probability and without gradients. */
export function forwardRate(decoder) {
  const length = PROMPT_TOKENS + NEW_TOKENS;
  const tokens = textOf(FORWARD_DOCUMENTS * length, 0, decoder);
  const boundaries = Array.from({ length: FORWARD_DOCUMENTS + 1 }, (_, document) => document * length);
  const began = performance.now();
  scope(() =>
    noGrad(() => {
      const { hidden } = decoder.call({ tokens, boundaries });
      decoder.head.project(hidden, (rows, weight) => ops.linearCrossEntropyRows(rows, weight, tokens));
    }),
  );
  return (1000 * tokens.length) / (performance.now() - began);
}

/** Sampled tokens per second, from when all prompts have been computed. */
export async function decodeRate(decoder, sequences, samples) {
  const sampler = new Sampler(decoder);
  const all = Array.from({ length: sequences }, (_, index) => {
    const prompt = textOf(PROMPT_TOKENS, Math.floor(index / samples), decoder);
    return sampler.open(prompt, { seed: 0, key: [index], maxTokens: NEW_TOKENS, temperature: 1 });
  });
  const turns = (options) => Promise.all(all.map((sequence) => sequence.turn({ stopTokens: [], ...options })));
  return await sampler.serve(async () => {
    await turns({ onToken: () => true });
    const began = performance.now();
    await turns();
    return (1000 * sequences * (NEW_TOKENS - 1)) / (performance.now() - began);
  });
}

export async function benchDecode({ model, cores, rounds, precision = 'f32' }) {
  setThreads(cores);
  const decoder = await loadDecoder(model, { dtype: precision });
  forwardRate(decoder.initialize().train(false));
  const [forwards, rates] = [[], CASES.map(() => [])];
  for (let round = 0; round < rounds; round++) {
    for (const [index, [sequences, samples]] of CASES.entries()) {
      forwards.push(forwardRate(decoder));
      rates[index].push(await decodeRate(decoder, sequences, samples));
    }
  }
  decoder.dispose();
  const row = (name, rate) => [name, rate.toFixed(0), `${Math.round((100 * rate) / median(forwards))}%`];
  const nameOf = ([sequences, samples]) => `${sequences} at once, ${samples} for each prompt`;
  printTable(`Decoding ${NEW_TOKENS} tokens after ${PROMPT_TOKENS}, in ${precision} on ${cores} threads`, [
    ['', 'tokens/s', 'of the forward pass'],
    row('The forward pass', median(forwards)),
    ...CASES.map((one, index) => row(nameOf(one), median(rates[index]))),
  ]);
}
