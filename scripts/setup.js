// Installs the npm packages if they are missing or stale, and builds. Both steps are quick when nothing has changed.
import { statSync } from 'node:fs';
import { run } from './shell.js';

const modified = (path) => statSync(new URL(`../${path}`, import.meta.url), { throwIfNoEntry: false })?.mtimeMs ?? 0;

if (modified('node_modules/.package-lock.json') < modified('package-lock.json')) {
  run('npm', ['ci', '--include=dev', '--ignore-scripts']);
}
run('cargo', ['--version'], 'Install Rust from https://rustup.rs');
run('npm', ['run', '--silent', 'build']);
