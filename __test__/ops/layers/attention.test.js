import test from 'ava';
import { native } from '../../../dist/native/index.js';
import { defaultDevice } from '../../../dist/tensor/device.js';
import { backward, tensor } from '../../../dist/tensor/index.js';
import { add, full, indexSelect, mul, sigmoid, slice, softmax, sub, sum } from '../../../dist/tensor/ops/general.js';
import { attention, attentionWithLogSumExp, randomNormal, rowKeys } from '../../../dist/tensor/ops/layers.js';
import { matmul } from '../../../dist/tensor/ops/matmul.js';
import { range } from '../../support/arrays.js';
import { attentionCase, calling, offsets, reference } from '../../support/op-attention.js';
import { checkErrors, differences, peakBytes, seeded, variable } from '../../support/op-checks.js';
import { KEY } from '../../support/op-dropout.js';
import { constant, opTable } from '../../support/op-table.js';

const FEATURES = Object.entries({ causal: false, window: 3, valueSize: 5, softcap: 1.5, probability: 0.25 });
const COMBINATIONS = range(2 ** FEATURES.length).map((bits) =>
  Object.fromEntries(FEATURES.filter((_, i) => bits & (1 << i))),
);

opTable([
  {
    name: 'attention',
    cases: [
      attentionCase([], [2, 1, 4]),
      attentionCase([0, 0], [2, 1, 4]),
      attentionCase([1], [1, 1, 1]),
      attentionCase([3, 0, 1, 17], [6, 2, 17]),
      attentionCase([65], [1, 1, 65]),
      attentionCase([97, 2], [3, 1, 8], { scale: -0.7 }),
      attentionCase([2], [65, 1, 3]),
      attentionCase([257], [2, 1, 2]),
      attentionCase([200], [1, 1, 4], { window: 7 }),
      attentionCase([5, 130], [2, 2, 3], { window: 97 }),
      attentionCase([9], [2, 1, 4], { window: 2 }),
      // With one key to see, the gradients of q and k cancel to rounding noise, which no relative tolerance fits.
      attentionCase([9], [2, 1, 4], { window: 1, q: constant([9, 2, 4]), k: constant([9, 1, 4]) }),
      attentionCase([1, 0, 20], [4, 2, 5], { keyLengths: [193, 3, 110] }),
      attentionCase([0], [2, 1, 4], { keyLengths: [3] }),
      attentionCase([2, 3], [2, 1, 4], { keyLengths: [120, 3], window: 30, probability: 0.5 }),
      attentionCase([4, 99], [4, 2, 3], { probability: 0.25 }),
      attentionCase([70, 0, 3], [2, 1, 64]),
      attentionCase([40], [1, 1, 128], { keyLengths: [90], window: 50, probability: 0.25 }),
      attentionCase([9], [1, 1, 513], { valueSize: 64 }),
    ],
    op: calling(attention),
    reference: (inputs) => reference(inputs)[0],
  },
  {
    name: 'attentionWithLogSumExp',
    cases: [
      ...COMBINATIONS.map((options) => attentionCase([2, 0, 7], [4, 2, 3], { keyLengths: [6, 1, 7], ...options })),
      attentionCase([], [2, 1, 4], { causal: false, valueSize: 3 }),
      attentionCase([66, 3], [2, 1, 64]),
      attentionCase([97, 2], [3, 1, 3], { causal: false, valueSize: 17, softcap: 0.5, scale: -0.7 }),
      attentionCase([20], [2, 2, 33], { valueSize: 1, softcap: 50 }),
      attentionCase([257], [2, 1, 2], { causal: false, window: 7, valueSize: 3 }),
      attentionCase([130], [1, 1, 3], { keyLengths: [200], causal: false, window: 98, softcap: 2, probability: 0.5 }),
      // More queries than keys, and none of either.
      attentionCase([70, 3, 0, 2], [2, 1, 4], { keyLengths: [5, 0, 2, 97], causal: false, probability: 0.25 }),
      attentionCase([3], [2, 1, 4], { keyLengths: [0], causal: false }),
    ],
    op: calling(attentionWithLogSumExp),
    reference,
  },
  {
    name: 'the log-sum-exp of attention alone',
    cases: [attentionCase([5, 2], [2, 1, 3], { valueSize: 2 })],
    op: (inputs) => calling(attentionWithLogSumExp)(inputs)[1],
    reference: (inputs) => reference(inputs)[1],
  },
]);

