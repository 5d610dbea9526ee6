import { asFlags } from '../native/index.js';
import type { EvalMetrics, Reporter, RunEvent, SourceMetrics, StepMetrics } from '../reporters/events.js';
import { balanceOf } from '../reporters/expert-balance.js';
import { counted, describeFigures, formatBytes, formatDuration } from '../reporters/figures.js';
import { Pace } from '../reporters/pace.js';
import { LiveLines, type Output, wrapped } from './live-lines.js';
import { printable } from './printable.js';

const BAR_WIDTH = { least: 10, most: 30 };
const MOST_FIGURE_LINES = 5;
/** Of the latest evaluation, whose whole line is above the display. */
const STANDING_FIGURES = 3;
const REDRAW_MILLISECONDS = 100;
const LOG_MILLISECONDS = { step: 1000, task: 5000 };
const COLOURS = { green: 32, yellow: 33, grey: 90 };

/** Something under way: a name, a bar and details. */
interface Task {
  readonly name: string;
  readonly share: number;
  readonly details: readonly string[];
}

const megabytes = ({ bytes, totalBytes }: { bytes: number; totalBytes: number }): string =>
  `${(bytes / 1e6).toFixed(1)}/${(totalBytes / 1e6).toFixed(1)} MB`;

function figuresOf(metrics: StepMetrics): string[] {
  const { lr, tokensPerSecond, peakMemory, expertLoad } = metrics;
  return [
    ...describeFigures(metrics),
    `lr ${lr.toExponential(1)}`,
    `${Math.round(tokensPerSecond)} tokens/s`,
    ...(peakMemory === undefined ? [] : [`memory ${formatBytes(peakMemory)}`]),
    ...(expertLoad ? [`expert imbalance ${balanceOf(expertLoad).worstImbalance.toFixed(2)}`] : []),
  ];
}

const heldOut = (metrics: EvalMetrics): string[] =>
  describeFigures(metrics).map((part, at) => (at === 0 ? `held-out ${part}` : part));

export const sourceLine = (source: Pick<SourceMetrics, 'name' | 'tokens'>): string =>
  `  ${printable(source.name)}: ${[...describeFigures(source), counted(source.tokens, 'target')].join('  ')}`;

/** A display that is redrawn on a terminal, and plain lines in a log. */
export class Progress implements Disposable {
  readonly #live: LiveLines | undefined;
  readonly #pace = new Pace();
  #training: { metrics: StepMetrics; steps: number } | undefined;
  #evaluation: EvalMetrics | undefined;
  #task: Task | undefined;
  #shownAt = Number.NEGATIVE_INFINITY;
  #isStepShown = true;

  constructor(readonly output: Output = process.stderr) {
    if (output.isTTY && process.env.TERM !== 'dumb') this.#live = new LiveLines(output);
  }

  readonly report: Reporter = (event: RunEvent): void => {
    if (event.type === 'step') this.#step(event.metrics, event.steps);
    else if (event.type === 'evaluation') this.#evaluated(event.metrics);
    else if (event.type === 'checkpoint') this.#print(printable(`saved ${event.path}`));
    else if (event.type === 'evaluating' || event.type === 'generating')
      this.#partOf(event.type, event.done, event.examples, `${event.done}/${event.examples} examples`);
    else if (event.type === 'tokenizing') this.#partOf('tokenizing', event.bytes, event.totalBytes, megabytes(event));
    else if (event.type === 'upload') this.#partOf('uploading', event.bytes, event.totalBytes, megabytes(event));
    else if (event.type === 'download')
      // The width of other characters is the terminal's secret.
      this.#partOf('downloading', event.bytes, event.totalBytes, megabytes(event), event.file.replace(/[^ -~]/gu, '?'));
    else if (event.type === 'warning')
      this.#print(`${this.#paint('yellow', 'warning:')} ${printable(asFlags(event.message))}`);
    else if (event.type === 'note') this.#print(printable(asFlags(event.message)));
  };

