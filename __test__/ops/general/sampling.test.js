// The op behind generation's choice of tokens, against the definition in f64.
import test from 'ava';
import { ops, scope, tensor } from '../../../dist/index.js';
import { chooseTokens } from '../../../dist/models/generation/sampling.js';
import { defaultDevice } from '../../../dist/tensor/device.js';
import { range } from '../../support/arrays.js';
import { seededRandom } from '../../support/seeded-random.js';

const sum = (values) => values.reduce((total, value) => total + value, 0);

function choose(logits, draws) {
  const rows = draws.flatMap(() => [...logits]);
  return scope(() => chooseTokens(tensor(rows, { shape: [draws.length, logits.length] }), draws));
}

/** Each token's probability of being drawn. */
function shares(logits, { temperature = 0, topK = 0, topP = 1, repetitionPenalty = 1 }, seen) {
  const scores = [...logits].map((logit, token) =>
    seen.includes(token) ? (logit < 0 ? logit * repetitionPenalty : logit / repetitionPenalty) : logit,
  );
  const order = scores.toSorted((a, b) => b - a);
  if (temperature === 0) return scores.map((_, token) => Number(token === scores.indexOf(order[0])));
  const weigh = (least) => (score) => (score >= least ? Math.exp((score - order[0]) / temperature) : 0);
  const best = order.map(weigh(order[topK - 1] ?? -Infinity));
  let needed = topP * sum(best);
  const last = best.findIndex((weight) => {
    needed -= weight;
    return needed <= 0;
  });
  const weights = scores.map(weigh(topP < 1 ? order[last] : (order[topK - 1] ?? -Infinity)));
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

const OPTIONS = [
  {},
  { repetitionPenalty: 3 },
  { temperature: 1 },
  { temperature: 1e-60 },
  { temperature: 1e6, topK: 2 },
  { temperature: 0.5, topK: 9999, repetitionPenalty: 1.5 },
  { temperature: 1, topP: 0.01 },
  { temperature: 2, topP: 0.75 },
  { temperature: 3, topK: 3, topP: 0.6, repetitionPenalty: 0.5 },
];

for (const classes of defaultDevice() === 'cpu' ? [1, 5, 300, 5000] : [1, 300]) {
  test(`sampleTokens gives each of ${classes} tokens its share of the draws, and training's log-probability`, (t) => {
    const random = seededRandom(classes);
    const logits = Float32Array.from({ length: classes }, (_, token) =>
      token % 7 === 2 ? -Infinity : 9 * random() - 5,
    );
    // Two tokens tie for the best, and one of them has been seen twice.
    if (classes > 4) logits.fill(4.5, 3, 5);
    const seen = [0, 3, 3].filter((token) => token < classes);
    for (const options of OPTIONS) {
      const uniforms = [0, 1 - 2 ** -24, ...range(defaultDevice() === 'cpu' ? 12 : 2).map(random)];
      const expected = shares(logits, options, seen);
      const choices = choose(
        logits,
        uniforms.map((uniform) => ({ options, seen, uniform })),
      );
      for (const [row, { token }] of choices.entries()) {
        const [from, share, uniform] = [sum(expected.slice(0, token)), expected[token], uniforms[row]];
        const fits = share > 0 && uniform > from - 1e-5 && uniform < from + share + 1e-5;
        t.true(fits, `${JSON.stringify(options)} gives ${token} for ${uniform}`);
      }
      const [{ token, logProbability }, temperature] = [choices[2], Math.max(options.temperature || 1, 1e-30)];
      const exact = scope(() =>
        ops.tokenLogProbabilities(tensor(logits).reshape([1, classes]), [token], { temperature }).item(),
      );
      t.true(Math.abs(logProbability - exact) <= (defaultDevice() === 'cpu' ? 0 : 1e-5), JSON.stringify(options));
    }
  });
}

test('sampleTokens gives no probability for logits that are no distribution, and refuses bad draws', (t) => {
  const draw = { options: { temperature: 1, topK: 1, topP: 0.5, repetitionPenalty: 2 }, seen: [0], uniform: 0.5 };
  for (const logits of [
    [1, Number.NaN, 2],
    [1, Infinity],
    [-Infinity, -Infinity],
  ])
    t.is(choose(logits, [draw])[0].logProbability, Number.NaN);
  t.throws(() => choose([1], [{ ...draw, seen: [1] }]), { code: 'index' });
  t.throws(() => choose([1], [{ ...draw, uniform: 1 }]), { code: 'argument' });
});
