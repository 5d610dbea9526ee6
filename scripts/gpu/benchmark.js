// Measures the GPU beside PyTorch, and prints rows for the table as it goes. On the simulator it is only a rehearsal.
import { spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { loadDecoder, memoryUse, saveDecoder } from '../../dist/index.js';
import { native } from '../../dist/native/index.js';
import { beside, median } from '../bench/measure.js';
import { writeConfig, writeRows } from '../bench/model.js';
import { kernelBandwidths } from './bandwidth.js';
import { FULL_SIZE, perStep, RATE, REHEARSAL_SIZE, STEPS, trainedSteps } from './workload.js';

const isSimulated = native.gpus(true)[0].name === 'Simulated GPU';
const size = isSimulated ? REHEARSAL_SIZE : FULL_SIZE;
const scratch = mkdtempSync(join(tmpdir(), 'shardline-gpu-benchmark-'));
process.on('exit', () => rmSync(scratch, { recursive: true }));

const print = (...row) => console.log(`row ${JSON.stringify(row)}`);
/** A simulated time is no speed, so it is never shown. */
const printRatio = (name, text, ratio, target) =>
  isSimulated
    ? print(name, 'simulated', `${target}×`, 'rehearsed')
    : print(name, `${ratio.toFixed(2)}×: ${text}`, `${target}×`, ratio >= target ? 'met' : 'SHORT');

const model = writeConfig(join(scratch, 'model'), size.config);
const decoder = await loadDecoder(model, { fromScratch: true, dtype: 'bf16' });
saveDecoder(decoder.initialize({ device: 'cuda' }), model);
decoder.dispose();
const data = writeRows(join(scratch, 'rows.jsonl'), STEPS * size.batchSize, size.length, size.config.vocab_size);

/** Nothing if it fails, so that the other figures still come. */
function peer(task) {
  native.releaseGpuMemory();
  const settings = JSON.stringify({ ...size, task, model, data, rate: RATE, device: isSimulated ? 'cpu' : 'cuda' });
  const { status, stdout } = spawnSync(process.argv[2], [beside('../gpu/peer.py'), settings], {
    encoding: 'utf8',
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  return status === 0
    ? JSON.parse(stdout.trim().split('\n').at(-1))
    : print(`PyTorch's ${task} run`, 'see the log', '', 'FAILED');
}

const steps = await trainedSteps(size, scratch, { model, data });
const gibibytes = (bytes) => (bytes / 2 ** 30).toFixed(1);
const [speedOf, peak] = [
  (run) => (size.batchSize * size.length) / median(perStep(run, 'ended')),
  memoryUse('cuda').peak,
];
print(
  'launches, waits per step',
  ['launches', 'waits'].map((total) => median(perStep(steps, total))).join(', '),
  '',
  '',
);

if (!isSimulated) print('tokens/s, peak GiB', `${speedOf(steps).toFixed(0)}, ${gibibytes(peak)}`, '', '');

const copyRate = peer('copy');
for (const [name, rate] of kernelBandwidths(isSimulated ? 2 : 1 << 16)) {
  printRatio(`${name}, to a copy`, `${(rate / 1e9).toFixed(0)} GB/s`, rate / copyRate, 0.8);
}

for (const [task, target] of [
  ['eager', 1.3],
  ['compiled', 1],
]) {
  const theirs = peer(task);
  if (!theirs) continue;
  const apart = Math.max(...steps.map(({ loss }, step) => Math.abs(loss - theirs.steps[step].loss)));
  const [ourSpeed, theirSpeed] = [steps, theirs.steps].map(speedOf);
  print(`loss, against ${task} PyTorch`, `${apart.toFixed(4)} apart`, '0.02', apart < 0.02 ? 'ok' : 'FAILED');
  printRatio(
    `speed, to ${task} PyTorch`,
    `${ourSpeed.toFixed(0)} and ${theirSpeed.toFixed(0)} tokens/s`,
    ourSpeed / theirSpeed,
    target,
  );
  if (!isSimulated) print(`peak GiB of ${task} PyTorch`, gibibytes(theirs.peak), '', '');
}