  /** Leaves the latest step standing. */
  [Symbol.dispose](): void {
    if (this.#training) this.#settle();
  }

  #step(metrics: StepMetrics, steps: number): void {
    this.#pace.addStep(metrics);
    [this.#training, this.#task, this.#isStepShown] = [{ metrics, steps }, undefined, false];
    if (metrics.step === steps) this.#settle();
    else if (this.#isDue(LOG_MILLISECONDS.step)) this.#live ? this.#draw() : this.#logStep();
  }

  #evaluated(metrics: EvalMetrics): void {
    this.#pace.addEvaluation(metrics);
    [this.#evaluation, this.#task] = [metrics, undefined];
    const line = `after step ${metrics.step}: ${heldOut(metrics).join('  ')}`;
    this.#print(metrics.best ? `${line}  ${this.#paint('green', 'best')}` : line);
    for (const source of metrics.sources ?? []) this.#print(sourceLine(source));
  }

  #partOf(name: string, done: number, total: number, ...details: string[]): void {
    const task = { name, share: total === 0 ? 1 : done / total, details };
    const logLine = [name, `${Math.floor(100 * task.share)}%`, ...details].join('  ');
    this.#task = done === total ? undefined : task;
    // The result of these follows at once, and says as much.
    if (done === total && name !== 'evaluating' && name !== 'generating') this.#print(logLine);
    else if (done === total) this.#draw();
    else if (this.#isDue(LOG_MILLISECONDS.task)) this.#live ? this.#draw() : this.#print(logLine);
  }

  #isDue(logInterval: number): boolean {
    if (performance.now() - this.#shownAt < (this.#live ? REDRAW_MILLISECONDS : logInterval)) return false;
    this.#shownAt = performance.now();
    return true;
  }

  /** Prints the latest step for good. */
  #settle(): void {
    if (this.#live) {
      const lines = this.#trainingLines((this.output.columns || 80) - 1, false);
      this.#live.draw(() => [], lines.map((line) => `${line}\n`).join(''));
    } else if (!this.#isStepShown) this.#logStep();
    this.#training = undefined;
  }

  #logStep(): void {
    if (!this.#training) return;
    const { metrics, steps } = this.#training;
    this.#print([`step ${metrics.step}/${steps}`, ...figuresOf(metrics), ...this.#timeLeft()].join('  '));
    this.#isStepShown = true;
  }

  #timeLeft(): string[] {
    const left = this.#training ? this.#training.steps - this.#training.metrics.step : 0;
    return left > 0 ? [`${formatDuration(this.#pace.secondsFor(left))} left`] : [];
  }

  #print(line: string): void {
    if (this.#live) this.#draw(`${line}\n`);
    else this.output.write(`${line}\n`);
  }

  #draw(above?: string): void {
    const task = this.#task;
    this.#live?.draw(
      (width) => [...this.#trainingLines(width, true), ...(task ? [this.#bar(task, width)] : [])],
      above,
    );
  }

  #trainingLines(width: number, goesOn: boolean): string[] {
    if (!this.#training) return [];
    const { metrics, steps } = this.#training;
    const name = `step ${String(metrics.step).padStart(String(steps).length)}/${steps}`;
    const details = goesOn ? this.#timeLeft() : [];
    const groups = [figuresOf(metrics), this.#evaluation ? heldOut(this.#evaluation).slice(0, STANDING_FIGURES) : []];
    const figures = groups.flatMap((parts) => wrapped(parts, width)).slice(0, MOST_FIGURE_LINES);
    return [this.#bar({ name, share: metrics.step / steps, details }, width), ...figures];
  }

  /** Where there is no room for the bar, it is left out. */
  #bar({ name, share, details }: Task, width: number): string {
    const [text = ''] = wrapped([name, `${String(Math.floor(100 * share)).padStart(3)}%`, ...details], width);
    const length = Math.min(BAR_WIDTH.most, width - text.length - 2);
    if (length < BAR_WIDTH.least) return text;
    const filled = Math.floor(length * Math.min(1, share));
    const bar = this.#paint('green', '━'.repeat(filled)) + this.#paint('grey', '─'.repeat(length - filled));
    return `${name}  ${bar}${text.slice(name.length)}`;
  }

  #paint(colour: keyof typeof COLOURS, text: string): string {
    return this.#live && this.output.hasColors?.() ? `\x1b[${COLOURS[colour]}m${text}\x1b[39m` : text;
  }
}
