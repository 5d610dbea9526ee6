import { Command } from 'commander';
import { listen, STOP_SIGNALS } from '../../distributed/job/process-signals.js';
import { serve } from '../../jobs/shipping/serve.js';
import { SERVE_SCHEMA } from '../../options/commands.js';
import type { ServeOptions } from '../../options/published.js';
import { KEY_VARIABLE } from '../../server/listener.js';
import { addFlags, givenModelOptions } from '../flags.js';
import { Progress } from '../progress.js';

const EXAMPLES = `
It prints its base URL once it answers. If ${KEY_VARIABLE} is set, clients must send that key.
It is for trying a model and for small loads; for more, serve the export with vLLM.

Examples:
  shardline serve --model run/model --name tuned
  shardline serve --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter terse=run-a/adapter polite=run-b/adapter`;

export const serveCommand: Command = addFlags(new Command('serve'), SERVE_SCHEMA)
  .description("answer OpenAI's clients with a model and its adapters")
  .addHelpText('after', EXAMPLES)
  .action(async (_, command: Command) => {
    using progress = new Progress();
    const options = await givenModelOptions<ServeOptions>(command, progress.report);
    await using server = await serve(options, { onEvent: progress.report });
    const stopped = new Promise<void>((resolve) => {
      const listening = listen(STOP_SIGNALS, () => {
        // A second signal has its usual effect.
        listening[Symbol.dispose]();
        resolve();
      });
    });
    progress.report({ type: 'note', message: `serving ${server.models.join(', ')}` });
    console.log(server.url);
    await stopped;
  });
