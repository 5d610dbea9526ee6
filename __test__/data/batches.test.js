import test from 'ava';
import fc from 'fast-check';
import { ExampleStore } from '../../dist/data/examples.js';
import { Batches, cutMicrobatches, pack } from '../../dist/data/index.js';

const ofLengths = (lengths) => ({ length: lengths.length, lengthOf: (index) => lengths[index] });
const range = (count, from = 0) => Array.from({ length: count }, (_, at) => from + at);
const idsOf = (batches, steps) => steps.map((step) => batches.batch(step).map(({ id }) => id));
const itemsOf = (indices) => indices.map((index) => ({ index, id: 10 + index }));

function storeOf(examples) {
  const store = new ExampleStore();
  for (const [tokens, labels] of examples)
    store.add({ tokens: Int32Array.from(tokens), labels: Int32Array.from(labels) });
  return store;
}

test("an epoch's short last batch is kept, and steps run on into the next", (t) => {
  const batches = new Batches(ofLengths([1, 1, 1, 1, 1]), { batchSize: 4, shuffle: false });
  t.deepEqual(
    [0, 0.5, 1, 3].map((epochs) => batches.stepsIn(epochs)),
    [0, 1, 2, 6],
  );
  t.deepEqual(idsOf(batches, range(4)), [[0, 1, 2, 3], [4], [5, 6, 7, 8], [9]]);
  t.deepEqual(batches.batch(2_000_001), [{ index: 4, id: 5_000_004 }]);
  t.is(new Batches(ofLengths(range(50)), { batchSize: 1 }).stepsIn(1.1), 55);
});

test('a token budget takes whole examples, and a longer one goes alone', (t) => {
  const examples = ofLengths([9, 2, 3, 1, 0, 6, 4]);
  const runs = [[0], [1, 2], [3, 4], [5], [6]];
  t.deepEqual(idsOf(new Batches(examples, { batchTokens: 5, shuffle: false }), range(5)), runs);
  t.deepEqual(cutMicrobatches(itemsOf(range(7)), examples, 5), runs.map(itemsOf));
  t.deepEqual(cutMicrobatches([], examples, 5), []);
});

test('each epoch uses each example once, in whatever order steps are asked for', (t) => {
  const lengths = fc.array(fc.nat(9), { minLength: 1, maxLength: 30 });
  const property = fc.property(lengths, fc.constantFrom('batchSize', 'batchTokens'), fc.nat(), (sizes, kind, seed) => {
    const make = () => new Batches(ofLengths(sizes), { [kind]: 7, seed });
    const batches = make();
    for (const epoch of range(3)) {
      const steps = range(batches.stepsIn(epoch + 1)).slice(batches.stepsIn(epoch));
      const ids = idsOf(batches, steps);
      t.deepEqual(
        ids.flat().sort((a, b) => a - b),
        range(sizes.length, epoch * sizes.length),
      );
      t.deepEqual(idsOf(make(), steps.toReversed()), ids.toReversed());
    }
  });
  fc.assert(property, { seed: 1, numRuns: 50 });
});

test('orders are equally likely over epochs, and depend on the seed', (t) => {
  const ordersOf = (seed) => {
    const batches = new Batches(ofLengths([1, 1, 1]), { batchSize: 3, seed });
    return range(1200).map((step) =>
      batches
        .batch(step)
        .map(({ index }) => index)
        .join(''),
    );
  };
  const orders = ordersOf(0);
  for (const order of ['012', '021', '102', '120', '201', '210']) {
    t.true(Math.abs(orders.filter((other) => other === order).length - 200) < 50);
  }
  t.notDeepEqual(ordersOf(2 ** 32), orders);
});

test('examples are packed end to end', (t) => {
  const store = storeOf([
    [
      [0, 2, 0],
      [-100, 2, 0],
    ],
    [[], []],
    [
      [4, 5],
      [-100, 6],
    ],
  ]);
  t.deepEqual(pack(itemsOf([2, 1, 0]), store), {
    tokens: Int32Array.of(4, 5, 0, 2, 0),
    labels: Int32Array.of(-100, 6, -100, 2, 0),
    boundaries: [0, 2, 2, 5],
    exampleIds: [12, 11, 10],
  });
  t.deepEqual(pack([], store), { tokens: new Int32Array(), labels: new Int32Array(), boundaries: [0], exampleIds: [] });
});

test('the store keeps examples that fill or exceed its pages', (t) => {
  const sequences = [...range(300).map((at) => range(1000, at)), range(300_000), [7]];
  const store = storeOf(sequences.map((tokens) => [tokens, tokens]));
  t.true(sequences.every((tokens, index) => store.get(index).labels.join() === tokens.join()));
  for (const index of [-1, 0.5, sequences.length]) t.throws(() => store.get(index), { code: 'index' });
});

test('bad options are refused', (t) => {
  const examples = ofLengths([1]);
  for (const options of [{}, { batchSize: 1, batchTokens: 1 }, { batchSize: 0 }, { batchTokens: 1.5 }]) {
    t.throws(() => new Batches(examples, options), { code: 'argument' });
  }
  t.throws(() => new Batches(ofLengths([]), { batchSize: 1 }), { code: 'argument' });
  t.throws(() => new Batches(examples, { batchSize: 1 }).batch(-1), { code: 'argument' });
});
