import { join } from 'node:path';
import test from 'ava';
import { capture, captureAsync } from '../../dist/index.js';
import { native } from '../../dist/native/index.js';
import { assertClose, sharedRun, thrownBy } from '../distributed/support.js';
import { scratchFolder } from '../io/scratch.js';
import { total } from '../support/arrays.js';
import { advance, joined, newTraining, partsOf, restored } from './support.js';

const WINDOWS = { weighted: {}, counted: { weighted: false, precision: 'f64' } };

export async function saveMidWindow(group, { folder, window }) {
  const training = newTraining(group, { expertParallel: 2, window });
  advance(training, 0, 8);
  const saved = partsOf(training);
  const pending = captureAsync(folder, training, { group });
  advance(training, 8, 12);
  await pending.commit();
  return { saved, later: partsOf(training) };
}

export async function loadAndGoOn(group, { folder, expertParallel }) {
  const { readShard } = native;
  let read = 0;
  native.readShard = (data, offset, target) => {
    const description = new Float64Array(5);
    native.describe(target, description);
    read += description[4];
    readShard(data, offset, target);
  };
  const training = await restored(folder, group, { expertParallel });
  native.readShard = readShard;
  const saved = partsOf(training);
  advance(training, 8, 12);
  return { saved, later: partsOf(training), read };
}

const both = (ranks) => ({
  saved: joined(ranks.map(({ saved }) => saved)),
  later: joined(ranks.map(({ later }) => later)),
});

for (const [kind, window] of Object.entries(WINDOWS)) {
  test.serial(`a ${kind} window that was saved on 2 ranks loads exactly on 1, 2, 3 and 4`, async (t) => {
    const folder = join(scratchFolder(t), 'record');
    const expected = both(await sharedRun(2, import.meta.url, 'saveMidWindow', { folder, window })());
    t.like(expected.saved.counts, { microbatches: 2, count: '70', position: 2 });
    t.deepEqual(
      Object.keys(expected.saved.buffers).filter((name) => name.endsWith('/idle')),
      ['weight/idle'],
    );
    for (const [count, expertParallel] of [
      [1, 1],
      [2, 2],
      [3, 1],
      [4, 2],
      [4, 4],
    ]) {
      const ranks = await sharedRun(count, import.meta.url, 'loadAndGoOn', { folder, expertParallel })();
      const { saved, later } = both(ranks);
      t.deepEqual(saved, expected.saved);
      t.is(
        total(ranks.map(({ read }) => read)),
        Object.values(saved.buffers).flat().length,
        'each element is read once',
      );
      if (count === 2) t.deepEqual(later, expected.later);
      for (const [name, values] of Object.entries(expected.later.buffers))
        assertClose(t, later.buffers[name], values, name);
    }
  });
}

export function failToCapture(group, folder) {
  const training = newTraining(group);
  const attempt = (name, changes) => thrownBy(() => capture(join(folder, name), training, { group, ...changes }));
  const withoutGroup = attempt(`alone-${group.rank}`, { group: undefined });
  training.schedule.position = group.rank;
  const apart = attempt('apart');
  training.schedule.position = 0;
  return { withoutGroup, apart, later: attempt('later').code };
}

test('ranks that are at different points cannot capture, and can try again', async (t) => {
  for (const { withoutGroup, apart, later } of await sharedRun(
    2,
    import.meta.url,
    'failToCapture',
    scratchFolder(t),
  )()) {
    t.regex(withoutGroup.message, /is sharded, and these ranks do not hold all of it/);
    t.regex(apart.message, /schedule.position is 0 on rank 0, but 1 on rank 1/);
    t.is(later, 'none');
  }
});
