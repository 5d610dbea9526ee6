import ava from 'ava';
import * as sl from '../../dist/index.js';
import { CASES, variantOf } from '../models/support.js';
import { SWEEPS } from '../support/sweeps.js';
import { assertAsAlone, passOf, tiling } from './long-examples.js';

const test = ava.serial;
const tiles = { long: 10, rows: 8 };
const NAMES = SWEEPS ? CASES.filter((name) => !name.endsWith('-stacked')) : ['olmoe'];

test('tiles give the bits and the gradients of whole rows, inside a recomputed block too', async (t) => {
  for (const name of NAMES) {
    for (const recompute of [false, true]) {
      const adapter = name === 'olmoe' && recompute ? { rank: 2, dropout: 0.2 } : undefined;
      const one = { name, microbatches: [[3, 0, 22]], tiles, recompute, adapter };
      await assertAsAlone(t, JSON.parse(JSON.stringify([await passOf(sl.world(), one)])), one);
    }
  }
});

test("a long example's peak no longer follows the width of the feed-forward part", async (t) => {
  const fields = { hidden_size: 16, intermediate_size: 256, num_attention_heads: 2, num_key_value_heads: 1 };
  const folder = variantOf(t, 'llama', fields, { weights: false });
  const decoder = await sl.loadDecoder(folder, { fromScratch: true });
  const mesh = new sl.Mesh(sl.world());
  const model = sl.shardDecoder(decoder, mesh);
  t.teardown(() => model.dispose());
  const peakWith = (settings) => {
    const undo = tiling(settings);
    const batch = { tokens: new Int32Array(1024), boundaries: [0, 1024] };
    sl.resetPeakMemory();
    sl.scope(() => void sl.backward(model.loss(mesh.lossContext(), batch).sum));
    undo[Symbol.dispose]();
    return sl.memoryUse().peak;
  };
  for (const recomputes of [false, true]) {
    for (const layer of decoder.layers) layer.recomputes = recomputes;
    const [whole, tiled] = [peakWith(undefined), peakWith({ long: 512, rows: 64 })];
    t.true(tiled < 0.4 * whole, `${tiled} against ${whole}`);
  }
});
