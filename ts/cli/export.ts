import { Command } from 'commander';
import { EXPORT_SCHEMA, type ExportOptions, exportCheckpoint } from '../trainer/export.js';
import { addFlags, givenOptions } from './flags.js';
import { Progress } from './progress.js';

const EXAMPLE = `
Example:
  shardline export run/checkpoints/step-000100 --out model-at-100`;

export const exportCommand: Command = addFlags(new Command('export'), EXPORT_SCHEMA)
  .description('write a checkpoint as a Hugging Face model or a PEFT adapter')
  .argument('<CHECKPOINT>', "a checkpoint, or a run's folder for its newest one")
  .addHelpText('after', EXAMPLE)
  .action(async (checkpoint: string, _, command: Command) => {
    using progress = new Progress();
    await exportCheckpoint(checkpoint, (await givenOptions(command)) as ExportOptions, { onEvent: progress.report });
  });
