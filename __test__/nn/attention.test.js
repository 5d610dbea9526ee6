import test from 'ava';
import { nn } from '../../dist/index.js';

test('attention divides its size among its heads unless told otherwise', (t) => {
  const shapesOf = (options) => new nn.Attention(12, options).parameters().map(({ shape }) => shape.join('×'));
  t.deepEqual(shapesOf({ heads: 3 }), ['12×12', '12×12', '12×12', '12×12']);
  t.deepEqual(shapesOf({ heads: 4, keyValueHeads: 1, headSize: 2 }), ['8×12', '2×12', '2×12', '12×8']);
  t.throws(() => shapesOf({ heads: 5 }), { code: 'shape', message: /cannot have 5 equal heads; give a headSize/ });
});
