// `--optimizer adamw8bit` and `muon` in whole runs.
import { cpSync } from 'node:fs';
import ava from 'ava';
import * as sl from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { plan } from '../../dist/jobs/plan/index.js';
import { makeOptimizer } from '../../dist/run/optimization.js';
import { CASES, fixturePath } from '../models/support.js';
import { runRanks } from '../support/ranks.js';
import { SWEEPS } from '../support/sweeps.js';
import { evaluationsOf, outcomeOf, tinyRun, writeModel, writeRows } from './support.js';

const test = ava.serial;
const inSweeps = SWEEPS ? test : test.skip;
const WIDE = { vocab_size: 70, hidden_size: 66, intermediate_size: 67, moe_intermediate_size: 23 };

/** The last parts of the paths that take `optimizer` itself. */
function takers(decoder, optimizer) {
  decoder.initialize();
  const made = makeOptimizer(decoder, { optimizer, weightDecay: 0 });
  const own = made.groups.filter(({ algorithm }) => algorithm.name === optimizer).flatMap((one) => one.parameters);
  return [...new Set(own.map(({ path }) => path.replace(/^layers\.\d+\.\w+\.|\.weight$/g, '')))].sort();
}

inSweeps('embeddings, routers, kernels and small parameters take AdamW instead', async (t) => {
  const { options } = await tinyRun(t);
  const wide = await sl.loadDecoder(await writeModel(options.model, 1, WIDE));
  t.deepEqual(takers(wide, 'adamw8bit'), ['down', 'experts.down', 'experts.gateUp', 'gate', 'head', 'up']);
  const matrices = ['down', 'experts.down', 'experts.gateUp', 'gate', 'key', 'output', 'query', 'up', 'value'];
  t.deepEqual(takers(wide, 'muon'), matrices);
  const adapted = await sl.loadDecoder(options.model);
  sl.addAdapter(adapted, { rank: 2, targets: ['q_proj', 'lm_head', 'mlp.gate'] });
  t.deepEqual(takers(adapted, 'muon'), ['query.lora.a', 'query.lora.b']);
  for (const name of ['qwen3_5_moe_text', 'gpt_oss', 'lfm2']) {
    const decoder = await sl.loadDecoder(fixturePath(name));
    t.notRegex(takers(decoder, 'muon').join(), /conv|router|bias|norm|sinks|sharedGate/i);
  }
});

for (const optimizer of ['adamw8bit', 'muon']) {
  inSweeps(`${optimizer} resumes inside a step on other ranks, with one process's bits`, async (t) => {
    const { at, options } = await tinyRun(t, { optimizer, steps: 3, reproducible: true, weightDecay: 0.1 });
    await writeModel(options.model, 1, WIDE);
    await train({ ...options, ranks: 1, saveMinutes: 1e-9, keep: 1000 });
    for (const part of ['checkpoints/step-000001-microbatch-1', 'metrics.jsonl'])
      cpSync(at('run', part), at('moved', part), { recursive: true });
    await train({ ...options, ranks: 4, expertParallel: 2, out: at('moved'), resume: true });
    t.deepEqual(outcomeOf(at('moved')), outcomeOf(options.out));
  });

  inSweeps(`the plan of a run with ${optimizer} is within 2% of its peak`, async (t) => {
    const { options } = await tinyRun(t, { optimizer, steps: 3, checkpoints: false, ranks: 2, expertParallel: 1 });
    await writeModel(options.model, 1, { ...WIDE, hidden_size: 258, intermediate_size: 771 });
    const measurer = new URL('../jobs/plan-measure.js', import.meta.url).href;
    const [[{ peak }]] = await runRanks(2, measurer, 'measureRuns', [options]);
    const { tensorPeak, tensors } = await plan(options);
    t.log({ peak, tensorPeak, tensors });
    t.true(Math.abs(tensorPeak / peak - 1) <= 0.02, `${tensorPeak} for ${peak}`);
  });
}

inSweeps('Muon trains every family', async (t) => {
  const { at, options } = await tinyRun(t, { optimizer: 'muon', steps: 3, checkpoints: false, ranks: 1 });
  const data = at('one.jsonl');
  writeRows(data, [{ input_ids: [1, 5, 2, 7, 3, 9] }]);
  for (const name of CASES.filter((one) => !one.includes('-'))) {
    await train({ ...options, data, evalData: data, model: fixturePath(name), out: at(name), batchSize: 1, lr: 1e-4 });
    // Some have dropout, which an evaluation leaves out.
    const losses = evaluationsOf(at(name)).map(({ loss }) => loss);
    t.true(losses.at(-1) < losses[0], `${name}: ${losses}`);
  }
});