/** The type, the size of a key, the heads of a group, and options. */
const CACHED = [
  ['f32', 5, 2, { window: 100 }],
  ['bf16', 64, 2, { window: 100 }],
  ['f32', 32, 7, { softcap: 1.5 }],
  ['f16', 96, 1, { window: 9 }],
];

for (const [dtype, size, group, more] of CACHED) {
  test.serial(`flash or not, keys of ${size} in a cache give the bits of the same side by side in ${dtype}`, (t) => {
    const [room, keys] = [307, 210];
    const draw = (shape, seed) => randomNormal(shape, { key: BigInt(seed), dtype });
    const [q, k, v] = [draw([5, 2 * group, size], 1), draw([keys, 2, size], 2), draw([keys, 2, size + 32], 3)];
    const cacheRows = tensor(Int32Array.from(range(keys), (key) => (37 * key) % room));
    const caches = [k, v].map((x) => {
      const cache = full(x.shape.with(0, room), Number.NaN, x);
      native.storeInCache(cache.handle, cacheRows.handle, x.handle);
      return cache;
    });
    const options = { boundaries: [0, 3, 3, 4, 5], keyBoundaries: [0, 3, 3, 4, keys], ...more };
    const read = (results) => results.map((result) => result.toArray());
    const cached = (rows) => attentionWithLogSumExp(q, ...caches, { ...options, cacheRows: rows });
    t.deepEqual(read(cached(cacheRows)), read(attentionWithLogSumExp(q, k, v, options)));
    t.throws(() => cached(tensor(new Int32Array(keys).fill(room))), { code: 'index' });
    t.throws(() => native.storeInCache(k.handle, cacheRows.handle, v.handle), { code: 'shape' });
  });
}

test('attentions over the earlier keys and over the own ones join to the whole, with its gradients', (t) => {
  const [tokens, own] = [120, 30];
  const whole = (q, k, v) => attention(q, k, v, { boundaries: [0, 4, own], keyBoundaries: [0, 4, tokens] });
  // The first document has no earlier keys.
  const joined = (q, k, v) => {
    const part = (rows, options) => {
      const [keys, values] = [k, v].map((x) => indexSelect(x, 0, tensor(rows, { dtype: 'i32' })));
      return attentionWithLogSumExp(q, keys, values, { boundaries: [0, 4, own], ...options });
    };
    const isEarlier = (row) => row >= 4 && row < 4 + tokens - own;
    const [a, aSum] = part(range(tokens).filter(isEarlier), { keyBoundaries: [0, 0, tokens - own], causal: false });
    const [b, bSum] = part(range(tokens).filter((row) => !isEarlier(row)));
    return add(b, mul(sub(a, b), sigmoid(sub(aSum, bSum)).reshape([own, 4, 1])));
  };
  const inputs = [variable(1, [own, 4, 8]), variable(2, [tokens, 2, 8]), variable(3, [tokens, 2, 5])];
  t.deepEqual(differences(joined, whole, inputs), []);
});

test('attention equals its composed form', (t) => {
  const [tokens, size, window] = [150, 24, 100];
  const hidden = (query, key) => key > query || key <= query - window || (query >= 20 && key < 20);
  const mask = tensor(range(tokens).map((query) => range(tokens).map((key) => (hidden(query, key) ? -Infinity : 0))));
  const composed = (q, k, v) => matmul(softmax(add(mul(matmul(q, k, { transposeB: true }), size ** -0.5), mask)), v);
  const fused = (...inputs) =>
    attention(...inputs.map((x) => x.reshape([tokens, 1, size])), { boundaries: [0, 20, tokens], window }).reshape([
      -1,
      size,
    ]);
  t.deepEqual(
    differences(
      fused,
      composed,
      [1, 2, 3].map((seed) => variable(seed, [tokens, size])),
    ),
    [],
  );
});

test('large scores do not overflow', (t) => {
  const column = (values) => tensor(values, { shape: [3, 1, 1] });
  const out = attention(column([1e4, 1e4, -1e4]), column([-3, 2, 1]), column([5, 6, 7]), { boundaries: [0, 3] });
  t.deepEqual(out.toArray(), [5, 6, 5]);
});

/** The output and gradients for the last `length` tokens of 400, packed after documents of the given lengths. */
function packedAfter(lengths, length) {
  const boundaries = offsets([...lengths, length]);
  const tokens = boundaries.at(-1);
  const last = (x, count) => slice(x, 0, -count);
  const inputs = [6, 2, 2].map((heads, i) => last(seeded(i, [400, heads, 8]), tokens).requireGradient());
  const dropout = { probability: 0.2, key: KEY, rowKeys: last(rowKeys(range(400), range(400)), tokens) };
  const out = attention(...inputs, { boundaries, dropout });
  const gradients = backward(sum(mul(out, out)));
  return [out, ...inputs.map((x) => gradients.get(x))].map((x) => last(x, length).read());
}

