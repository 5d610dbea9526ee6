import { renameSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { messageOf } from '../native/index.js';
import type { EvalMetrics, Reporter, StepMetrics } from './events.js';
import type { History } from './history.js';
import { type RunDescription, type RunState, renderPage } from './page/page.js';
import type { Texts } from './page/texts.js';
import { latestAnswers, latestSamples } from './samples.js';
import { EventFile } from './tensorboard.js';

export const REPORT_FILE = 'report.html';
export const TENSORBOARD_FOLDER = 'tensorboard';

/** After the page is written, it rests for this long, or for so many times as long as that took. */
const REST_MILLISECONDS = 3000;
const REST_FACTOR = 100;
const LONGEST_REST_MILLISECONDS = 15_000;

/** Keeps the report and the event file of a run current. Neither is worth the run, so no method throws. */
export class Monitor {
  readonly #events: EventFile;
  #state: RunState = 'running';
  #restsUntil = 0;
  #timer: NodeJS.Timeout | undefined;
  #hasWarned = false;

  /** `history` holds the run up to `step`. */
  constructor(
    readonly run: RunDescription,
    readonly history: History,
    readonly step: number,
    readonly report: Reporter,
  ) {
    // A run that starts afresh evaluates step 0 again.
    const firstStep = step === 0 && !history.latestEvaluation ? 0 : step + 1;
    this.#events = new EventFile(join(run.options.out, TENSORBOARD_FOLDER), firstStep);
    this.#attempt(TENSORBOARD_FOLDER, () => this.#events.write());
    this.#writePage();
  }

  addStep(metrics: StepMetrics): void {
    // The first figures should not have to wait.
    if (metrics.step === this.step + 1) this.#restsUntil = 0;
    this.#add((watcher) => watcher.addStep(metrics));
  }

  addEvaluation(metrics: EvalMetrics): void {
    this.#add((watcher) => watcher.addEvaluation(metrics));
  }

  end(state: Exclude<RunState, 'running'>): void {
    this.#state = state;
    this.#attempt(TENSORBOARD_FOLDER, () => this.#events.write());
    this.#writePage();
  }

  #add(addTo: (watcher: History | EventFile) => void): void {
    this.#attempt(TENSORBOARD_FOLDER, () => addTo(this.#events));
    addTo(this.history);
    const rest = this.#restsUntil - performance.now();
    if (rest <= 0) this.#writePage();
    else this.#timer ??= setTimeout(() => this.#writePage(), rest).unref();
  }

  #writePage(): void {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    const began = performance.now();
    this.#attempt(REPORT_FILE, (path) => {
      const draft = join(this.run.options.out, `.${REPORT_FILE}.partial`);
      try {
        writeFileSync(draft, renderPage(this.run, this.history, this.#state, this.#texts()));
        renameSync(draft, path);
      } finally {
        rmSync(draft, { force: true });
      }
    });
    const rest = Math.max(REST_MILLISECONDS, REST_FACTOR * (performance.now() - began));
    this.#restsUntil = performance.now() + Math.min(rest, LONGEST_REST_MILLISECONDS);
  }

  /** The files may still have lines of steps that a resume takes again. */
  #texts(): Texts {
    const [{ options, objective }, { latest, latestEvaluation }] = [this.run, this.history];
    return {
      answers: latestEvaluation ? latestAnswers(options.out, latestEvaluation.step) : [],
      samples: objective.sample && latest ? latestSamples(options.out, latest.step) : [],
    };
  }

  #attempt(name: string, write: (path: string) => void): void {
    const path = join(this.run.options.out, name);
    try {
      write(path);
    } catch (error) {
      const message = `cannot write ${path}: ${messageOf(error)}. The run goes on, and tries again`;
      if (!this.#hasWarned) this.report({ type: 'warning', message });
      this.#hasWarned = true;
    }
  }
}
