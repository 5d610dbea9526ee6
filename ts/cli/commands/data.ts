import { join } from 'node:path';
import { Command } from 'commander';
import type { Examples } from '../../data/examples.js';
import { fingerprintOf } from '../../data/index.js';
import { spelledReport } from '../../data/report.js';
import { PROMPT_FORMS, takesPairs } from '../../data/rows/groups.js';
import { withBase } from '../../jobs/setup/adapter-as-model.js';
import { applyTokenSettings } from '../../jobs/setup/adapters.js';
import { loadData, reportAdvice } from '../../jobs/setup/data/examples.js';
import { importModules } from '../../jobs/setup/imports.js';
import { loadDecoder } from '../../models/load.js';
import { asFlags } from '../../native/index.js';
import { trainsOnSamples } from '../../objectives/settings.js';
import { DATA_SCHEMA } from '../../options/commands.js';
import { badOption, parseOptions } from '../../options/parse-options.js';
import { fetching } from '../../reporters/events.js';
import { counted } from '../../reporters/figures.js';
import { withTemplate } from '../../run/chat-settings.js';
import { isFile } from '../../support/files.js';
import { addFlags, givenOptions } from '../flags.js';
import { Progress } from '../progress.js';
import { describeLengths, describeReport, describeSample, lengthsOf, sampleOf } from './data-view.js';

const EXAMPLES = `
Examples:
  shardline data --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl
  shardline data --model base --data 'parts/*.parquet' --examples 7,120 --tokens
  shardline data --model base --data qa.csv --columns prompt=question,completion=answer --as-chat
  shardline data --model base --data pairs.jsonl --objective dpo
  shardline data --model base --data chats.jsonl --max-length 512 --show 0 --json`;

function usesColour(): boolean {
  const { stdout, env } = process;
  return !env.NO_COLOR && stdout.isTTY === true && stdout.hasColors();
}

/** Each source of a mixture has its own columns to check. */
function firstOfEachSource({ isMixture, sources, length }: Examples, count: number): number[] {
  const ranges = (isMixture && sources) || [{ start: 0, length }];
  return ranges.flatMap((range) =>
    Array.from({ length: Math.min(count, range.length) }, (_, at) => range.start + at + 1),
  );
}

export const dataCommand: Command = addFlags(new Command('data'), DATA_SCHEMA)
  .description('show how data becomes tokens and targets')
  .addHelpText('after', EXAMPLES)
  .action(async (_, command: Command) => {
    const settings = withBase(parseOptions(DATA_SCHEMA, await givenOptions(command)));
    await importModules(settings);
    using progress = new Progress();
    using decoder = await loadDecoder(settings.model, {
      revision: settings.revision,
      fromScratch: true,
      ...fetching(progress.report),
    });
    applyTokenSettings(decoder, settings);
    // The rows of distillation and of GRPO are known without a teacher or a reward.
    const objective = settings.objective === 'distill' ? 'sft' : settings.objective;
    const loaded = await loadData(
      await withTemplate({ ...settings, objective }, decoder.folder, { report: progress.report }),
      decoder,
      progress.report,
      'data',
      trainsOnSamples(settings) ? { rowForms: PROMPT_FORMS } : {},
    );
    using examples = loaded.examples;
    reportAdvice(loaded.report, progress.report);

    const numbers = settings.examples ?? firstOfEachSource(examples, settings.show);
    const beyond = numbers.find((number) => number > examples.length);
    if (beyond)
      throw badOption(`--examples asks for number ${beyond}, but the data has ${counted(examples.length, 'example')}`);
    const tokenizer =
      numbers.length > 0 && isFile(join(decoder.tokenizerSource.folder, 'tokenizer.json'))
        ? decoder.tokenizer()
        : undefined;
    const samples = numbers.map((number) => sampleOf(number, examples, tokenizer));
    const lengths = lengthsOf(examples);
    const found = spelledReport(loaded.report, asFlags);
    if (settings.json) {
      const { examplesInFiles, ...report } = found;
      return console.log(JSON.stringify({ ...report, ...fingerprintOf(examples), lengths, samples }));
    }
    const style = { colour: usesColour(), perToken: settings.tokens };
    const names = takesPairs(loaded.rowForms) ? ['Chosen', 'Rejected'] : [];
    const parts = [
      ...samples.map((sample) => describeSample(sample, style, names)),
      describeLengths(lengths),
      describeReport(found),
    ];
    console.log(parts.map((lines) => lines.join('\n')).join('\n\n'));
  });
