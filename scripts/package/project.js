// A user's project in an empty folder, and the checks of the package that is installed there.
import assert from 'node:assert/strict';
import { spawnSync } from 'node:child_process';
import { cpSync, mkdirSync, readFileSync, realpathSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { ROOT } from '../shell.js';

const VOCABULARY = 24;
const CONFIG = {
  model_type: 'llama',
  vocab_size: VOCABULARY,
  hidden_size: 32,
  intermediate_size: 48,
  num_hidden_layers: 2,
  num_attention_heads: 4,
};
/** Each row counts up, so a model that learns gets far below the loss of a guess. */
const ROWS = Array.from({ length: VOCABULARY }, (_, first) => ({
  input_ids: Array.from({ length: 12 }, (_, at) => (first + at) % VOCABULARY),
}));

/** What `npm run` sets would tell an inner npm to work in the repository. */
const NPM_RUN_VARIABLE = /^(npm_(?!config_)|npm_config_local_prefix$|INIT_CWD$|NODE$)/;
const USERS_VARIABLES = Object.fromEntries(
  Object.entries(process.env).filter(([name]) => !NPM_RUN_VARIABLE.test(name)),
);

const pathOf = (program) =>
  realpathSync(spawnSync('sh', ['-c', `command -v ${program}`], { encoding: 'utf8' }).stdout.trim());

function assertLearned(losses) {
  assert.ok(losses.length === 30 && losses[0] > 3 && losses.at(-1) < 0.5, `the model did not learn: ${losses}`);
}

export class Project {
  constructor(folder) {
    this.folder = folder;
    this.env = { ...USERS_VARIABLES, CUDA_VISIBLE_DEVICES: '' };
    mkdirSync(join(folder, 'model'), { recursive: true });
    writeFileSync(join(folder, 'package.json'), '{ "private": true }\n');
    writeFileSync(join(folder, 'model', 'config.json'), JSON.stringify(CONFIG));
    writeFileSync(join(folder, 'rows.jsonl'), ROWS.map((row) => `${JSON.stringify(row)}\n`).join(''));
    cpSync(join(ROOT, 'scripts/package/user'), folder, { recursive: true });
  }

  /** Leaves nothing on the path but that Node, npm and a shell: no Rust and no compiler. */
  useOnly(node) {
    const bin = join(this.folder, 'bin');
    rmSync(bin, { recursive: true, force: true });
    mkdirSync(bin);
    symlinkSync(node, join(bin, 'node'));
    for (const program of ['npm', 'npx', 'sh']) symlinkSync(pathOf(program), join(bin, program));
    this.env.PATH = bin;
  }

  /** Returns the standard output, and throws with all output on a failure. */
  run(program, ...args) {
    const { status, stdout, stderr, error } = spawnSync(program, args, {
      cwd: this.folder,
      env: this.env,
      encoding: 'utf8',
    });
    assert.equal(status, 0, `${program} ${args.join(' ')} failed:\n${error?.message ?? stdout + stderr}`);
    return stdout.trim();
  }

  install(...packages) {
    this.run('npm', 'install', '--no-audit', '--no-fund', ...packages);
  }

  /** Also compiles the user's programs. The package's own declarations are checked too. */
  checkTypes() {
    const tsc = join(ROOT, 'node_modules/.bin/tsc');
    this.run(tsc, '--noEmit', '--module', 'node16');
    this.run(tsc, '--noEmit', '--module', 'preserve');
    this.run(tsc);
  }

  checkCommand() {
    rmSync(join(this.folder, 'runs'), { recursive: true, force: true });
    const flags = '--model model --data rows.jsonl --from-scratch --steps 30 --lr 0.02 --ranks 2 --out runs/command';
    this.run('npx', '--no', 'shardline', 'train', ...flags.split(' '));
    const lines = readFileSync(join(this.folder, 'runs/command/metrics.jsonl'), 'utf8').trim().split('\n');
    assertLearned(lines.map((line) => JSON.parse(line).loss));
  }

  checkPrograms() {
    for (const program of ['train.mjs', 'train.cjs']) assertLearned(JSON.parse(this.run('node', program)));
  }
}
