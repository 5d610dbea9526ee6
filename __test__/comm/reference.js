// What each collective must give, worked out in plain JavaScript from every rank's seeded input.
import assert from 'node:assert/strict';
import { scope, tensor } from '../../dist/index.js';
import { defaultDevice } from '../../dist/tensor/device.js';

export const DTYPES = ['f32', 'bf16', 'f16', 'f64', 'i32', 'i64', 'bool'];
export const range = (length) => Array.from({ length }, (_, index) => index);
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

/** A function that gives seeded whole numbers below its argument. */
export function seeded(seed) {
  let state = seed;
  return (bound) => {
    state = (state + 0x9e3779b9) | 0;
    const mixed = Math.imul(state ^ (state >>> 16), 0x21f0aaad);
    return (Math.imul(mixed ^ (mixed >>> 15), 0x735a2d97) >>> 4) % bound;
  };
}

/** Rounds to `bits` significant bits, ties to even. No value here is subnormal or overflows. */
function roundTo(bits) {
  return (value) => {
    const unit = 2 ** (Math.floor(Math.log2(Math.abs(value) || 1)) + 1 - bits);
    const nearest = Math.round(value / unit);
    return (nearest - value / unit === 0.5 && nearest % 2 !== 0 ? nearest - 1 : nearest) * unit;
  };
}

const same = (value) => value;
const STORE = { f32: Math.fround, bf16: roundTo(8), f16: roundTo(11), f64: same, i32: same, i64: same, bool: same };
const ACCUMULATE = { ...STORE, bf16: Math.fround, f16: Math.fround };
const OPS = { sum: (a, b) => a + b, max: Math.max, min: Math.min };

/** NCCL adds in an order of its own, so its values are ones that every order sums exactly. */
const DIVISOR = defaultDevice() === 'cuda' ? 4096 : 3001;

/** Floats fill all their bits, so a sum in another order or precision comes out differently. */
function values(seed, member, length, dtype, ordered = false) {
  const next = seeded(seed * 131 + member);
  const draw = () => (next(2_000_000) + 1000) * (next(2) ? 1 : -1);
  if (dtype === 'bool') return range(length).map(() => next(2));
  return range(length).map(() => (dtype.startsWith('i') ? draw() : STORE[dtype](draw() / (ordered ? 3001 : DIVISOR))));
}

function folded(lists, dtype, op = 'sum') {
  const step = (total, value) => ACCUMULATE[dtype](OPS[op](total, value));
  return lists.reduce((totals, list) => totals.map((total, index) => step(total, list[index]))).map(STORE[dtype]);
}

const upload = (list, dtype, shape = [list.length]) => tensor(Float64Array.from(list), { dtype, shape });

function expect(actual, list, dtype, shape) {
  assert.deepEqual({ dtype: actual.dtype, shape: actual.shape }, { dtype, shape });
  const found = actual.toArray();
  const wrong = list.findIndex((value, index) => value !== found[index]);
  assert.equal(wrong, -1, `element ${wrong} of ${actual} is ${found[wrong]}, not ${list[wrong]}`);
}

/** Every member's input of a shape, and this rank's as a tensor. */
function inputs(group, { seed, dtype }, [rows, width]) {
  const all = range(group.size).map((member) => values(seed, member, rows * width, dtype));
  return [all, upload(all[group.rank], dtype, [rows, width])];
}

function slotOf(list, group, padding) {
  const slot = Math.ceil(list.length / group.size);
  return range(slot).map((index) => list[group.rank * slot + index] ?? padding);
}

const summable = (draw) => ({ ...draw, dtype: draw.dtype === 'bool' ? 'i32' : draw.dtype });

