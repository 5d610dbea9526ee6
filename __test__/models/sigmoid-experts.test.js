// What DeepSeek-V3 and GLM have beyond the cases that every family goes through.
import { join } from 'node:path';
import test from 'ava';
import { addAdapter, loadAdapter, loadDecoder, mergeAdapter, saveAdapter, saveDecoder } from '../../dist/index.js';
import { GenerationState } from '../../dist/nn/mixers/generation-state.js';
import { scratchFolder } from '../support/scratch.js';
import { expectedOf, fixturePath, logitsOf, open, storedTensors, variantOf, withTensors } from './support.js';

const ROUTER = 'model.layers.1.mlp.gate';
const BIAS = `${ROUTER}.e_score_correction_bias`;
const inF32 = (values) => ({
  dtype: 'F32',
  shape: [values.length],
  bytes: Buffer.from(Float32Array.from(values).buffer),
});

/** In bf16 these are all 8, and only f32 tells that the last two experts are to be chosen. */
const FINE_BIAS = inF32([8, 8, 8.01, 8.01]);

function withFineBias(t) {
  return withTensors(t, 'glm4_moe', (all) => {
    const { shape, bytes } = all[`${ROUTER}.weight`];
    return {
      ...all,
      [BIAS]: FINE_BIAS,
      [`${ROUTER}.weight`]: { dtype: 'F32', shape, bytes: Buffer.alloc(bytes.length) },
    };
  });
}

test('in a bf16 model the router chooses in f32, and its bias outlasts a merge and a save', async (t) => {
  const decoder = await loadDecoder(withFineBias(t), { dtype: 'bf16' });
  t.teardown(() => decoder.dispose());
  addAdapter(decoder, { rank: 2 });
  const { routings } = decoder.initialize().call({ tokens: Int32Array.of(3), boundaries: [0, 1] });
  t.deepEqual(routings[0].experts.toArray(), [2, 3]);

  mergeAdapter(decoder, { dtype: 'bf16' });
  const frozen = decoder.parameters().filter(({ trainable }) => !trainable);
  t.deepEqual(frozen, [decoder.layers[1].feedForward.routerBias]);
  const folder = join(scratchFolder(t), 'model');
  saveDecoder(decoder, folder);
  const stored = storedTensors(folder);
  t.deepEqual(stored[BIAS], FINE_BIAS);
  t.deepEqual(
    Object.keys(stored)
      .filter((name) => stored[name].dtype !== 'BF16')
      .sort(),
    [BIAS, `${ROUTER}.weight`],
  );
});

test('a router that is trained in full keeps its bias, which PEFT wants in the adapter', async (t) => {
  const [base, folder] = [withFineBias(t), join(scratchFolder(t), 'adapter')];
  const decoder = await loadDecoder(base);
  t.teardown(() => decoder.dispose());
  addAdapter(decoder, { rank: 2, trainModules: ['gate'] });
  saveAdapter(decoder.initialize(), folder, { dtype: 'bf16' });
  t.deepEqual(storedTensors(folder, 'adapter')[`base_model.model.${BIAS}`], FINE_BIAS);

  const again = await loadDecoder(base);
  t.teardown(() => again.dispose());
  loadAdapter(again, folder);
  for (const { layers } of [decoder, again])
    t.like(layers[1].feedForward, { router: { weight: { trainable: true } }, routerBias: { trainable: false } });
});

test('prediction layers pass through to an export, and no other layer does', async (t) => {
  const extra = { 'model.layers.2.enorm.weight': inF32([1, 2]), 'model.layers.2.mlp.gate.weight': inF32([3]) };
  for (const name of ['deepseek_v3', 'glm4_moe', 'glm4_moe_lite']) {
    const withExtra = (fields) => withTensors(t, name, (all) => ({ ...all, ...extra }), fields);
    const [input, folder] = [withExtra({ num_nextn_predict_layers: 1 }), join(scratchFolder(t), 'model')];
    saveDecoder(await open(t, input, { dtype: 'bf16' }), folder);
    t.deepEqual(storedTensors(folder), storedTensors(input));
    for (const fields of [{ num_nextn_predict_layers: 0 }, { num_hidden_layers: 1, mlp_layer_types: ['sparse'] }])
      await t.throwsAsync(loadDecoder(withExtra(fields)), { message: /unexpected: model\.layers\.2\./ });
  }
});

test("decoding with latent attention has the training pass's bits", async (t) => {
  const [text] = expectedOf('deepseek_v3').documents;
  for (const dtype of ['f32', 'bf16']) {
    const decoder = await open(t, fixturePath('deepseek_v3'), { dtype });
    const state = new GenerationState();
    const decoded = text.flatMap((token, length) => logitsOf(decoder, [[token]], { past: [{ state, length }] }));
    state.dispose();
    t.deepEqual(decoded, logitsOf(decoder, [text]), dtype);
  }
});

test('settings that do not fit, or that the makers compute otherwise, are refused by name', async (t) => {
  for (const [name, fields, code, message] of [
    ['deepseek_v3', { scoring_func: 'softmax' }, 'unsupported', /scoring_func is "softmax"/],
    ['deepseek_v3', { topk_method: 'greedy' }, 'unsupported', /topk_method is "greedy"/],
    ['deepseek_v3', { moe_layer_freq: 2 }, 'unsupported', /moe_layer_freq is 2/],
    ['deepseek_v3', { n_group: 2 }, 'format', /n_group is 2, but it must divide the 9/],
    ['deepseek_v3', { n_group: 9 }, 'format', /n_group is 9/],
    ['deepseek_v3', { topk_group: 4 }, 'format', /topk_group is 4/],
    ['deepseek_v3', { num_experts_per_tok: 7 }, 'format', /num_experts_per_tok is 7, but it must be at most the 6/],
    ['deepseek_v3', { qk_rope_head_dim: 5 }, 'format', /qk_rope_head_dim is 5/],
    ['deepseek_v3', { head_dim: 7 }, 'format', /head_dim is 7, but it must equal qk_rope_head_dim/],
    ['glm4_moe_lite', { partial_rotary_factor: 0.5 }, 'unsupported', /partial_rotary_factor is 0\.5/],
    ['glm4_moe_lite', { mlp_layer_types: ['dense', 'hash'] }, 'unsupported', /mlp_layer_types\.1 is "hash"/],
    ['glm4_moe_lite', { mlp_layer_types: ['dense'] }, 'format', /mlp_layer_types .* one item per layer/],
  ]) {
    await t.throwsAsync(loadDecoder(variantOf(t, name, fields, { weights: false })), { code, message });
  }
});
