import { Command } from 'commander';
import { EXPORT_SCHEMA, exportCheckpoint } from '../trainer/export.js';
import type { ExportOptions } from '../trainer/job-options.js';
import { addFlags, givenOptions } from './flags.js';
import { Progress } from './progress.js';

const EXAMPLE = `
Examples:
  shardline export run/checkpoints/step-000100 --out model-at-100
  shardline export run --merge --out merged --export-dtype bf16
  shardline export run/adapter --merge --out merged`;

export const exportCommand: Command = addFlags(new Command('export'), EXPORT_SCHEMA)
  .description('write a checkpoint as a Hugging Face model or a PEFT adapter')
  .argument('<CHECKPOINT>', "a checkpoint, a run's folder for its newest one, or with --merge an adapter's folder")
  .addHelpText('after', EXAMPLE)
  .action(async (checkpoint: string, _, command: Command) => {
    using progress = new Progress();
    await exportCheckpoint(checkpoint, await givenOptions<ExportOptions>(command), { onEvent: progress.report });
  });
