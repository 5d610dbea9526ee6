import { Command } from 'commander';
import { exportCheckpoint } from '../../jobs/export.js';
import { isAdapterFolder } from '../../models/adapters/save.js';
import { EXPORT_SCHEMA } from '../../options/commands.js';
import { badOption } from '../../options/parse-options.js';
import type { ExportOptions } from '../../options/published.js';
import { addFlags, givenParts } from '../flags.js';
import { Progress } from '../progress.js';

const EXAMPLE = `
Examples:
  shardline export run/checkpoints/step-000100 --out model-at-100
  shardline export run --merge --out merged --export-dtype bf16
  shardline export run/adapter --merge --out merged
  shardline export run --merge --format gguf --export-dtype q8_0 --out gguf
  shardline export --config run.yaml --merge --out merged`;

export const exportCommand: Command = addFlags(new Command('export'), EXPORT_SCHEMA)
  .description('write a checkpoint as a Hugging Face model, a PEFT adapter or a GGUF file')
  .argument('[CHECKPOINT]', "a checkpoint, a run's folder for its newest one, an adapter's folder, or for GGUF a model")
  .addHelpText('after', EXAMPLE)
  .action(async (named: string | undefined, _, command: Command) => {
    using progress = new Progress();
    const { flags, config } = await givenParts(command);
    // A run's config says where the run is and what to import. Its checkpoints know the rest.
    const configured = config.run === undefined ? config.options : { import: config.options.import };
    const options = { ...configured, ...flags } as Partial<ExportOptions>;
    const isSource = (model: string) => isAdapterFolder(model) || (options.format === 'gguf' && !config.run);
    const source = named === undefined && options.model && isSource(options.model) ? options.model : undefined;
    const checkpoint = named ?? source ?? config.run;
    if (checkpoint === undefined)
      throw badOption("say what to export: a checkpoint, a run's folder, an adapter's folder, or a run's --config");
    const given = { ...options, ...(source && { model: undefined }) } as ExportOptions;
    await exportCheckpoint(checkpoint, given, { onEvent: progress.report });
  });
