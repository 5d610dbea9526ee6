import { backward, noGrad, ops, ShardlineError, scope, tensor } from '../../dist/index.js';
import { Owned } from '../../dist/tensor/ownership.js';
import { balanced, withGrowth } from './balanced.js';

const BLOCK_BYTES = 4096;
const block = () => ops.ones([BLOCK_BYTES / 4]);

class Resource extends Owned {
  constructor(onRelease) {
    super();
    this.release = onRelease;
  }
}

balanced('a scope frees what it made, except its result', (t) => {
  const { result, bytes } = withGrowth(() => scope(() => ops.mul(ops.add(block(), block()), 3)));
  t.is(bytes, BLOCK_BYTES);
  t.is(result.toArray()[0], 6);
});

balanced('results are found in arrays, objects, maps and sets, even in a cycle', (t) => {
  let parts;
  scope(() => {
    scope(() => {
      parts = Array.from({ length: 5 }, block);
      const result = { list: [[parts[0]]], field: { inner: parts[1] }, map: new Map([['a', parts[2]]]) };
      return Object.assign(result, { set: new Set([parts[3]]), self: result });
    });
    t.deepEqual(
      parts.map((part) => part.disposed),
      [false, false, false, false, true],
    );
  });
  t.true(parts.every((part) => part.disposed));
});

balanced('returning a tensor of an outer scope does not change its owner', (t) => {
  const outer = block();
  scope(() => void scope(() => [outer, block()]));
  t.false(outer.disposed);
});

balanced('a throw frees everything, passes through, and closes the scope', (t) => {
  const failure = new Error('stop');
  const fail = () => {
    ops.exp(block().requireGradient());
    throw failure;
  };
  t.is(withGrowth(() => t.throws(() => scope(() => [block(), scope(fail)]), { is: failure })).bytes, 0);
  t.is(withGrowth(() => scope(() => void block())).bytes, 0);
});

balanced('keep takes a tensor out of all scopes, until dispose or `using` frees it', (t) => {
  for (const free of ['dispose', Symbol.dispose]) {
    let cache;
    scope(() => {
      cache = scope(() => block().keep());
    });
    t.is(cache.toArray()[0], 1);
    t.is(withGrowth(() => cache[free]()).bytes, -BLOCK_BYTES);
    t.is(withGrowth(() => cache[free]()).bytes, 0);
  }
});

balanced('a view keeps the memory of a freed tensor', (t) => {
  const whole = block();
  const view = whole.reshape([2, -1]);
  t.is(withGrowth(() => whole.dispose()).bytes, 0);
  t.is(ops.sum(view).item(), 1024);
  t.is(withGrowth(() => view.dispose()).bytes, -BLOCK_BYTES);
});

balanced('every use of a freed tensor throws, even once its memory has a new owner', (t) => {
  let freed;
  scope(() => {
    freed = tensor([1]).requireGradient();
  });
  const successor = tensor([2]);
  const uses = [
    () => freed.item(),
    () => freed.read(),
    () => freed.detach(),
    () => freed.reshape([1, 1]),
    () => ops.add(successor, freed),
    () => backward(freed),
  ];
  for (const use of uses) t.throws(use, { instanceOf: ShardlineError, code: 'freed', message: /f32\[1\].*keep\(\)/ });
  freed.dispose();
  t.is(successor.item(), 2);
});

balanced('an asynchronous callback is refused', (t) => {
  for (const wrapper of [scope, noGrad]) {
    t.throws(() => wrapper(async () => block()), { code: 'argument', message: /synchronous/ });
  }
});

balanced('a scope frees the newest first, and goes on when freeing one throws', (t) => {
  const order = [];
  const body = () => {
    new Resource(() => order.push('first'));
    new Resource(() => order.missing());
    new Resource(() => order.push('last'));
  };
  t.throws(() => scope(body), { instanceOf: TypeError });
  t.deepEqual(order, ['last', 'first']);
});

balanced('what backward needs lives as long as the result, and no longer', (t) => {
  const x = block().requireGradient();
  const forward = () => scope(() => ops.sum(ops.exp(ops.exp(x))));
  const { result: unused, bytes } = withGrowth(forward);
  t.true(bytes > 2 * BLOCK_BYTES);
  t.is(withGrowth(() => unused.dispose()).bytes, -bytes);

  const loss = forward();
  t.is(withGrowth(() => backward(loss).dispose()).bytes, -2 * BLOCK_BYTES);
});
