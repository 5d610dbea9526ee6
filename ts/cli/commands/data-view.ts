// What `shardline data` prints, as values and as text.
import { boundariesOf } from '../../data/examples.js';
import { type DataReport, type Example, type Examples, MASKED, type Remark } from '../../data/index.js';
import { placeText } from '../../data/problems.js';
import { DROPS, type Finding } from '../../data/report.js';
import { counted } from '../../reporters/figures.js';
import type { Tokenizer } from '../../text/tokenizer.js';
import { escaped, printable } from '../printable.js';

export interface Lengths {
  readonly min: number;
  readonly median: number;
  readonly p95: number;
  readonly max: number;
  /** Each bin includes both of its ends. */
  readonly histogram: readonly { readonly from: number; readonly to: number; readonly examples: number }[];
}

export interface Sample extends Pick<Example, 'boundaries' | 'numbers' | 'prompt'> {
  /** From 1. */
  readonly example: number;
  /** Its file and line. */
  readonly place: string | null;
  readonly remarks: readonly Remark[];
  readonly tokens: readonly number[];
  readonly labels: readonly number[];
  /** What each token adds to the text; empty while a character is unfinished. Null without a tokenizer. */
  readonly texts: readonly string[] | null;
}

const MOST_BINS = 10;
const BAR_WIDTH = 40;
const MOST_OF_A_ROW = 300;

export function lengthsOf(examples: Examples): Lengths {
  const sorted = new Uint32Array(examples.length).map((_, index) => examples.lengthOf(index)).sort();
  const quantile = (share: number) => sorted[Math.max(0, Math.ceil(share * sorted.length) - 1)] ?? 0;
  const [min, max] = [quantile(0), quantile(1)];
  const width = Math.ceil((max - min + 1) / MOST_BINS);
  const histogram = Array.from({ length: Math.ceil((max - min + 1) / width) }, (_, bin) => {
    const from = min + bin * width;
    return { from, to: Math.min(max, from + width - 1), examples: 0 };
  });
  for (const length of sorted) {
    const bin = histogram[Math.floor((length - min) / width)];
    if (bin) bin.examples++;
  }
  return { min, median: quantile(0.5), p95: quantile(0.95), max, histogram };
}

function textsOf(tokens: Int32Array, tokenizer: Tokenizer): string[] {
  const stream = tokenizer.decodeStream();
  return Array.from(tokens, (id, at) => stream.push(id) + (at === tokens.length - 1 ? stream.flush() : ''));
}

/** Where each sequence starts and ends. */
const spansOf = (boundaries: readonly number[]): [number, number][] =>
  boundaries.slice(1).map((end, at) => [boundaries[at] ?? 0, end]);

export function sampleOf(number: number, examples: Examples, tokenizer: Tokenizer | undefined): Sample {
  const example = examples.get(number - 1);
  const { tokens, labels, ...group } = example;
  const [place, remarks] = [examples.placeOf?.(number - 1) ?? null, examples.remarksOf?.(number - 1) ?? []];
  const texts =
    tokenizer && spansOf(boundariesOf(example)).flatMap((span) => textsOf(tokens.subarray(...span), tokenizer));
  return { example: number, place, remarks, tokens: [...tokens], labels: [...labels], texts: texts ?? null, ...group };
}

type Sequence = Pick<Sample, 'tokens' | 'labels' | 'texts'>;

export interface Style {
  readonly colour: boolean;
  /** A line for each token, rather than running text. */
  readonly perToken: boolean;
}

