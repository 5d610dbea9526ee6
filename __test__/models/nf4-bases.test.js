// Models that bitsandbytes saved in NF4, beside transformers' and PEFT's results on the same files.
import { cpSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import ava from 'ava';
import * as sl from '../../dist/index.js';
import { train } from '../../dist/jobs/jobs.js';
import { openModel } from '../../dist/jobs/setup/model.js';
import { Nf4Weight } from '../../dist/nn/adapters/quantized.js';
import { scratchFolder } from '../support/scratch.js';
import { SWEEPS } from '../support/sweeps.js';
import { distance, metricsOf, writeRows } from '../trainer/support.js';
import { assertNear, fixturePath, logitsOf, open, readJson, storedTensors, variantOf } from './support.js';

const test = ava.serial;
const inNf4 = (...names) => fixturePath('..', 'nf4', ...names);
const { documents } = readJson(fixturePath('llama', 'expected.json'));
const packedIn = (decoder) => decoder.parameters().filter((one) => one instanceof Nf4Weight);

/** Llama has double quantization and a skipped layer, GPT-2 is transposed, and Mixtral has each expert apart. */
for (const [name, count] of Object.entries({ llama: 6, gpt2: 4, mixtral: 6 })) {
  test(`${name} in NF4 gives transformers' logits, widened and packed, and a plan knows what is packed`, async (t) => {
    const { logits } = readJson(inNf4(name, 'expected.json'));
    assertNear(t, logitsOf((await open(t, inNf4(name))).train(false), documents), logits, 'widened');
    const opened = (changes) =>
      openModel({ modelFolder: inNf4(name), settings: { precision: 'f32', loraRank: 2, ...changes } });
    const packed = await opened();
    assertNear(t, logitsOf(packed.initialize().train(false), documents), logits, 'packed');
    t.is(packedIn(packed).length, count);
    const planned = await opened({ fromScratch: true });
    t.is(packedIn(planned).length, count);
    t.is(packedIn(await opened({ quantize: 'none' })).length, 0);
    t.is(packedIn(await opened({ loraRank: undefined })).length, 0);

    // Any rank's part is that part of the whole.
    const widened = await sl.loadDecoder(inNf4(name));
    for (const parameter of [...packedIn(packed), ...widened.parameters()]) {
      const read = (start, length) =>
        sl.scope(() => parameter.initializer({ start, length, dtype: parameter.dtype, device: 'cpu' }).toArray());
      const [start, length] = [Math.floor(parameter.size * 0.6), Math.ceil(parameter.size * 0.37)];
      t.is(
        read(start, length).join(),
        read(0, parameter.size)
          .slice(start, start + length)
          .join(),
        parameter.path,
      );
    }
  });
}

test("the packed codes are the file's own bytes", async (t) => {
  const decoder = await sl.loadDecoder(inNf4('llama'));
  sl.quantizeBase(decoder.freeze());
  const { weight } = decoder.initialize().layers[0].feedForward.up;
  const codes = weight.shard.read().filter((_, word) => word % 9 < 8);
  const { bytes } = storedTensors(inNf4('llama'))['model.layers.0.mlp.up_proj.weight'];
  t.true(Buffer.from(codes.buffer, 0, bytes.length).equals(bytes));
});

test("an adapter that names such a base merges to PEFT's logits, in a plain model", async (t) => {
  const [adapter, out] = ['adapter', 'merged'].map((name) => join(scratchFolder(t), name));
  cpSync(inNf4('adapter'), adapter, { recursive: true });
  const config = { ...readJson(adapter, 'adapter_config.json'), base_model_name_or_path: inNf4('llama') };
  writeFileSync(join(adapter, 'adapter_config.json'), JSON.stringify(config));
  await sl.exportCheckpoint(adapter, { out, merge: true });
  t.is(readJson(out, 'config.json').quantization_config, undefined);
  const { adaptedLogits } = readJson(inNf4('llama', 'expected.json'));
  assertNear(t, logitsOf(await open(t, out), documents), adaptedLogits, 'merged');
});

test('FP4, int8 and files that do not fit are refused by name', async (t) => {
  for (const [fields, message] of [
    [{ load_in_4bit: true }, /to FP4, and only its NF4/],
    [{ load_in_8bit: true, bnb_4bit_quant_type: 'nf4' }, /to int8, and only its NF4/],
  ]) {
    const quantization_config = { quant_method: 'bitsandbytes', ...fields };
    await t.throwsAsync(sl.loadDecoder(variantOf(t, 'llama', { quantization_config })), {
      code: 'unsupported',
      message,
    });
  }
  const folder = join(scratchFolder(t), 'damaged');
  cpSync(inNf4('llama'), folder, { recursive: true });
  const file = join(folder, 'model.safetensors');
  const text = readFileSync(file, 'latin1');
  for (const [from, to, message] of [
    ['nested_absmax', 'nested_absmix', /needs its .*nested_absmax as f32\[2\]/],
    ['"blocksize": 64', '"blocksize": 32', /blocks of 32 values/],
    ['"shape": [', '"shape": {', /does not describe a matrix/],
  ]) {
    writeFileSync(file, text.replace(from, to), 'latin1');
    await t.throwsAsync(sl.loadDecoder(folder), { message });
  }
});

(SWEEPS ? test : test.skip)('QLoRA and full tuning start from the same loss, on any ranks, and export', async (t) => {
  const folder = scratchFolder(t);
  const data = writeRows(
    join(folder, 'data.jsonl'),
    documents.map((input_ids) => ({ input_ids })),
  );
  const run = async (name, changes) => {
    const out = join(folder, name);
    await train({ model: inNf4('mixtral'), data, out, steps: 2, precision: 'f32', ranks: 1, ...changes });
    return out;
  };
  const [alone, spread] = [await run('alone', { loraRank: 2 }), await run('spread', { loraRank: 2, ranks: 3 })];
  t.true(distance(alone, spread) < 1e-5);
  t.like(readJson(alone, 'adapter', 'shardline_adapter.json'), { quantize: 'nf4' });
  const full = await run('full');
  t.true(Math.abs(metricsOf(full)[0].loss - metricsOf(alone)[0].loss) < 1e-5);
  await sl.exportCheckpoint(spread, { out: join(folder, 'merged'), merge: true });
  const adapted = await sl.loadDecoder(inNf4('mixtral'));
  sl.loadAdapter(adapted, join(spread, 'adapter'));
  const expected = logitsOf(adapted.initialize(), documents);
  assertNear(t, logitsOf(await open(t, join(folder, 'merged')), documents), expected, 'merged');
});
