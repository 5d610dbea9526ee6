// Whole training steps through the command line, beside transformers on PyTorch.
import { readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { beside, measure, median, printTable } from './measure.js';
import { writeRows } from './model.js';

const [STEPS, BATCH_SIZE, LENGTH, RATE] = [4, 4, 256, 1e-4];

async function ours({ model, scratch }, data, flags) {
  const out = join(scratch, 'run');
  const common = [
    '--model',
    model,
    '--data',
    data,
    '--out',
    out,
    '--lr',
    RATE,
    '--schedule',
    'constant',
    '--no-shuffle',
    '--device',
    'cpu',
  ];
  const { gibibytes } = await measure(process.execPath, [
    beside('../../dist/cli/main.js'),
    'train',
    ...common,
    ...flags,
  ]);
  const steps = readFileSync(join(out, 'metrics.jsonl'), 'utf8')
    .trim()
    .split('\n')
    .map((line) => JSON.parse(line));
  rmSync(out, { recursive: true });
  return { steps, gibibytes };
}

async function theirs({ python, model }, settings) {
  const { output, gibibytes } = await measure(python, [
    beside('step.py'),
    JSON.stringify({ model, rate: RATE, ...settings }),
  ]);
  return { steps: JSON.parse(output), gibibytes };
}

/** The first step of a run pays for its memory, and is left out. */
const secondsOf = (runs) => median(runs.flatMap(({ steps }) => steps.slice(1).map(({ seconds }) => seconds)));

function checkSameWork(a, b) {
  const apart = Math.max(...a.steps.map(({ loss }, step) => Math.abs(loss - b.steps[step].loss)));
  if (!(apart < 1e-3)) throw new Error(`the two trainers' losses differ by ${apart}, so they did not do the same work`);
}

export async function benchStep(setting) {
  const { cores, rounds, scratch } = setting;
  const data = writeRows(join(scratch, 'step.jsonl'), STEPS * BATCH_SIZE, LENGTH);
  const rows = [['ranks × threads', 'tokens/s', 'PyTorch', 'ratio', 'peak GiB', 'PyTorch', 'ratio']];
  for (const ranks of [1, 2]) {
    const threads = Math.max(1, Math.floor(cores / ranks));
    const flags = ['--batch-size', BATCH_SIZE, '--ranks', ranks, '--threads', threads, '--no-checkpoints'];
    const sides = [[], []];
    for (let round = 0; round < rounds; round++) {
      sides[0].push(await ours(setting, data, flags));
      sides[1].push(await theirs(setting, { data, ranks, threads, batchSize: BATCH_SIZE }));
      checkSameWork(sides[0][round], sides[1][round]);
    }
    const speeds = sides.map((runs) => (BATCH_SIZE * LENGTH) / secondsOf(runs));
    const peaks = sides.map((runs) => median(runs.map(({ gibibytes }) => gibibytes(ranks))));
    const cells = ([a, b], digits) => [a.toFixed(digits), b.toFixed(digits), (a / b).toFixed(2)];
    rows.push([`${ranks} × ${threads}`, ...cells(speeds, 0), ...cells(peaks, 2)]);
  }
  printTable(`Training step: f32, AdamW, ${BATCH_SIZE} examples of ${LENGTH} tokens`, rows);
}

export async function benchQlora(setting) {
  const data = writeRows(join(setting.scratch, 'qlora.jsonl'), 6, 512);
  const flags = ['--lora-rank', 16, '--quantize', 'nf4', '--recompute', '--micro-batch-tokens', 512, '--batch-size', 2];
  const rows = [['precision', 'peak GiB', 'tokens/s']];
  for (const precision of ['f32', 'bf16']) {
    const run = await ours(setting, data, [...flags, '--precision', precision]);
    rows.push([precision, run.gibibytes(1).toFixed(3), (1024 / secondsOf([run])).toFixed(0)]);
  }
  printTable('QLoRA: rank 16, --recompute, microbatches of 512 tokens, with the last checkpoint and the export', rows);
}