/** The margin says which lines are targets, so colour only repeats it, and no text can pass for a marker. */
function marked(isTarget: boolean, text: string, { colour }: Style): string {
  const line = `${isTarget ? 'target' : 'masked'} | ${text}`;
  return `  ${colour ? `\x1b[${isTarget ? 32 : 2}m${line}\x1b[0m` : line}`;
}

function tokenLines({ tokens, labels, texts }: Sequence, style: Style): string[] {
  return tokens.map((id, at) => {
    const [label, text] = [labels[at], texts ? ` "${escaped(texts[at] ?? '')}"` : ''];
    const own = label === MASKED || label === id ? '' : ` (label ${label})`;
    return marked(label !== MASKED, `${String(id).padStart(6)}${text}${own}`, style);
  });
}

function textLines({ tokens, labels, texts }: Sequence, style: Style): string[] {
  const runs: { isTarget: boolean; text: string }[] = [];
  for (const [at, id] of tokens.entries()) {
    const [isTarget, text] = [labels[at] !== MASKED, texts ? (texts[at] ?? '') : `${id} `];
    const run = runs.at(-1);
    if (run?.isTarget === isTarget) run.text += text;
    else runs.push({ isTarget, text });
  }
  return runs.flatMap(({ isTarget, text }) =>
    text.split(/(?<=\n)/).map((line) => marked(isTarget, escaped(line), style)),
  );
}

const sizeOf = ({ tokens, labels }: Sequence): string =>
  `${counted(tokens.length, 'token')}, ${counted(labels.filter((label) => label !== MASKED).length, 'target')}`;

const shortened = (row: string): string => (row.length > MOST_OF_A_ROW ? `${row.slice(0, MOST_OF_A_ROW)}…` : row);

/** `names` are those of a group's sequences, where its objective has some. */
export function describeSample(sample: Sample, style: Style, names: readonly string[] = []): string[] {
  const { tokens, labels, texts, boundaries, numbers = {}, prompt } = sample;
  const linesOf = (sequence: Sequence): string[] => (style.perToken ? tokenLines : textLines)(sequence, style);
  const ofGroup = (span: [number, number], at: number): string[] => {
    const sequence = {
      tokens: tokens.slice(...span),
      labels: labels.slice(...span),
      texts: texts?.slice(...span) ?? null,
    };
    return [`  ${names[at] ?? `Sequence ${at + 1}`}: ${sizeOf(sequence)}`, ...linesOf(sequence)];
  };
  return [
    `Example ${sample.example}: ${sizeOf(sample)}${sample.place ? ` (${escaped(sample.place)})` : ''}`,
    ...sample.remarks.map(({ text }) => `  This row ${printable(text)}`),
    ...Object.entries(numbers).map(([name, value]) => `  ${printable(name)}: ${value}`),
    ...(prompt ? [`  Row: ${escaped(shortened(prompt.row))}`, '  Prompt:'] : []),
    ...(boundaries ? spansOf(boundaries).flatMap(ofGroup) : linesOf(sample)),
  ];
}

export function describeLengths({ min, median, p95, max, histogram }: Lengths): string[] {
  const most = Math.max(...histogram.map(({ examples }) => examples));
  const padded = (value: number, largest: number) => String(value).padStart(String(largest).length);
  const bars = histogram.map(({ from, to, examples }) => {
    const bar = '#'.repeat(Math.ceil((BAR_WIDTH * examples) / most));
    return `  ${padded(from, max)} - ${padded(to, max)}  ${padded(examples, most)} ${bar}`.trimEnd();
  });
  return [`Tokens per example: least ${min}, median ${median}, 95th percentile ${p95}, most ${max}`, ...bars];
}

export function describeReport(report: DataReport): string[] {
  const { rows, examples, tokens, targets, cut, cutTokens, withoutTargets, skipped, dropped, notes, remarks } = report;
  const [unit, source] = examples === rows ? ['row', ''] : ['example', ` from ${counted(rows, 'row')}`];
  const listed = (count: number, ...findings: Finding[]) => {
    const found = notes.filter(({ finding }) => findings.includes(finding));
    const lines = found.map((note) => `  ${escaped(placeText(note))}: ${printable(note.detail)}`);
    return count > found.length ? [...lines, `  and ${counted(count - found.length, 'other')}`] : lines;
  };
  const share = ((100 * targets) / tokens).toFixed(1);
  return [
    `${counted(examples, 'example')}${source}, ${counted(tokens, 'token')}, ${counted(targets, 'target')} (${share}%)`,
    `Cut: ${counted(cut, unit)}, which dropped ${counted(cutTokens, 'token')}`,
    ...listed(cut, 'cut'),
    `Without a target: ${counted(withoutTargets, unit)}`,
    ...listed(withoutTargets, 'emptiedByCut', 'neverHadTargets'),
    ...(dropped > 0 ? [`Dropped: ${counted(dropped, 'row')}`, ...listed(dropped, ...DROPS)] : []),
    `Skipped as bad: ${counted(skipped, 'row')}`,
    ...listed(skipped, 'skipped'),
    ...(remarks.length > 0 ? ['Remarks:'] : []),
    ...remarks.map(
      ({ text, rows, first }) =>
        `  ${rows > 1 ? 'Each of ' : ''}${counted(rows, 'row')} ${printable(text)} (first: ${escaped(placeText(first))})`,
    ),
  ];
}
