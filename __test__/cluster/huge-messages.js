// On two ranks, sends more than 2 GiB through each way that MPI's 31-bit counts are worked around.
import assert from 'node:assert/strict';
import { ops, scope, tensor, world } from '../../dist/index.js';
import { native } from '../../dist/native/index.js';

const group = world({ transport: 'mpi' });
const LENGTH = 2 ** 29 + 6;
/** The ends, and both sides of each gibibyte. */
const PLACES = [0, 2 ** 28 - 1, 2 ** 28, 2 ** 28 + 3, 2 ** 29 - 1, 2 ** 29, LENGTH - 1];
const MARKS = PLACES.map((_, index) => index + 2);

function marked() {
  const x = ops.ones([LENGTH]);
  for (const [index, place] of PLACES.entries()) native.copyInto(x.view(place, []).handle, tensor(MARKS[index]).handle);
  return x;
}

const marksIn = (x) => PLACES.map((place) => x.view(place, []).item());

scope(() => assert.deepEqual(marksIn(group.broadcast(marked(), 1)), MARKS));
scope(() =>
  assert.deepEqual(
    marksIn(group.allReduce(marked())),
    MARKS.map((mark) => 2 * mark),
  ),
);
scope(() => {
  const [x, send, receive] = group.rank === 0 ? [marked(), [0, LENGTH], [0, 1]] : [ops.ones([1]), [1, 0], [LENGTH, 0]];
  const arrived = group.allToAll(x, send, receive);
  assert.deepEqual(group.rank === 0 ? arrived.toArray() : marksIn(arrived), group.rank === 0 ? [1] : MARKS);
});
