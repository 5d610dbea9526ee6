// Prompts and what the model made of them. All of it is text, whatever it looks like.
import type { ChatMessage } from '../../text/chat/index.js';
import { formatCount, formatNumber } from '../figures.js';
import type { Answer, LoggedSample } from '../samples.js';
import { type Html, html } from './html.js';

export interface Texts {
  readonly answers: readonly (readonly Answer[])[];
  readonly samples: readonly (readonly LoggedSample[])[];
}

const MOST_CHARACTERS = 3000;

/** A prompt's end says what is asked, and an answer's end what came of it. */
function shortened(text: string): string {
  if (text.length <= MOST_CHARACTERS) return text;
  const gap = `\n[${formatCount(text.length - MOST_CHARACTERS)} characters left out]\n`;
  return text.slice(0, MOST_CHARACTERS / 2) + gap + text.slice(-MOST_CHARACTERS / 2);
}

function turnText({ role, content, reasoning_content: reasoning, tool_calls: calls }: ChatMessage): string {
  const called = Array.isArray(calls) ? calls.map((call) => JSON.stringify(call?.function ?? call)) : [];
  return `${role}: ${[reasoning, content, ...called].filter(Boolean).join('\n')}`;
}

const textOf = (given: string | readonly ChatMessage[] = ''): string =>
  Array.isArray(given) ? given.map(turnText).join('\n') : String(given);

const cell = (name: string, text: string, detail?: string | false): Html =>
  html`<div><h3>${name}<small>${detail}</small></h3><pre dir="auto">
${shortened(text)}</pre></div>`;

const CUT = 'cut at the limit';

function answerRow(answers: readonly Answer[]): Html {
  const [{ prompt, place, expected }] = answers as [Answer];
  const given = answers.map(({ step, completion, isCut }) =>
    cell(`After step ${formatCount(step)}`, completion, isCut && CUT),
  );
  return html`<article>${cell('Prompt', prompt, place)}${cell('Expected', expected)}${given}</article>`;
}

function sampleCell({ completion, messages, reward, rewards = {}, isCut }: LoggedSample): Html {
  const parts = Object.entries(rewards).map(([name, value]) => `${name} ${formatNumber(value)}`);
  const details = [...(parts.length > 1 ? parts : []), ...(isCut ? [CUT] : [])];
  const name = reward === undefined ? 'Sample' : `Reward ${formatNumber(reward)}`;
  return cell(name, textOf(messages ?? completion), details.join(', '));
}

function sampleRow(samples: readonly LoggedSample[]): Html {
  const [{ prompt, place }] = samples as [LoggedSample];
  return html`<article>${cell('Prompt', textOf(prompt), place)}${samples.map(sampleCell)}</article>`;
}

export function drawTexts({ answers, samples }: Texts): Html[] {
  const sections: [string, Html[]][] = [
    ['Answers to held-out prompts', answers.map(answerRow)],
    [`Samples of step ${formatCount(samples[0]?.[0]?.step)}`, samples.map(sampleRow)],
  ];
  return sections.flatMap(([title, rows]) =>
    rows.length > 0 ? html`<section class="texts"><h2>${title}</h2>${rows}</section>` : [],
  );
}
