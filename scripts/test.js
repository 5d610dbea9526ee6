// Runs the Rust tests, and then the TypeScript ones with any arguments passed on to ava.
import { execFileSync } from 'node:child_process';
import { run } from './shell.js';

// The addon is built for an explicit target, so naming it here reuses the compiled dependencies.
const host = execFileSync('rustc', ['--print', 'host-tuple'], { encoding: 'utf8' }).trim();
run('cargo', ['test', '--release', '--workspace', '--target', host, '--quiet']);
run('npx', ['ava', ...process.argv.slice(2)]);
