// A user's CommonJS module. It trains on two ranks, and prints each step's loss.
import { type StepMetrics, Trainer, tensor } from 'shardline';

const losses: number[] = [];
const onStep = ({ loss }: StepMetrics) => void losses.push(loss ?? NaN);
const options = { model: 'model', data: 'rows.jsonl', fromScratch: true, steps: 30, lr: 0.02, ranks: 2 };
new Trainer({ ...options, out: 'runs/commonjs' }, { onStep }).run().then(() => console.log(JSON.stringify(losses)));

// @ts-expect-error: the types that come from Rust are there too.
export const refused = () => tensor([1], { dtype: 'f8' });
