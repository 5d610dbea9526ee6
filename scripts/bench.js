// Usage: npm run bench -- [step] [optimizer] [qlora] [checkpoint] [comm] [scaling] [--python PATH] [--rounds N]
import { mkdtempSync, rmSync } from 'node:fs';
import { availableParallelism, cpus, tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { native } from '../dist/native/index.js';
import { benchCheckpoint } from './bench/checkpoint.js';
import { benchComm } from './bench/comm.js';
import { writeModel } from './bench/model.js';
import { benchOptimizer } from './bench/optimizer.js';
import { findPeer } from './bench/peer.js';
import { benchScaling } from './bench/scaling.js';
import { benchQlora, benchStep } from './bench/step.js';

const BENCHMARKS = {
  step: benchStep,
  optimizer: benchOptimizer,
  qlora: benchQlora,
  checkpoint: benchCheckpoint,
  comm: benchComm,
  scaling: benchScaling,
};

const options = { python: { type: 'string' }, rounds: { type: 'string', default: '3' } };
const { values, positionals } = parseArgs({ options, allowPositionals: true });
const unknown = positionals.find((name) => !Object.hasOwn(BENCHMARKS, name));
if (unknown || !(Number(values.rounds) >= 1)) {
  console.error(`Name any of ${Object.keys(BENCHMARKS).join(', ')}, and give --rounds a number from 1.`);
  process.exit(2);
}

const { python, versions } = findPeer(values.python);
const cores = availableParallelism();
console.log(
  `${cpus()[0].model}, ${cores} cores, ${native.cpuSettings().simd}, Node ${process.versions.node}, ${versions}`,
);
const scratch = mkdtempSync(join(tmpdir(), 'shardline-bench-'));
try {
  const setting = {
    python,
    cores,
    scratch,
    rounds: Number(values.rounds),
    model: await writeModel(join(scratch, 'model')),
  };
  for (const name of positionals.length > 0 ? positionals : Object.keys(BENCHMARKS)) await BENCHMARKS[name](setting);
} finally {
  rmSync(scratch, { recursive: true, force: true });
}