test("a document's bits do not depend on what is packed beside it", (t) => {
  t.deepEqual(packedAfter([37, 0, 110], 210), packedAfter([], 210));
});

test('queries against a cache have the bits that they have in the whole document', (t) => {
  const [q, k, v] = [6, 2, 2].map((heads, seed) => seeded(seed, [200, heads, 16]));
  const whole = attention(q, k, v, { boundaries: [0, 200] });
  for (const count of [1, 30]) {
    const cached = attention(slice(q, 0, -count), k, v, {
      boundaries: [0, count],
      keyBoundaries: [0, 200],
    });
    t.deepEqual(cached.read(), slice(whole, 0, -count).read());
  }
});

/** The CPU's fixed working space only looks small beside long sequences, for which the GPU's simulator is too slow. */
const LONG = defaultDevice() === 'cpu' ? 8192 : 2048;

test('no matrix of all scores exists, forward or backward', (t) => {
  const [once, twice] = [LONG / 2, LONG].map((tokens) => {
    const inputs = [1, 2, 3].map((seed) => variable(seed, [tokens, 1, 4]));
    return peakBytes(() => backward(sum(attention(...inputs, { boundaries: [0, tokens] }))));
  });
  t.true(twice < (4 * LONG ** 2) / 10, `${twice} bytes are a large part of all scores`);
  t.true(twice <= 2 * once, `twice the tokens take ${twice / once} times the memory`);
});

test('bad arguments throw typed errors', (t) => {
  const [q, k] = [seeded(1, [3, 4, 2]), seeded(2, [3, 2, 2])];
  const given = (options) => attention(q, k, k, { boundaries: [0, 3], ...options });
  const over = (keys, values = keys) => attention(q, keys, values, { boundaries: [0, 3] });
  const dropping = (options) =>
    given({ dropout: { probability: 0.5, key: KEY, rowKeys: rowKeys(range(3), range(3)), ...options } });
  checkErrors(t, [
    ['shape', /k has shape \[3, 4\]/, () => over(seeded(1, [3, 4]))],
    ['shape', /v has shape \[3, 4, 2\]/, () => over(k, q)],
    ['shape', /v .* must have a head size above 0/, () => over(k, seeded(1, [3, 2, 0]))],
    ['shape', /one head size/, () => over(seeded(1, [3, 2, 3]))],
    ['shape', /positive multiple/, () => over(seeded(1, [3, 3, 2]))],
    ['shape', /positive multiple/, () => over(seeded(1, [3, 0, 2]))],
    ['dtype', /cast them to one type/, () => over(seeded(1, [3, 2, 2], 'bf16'))],
    ['argument', /keyBoundaries.*end at 4/, () => over(seeded(1, [4, 2, 2]))],
    ['argument', /boundaries must be an array/, () => attention(q, k, k)],
    ['argument', /start at 0 and end at 3/, () => given({ boundaries: [] })],
    ['argument', /start at 0 and end at 3/, () => given({ boundaries: [0, 4] })],
    ['argument', /must not decrease/, () => given({ boundaries: [0, 9, 3] })],
    ['argument', /boundaries\[1\] is 1.5/, () => given({ boundaries: [0, 1.5, 3] })],
    ['argument', /keyBoundaries has 3 entries/, () => given({ keyBoundaries: [0, 1, 3] })],
    ['argument', /2 queries but only 1 keys/, () => given({ boundaries: [0, 2, 3], keyBoundaries: [0, 1, 3] })],
    [
      'argument',
      /no window/,
      () => given({ boundaries: [0, 2, 3], keyBoundaries: [0, 1, 3], causal: false, window: 2 }),
    ],
    ['argument', /causal is 0, but must be true or false/, () => given({ causal: 0 })],
    ['argument', /softcap is 0.*leave it out/, () => given({ softcap: 0 })],
    ['argument', /softcap is inf/, () => given({ softcap: Infinity })],
    ['argument', /window is 0/, () => given({ window: 0 })],
    ['argument', /scale is NaN/, () => given({ scale: Number.NaN })],
    ['argument', /probability is 2/, () => dropping({ probability: 2 })],
    ['shape', /rowKeys has shape \[1\]/, () => dropping({ rowKeys: rowKeys([0], [0]) })],
    ['dtype', /rowKeys is f32/, () => dropping({ rowKeys: seeded(1, [3]) })],
  ]);
});
