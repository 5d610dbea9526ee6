import test from 'ava';
import { backward, tensor } from '../../../dist/tensor/index.js';
import { linearDivergence } from '../../../dist/tensor/ops/matmul.js';
import { logSumExp, total } from '../../support/arrays.js';
import { checkErrors, dot, peakBytes, seeded, variable } from '../../support/op-checks.js';
import { constant, DEVICES, input, opTable } from '../../support/op-table.js';

function logProbabilities(hidden, weight, softcap, row, { classes = weight.shape[0], temperature = 1 }) {
  const width = weight.shape[1];
  const logits = Array.from({ length: classes }, (_, i) => {
    const logit = dot(width, [hidden.data, row * width], [weight.data, i * width]);
    return (softcap ? softcap * Math.tanh(logit / softcap) : logit) / temperature;
  });
  const logTotal = logSumExp(logits);
  return logits.map((logit) => logit - logTotal);
}

const kl = (a, b) => total(a.map((log, i) => Math.exp(log) * (log - b[i])));

function divergence(call, row) {
  const { hidden, weight, taughtHidden, taughtWeight, caps = [], beta = 0 } = call;
  const student = logProbabilities(hidden, weight, caps[0], row, call);
  const teacher = logProbabilities(taughtHidden, taughtWeight, caps[1], row, call);
  if (beta === 0) return kl(teacher, student);
  if (beta === 1) return kl(student, teacher);
  const mixture = student.map((log, i) => Math.log((1 - beta) * Math.exp(log) + beta * Math.exp(teacher[i])));
  return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture);
}

opTable([
  {
    name: 'linearDivergence',
    cases: [
      [0, [5, 3], [5, 2]],
      [2, [5, 3], [5, 2], { mask: [0, 0] }],
      [4, [17, 5], [17, 3], { mask: [1, 0, 1, 1] }],
      [3, [17, 5], [17, 7], { beta: 1, temperature: 0.7 }],
      [3, [40, 5], [40, 7], { beta: 0.3, temperature: 2, caps: [0.7, 1.5] }],
      [2, [24, 5], [19, 3], { classes: 17, caps: [2, undefined] }],
      [2, [4104, 2], [4104, 3], { beta: 0.9 }],
      [515, [3, 2], [4, 2], { beta: 1, classes: 3 }],
    ].map(([rows, own, taught, options]) => ({
      hidden: input([rows, own[1]]),
      weight: input(own, { range: [-1, 1] }),
      taughtHidden: constant([rows, taught[1]], { dtype: 'f32' }),
      taughtWeight: constant(taught, { dtype: 'f32', range: [-1, 1] }),
      ...options,
    })),
    op: ({ hidden, weight, taughtHidden, taughtWeight, caps = [], dtype, device, ...options }) =>
      linearDivergence(
        { hidden, weight, softcap: caps[0] },
        { hidden: taughtHidden, weight: taughtWeight, softcap: caps[1] },
        options,
      ).sum,
    reference(call) {
      const rows = Array.from({ length: call.hidden.shape[0] }, (_, row) => row).filter(
        (row) => call.mask?.[row] !== 0,
      );
      return { shape: [], dtype: 'f32', data: [total(rows.map((row) => divergence(call, row)))] };
    },
  },
]);

test('models that are sure of different tokens have a finite divergence and gradient', (t) => {
  for (const [beta, expected] of [
    [0, 1000],
    [1, 1000],
    [0.5, Math.LN2],
  ]) {
    const student = { hidden: tensor([[1000]]), weight: tensor([[1], [0], [0]]).requireGradient() };
    const { sum, count } = linearDivergence(student, { ...student, weight: tensor([[0], [1], [0]]) }, { beta });
    t.true(count === 1 && Math.abs(sum.item() / expected - 1) < 1e-6);
    t.true(backward(sum).get(student.weight).toArray().every(Number.isFinite));
  }
});

test('neither model has all its logits at once', (t) => {
  const [tokens, classes] = DEVICES.includes('cuda') ? [3 * 4096, 64] : [2048, 1024];
  const [once, twice] = [tokens, 2 * tokens].map((rows) => {
    const student = { hidden: variable(1, [rows, 2]), weight: variable(2, [classes, 2]) };
    const teacher = { hidden: seeded(3, [rows, 3]), weight: seeded(4, [classes, 3]) };
    return peakBytes(() => backward(linearDivergence(student, teacher).sum));
  });
  t.true((twice - once) / tokens < 64, `${twice - once} more bytes are more than a few numbers for each token`);
});

test('bad arguments of a divergence throw typed errors', (t) => {
  const factors = (rows, classes) => ({ hidden: seeded(1, [rows, 3]), weight: seeded(2, [classes, 3]) });
  const against = (teacher, options) => () => linearDivergence(factors(2, 5), teacher, options);
  checkErrors(t, [
    ['shape', /2 rows, but the teacher 3/, against(factors(3, 5))],
    ['shape', /give the `classes`/, against(factors(2, 6))],
    ['shape', /cannot compare 6 classes/, against(factors(2, 6), { classes: 6 })],
    ['shape', /1 values for 2 rows/, against(factors(2, 5), { mask: [1] })],
    ['argument', /beta is 2/, against(factors(2, 5), { beta: 2 })],
    ['argument', /temperature is 0/, against(factors(2, 5), { temperature: 0 })],
    ['argument', /expected a tensor/, against({})],
  ]);
});
