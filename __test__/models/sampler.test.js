// Many sequences at once: what each gets depends on nothing around it, and has the training pass's bits.
import ava from 'ava';
import { memoryUse, Sampler } from '../../dist/index.js';
import { SWEEPS } from '../support/sweeps.js';
import { episodesOf, inTraining, REQUESTS } from './sampling-support.js';
import { assertNear, CASES, fixturePath, open } from './support.js';

const test = ava.serial;

for (const name of CASES.filter((_, at) => SWEEPS || at % 12 === 0)) {
  test(`${name}: a sequence depends on no neighbour and no limit`, async (t) => {
    const decoder = await open(t, fixturePath(name));
    const { live } = memoryUse();
    const together = await episodesOf(new Sampler(decoder, { recordsExperts: true }), REQUESTS);
    for (const limits of [{ maxSequences: 1 }, { cacheTokens: 30, passTokens: 3 }])
      t.deepEqual(await episodesOf(new Sampler(decoder, { ...limits, recordsExperts: true }), REQUESTS), together);
    t.is(memoryUse().live, live);
    for (const episode of together) assertNear(t, episode.logProbabilities, inTraining(decoder, episode), 'lp');
  });
}
