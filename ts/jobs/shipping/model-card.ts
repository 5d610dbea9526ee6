// A repository's README.md: the metadata that the Hub reads, and a page for people.
import { stringify } from 'yaml';
import { flagOf } from '../../options/parse-options.js';
import { counted, formatFigure } from '../../reporters/figures.js';
import type { ResultKind } from './pushed-files.js';
import type { DataFact, HubBase, TrainingFacts } from './training-facts.js';

export const CARD_FILE = 'README.md';
export const CARD_MARK = '<!-- Each `shardline push` writes this card anew. Remove this line to keep your changes. -->';

const OBJECTIVES: Readonly<Record<string, string>> = {
  sft: 'supervised tuning',
  dpo: 'direct preference optimization',
  reward: 'reward modelling',
  distill: 'distillation',
  grpo: 'GRPO',
};
const KINDS = { model: 'A model', adapter: 'A LoRA adapter', gguf: 'GGUF files of a model' };
const LIBRARIES = { model: 'transformers', adapter: 'peft', gguf: 'gguf' };

/** Within a code span nothing is Markdown, HTML or a link. Only these could end one, or its table's cell. */
const code = (text: unknown): string => `\`${String(text).replace(/[`|\p{C}\p{Zl}\p{Zp}]/gu, '?')}\``;

const table = (heads: readonly string[], rows: readonly (readonly string[])[]): string =>
  [heads, heads.map(() => '---'), ...rows].map((cells) => `| ${cells.join(' | ')} |`).join('\n');

function sourceLine({ id, parts, weight }: DataFact): string {
  const details = [...parts.map(code), ...(weight === undefined ? [] : [`weight ${weight}`])].join(', ');
  return `- ${id ? `The data set ${code(id)}` : 'Local data, which is not published here'}${details && `: ${details}`}`;
}

function sections({ data, heldOut, examples, tokens, settings, evaluation }: TrainingFacts): string[] {
  const held = heldOut.length > 0 ? [heldOut.map(sourceLine).join('\n')] : [];
  return [
    '## Data',
    `${counted(examples, 'example')} with ${counted(tokens, 'token')}, from:`,
    data.map(sourceLine).join('\n'),
    '## Settings',
    table(
      ['Setting', 'Value'],
      settings.map(([name, value]) => [code(flagOf(name).slice(2)), code(value)]),
    ),
    '## Evaluation',
    ...(evaluation
      ? [
          `After step ${evaluation.step}, on ${counted(evaluation.examples, 'held-out example')}${held.length > 0 ? ' from:' : '.'}`,
          ...held,
          table(
            ['Figure', 'Value'],
            evaluation.figures.map(([name, value]) => [code(name), formatFigure(name, value)]),
          ),
        ]
      : ['These weights were not evaluated on held-out data.']),
  ];
}

export function modelCard(repo: string, kind: ResultKind, base: HubBase | undefined, facts?: TrainingFacts): string {
  const datasets = [...new Set(facts?.data.flatMap(({ id }) => id ?? []))];
  const metadata = {
    library_name: LIBRARIES[kind],
    base_model: facts?.fromScratch ? undefined : base?.id,
    pipeline_tag: facts && (facts.objective === 'reward' ? 'text-classification' : 'text-generation'),
    datasets: datasets.length > 0 ? datasets : undefined,
    tags: ['shardline', ...(facts && facts.objective in OBJECTIVES ? [facts.objective] : [])],
  };
  const named = base
    ? code(base.id) + (base.revision ? ` at ${code(base.revision)}` : '')
    : 'a model that is not named here';
  const start = facts?.fromScratch ? `from random weights, in the architecture of ${named}` : `from ${named}`;
  const about = facts
    ? `${KINDS[kind]}, trained with Shardline ${start}, by ${OBJECTIVES[facts.objective] ?? 'a custom objective'}.`
    : `${KINDS[kind]}${base ? `, based on ${named}` : ''}. How it was trained is not recorded.`;
  const parts = [
    `---\n${stringify(metadata)}---`,
    CARD_MARK,
    `# ${code(repo)}`,
    about,
    ...(facts ? sections(facts) : []),
  ];
  return `${parts.join('\n\n')}\n`;
}
