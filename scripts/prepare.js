// Builds when npm installs the package from its git URL or its folder. npm also runs this for `npm ci` and for each
// `npx shardline` in a clone, and a second time for a git URL; none of those builds.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { ROOT, run } from './shell.js';

const isBuilt = ['dist/cli/main.js', 'native/binding.d.cts'].every((path) => existsSync(join(ROOT, path)));
if (!isBuilt && process.env.npm_command !== 'ci') {
  run('cargo', ['--version'], 'Shardline is built from source here. Install Rust from https://rustup.rs');
  run('npm', ['run', '--silent', 'build']);
}
