// The model's own texts in a run's folder. The report reads them from their files, so a resume needs nothing more.
import { join } from 'node:path';
import type { ChatMessage } from '../text/chat/index.js';
import { readLog } from './metrics-file.js';

export const ANSWERS_FILE = 'eval-answers.jsonl';
export const SAMPLES_FILE = 'samples.jsonl';

const TAIL_BYTES = 1 << 19;
const MOST_PROMPTS = { answered: 16, sampled: 4 };

/** One line of eval-answers.jsonl. */
export interface Answer {
  readonly step: number;
  readonly id: number;
  readonly place?: string;
  readonly prompt: string;
  /** The data's own answer. */
  readonly expected: string;
  readonly completion: string;
  readonly isCut: boolean;
}

/** One line of samples.jsonl. An objective of a user's own may log other fields, or none of these. */
export interface LoggedSample {
  readonly step: number;
  readonly id?: unknown;
  readonly place?: string;
  readonly prompt?: string | readonly ChatMessage[];
  readonly completion?: string;
  readonly messages?: readonly ChatMessage[];
  readonly reward?: number;
  readonly rewards?: Readonly<Record<string, number>>;
  readonly isCut?: boolean;
}

/** The lines up to `step` near the file's end, and of those the last step's by their prompt. */
function recent<Line extends LoggedSample>(path: string, step: number): { all: Line[]; latest: Line[][] } {
  const all = readLog<Line>(path, TAIL_BYTES).filter(
    (line) => line?.step <= step && typeof line.completion === 'string',
  );
  const byPrompt = new Map<unknown, Line[]>();
  for (const line of all.filter((one) => one.step === all.at(-1)?.step))
    byPrompt.set(line.id, [...(byPrompt.get(line.id) ?? []), line]);
  return { all, latest: [...byPrompt.values()] };
}

/** For each prompt, an early answer if there is one, and then the latest. */
export function latestAnswers(out: string, step: number): Answer[][] {
  const { all, latest } = recent<Answer>(join(out, ANSWERS_FILE), step);
  return latest
    .flat()
    .slice(0, MOST_PROMPTS.answered)
    .map((last) => [
      ...new Set([all.find(({ id, prompt }) => id === last.id && prompt === last.prompt) ?? last, last]),
    ]);
}

/** For the last few prompts, the sample with the highest reward, and that with the lowest if it is lower. */
export function latestSamples(out: string, step: number): LoggedSample[][] {
  const { latest } = recent<LoggedSample>(join(out, SAMPLES_FILE), step);
  return latest.slice(-MOST_PROMPTS.sampled).map((group) => {
    const ranked = group.toSorted((a, b) => (b.reward ?? 0) - (a.reward ?? 0));
    return ranked.filter(({ reward }, at) => at === 0 || (at === ranked.length - 1 && reward !== ranked[0]?.reward));
  });
}
