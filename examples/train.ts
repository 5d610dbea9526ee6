// A fully sharded trainer for one epoch. Usage: node build/examples/train.js MODEL DATA OUT [RANKS]
import * as sl from 'shardline';

const args = process.argv.slice(2);
const [name, data, out, ranks = '2'] = args;
if (!name || !data || !out) throw new Error('usage: train.js MODEL DATA OUT [RANKS]');

const decoder = await sl.loadDecoder(name); // Downloads and checks the model, but reads no weights yet.
if (!sl.isLaunched()) process.exit((await sl.launch({ ranks: Number(ranks), script: import.meta.url, args })).status);

const group = sl.world();
const mesh = new sl.Mesh(group);
using model = sl.shardDecoder(decoder, mesh); // Each rank reads only its own shards.
const parameters = model.parameters();
using window = new sl.Accumulator(parameters);
using optimizer = new sl.Optimizer([{ parameters, algorithm: sl.adamw(), lr: 1e-4 }], { group, clipNorm: 1 });

const { examples } = await sl.loadExamples(data, { model: decoder });
const batches = new sl.Batches(examples, { batchSize: 8 });

for (let step = 0; step < batches.stepsIn(1); step++) {
  const microbatches = sl.cutMicrobatches(batches.batch(step), examples, 256);
  let lossSum = 0;
  for (let first = 0; first < microbatches.length; first += group.size) {
    sl.scope(() => {
      // A rank that is left without examples still takes part, with an empty batch.
      const loss = model.loss(mesh.lossContext(), sl.pack(microbatches[first + group.rank] ?? [], examples));
      window.backward(loss);
      lossSum += loss.globalSum('crossEntropy').item();
    });
  }
  sl.scope(() => {
    const { gradients, count, empty } = window.finish(); // Divided once, by the targets of the whole step.
    if (!empty) optimizer.step(gradients);
    if (group.rank === 0) console.log(`step ${step + 1}: loss ${(lossSum / Number(count)).toFixed(5)}`);
  });
}
sl.saveDecoder(decoder, out, { group });
