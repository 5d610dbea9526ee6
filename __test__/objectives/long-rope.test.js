// Under LongRoPE, a sample that outgrows the short table is trained under another than it was drawn with.
import { join } from 'node:path';
import test from 'ava';
import { scratchFolder } from '../support/scratch.js';
import { inSweeps } from '../support/sweeps.js';
import { metricsOf, writeRows } from '../trainer/support.js';
import { samplesOf, train, writeRewards } from './grpo-support.js';
import { letterModel } from './letters.js';
import { sum } from './support.js';

inSweeps(test)('the gap of such a sample is reported, and its ratio weighs the loss', async (t) => {
  const folder = scratchFolder(t);
  const options = {
    model: letterModel(join(folder, 'model'), 'phi3-longrope'),
    data: writeRows(join(folder, 'rows.jsonl'), [{ prompt: 'ab' }]),
    reward: writeRewards(join(folder, 'reward.mjs'), { first: ({ completion }) => completion.codePointAt(0) ?? 0 }),
    ...{ objective: 'grpo', device: 'cpu', batchSize: 1, steps: 1, checkpoints: false },
  };
  const stepWith = async (maxNewTokens) => {
    const out = join(folder, `${maxNewTokens}`);
    await train({ ...options, maxNewTokens, out });
    const [{ loss, logprobGap, tokens }] = metricsOf(out);
    const unweighted = -sum(samplesOf(out).map(({ advantage, length }) => advantage * length)) / tokens;
    return { hasGap: logprobGap > 0, isWeighted: Math.abs(loss - unweighted) > 1e-4 };
  };
  t.deepEqual(await stepWith(2), { hasGap: false, isWeighted: false });
  t.deepEqual(await stepWith(16), { hasGap: true, isWeighted: true });
});
