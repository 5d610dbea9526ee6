import { text } from 'node:stream/consumers';
import { Command } from 'commander';
import { joinedWorld } from '../../distributed/job/world.js';
import { withCallbacks } from '../../jobs/callbacks.js';
import { generateRows } from '../../jobs/jobs.js';
import { generateText } from '../../jobs/sampling/generate.js';
import { option } from '../../native/index.js';
import { GENERATE_ROWS_SCHEMA, GENERATE_SCHEMA, SCHEMAS } from '../../options/commands.js';
import { badOption } from '../../options/parse-options.js';
import type { GenerateRowsOptions, GenerateTextOptions } from '../../options/published.js';
import { addFlags, givenModelOptions } from '../flags.js';
import { printable } from '../printable.js';
import { Progress } from '../progress.js';

const EXAMPLES = `
--prompt - reads the prompt from standard input, without its last line ending.
--data writes each row to --out with its "completion". A row's prompt is read as in training, so plain text needs
--as-chat to go through the chat template.

Examples:
  shardline generate --model run/model --prompt 'What is a shard?' --temperature 0.7 --top-p 0.9
  shardline generate --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter run/adapter --prompt - < question.txt
  shardline generate --config run.yaml --model run/adapter --prompt 'What is a shard?'
  shardline generate --model run/model --raw --prompt 'Q: 2 + 2? A:' --stop 'Q:'
  shardline generate --model run/model --data questions.jsonl --as-chat --out answers.jsonl --ranks 2`;

async function answerPrompt(command: Command, progress: Progress): Promise<void> {
  const options = await givenModelOptions<GenerateTextOptions>(command, progress.report, GENERATE_SCHEMA);
  if (options.prompt === undefined && options.model !== undefined)
    throw badOption(`${option('prompt')} is required, or else ${option('data')} FILE with ${option('out')} FILE`);
  if (options.prompt === '-') options.prompt = (await text(process.stdin)).replace(/\r?\n$/, '');
  for await (const piece of generateText(options, { onEvent: progress.report })) {
    process.stdout.write(process.stdout.isTTY ? printable(piece) : piece);
  }
  process.stdout.write('\n');
}

async function answerRows(command: Command, progress: Progress): Promise<void> {
  const report = joinedWorld().rank === 0 ? progress.report : () => {};
  const options = await givenModelOptions<GenerateRowsOptions>(command, report, GENERATE_ROWS_SCHEMA);
  // Those in a run's config are about the run's folder.
  const { out, resume } = command.opts<GenerateRowsOptions>();
  await withCallbacks({ onEvent: progress.report }, undefined, (hooks) =>
    generateRows({ ...options, out, resume }, hooks),
  );
}

export const generateCommand: Command = addFlags(new Command('generate'), SCHEMAS.generate)
  .description('stream a sample from a model, or answer every row of a file')
  .addHelpText('after', EXAMPLES)
  .action(async (flags: Record<string, unknown>, command: Command) => {
    using progress = new Progress();
    const hasRows = flags.prompt === undefined && (flags.data ?? flags.out) !== undefined;
    const { shape } = hasRows ? GENERATE_ROWS_SCHEMA : GENERATE_SCHEMA;
    const isGiven = (name: string): boolean => command.getOptionValueSource(name) === 'cli';
    const idle = Object.keys(SCHEMAS.generate.shape).find((name) => isGiven(name) && !(name in shape));
    const [own, other] = hasRows ? ['data', 'prompt'] : ['prompt', 'data'];
    if (idle === other) throw badOption(`give ${option('prompt')} or ${option('data')}, not both`);
    if (idle) throw badOption(`${option(idle)} goes with ${option(other)}, and not with ${option(own)}; leave it out`);
    await (hasRows ? answerRows : answerPrompt)(command, progress);
  });
