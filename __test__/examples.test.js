import { execFileSync } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import test from 'ava';
import { evaluate, loadDecoder, saveDecoder, train } from '../dist/index.js';
import { BYTE_TOKENIZER, writeByteTokenizer } from '../dist/models/byte-tokenizer.js';
import { scratchFolder } from './io/scratch.js';
import { assertClose } from './optim/support.js';

const inProject = (path) => fileURLToPath(new URL(`../${path}`, import.meta.url));
const data = inProject('examples/data/pirate.jsonl');

async function writeTinyModel(folder) {
  const sizes = { hidden_size: 16, intermediate_size: 24, num_hidden_layers: 2, num_attention_heads: 2 };
  const [config, model] = [join(folder, 'config'), join(folder, 'model')];
  writeByteTokenizer(config);
  const fields = { model_type: 'llama', vocab_size: BYTE_TOKENIZER.vocabularySize, ...sizes };
  writeFileSync(join(config, 'config.json'), JSON.stringify(fields));
  saveDecoder((await loadDecoder(config, { fromScratch: true })).initialize(), model);
  return model;
}

test('the example trainer on 3 ranks has the losses and the result of `train` on one', async (t) => {
  const folder = scratchFolder(t);
  const [model, out, run] = [await writeTinyModel(folder), join(folder, 'out'), join(folder, 'run')];
  const script = inProject('build/examples/train.js');
  const printed = execFileSync(process.execPath, [script, model, data, out, '3'], { encoding: 'utf8' });
  const losses = [...printed.matchAll(/^step \d+: loss (.*)$/gm)].map(([, loss]) => Number(loss));

  const expected = [];
  const onEvent = (event) => event.type === 'step' && expected.push(event.metrics.loss);
  await train({ model, data: [data], out: run, lr: 1e-4, schedule: 'constant' }, { onEvent });
  t.is(losses.length, 6);
  assertClose(t, losses, expected);

  const lossOf = async (trained) => (await evaluate({ model: trained, data: [data] })).loss;
  const after = await lossOf(out);
  assertClose(t, [after], [await lossOf(join(run, 'model'))]);
  t.true(after < (await lossOf(model)) - 1e-3);
});
