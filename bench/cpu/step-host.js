// Shardline's side of step.js, with the processes of the command line. It answers each line of its input with a step.
import { createInterface } from 'node:readline';
import { Interrupted, Trainer } from '../../dist/index.js';

const requests = createInterface(process.stdin)[Symbol.asyncIterator]();
const stop = new AbortController();
const options = JSON.parse(process.argv[2]);
/** What an objective measures before the first step is shared among the steps. */
let [measuringSince, sharedSeconds] = [0, 0];
const onEvent = ({ type, message, examples }) => {
  if (message?.startsWith('measuring')) measuringSince = performance.now();
  if (type === 'evaluating')
    sharedSeconds = ((performance.now() - measuringSince) / 1000 / examples) * options.batchSize;
};
const onStep = async (metrics) => {
  console.log('step', JSON.stringify({ ...metrics, seconds: metrics.seconds + sharedSeconds }));
  if ((await requests.next()).done) stop.abort();
};
await requests.next();
await new Trainer(options, { onStep, onEvent }).run({ inProcess: true, signal: stop.signal }).catch((error) => {
  if (!(error instanceof Interrupted)) throw error;
});
