// Preloaded into a run. It kills the process just before its KILL_AT-th change of a file whose path has KILL_IN in it.
import fs from 'node:fs';
import { syncBuiltinESMExports } from 'node:module';

let left = Number(process.env.KILL_AT);
for (const name of [
  'appendFileSync',
  'mkdirSync',
  'openSync',
  'renameSync',
  'rmSync',
  'truncateSync',
  'writeFileSync',
]) {
  const original = fs[name];
  fs[name] = (...args) => {
    const counts = args
      .slice(0, name === 'renameSync' ? 2 : 1)
      .some((path) => String(path).includes(process.env.KILL_IN));
    if (counts && --left === 0) process.kill(process.pid, 'SIGKILL');
    return original(...args);
  };
}
syncBuiltinESMExports();
