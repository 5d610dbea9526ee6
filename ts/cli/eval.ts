import { Command } from 'commander';
import { joinedWorld } from '../distributed/world.js';
import { evaluate } from '../trainer/jobs.js';
import { EVAL_SCHEMA, type EvalOptions } from '../trainer/options.js';
import { addFlags, givenOptions } from './flags.js';
import { Progress } from './progress.js';

const EXAMPLE = `
Example:
  shardline eval --model run/model --data held-out.jsonl --json`;

export const evalCommand: Command = addFlags(new Command('eval'), EVAL_SCHEMA)
  .description("measure a model's loss on some data")
  .option('--json', 'print one line of JSON')
  .addHelpText('after', EXAMPLE)
  .action(async (_, command: Command) => {
    using progress = new Progress();
    const { json, ...options } = await givenOptions(command);
    const result = await evaluate(options as EvalOptions, { onEvent: progress.report });
    const { loss, perplexity, tokens, examples } = result;
    const sentence = `loss ${loss.toFixed(4)}, perplexity ${perplexity.toFixed(2)}, over ${tokens} targets in ${examples} examples`;
    if (joinedWorld().rank === 0) console.log(json ? JSON.stringify(result) : sentence);
  });
