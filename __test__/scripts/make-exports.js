// Shardline's side of check-exports.py: trains each model in each way, merges, and prints the results' logits as JSON.
// Usage: node __test__/scripts/make-exports.js SCRATCH MODEL...
import { writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { exportCheckpoint, loadAdapter, loadDecoder } from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { expectedOf, logitsOf } from '../models/support.js';
import { runRanks } from '../support/ranks.js';

const WAYS = {
  full: {},
  lora: { loraRank: 2 },
  'lora with modules': { loraRank: 2, rslora: true, trainModules: ['lm_head'] },
  'lora with dropout': { loraRank: 2, loraDropout: 0.1 },
};

export async function trainEach(_, runs) {
  for (const options of runs) await train(options);
  return 'done';
}

async function resultOf({ model, out, loraRank }, tokens) {
  if (loraRank) await exportCheckpoint(out, { out: join(out, 'merged'), merge: true, exportDtype: 'f32' });
  const decoder = await loadDecoder(loraRank ? model : join(out, 'model'));
  if (loraRank) loadAdapter(decoder, join(out, 'adapter'));
  const logits = logitsOf(decoder.initialize().train(false), [tokens]);
  decoder.dispose();
  return { base: model, out, tokens, logits };
}

if (process.argv[1] === import.meta.filename) {
  const [scratch, ...models] = process.argv.slice(2);
  const [{ documents }, data] = [expectedOf('llama'), join(scratch, 'data.jsonl')];
  writeFileSync(data, documents.map((input_ids) => JSON.stringify({ input_ids })).join('\n'));
  const runs = models.flatMap((model) =>
    Object.entries(WAYS).map(([way, options]) => {
      return { ...options, model, data, steps: 3, lr: 0.02, out: join(scratch, `${basename(model)}, ${way}`) };
    }),
  );
  // Ranks take long to start, so all runs share them.
  const failure = (await runRanks(2, import.meta.url, 'trainEach', runs)).find((result) => result !== 'done');
  if (failure) throw new Error(failure.error.message);
  for (const run of runs) console.log(JSON.stringify(await resultOf(run, documents[0])));
}
