import test from 'ava';
import { native } from '../../../dist/native/index.js';
import { backward, tensor } from '../../../dist/tensor/index.js';
import { add, gather, logSoftmax, mean, mul, sum } from '../../../dist/tensor/ops/general.js';
import {
  linear,
  linearCrossEntropy,
  linearCrossEntropyRows,
  tokenLogProbabilities,
} from '../../../dist/tensor/ops/matmul.js';
import { logSumExp, total } from '../../support/arrays.js';
import { checkErrors, differences, dot, outcome, peakBytes, seeded, variable } from '../../support/op-checks.js';
import { constant, DEVICES, indices, input, opTable } from '../../support/op-table.js';

const summed = (...args) => linearCrossEntropy(...args).sum;
const someLabels = (tokens, classes) => Array.from({ length: tokens }, (_, row) => (row * 7 + classes - 1) % classes);

function losses({ hidden, weight, labels, ignoreIndex = -100, labelSmoothing = 0, softcap, temperature = 1 }) {
  const [classes, width] = weight.shape;
  return Float64Array.from(labels, (label, row) => {
    if (label === ignoreIndex) return 0;
    const logits = Array.from({ length: classes }, (_, i) =>
      dot(width, [hidden.data, row * width], [weight.data, i * width]),
    ).map((logit) => (softcap ? softcap * Math.tanh(logit / softcap) : logit) / temperature);
    const meanLogit = total(logits) / classes;
    return logSumExp(logits) - (1 - labelSmoothing) * logits[label] - labelSmoothing * meanLogit;
  });
}

const cases = [
  [[], 3, 5],
  [[-100, -100], 3, 5],
  [[0], 1, 1],
  [[1, 2], 0, 3],
  [[-100, 16, 0, -100], 5, 17],
  [[4, 0, 0, 2, 1, 0, 3], 17, 5, { ignoreIndex: 0, labelSmoothing: 0.2 }],
  [[7, -100, 0, 23], 5, 24, { labelSmoothing: 0.1 }],
  [[7, -100, 0, 23], 5, 24, { labelSmoothing: 0.1, softcap: 0.7 }],
  [[16, 3], 9, 17, { softcap: 2 }],
  [[16, -100, 3], 9, 40, { temperature: 0.6 }],
  [[7, 0, 23], 5, 24, { labelSmoothing: 0.1, softcap: 2, temperature: 1.7 }],
  [[0, 4103], 2, 4104],
  [someLabels(7, 1025), 3, 1025, { labelSmoothing: 1 }],
  [[-100, ...someLabels(513, 9), -100, 3], 4, 9, { labelSmoothing: 0.1 }],
].map(([labels, width, classes, options]) => ({
  hidden: input([labels.length, width]),
  weight: input([classes, width], { range: [-1, 1] }),
  labels,
  ...options,
}));

opTable([
  {
    name: 'linearCrossEntropy',
    cases,
    op: ({ hidden, weight, labels, dtype, device, ...options }) => summed(hidden, weight, labels, options),
    reference: (call) => ({ shape: [], dtype: 'f32', data: [total(losses(call))] }),
  },
  {
    name: 'linearCrossEntropyRows',
    // A frozen weight takes another way.
    cases: [...cases, ...cases.slice(4, 11).map((one) => ({ ...one, weight: constant(one.weight.shape, one.weight) }))],
    op: ({ hidden, weight, labels, dtype, device, ...options }) =>
      linearCrossEntropyRows(hidden, weight, labels, options),
    reference: (call) => ({ shape: [call.labels.length], dtype: 'f32', data: losses(call) }),
  },
  {
    name: 'tokenLogProbabilities',
    dtypes: ['f32'],
    cases: [
      [0, 5, 1],
      [1, 1, 1],
      [3, 37, 0.6],
      [2, 4104, 1.5],
    ].map(([rows, classes, temperature]) => ({
      logits: input([rows, classes]),
      tokens: indices([rows], classes),
      temperature,
    })),
    op: ({ logits, tokens, temperature }) => tokenLogProbabilities(logits, tokens, { temperature }),
    reference: ({ logits, tokens, temperature }) => ({
      shape: tokens.shape,
      data: tokens.data.map((token, row) => {
        const own = logits.data.slice(row * logits.shape[1], (row + 1) * logits.shape[1]).map((z) => z / temperature);
        return own[token] - logSumExp(own);
      }),
    }),
  },
]);

test('logits of 0 and ln 3 at a temperature of 0.5 give ln 0.9', (t) => {
  const [logits, options] = [tensor([[0, Math.log(3)]]), { temperature: 0.5 }];
  const [sampled, trained] = [
    tokenLogProbabilities(logits, [1], options).item(),
    -linearCrossEntropyRows(tensor([[1]]), logits.reshape([2, 1]), [1], options).item(),
  ];
  t.true(Math.abs(sampled - Math.log(0.9)) < 1e-6);
  t.is(sampled, trained);
  checkErrors(t, [
    ['argument', /temperature is 0/, () => tokenLogProbabilities(logits, [1], { temperature: 0 })],
    ['index', /token id 2/, () => tokenLogProbabilities(logits, [2])],
    ['shape', /tokens/, () => tokenLogProbabilities(logits, [0, 1])],
    ['dtype', /logits/, () => tokenLogProbabilities(seeded(1, [1, 2], 'bf16'), [0])],
  ]);
});

