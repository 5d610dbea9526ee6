// A web server that trains on request. The Trainer's ranks are child processes, so it answers all the while.
// Usage: node build/examples/server.js MODEL DATA OUT [PORT]
//   POST /?steps=N   trains up to step N, going on from the last checkpoint
//   GET /            tells how the run is going
//   DELETE /         saves and stops
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { Interrupted, type StepMetrics, Trainer, type TrainOptions } from 'shardline';

interface Status {
  state: 'idle' | 'running' | 'stopped' | 'finished' | 'failed';
  latest?: StepMetrics;
  /** The trained model's folder, or why there is none. */
  detail?: string;
}

const [model, data, out, port = '0'] = process.argv.slice(2);
if (!model || !data || !out) throw new Error('usage: server.js MODEL DATA OUT [PORT]');
const options: TrainOptions = { model, data, out, schedule: 'constant', resume: true };

let status: Status = { state: 'idle' };
let stop = new AbortController();

async function train(steps: number): Promise<void> {
  status = { state: 'running' };
  stop = new AbortController();
  const trainer = new Trainer(
    { ...options, steps },
    { onStep: (latest) => Object.assign(status, { latest }), onWarning: console.warn },
  );
  try {
    const { folder } = await trainer.run({ signal: stop.signal });
    status = { ...status, state: 'finished', detail: folder };
  } catch (error) {
    status = { ...status, state: error instanceof Interrupted ? 'stopped' : 'failed', detail: String(error) };
  }
}

const server = createServer(({ method, url = '' }, response) => {
  const isBusy = method === 'POST' && status.state === 'running';
  if (method === 'POST' && !isBusy) void train(Number(new URLSearchParams(url.split('?')[1]).get('steps')));
  if (method === 'DELETE') stop.abort();
  response.writeHead(isBusy ? 409 : 200, { 'content-type': 'application/json' }).end(JSON.stringify(status));
});
// Anyone who can reach it can start a run, so it listens on this machine only.
server.listen(Number(port), '127.0.0.1', () => {
  console.log(`listening on http://127.0.0.1:${(server.address() as AddressInfo).port}`);
});

// The process ends once the run has saved.
for (const signal of ['SIGINT', 'SIGTERM']) {
  process.once(signal, () => {
    stop.abort();
    server.close();
  });
}
