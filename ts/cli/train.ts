import { Command } from 'commander';
import { train } from '../trainer/jobs.js';
import { ALTERNATIVES, TRAIN_SCHEMA, type TrainOptions } from '../trainer/options.js';
import { addFlags, givenOptions } from './flags.js';
import { Progress } from './progress.js';

const EXAMPLE = `
Example:
  shardline train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --ranks 2 --out run`;

export const trainCommand: Command = addFlags(new Command('train'), TRAIN_SCHEMA)
  .description('fine-tune a model, or train one from scratch')
  .addHelpText('after', EXAMPLE)
  .action(async (_, command: Command) => {
    using progress = new Progress();
    await train((await givenOptions(command, ALTERNATIVES)) as TrainOptions, { onEvent: progress.report });
  });
