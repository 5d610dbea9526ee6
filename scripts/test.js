// Runs the Rust tests, the TypeScript ones on the CPU, the collectives' again under each MPI, and those for GPUs on the
// simulator. Arguments go to ava, which then runs only once, on the CPU.
import { spawnSync } from 'node:child_process';
import { hasMpi, MPIS } from '../__test__/support/launchers.js';
import { ACROSS_HOSTS, GPU_SUITES, ON_HOPPER } from './gpu/suites.js';
import { hostTriple, run } from './shell.js';

const args = process.argv.slice(2);
const withVariables = (variables) => Object.entries(variables).map(([name, value]) => `${name}=${value}`);
const avaOnCpu = (avaArgs, variables) =>
  run('env', [...withVariables({ CUDA_VISIBLE_DEVICES: '', ...variables }), 'npx', 'ava', ...avaArgs]);
const canSimulate = process.platform === 'linux' && process.arch === 'x64' && !spawnSync('g++', ['--version']).error;
const simulates = canSimulate || process.env.SHARDLINE_TEST_REQUIRE_ALL === '1';

// The addon is built for an explicit target, so naming it here reuses the compiled dependencies.
run('cargo', [
  'test',
  '--release',
  '--workspace',
  '--target',
  hostTriple(),
  '--quiet',
  ...(simulates ? [] : ['--exclude', 'shardline-cuda-sim']),
]);
if (args.length > 0) {
  avaOnCpu(args);
  process.exit();
}
avaOnCpu(['__test__/**/*.test.js', '!__test__/cuda/**']);

if (!hasMpi) console.log('The MPI tests were skipped: run scripts/install-launchers first.');
for (const name of hasMpi ? Object.keys(MPIS) : []) {
  avaOnCpu(['__test__/comm/collectives.test.js'], { SHARDLINE_TEST_LAUNCHER: name });
}

if (!simulates) console.log('The GPU tests were skipped: the simulator needs x86-64 Linux and g++.');
const gpuSuites = simulates ? [...Object.values(GPU_SUITES), ON_HOPPER, ACROSS_HOSTS] : [];
for (const [seed, suite] of gpuSuites.entries()) {
  const variables = withVariables({ SHARDLINE_SIM_SEED: seed + 1, ...suite.env });
  run('scripts/with-cuda-sim', ['env', ...variables, process.execPath, ...suite.args]);
}
