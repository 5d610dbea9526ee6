// Finds the command, runs it, and reports its failure.
import { createRequire } from 'node:module';
import { Command, CommanderError } from 'commander';
import { AddonError } from '../native/errors.js';
import { explainingErrors, unknownCommand } from './usage-errors.js';

/** Only the command that runs is loaded, so that the program's help needs neither the addon nor any schema. */
const COMMANDS: Record<string, readonly [summary: string, load: () => Promise<Command>]> = {
  train: [
    'fine-tune a model, or train one from scratch',
    async () => (await import('./commands/train.js')).trainCommand,
  ],
  eval: [
    "measure a model's loss or rewards on some data",
    async () => (await import('./commands/eval.js')).evalCommand,
  ],
  generate: [
    'stream a sample from a model, or answer every row of a file',
    async () => (await import('./commands/generate.js')).generateCommand,
  ],
  data: ['show how data becomes tokens and targets', async () => (await import('./commands/data.js')).dataCommand],
  plan: ['say what memory and traffic a run would need', async () => (await import('./commands/plan.js')).planCommand],
  inspect: ['verify and describe a checkpoint', async () => (await import('./commands/inspect.js')).inspectCommand],
  export: [
    'write a checkpoint as a model or an adapter',
    async () => (await import('./commands/export.js')).exportCommand,
  ],
  serve: [
    "answer OpenAI's clients with a model and its adapters",
    async () => (await import('./commands/serve.js')).serveCommand,
  ],
  push: ['upload a model or an adapter to the Hub', async () => (await import('./commands/push.js')).pushCommand],
  launch: [
    'run a script of your own on several ranks',
    async () => (await import('./commands/launch.js')).launchCommand,
  ],
  doctor: ['show the hardware and libraries found', async () => (await import('./commands/doctor.js')).doctorCommand],
};

const EXAMPLES = `
Examples:
  shardline data --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl
  shardline plan --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora-rank 16
  shardline train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora-rank 16 --out run
  shardline export run --merge --out merged
  shardline generate --model merged --prompt 'What is a shard?'

\`shardline COMMAND --help\` lists a command's flags.`;

async function programFor(chosen: string | undefined): Promise<Command> {
  const { version, description } = createRequire(import.meta.url)('../../package.json') as Record<string, string>;
  const names = Object.keys(COMMANDS);
  if (chosen && !chosen.startsWith('-') && ![...names, 'help'].includes(chosen)) throw unknownCommand(chosen, names);
  const program = explainingErrors(new Command('shardline'))
    .description(String(description))
    .version(String(version))
    .enablePositionalOptions()
    .addHelpText('after', EXAMPLES);
  for (const [name, [summary, load]] of Object.entries(COMMANDS))
    program.addCommand(explainingErrors(name === chosen ? await load() : new Command(name)).summary(summary));
  return program;
}

/** Reporting an error needs the addon too, so its absence is the one error that is printed here. */
async function report(error: unknown): Promise<number> {
  try {
    return await (await import('./exit-status.js')).exitStatusOf(error);
  } catch (failure) {
    if (!(failure instanceof AddonError)) throw failure;
    console.error(`error: ${failure.message}`);
    return 1;
  }
}

const isDataFlag = (argument: string): boolean => /^--(data|out)(=|$)/.test(argument);

export async function runCommand([first, ...rest]: readonly string[]): Promise<void> {
  try {
    // Joining comes first, so that even a bad flag is reported by one rank alone.
    const mayHaveRanks = first === 'train' || first === 'eval' || (first === 'generate' && rest.some(isDataFlag));
    if (mayHaveRanks) (await import('./exit-status.js')).joinCluster();
    await (await programFor(first === 'help' || first === '--' ? rest[0] : first)).parseAsync();
  } catch (error) {
    const hasHelped = error instanceof CommanderError && error.exitCode === 0;
    process.exitCode = hasHelped ? 0 : await report(error);
  }
}
