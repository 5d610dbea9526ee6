import { Command } from 'commander';
import { joinedWorld } from '../../distributed/job/world.js';
import { withCallbacks } from '../../jobs/callbacks.js';
import { evaluate } from '../../jobs/jobs.js';
import { EVAL_SCHEMA } from '../../options/commands.js';
import type { EvalOptions } from '../../options/published.js';
import { counted, describeFigures } from '../../reporters/figures.js';
import { addFlags, givenModelOptions } from '../flags.js';
import { Progress, sourceLine } from '../progress.js';

const EXAMPLES = `
Without --objective, the loss is the mean cross-entropy per target, and the accuracy is the share of targets that were
the likeliest token. Give the data flags that the training had, so that the targets are the same.
With --reward, the model answers each row's prompt instead, and each reward's mean is reported.

Examples:
  A trained model:
    shardline eval --model run/model --data held-out.jsonl

  A run's adapter, with the run's data flags:
    shardline eval --config run.yaml --model run/adapter --data held-out.jsonl

  An adapter on its base model, on two ranks, for a script to read:
    shardline eval --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter run/best --data held-out.jsonl --ranks 2 --json

  The rewards of a trained model's answers:
    shardline eval --model run/model --data held-out.jsonl --reward rewards.js`;

export const evalCommand: Command = addFlags(new Command('eval'), EVAL_SCHEMA)
  .description("measure a model's loss and token accuracy, or its rewards, on some data")
  .option('--json', 'print one line of JSON')
  .addHelpText('after', EXAMPLES)
  .action(async (_, command: Command) => {
    using progress = new Progress();
    const isFirst = joinedWorld().rank === 0;
    const report = isFirst ? progress.report : () => {};
    const { json, ...options } = await givenModelOptions<EvalOptions & { json?: boolean }>(command, report);
    const result = await withCallbacks({ onEvent: progress.report }, undefined, (hooks) => evaluate(options, hooks));
    const sentence = `${describeFigures(result).join(', ')}, over ${counted(result.tokens, 'target')} in ${counted(result.examples, 'example')}`;
    if (isFirst)
      console.log(json ? JSON.stringify(result) : [sentence, ...(result.sources ?? []).map(sourceLine)].join('\n'));
  });