/** Each runs one collective on a `draw` of `{seed, dtype, rows, width}`, and throws if the result is wrong. */
export const BLOCKING = {
  allReduce(group, draw) {
    const { dtype, rows, width } = draw;
    const [all, x] = inputs(group, draw, [rows, width]);
    for (const op of dtype === 'bool' ? ['max', 'min'] : ['sum', 'max', 'min']) {
      expect(group.allReduce(x, op), folded(all, dtype, op), dtype, x.shape);
    }
  },
  allGather(group, draw) {
    const [all, x] = inputs(group, draw, [draw.rows, draw.width]);
    expect(group.allGather(x), all.flat(), x.dtype, [draw.rows * group.size, draw.width]);
  },
  reduceScatter(group, draw) {
    const [all, x] = inputs(group, summable(draw), [draw.rows * group.size, draw.width]);
    expect(group.reduceScatter(x), slotOf(folded(all, x.dtype), group), x.dtype, [draw.rows, draw.width]);
  },
  broadcast(group, draw) {
    const [all, x] = inputs(group, draw, [draw.rows, draw.width]);
    expect(group.broadcast(x, draw.seed % group.size), all[draw.seed % group.size], x.dtype, x.shape);
  },
  reduce(group, draw) {
    const [all, x] = inputs(group, summable(draw), [draw.rows, draw.width]);
    const [root, total] = [draw.seed % group.size, folded(all, x.dtype)];
    expect(group.reduce(x, root), group.rank === root ? total : total.fill(0), x.dtype, x.shape);
  },
  allToAll(group, { seed, dtype, rows, width }) {
    const [next, members] = [seeded(seed), range(group.size)];
    const counts = members.map(() => members.map(() => (next(3) ? next(rows + 1) : 0)));
    const sent = (from, to) => values(seed, from * group.size + to, counts[from][to] * width, dtype);
    const [send, receive] = [counts[group.rank], counts.map((row) => row[group.rank])];
    const outgoing = members.flatMap((to) => sent(group.rank, to));
    const incoming = members.flatMap((from) => sent(from, group.rank));
    const x = upload(outgoing, dtype, [sum(send), width]);
    expect(group.allToAll(x, send, receive), incoming, dtype, [sum(receive), width]);
  },
  exchange(group, { seed, rows }) {
    const sent = range(group.size).map((member) => Uint8Array.from(values(seed, member, rows * member, 'i32')));
    assert.deepEqual(group.exchange(`draw ${seed}`, sent[group.rank]), sent);
  },
};

/** Each starts one collective, and returns a function that waits for it and throws if the result is wrong. */
export const STARTED = {
  startGather(group, { seed, dtype, rows, width }) {
    const parts = [
      { dtype, shape: [rows, width] },
      { dtype: 'bool', shape: [width] },
      { dtype: 'f64', shape: [] },
    ].map((part, index) => {
      const length = part.shape.reduce((product, size) => product * size, 1);
      return { ...part, whole: values(seed, index, length, part.dtype) };
    });
    const sharded = ({ whole, dtype, shape }) => ({ shard: upload(slotOf(whole, group, 1), dtype), shape });
    // The shards are freed as this scope ends, while the gather may still be running.
    const work = scope(() => group.startGather('parts', parts.map(sharded))).keep();
    return () => {
      const wholes = work.wait();
      for (const [index, { whole, dtype, shape }] of parts.entries()) expect(wholes[index], whole, dtype, shape);
    };
  },
  startReduce(group, { seed, rows, width }) {
    const next = seeded(seed);
    const parts = [rows * width, 1, width, rows].map((length, index) => {
      const [dtype, accumulate, ordered] = [next(2) ? 'f32' : 'f64', next(2) === 1, next(2) === 1];
      const all = range(group.size).map((member) =>
        next(3) ? values(seed + index, member, length, 'f32', ordered) : undefined,
      );
      const before = accumulate ? values(seed, -1, length, dtype, ordered) : Array(length).fill(0);
      const expected = slotOf(folded([before, ...all.filter(Boolean)], dtype), group, 0);
      const shard = upload(slotOf(accumulate ? before : before.fill(Number.NaN), group, Number.NaN), dtype).keep();
      return { full: all[group.rank] && upload(all[group.rank], 'f32'), length, shard, accumulate, ordered, expected };
    });
    const work = group.startReduce('parts', parts).keep();
    return () => {
      work.wait();
      for (const { shard, expected } of parts) {
        expect(shard, expected, shard.dtype, [expected.length]);
        shard.dispose();
      }
    };
  },
};

export function checkAll(group, draw) {
  for (const check of Object.values(BLOCKING)) scope(() => check(group, draw));
  for (const start of Object.values(STARTED)) scope(() => start(group, draw)());
}