test('both forms equal the composed one', (t) => {
  const [labels, options] = [someLabels(20, 70), { labelSmoothing: 0.25 }];
  const composed = (hidden, weight) => {
    const logs = logSoftmax(linear(hidden, weight));
    const chosen = gather(logs, 1, tensor(labels, { shape: [20, 1], dtype: 'i32' })).reshape([20]);
    return add(mul(chosen, -0.75), mul(mean(logs, 1), -0.25));
  };
  const variables = [variable(1, [20, 9]), variable(2, [70, 9])];
  t.deepEqual(
    differences((...x) => linearCrossEntropyRows(...x, labels, options), composed, variables),
    [],
  );
  t.deepEqual(
    differences(
      (...x) => summed(...x, labels, options),
      (...x) => sum(composed(...x)),
      variables,
    ),
    [],
  );
});

test('the count leaves out ignored rows, and NaN in them reaches nothing', (t) => {
  const [weight, labels] = [variable(1, [5, 2]), Int32Array.of(3, -100, 1)];
  const hidden = (ignored) =>
    tensor([
      [1, 2],
      [ignored, ignored],
      [3, 4],
    ]).requireGradient();
  t.is(linearCrossEntropy(hidden(0), weight, labels).count, 2);
  for (const form of [summed, linearCrossEntropyRows]) {
    const [found, expected] = [Number.NaN, 0].map((value) =>
      outcome((...x) => form(...x, labels), [hidden(value), weight]),
    );
    t.deepEqual(found, expected);
  }
});

test('without targets the sum is zero, and its gradients are present and zero', (t) => {
  const variables = [variable(1, [1, 2]), variable(2, [2, 2])];
  const { sum, count } = linearCrossEntropy(...variables, [-100]);
  const gradients = backward(sum);
  t.deepEqual([sum.item(), count, ...variables.flatMap((x) => gradients.get(x).toArray())], Array(8).fill(0));
});

test('a frozen weight gets no gradient buffer', (t) => {
  const [hidden, weight] = [variable(1, [8, 256]), seeded(2, [8192, 256])];
  for (const form of [summed, linearCrossEntropyRows]) {
    t.true(peakBytes(() => backward(sum(form(hidden, weight, someLabels(8, 8192))))) < 2 * weight.size);
  }
});

test('the summed form does not keep the weight for backward', (t) => {
  const [hidden, weight] = [variable(1, [3, 4]), variable(2, [5, 4])];
  const loss = summed(hidden, weight, [0, 1, 2]);
  const expected = backward(summed(hidden, weight, [0, 1, 2]));
  native.emptyStorage(weight.handle);
  t.deepEqual(backward(loss).get(hidden).read(), expected.get(hidden).read());
});

test('large logits do not overflow', (t) => {
  t.deepEqual(linearCrossEntropyRows(tensor([[1e4], [1e4]]), tensor([[1], [2]]), [0, 1]).toArray(), [1e4, 0]);
});

test('not all logits exist at once, forward or backward', (t) => {
  const [tokens, classes] = DEVICES.includes('cuda') ? [3 * 4096, 256] : [4096, 4096];
  for (const form of [summed, linearCrossEntropyRows]) {
    const [once, twice] = [tokens, 2 * tokens].map((rows) => {
      const variables = [variable(1, [rows, 2]), variable(2, [classes, 2])];
      return peakBytes(() => backward(sum(form(...variables, someLabels(rows, classes)))));
    });
    t.true(twice < (4 * 2 * tokens * classes) / 4, `${twice} bytes are a large part of all logits`);
    t.true((twice - once) / tokens < 64, `${twice - once} more bytes are more than a few numbers for each token`);
  }
});

test('bad arguments throw typed errors', (t) => {
  const [hidden, weight] = [seeded(1, [2, 3]), seeded(2, [5, 3])];
  for (const form of [summed, linearCrossEntropyRows]) {
    checkErrors(t, [
      ...[5, -1, 0.5, Number.NaN].map((label) => [
        'index',
        /label .* of row 1/,
        () => form(hidden, weight, [0, label]),
      ]),
      ['index', /label -100/, () => form(hidden, weight, [0, -100], { ignoreIndex: -1 })],
      ['shape', /1 labels for f32\[2, 3\]/, () => form(hidden, weight, [0])],
      ['shape', /one width/, () => form(hidden, seeded(2, [5, 4]), [0, 1])],
      ['shape', /must be \[tokens, width\]/, () => form(seeded(1, [1, 2, 3]), weight, [0, 1])],
      ['dtype', /cast them to one type/, () => form(hidden, seeded(2, [5, 3], 'f16'), [0, 1])],
      ['argument', /labelSmoothing is 2/, () => form(hidden, weight, [0, 1], { labelSmoothing: 2 })],
      ['argument', /temperature is 0/, () => form(hidden, weight, [0, 1], { temperature: 0 })],
      ['argument', /softcap is 0/, () => form(hidden, weight, [0, 1], { softcap: 0 })],
      ['argument', /on the host/, () => form(hidden, weight, tensor([0, 1]))],
    ]);
  }
});
