import test from 'ava';
import { memoryUse, scope } from '../../dist/index.js';

/** A test that runs in a scope, and also fails if any native byte outlives it. */
export function balanced(title, body) {
  test.serial(title, (t) => {
    const before = memoryUse().live;
    scope(() => void body(t));
    t.is(memoryUse().live, before, 'live bytes after the test');
  });
}

/** What `body` returns, and the bytes that are live after it and were not before. */
export function withGrowth(body) {
  const before = memoryUse().live;
  const result = body();
  return { result, bytes: memoryUse().live - before };
}
