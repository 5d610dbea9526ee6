import test from 'ava';
import { native } from '../dist/native/index.js';

const floats = (...values) => new Uint8Array(Float32Array.from(values).buffer);

test('a freed or invented handle is refused', (t) => {
  const handle = native.fromBytes(floats(1, 2), [2], 'f32', 'cpu');
  native.free(handle);
  for (const stale of [handle, 0, -1, Number.NaN, 2 ** 60]) {
    t.throws(() => native.readBytes(stale, new Uint8Array(8)), { code: 'freed' });
  }
});

test('a view works again after its storage is emptied and refilled', (t) => {
  const whole = native.fromBytes(floats(1, 2, 3), [3], 'f32', 'cpu');
  const tail = native.view(whole, 1, [2]);
  const read = new Uint8Array(8);
  native.emptyStorage(whole);
  t.throws(() => native.readBytes(tail, read), { code: 'freed', message: /not gathered/ });
  t.throws(() => native.refillStorage(whole, native.fromBytes(floats(4), [1], 'f32', 'cpu')), { code: 'shape' });
  native.refillStorage(whole, native.fromBytes(floats(4, 5, 6), [3], 'f32', 'cpu'));
  native.readBytes(tail, read);
  t.deepEqual(read, floats(5, 6));
});

test('bad sizes, types and devices are typed errors', (t) => {
  const one = floats(1);
  t.throws(() => native.fromBytes(one, [2], 'f32', 'cpu'), { code: 'shape' });
  t.throws(() => native.fromBytes(one, [2 ** 40, 2 ** 40], 'f32', 'cpu'), { code: 'shape' });
  t.throws(() => native.fromBytes(one, [-1], 'f32', 'cpu'), { code: 'argument' });
  t.throws(() => native.fromBytes('text', [1], 'f32', 'cpu'), { code: 'argument' });
  t.throws(() => native.fromBytes(one, [1], 'f8', 'cpu'), { code: 'dtype' });
  t.throws(() => native.fromBytes(one, [1], 'f32', 'tpu'), { code: 'device' });
  t.throws(() => native.view(native.fromBytes(one, [1], 'f32', 'cpu'), 1, [1]), { code: 'shape' });
});
