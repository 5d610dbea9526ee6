import { execFileSync } from 'node:child_process';
import test from 'ava';

const MPI_HOME = new URL('../scripts/mpi-home.js', import.meta.url);

function mpiHomeWith(variables) {
  const script = `console.log((await import('${MPI_HOME}')).MPI_HOME)`;
  const options = { env: { ...process.env, HOME: '/home/user', ...variables }, encoding: 'utf8' };
  return execFileSync(process.execPath, ['--input-type=module', '-e', script], options).trim();
}

test('the tests look for MPI where install-launchers puts it, also if XDG_CACHE_HOME is empty', (t) => {
  t.is(mpiHomeWith({ XDG_CACHE_HOME: '/caches' }), '/caches/shardline/mpi');
  t.is(mpiHomeWith({ XDG_CACHE_HOME: '' }), '/home/user/.cache/shardline/mpi');
});
