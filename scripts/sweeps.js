// The long tests: npm run test:sweeps -- [STAGE...]

import { spawnSync } from 'node:child_process';
import { ACROSS_HOSTS, GPU_SUITES, ON_HOPPER } from './gpu/suites.js';
import { MPIS } from './mpis.js';
import { command, runStages } from './stages.js';
import { avaOnCpu, BUILD, cargoTest, cpuFiles, onSimulator, underMpis } from './test-commands.js';

process.env.SHARDLINE_TEST_SWEEPS = '1';
process.env.SHARDLINE_FUZZ_SECONDS ??= '30';

const KILLS = '__test__/run/kills.test.js';
const FUZZ = '__test__/fuzz/*.test.js';
const SIMD = '__test__/simd-levels.test.js';
/** One test of these may run for longer than ava waits by default. */
const PATIENT = '--timeout=30m';

const ARM = {
  CARGO_BUILD_TARGET: 'aarch64-unknown-linux-gnu',
  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER: 'aarch64-linux-gnu-gcc',
  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER: 'qemu-aarch64 -L /usr/aarch64-linux-gnu',
};
const hasQemu = !spawnSync('qemu-aarch64', ['--version']).error;

const SWEEPS = {
  cpu: [avaOnCpu([PATIENT, ...cpuFiles(KILLS, FUZZ, SIMD)])],
  kills: [avaOnCpu([PATIENT, KILLS])],
  fuzz: [avaOnCpu([PATIENT, FUZZ]), cargoTest(['fuzz'], { PROPTEST_CASES: '50000' })],
  simd: [avaOnCpu([PATIENT, SIMD])],
  arm: hasQemu
    ? [command(['cargo', 'test', '--quiet', '--release', '--tests', '-p', 'shardline-cpu', '-p', 'shardline-ops'], ARM)]
    : 'it needs qemu-user; see CONTRIBUTING.md',
  mpi: underMpis(Object.keys(MPIS)),
  ranks: [cargoTest(['ranks_of_16_hosts', '--', '--ignored'])],
  link: [command(['__test__/scripts/cut-link'])],
  simulator: onSimulator([...Object.values(GPU_SUITES), ON_HOPPER, ACROSS_HOSTS]),
  mlflow: process.env.SHARDLINE_TEST_MLFLOW
    ? [avaOnCpu([PATIENT, '__test__/shipping/mlflow.test.js'])]
    : 'set SHARDLINE_TEST_MLFLOW to the mlflow program, from `pip install mlflow`',
  sanitizer: [command(['scripts/sanitize'])],
  nvidia: [command([process.execPath, 'scripts/check-nvidia.js'])],
  nodes: [command(['scripts/check-nodes', '22', '24', '26'])],
};

const names = process.argv.slice(2);
const unknown = names.find((name) => !Object.hasOwn(SWEEPS, name));
if (unknown) {
  console.error(`There is no sweep '${unknown}'. Give any of: ${Object.keys(SWEEPS).join(', ')}.`);
  process.exit(2);
}
const chosen = Object.entries(SWEEPS).filter(([name]) => names.length === 0 || names.includes(name));
runStages({ build: [BUILD], ...Object.fromEntries(chosen) });
