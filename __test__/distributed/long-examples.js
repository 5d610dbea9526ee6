// One loss and its gradients on a mesh, for the tests of tiles and of divided tokens.
import * as sl from '../../dist/index.js';
import { TILING } from '../../dist/models/pass/tiling.js';
import { defaultDevice } from '../../dist/tensor/device.js';
import { fixturePath, packed } from '../models/support.js';
import { assertClose, assertShardsMatch, gradientShards } from './support.js';

/** Until this is disposed of, documents of more than `long` tokens run in tiles of `rows`. */
export function tiling(settings) {
  const before = { ...TILING };
  if (settings) TILING.cpu = TILING.cuda = settings;
  return { [Symbol.dispose]: () => Object.assign(TILING, before) };
}

/** `documents` are pairs of an id and a length. */
function batchOf(documents, { vocabularySize }) {
  const textOf = ([id, length]) =>
    Array.from({ length }, (_, at) => (Math.imul(at + 1000 * id, 0x9e3779b1) >>> 8) % vocabularySize);
  return { ...packed(documents.map(textOf)), exampleIds: documents.map(([id]) => id) };
}

const identified = (microbatches) =>
  microbatches.map((lengths, at) => lengths.map((length, i) => [100 * at + i, length]));

/** `microbatches` has the lengths of each one's documents. A single rank takes them all. */
export async function passOf(group, { name, folder = fixturePath(name), microbatches, ...how }) {
  const { layout, recompute, tiles, adapter, dtype = 'f32' } = how;
  const { live } = sl.memoryUse();
  const decoder = await sl.loadDecoder(folder, { dtype });
  if (adapter) sl.addAdapter(decoder, adapter);
  const mesh = new sl.Mesh(group, layout);
  const model = sl.shardDecoder(decoder, mesh, { recompute, seed: 5 });
  const all = identified(microbatches);
  const batch = batchOf(group.size === 1 ? all.flat() : (all[mesh.batches.rank] ?? []), decoder.config);
  const settings = tiling(tiles);
  try {
    const result = sl.scope(() => {
      const rowLosses = ({ hidden, head, targets, softcap }) =>
        sl.ops.linearCrossEntropyRows(hidden, head, targets, { softcap }).toArray();
      const rows = sl.noGrad(() => sl.scope(() => model.run(mesh.lossContext(), batch, rowLosses)));
      const loss = model.loss(mesh.lossContext(), batch, { routerAuxLoss: 0.3 });
      const [mean, gradients] = [loss.globalMean().item(), gradientShards(model, sl.backward(loss.mean()))];
      return { rows, mean, count: Number(loss.count), gradients };
    });
    model.dispose();
    return { ...result, leaked: sl.memoryUse().live - live };
  } finally {
    settings[Symbol.dispose]();
  }
}

export async function passesOf(group, cases) {
  const results = [];
  for (const one of cases) results.push(await passOf(group, one));
  return results;
}

/** Compares the ranks' results with those of one process, which neither tiles nor recomputes. */
export async function assertAsAlone(t, byRank, one) {
  const { name, layout, recompute, tiles, dtype } = one;
  const label = `${name} ${JSON.stringify({ layout, recompute, tiles, dtype })}`;
  const alone = await passOf(sl.world(), { ...one, layout: undefined, recompute: false, tiles: undefined });
  const rows = byRank.filter((_, rank) => rank % (layout?.contextParallel ?? 1) === 0).flatMap((own) => own.rows);
  if (defaultDevice() === 'cpu') t.deepEqual(rows, JSON.parse(JSON.stringify(alone.rows)), `${label}: the bits`);
  else assertClose(t, rows, alone.rows, `${label}: the rows`, dtype === 'bf16' ? 2e-2 : 2e-5);
  for (const { mean, count, leaked } of byRank) {
    assertClose(t, [mean], [alone.mean], `${label}: the loss`, dtype === 'bf16' ? 1e-2 : 2e-5);
    t.deepEqual([count, leaked], [alone.count, 0], label);
  }
  const gradients = byRank.map((own) => own.gradients);
  assertShardsMatch(t, gradients, alone.gradients, label, dtype === 'bf16' ? 0.1 : 3e-4);
}
