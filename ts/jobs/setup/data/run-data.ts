// The examples that a run trains on, and those that it is evaluated on.

import { createHash } from 'node:crypto';
import { Batches, type Examples, fingerprintOf, MASKED } from '../../../data/index.js';
import type { RunExamples } from '../../../data/mixture.js';
import { splitExamples } from '../../../data/split.js';
import { withoutTimeout } from '../../../distributed/job/world.js';
import type { PretrainedDecoder } from '../../../models/pretrained.js';
import { option } from '../../../native/index.js';
import { batchSizeOf, type EvalSettings, type TrainSettings } from '../../../options/options.js';
import { badOption } from '../../../options/parse-options.js';
import type { Reporter } from '../../../reporters/events.js';
import { counted } from '../../../reporters/figures.js';
import type { Identity } from '../../../run/checkpoints/checkpoint-state.js';
import type { RankTask } from '../../../run/rank-task.js';
import { inputsIdentity } from '../../../run/resume/identity.js';
import type { HeldOut } from '../../../trainer/validation.js';
import { checkSameInputs } from '../agreement.js';
import type { Purpose } from './data-sources.js';
import { type RowReading, readExamples, reportShares } from './examples.js';

interface Parts extends Disposable {
  readonly training: Examples;
  readonly heldOut?: HeldOut;
}

export interface RunData extends Parts {
  /** What `--data` gives, before any of it is held out. */
  readonly all: RunExamples;
  readonly batches: Batches;
}

const digest = (text: string): string => createHash('sha256').update(text).digest('hex').slice(0, 8);

/** A prompt gets its targets when it is answered. */
function hasTargets(examples: Examples): boolean {
  for (let index = 0; index < examples.length; index++) {
    const { labels, prompt } = examples.get(index);
    if (prompt || labels.some((label) => label !== MASKED)) return true;
  }
  return false;
}

function split(all: Examples, share: number, { settings: { seed }, report }: RankTask<TrainSettings>): Parts {
  if (all.length < 2)
    throw badOption(`${option('evalSplit')} needs at least 2 examples, and the data has 1; give ${option('evalData')}`);
  const { training, heldOut } = splitExamples(all, share, seed);
  for (const [side, examples] of Object.entries({ 'held-out': heldOut, training })) {
    if (hasTargets(examples)) continue;
    throw badOption(
      `${option('evalSplit')} ${share} leaves the ${side} examples without a target; change it, or ${option('seed')}`,
    );
  }
  const sizes = `${counted(heldOut.length, 'example')}, which leaves ${training.length.toLocaleString('en-US')} to train on`;
  report({ type: 'note', message: `held-out data: ${sizes}` });
  const fingerprint = ({ data }: Identity): string => digest(`${data.hash} ${heldOut.length} ${seed}`);
  return { training, heldOut: { examples: heldOut, fingerprint }, [Symbol.dispose]: () => {} };
}

const labelled =
  (report: Reporter): Reporter =>
  (event) =>
    report(
      'message' in event ? { ...event, message: `held-out data: ${event.message.replace(/^data: /, '')}` } : event,
    );

/** Runs `use`, and disposes of what it was to take over if it fails. */
async function handingOver<T>(held: Disposable, use: () => T | Promise<T>): Promise<T> {
  try {
    return await use();
  } catch (error) {
    held[Symbol.dispose]();
    throw error;
  }
}

/** Collective. */
export async function readOnAllRanks(
  decoder: PretrainedDecoder,
  { settings, group, report }: RankTask<EvalSettings>,
  purpose?: Purpose,
  reading?: RowReading,
): Promise<RunExamples> {
  const examples = await withoutTimeout(() => readExamples(settings, decoder, report, purpose, reading));
  await handingOver(examples, () => checkSameInputs(group, () => inputsIdentity(settings, decoder, examples)));
  return examples;
}

async function holdOut(all: Examples, decoder: PretrainedDecoder, task: RankTask<TrainSettings>): Promise<Parts> {
  const { evalSplit, evalData } = task.settings;
  if (evalSplit !== undefined) return split(all, evalSplit, task);
  if (evalData === undefined) return { training: all, [Symbol.dispose]: () => {} };
  const examples = await readOnAllRanks(decoder, { ...task, report: labelled(task.report) }, 'evalData');
  const fingerprint = (): string => digest(fingerprintOf(examples).hash);
  return { training: all, heldOut: { examples, fingerprint }, [Symbol.dispose]: () => examples[Symbol.dispose]() };
}

/** Collective. */
export async function openData(decoder: PretrainedDecoder, task: RankTask<TrainSettings>): Promise<RunData> {
  const { settings, report } = task;
  const all = await readOnAllRanks(decoder, task);
  const parts = await handingOver(all, () => holdOut(all, decoder, task));
  reportShares(parts.training, report);
  const { batchTokens, shuffle, seed } = settings;
  const batches = new Batches(parts.training, { batchSize: batchSizeOf(settings), batchTokens, shuffle, seed });
  const dispose = (): void => {
    for (const held of [parts, all]) held[Symbol.dispose]();
  };
  return { ...parts, all, batches, [Symbol.dispose]: dispose };
}
