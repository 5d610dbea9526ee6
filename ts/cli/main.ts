#!/usr/bin/env node
import { createRequire } from 'node:module';
import { Command, CommanderError } from 'commander';
import { type ErrorCode, ShardlineError } from '../native/index.js';
import { Interrupted } from '../trainer/signals.js';
import { doctorCommand } from './doctor.js';
import { evalCommand } from './eval.js';
import { exportCommand } from './export.js';
import { generateCommand } from './generate.js';
import { inspectCommand } from './inspect.js';
import { printable } from './progress.js';
import { trainCommand } from './train.js';

const BAD_INPUT = 2;
const USERS_MISTAKES: readonly ErrorCode[] = ['input', 'argument', 'format', 'unsupported', 'hub', 'index'];

function exitStatusOf(error: unknown): number {
  if (error instanceof CommanderError) return error.exitCode === 0 ? 0 : BAD_INPUT;
  if (error instanceof Interrupted) return error.status;
  if (!(error instanceof ShardlineError)) throw error;
  console.error(`error: ${printable(error.message)}`);
  return USERS_MISTAKES.includes(error.code) ? BAD_INPUT : 1;
}

const { version, description } = createRequire(import.meta.url)('../../package.json') as Record<string, string>;
const program = new Command('shardline').description(String(description)).version(String(version)).exitOverride();
for (const command of [trainCommand, evalCommand, generateCommand, inspectCommand, exportCommand, doctorCommand])
  program.addCommand(command.exitOverride());

// A reader such as `head` may close the pipe; that is not a failure.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (error.code !== 'EPIPE') throw error;
  process.exit(0);
});
// Ctrl-C also ends a reader such as `tee`, and the run must live on to save.
process.stderr.on('error', () => {});

try {
  await program.parseAsync();
} catch (error) {
  process.exitCode = exitStatusOf(error);
}
