// A user's ES module. It trains on two ranks, and prints each step's loss.
import { createRequire } from 'node:module';
import { Tensor, Trainer } from 'shardline';

const required = createRequire(import.meta.url)('shardline') as typeof import('shardline');
if (required.Tensor !== Tensor) throw new Error('require and import gave two copies of the package');

const losses: number[] = [];
const options = { model: 'model', data: 'rows.jsonl', fromScratch: true, steps: 30, lr: 0.02, ranks: 2 };
await new Trainer({ ...options, out: 'runs/module' }, { onStep: ({ loss }) => void losses.push(loss ?? NaN) }).run();
console.log(JSON.stringify(losses));

// @ts-expect-error: options have types.
export const refused = () => new Trainer({ ...options, out: 7 });
