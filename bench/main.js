// Usage: npm run bench -- [NAME...] [--quick] [--alone] [--precision P] [--rounds N] [--profile DIR] [--python PATH] [--gsm8k FILE]
import { mkdtempSync, rmSync } from 'node:fs';
import { availableParallelism, cpus, tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { native } from '../dist/native/index.js';
import { benchCheckpoint } from './cpu/checkpoint.js';
import { benchComm } from './cpu/comm.js';
import { benchDecode } from './cpu/decode.js';
import { benchOptimizer } from './cpu/optimizer.js';
import { benchReproducible } from './cpu/reproducible.js';
import { benchScaling } from './cpu/scaling.js';
import { benchStep } from './cpu/step.js';
import { benchLength, benchQlora, benchStart } from './cpu/whole-runs.js';
import { WORKLOADS } from './cpu/workloads.js';
import { writeModel } from './model.js';
import { findPeer } from './peers/find-python.js';

const BENCHMARKS = {
  reproducible: benchReproducible,
  start: benchStart,
  length: benchLength,
  optimizer: benchOptimizer,
  qlora: benchQlora,
  decode: benchDecode,
  checkpoint: benchCheckpoint,
  comm: benchComm,
  scaling: benchScaling,
};

const NAMES = [...Object.keys(WORKLOADS), ...Object.keys(BENCHMARKS)];
const QUICK = ['dense', 'experts-2', 'start', 'length'];

const [text, toggle] = [{ type: 'string' }, { type: 'boolean' }];
const options = {
  python: text,
  precision: text,
  rounds: text,
  profile: text,
  gsm8k: text,
  quick: toggle,
  alone: toggle,
};
const { values, positionals } = parseArgs({ options, allowPositionals: true });
const rounds = Number(values.rounds ?? (values.quick ? 1 : 3));
const knowsPrecision = [undefined, 'f32', 'bf16'].includes(values.precision);
if (
  positionals.some((name) => !NAMES.includes(name)) ||
  !(Number.isInteger(rounds) && rounds >= 1) ||
  !knowsPrecision
) {
  console.error(`Name any of ${NAMES.join(', ')}; give --rounds a whole number from 1, and --precision f32 or bf16.`);
  process.exit(2);
}
const { kernel } = native.cpuBf16Verdict();
const precisions = values.precision ? [values.precision] : [...(kernel === 'widened' ? [] : ['bf16']), 'f32'];
const names = positionals.length > 0 ? positionals : values.quick ? QUICK : NAMES;

const { python, versions } = values.alone ? { versions: 'without PyTorch' } : findPeer(values.python);
const cores = availableParallelism();
console.log(
  `${cpus()[0].model}, ${cores} cores, ${native.cpuSettings().simd}, bf16 ${kernel}, Node ${process.versions.node}, ${versions}`,
);
const scratch = mkdtempSync(join(tmpdir(), 'shardline-bench-'));
try {
  const setting = { ...values, python, cores, scratch, rounds, model: await writeModel(join(scratch, 'model')) };
  const workloads = names.filter((name) => name in WORKLOADS);
  for (const precision of precisions) await benchStep({ ...setting, precision }, workloads);
  for (const name of names) await BENCHMARKS[name]?.(setting);
} finally {
  rmSync(scratch, { recursive: true, force: true });
}
