// A model of your own, trained sharded: a small transformer on the bytes of a file's lines.
// Usage: node build/examples/custom-model.js TEXT OUT [RANKS]
import { readFileSync } from 'node:fs';
import * as sl from 'shardline';

const { nn, ops } = sl;
const [BYTES, WIDTH, HEADS, STEPS, LINES_PER_STEP, LINE_BYTES] = [256, 32, 4, 20, 8, 96];

/** A module's fields hold its parameters and submodules. It knows nothing of ranks. */
class Block extends nn.Module<[x: sl.Tensor, documents: sl.nn.Documents]> {
  readonly norm = new nn.Norm(WIDTH);
  readonly attention = new nn.Attention(WIDTH, { heads: HEADS });
  readonly feedForward = new nn.FeedForward(WIDTH, { width: 2 * WIDTH });
  readonly gain = new nn.Parameter([WIDTH], nn.constant(0.5));

  protected forward(x: sl.Tensor, documents: sl.nn.Documents): sl.Tensor {
    const normed = this.norm.call(x);
    const branches = ops.add(this.attention.call(normed, documents), this.feedForward.call(normed));
    return ops.add(x, ops.mul(branches, this.gain.value));
  }
}

class ByteModel extends nn.Module<[rows: sl.Rows]> {
  readonly bytes = new nn.Embedding(BYTES, WIDTH);
  readonly positions = new nn.Embedding(LINE_BYTES, WIDTH);
  readonly blocks = [new Block(), new Block()];
  readonly head = new nn.Linear(WIDTH, BYTES);

  protected forward({ tokens, boundaries }: sl.Rows): sl.Tensor {
    const positions = tokens.map((_, row) => row - (boundaries.findLast((start) => start <= row) ?? 0));
    let x = ops.add(this.bytes.call(sl.tensor(tokens)), this.positions.call(sl.tensor(positions)));
    for (const block of this.blocks) x = block.call(x, { boundaries });
    return this.head.call(x);
  }
}

const args = process.argv.slice(2);
const [text, out, ranks = '2'] = args;
if (!text || !out) throw new Error('usage: custom-model.js TEXT OUT [RANKS]');
if (!sl.isLaunched()) process.exit((await sl.launch({ ranks: Number(ranks), script: import.meta.url, args })).status);

const group = sl.world();
const mesh = new sl.Mesh(group);
const model = new ByteModel();
using sharded = sl.shard(model, mesh, { units: model.blocks, seed: 1 }); // Each rank makes only its own shards.
using optimizer = new sl.Optimizer([{ parameters: model.parameters(), algorithm: sl.adamw(), lr: 1e-2 }], { group });

const lines = readFileSync(text, 'utf8').trim().split('\n');
const lineAt = (index: number): Uint8Array => Buffer.from(lines[index % lines.length] ?? '').subarray(0, LINE_BYTES);

for (let step = 0; step < STEPS; step++) {
  const batch = Array.from({ length: LINES_PER_STEP }, (_, index) => lineAt(step * LINES_PER_STEP + index));
  const rows = sl.rowsOf({ tokens: batch.filter((_, index) => index % group.size === group.rank) });
  sl.scope(() => {
    const context = mesh.lossContext();
    const logits = sharded.forward(context, () => model.call(rows));
    const loss = context.completeTerms(nn.crossEntropyTerms(logits, sl.tensor(rows.targets)));
    optimizer.step(sl.backward(loss.mean())); // The mean is over the targets of all ranks.
    if (group.rank === 0) console.log(`step ${step + 1}: loss ${loss.globalMean().item().toFixed(5)}`);
  });
}
sl.capture(out, { model }, { group }); // `restore` loads it on any number of ranks.
