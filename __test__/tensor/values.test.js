import { tensor } from '../../dist/index.js';
import { balanced } from './balanced.js';

balanced('shape and type come from the values, which are copied', (t) => {
  t.is(String(tensor(3)), 'f32[]');
  t.is(String(tensor([[], []])), 'f32[2, 0]');
  t.is(String(tensor([1, 2, 3, 4], { shape: [2, 2], dtype: 'bf16' })), 'bf16[2, 2]');
  t.deepEqual(tensor([true, 0, 2], { dtype: 'bool' }).toArray(), [1, 0, 1]);
  t.deepEqual(tensor([1 + 2 ** -9], { dtype: 'bf16' }).toArray(), [1]);
  for (const source of [Float64Array.of(9, 0.1), Int32Array.of(9, -7), BigInt64Array.of(9n, 2n ** 62n + 1n)]) {
    const [expected, copy] = [source.slice(1), tensor(source.subarray(1))];
    source.reverse();
    t.deepEqual(copy.read(), expected);
  }
});

balanced('bad values, shapes and types are typed errors', (t) => {
  const calls = [
    ['shape', () => tensor([[1, 2], [3]])],
    ['shape', () => tensor([1, [2]])],
    ['shape', () => tensor([1, 2, 3], { shape: [2, 2] })],
    ['argument', () => tensor(['1'])],
    ['argument', () => tensor([1.5], { dtype: 'i32' })],
    ['argument', () => tensor([2 ** 31], { dtype: 'i32' })],
    ['dtype', () => tensor([1], { dtype: 'float' })],
    ['dtype', () => tensor([1], { dtype: 'i32' }).requireGradient()],
    ['shape', () => tensor([1, 2]).item()],
    ['shape', () => tensor([1, 2]).dim(1)],
    ['shape', () => tensor([1, 2, 3]).reshape([2, -1])],
    ['shape', () => tensor([1]).reshape([-1, -1])],
  ];
  for (const [code, call] of calls) t.throws(call, { code }, String(call));
});
