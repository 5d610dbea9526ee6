// The run and the checks of scripts/cut-link. The argument is a process on the second host.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { underMpirun } from '../__test__/support/launchers.js';
import { CLI, flagsOf, metricsOf, outcomeOf, tinyRun, until } from '../__test__/trainer/support.js';

const cleanUp = { teardown: (remove) => process.on('exit', remove) };
const { at, options } = await tinyRun(cleanUp, { steps: 200, saveEvery: 10, expertParallel: 2, device: 'cpu' });

/** The two hosts share a kernel, so MPI must be told to use the network. */
const OVER_THE_WIRE = {
  MPIR_CVAR_NOLOCAL: '1',
  MPIR_CVAR_CH4_NETMOD: 'ucx',
  UCX_TLS: 'tcp,self',
  UCX_NET_DEVICES: 'wire',
};
const PLACE = `[ $PMI_RANK = 0 ] || set -- nsenter --target ${Number(process.argv[2])} --net --mount "$@"; exec "$@"`;

function train(changes) {
  const command = ['sh', '-c', PLACE, 'sh', process.execPath, CLI, 'train', ...flagsOf({ ...options, ...changes })];
  const job = underMpirun('MPICH', 2, command, OVER_THE_WIRE);
  process.on('exit', () => job.child.kill());
  return job;
}

async function finish(changes) {
  const { status, stderr } = await train(changes).ended;
  assert.equal(status, 0, stderr);
}

const setLink = (state) => execFileSync('ip', ['link', 'set', 'wire', state]);

await finish({ out: at('whole') });
const job = train();
await until(() => metricsOf(options.out).length > 25);
const { transport, ranks } = JSON.parse(readFileSync(at('run', 'run.json'), 'utf8'));
assert.equal(transport, 'mpi');
setLink('down');
const cut = performance.now();
const { status, stderr } = await job.ended;
console.log(`${((performance.now() - cut) / 1000).toFixed(1)} s after the cut, the job ended with status ${status}:`);
console.log(stderr.match(/^error:.*/gm)?.join('\n'));
assert.notEqual(status, 0);
assert.match(stderr, /^error: rank [01] failed: .*(link|host)/m);
for (const { pid } of ranks) assert.throws(() => process.kill(pid, 0), { code: 'ESRCH' });

setLink('up');
await finish({ resume: true });
assert.deepEqual(outcomeOf(options.out), outcomeOf(at('whole')));
console.log("The resumed run has the uninterrupted run's losses and weights, bit for bit.");
