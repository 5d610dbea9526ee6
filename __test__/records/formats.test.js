// What users stored with any release must open in this one.
import { cpSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { inspectCheckpoint, world } from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { FORMAT_VERSION } from '../../dist/records/format/manifest.js';
import { assertClose } from '../distributed/support.js';
import { fixturePath, readJson } from '../models/support.js';
import { scratchFolder } from '../support/scratch.js';
import { metricsOf } from '../trainer/support.js';
import { joined, ownPartsOf, partsOf, restored, STATE } from './support.js';

for (let version = 1; version <= FORMAT_VERSION; version++) {
  const at = (name) => fixturePath('..', `format-${version}`, name);
  const { record, own = { buffers: {}, counts: {} }, options, losses } = readJson(at('expected.json'));

  test.serial(`a record of format version ${version} opens whole`, async (t) => {
    const training = await restored(at('record'), world(), { mergeStates: (byRank) => ({ byRank }) });
    t.deepEqual(joined([partsOf(training)]), record);
    t.deepEqual(joined([ownPartsOf(training)]), own);
    t.deepEqual(training.state, version === 1 ? STATE : { byRank: [0, 1].map((rank) => ({ ...STATE, rank })) });
    t.is(inspectCheckpoint(at('record')).version, version);
  });

  test.serial(`a run of format version ${version} goes on from inside its step`, async (t) => {
    const out = join(scratchFolder(t), 'run');
    cpSync(at('run'), out, { recursive: true });
    await train({ ...options, model: at('base'), data: at('data.jsonl'), out, resume: true });
    assertClose(
      t,
      metricsOf(out).map(({ loss }) => loss),
      losses,
      'losses',
    );
  });
}
