// A communicator of one rank, which is all that a machine with one GPU can give the real NCCL.
import test from 'ava';
import { checkAll, DTYPES } from '../comm/reference.js';
import { runRanks } from '../support/ranks.js';

export function everyCollective(group) {
  for (const dtype of DTYPES) checkAll(group, { seed: 1, dtype, rows: 7, width: 5 });
  return 'checked';
}

test('NCCL connects, runs every collective and closes', async (t) => {
  process.env.SHARDLINE_NCCL_ALONE = '1';
  t.deepEqual(await runRanks(1, import.meta.url, 'everyCollective'), ['checked']);
});
