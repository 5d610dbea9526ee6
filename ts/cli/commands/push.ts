import { Command } from 'commander';
import { pushToHub } from '../../jobs/shipping/push.js';
import { PUSH_SCHEMA } from '../../options/commands.js';
import type { PushOptions } from '../../options/published.js';
import { addFlags, givenOptions } from '../flags.js';
import { Progress } from '../progress.js';

const EXAMPLES = `
It needs a token that may write, in HF_TOKEN or from \`hf auth login\`, and prints the repository's address.

Examples:
  shardline push run --repo me/tuned-adapter --dry-run
  shardline push run/best --repo me/tuned
  shardline push merged --from run --repo me/tuned --public`;

export const pushCommand: Command = addFlags(new Command('push'), PUSH_SCHEMA)
  .description('upload a model or an adapter to the Hugging Face Hub, with a model card')
  .argument('<DIR>', "a model's, an adapter's or a GGUF export's folder, or a finished run's")
  .addHelpText('after', EXAMPLES)
  .action(async (folder: string, _, command: Command) => {
    using progress = new Progress();
    const { url, files, card } = await pushToHub(folder, await givenOptions<PushOptions>(command), progress.report);
    if (!url) progress.report({ type: 'note', message: `this would upload ${files.join(', ')}` });
    console.log(url ?? card.trimEnd());
  });
