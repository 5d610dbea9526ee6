// A run's best/ folder. eval.jsonl says which step is the best, and a resume forgets its lines after the checkpoint.
// So a best model that is beaten moves to checkpoints/best-STEP for as long as a checkpoint could bring it back:
// the model of a step that is still needed is there if that folder exists, and otherwise in best/.
import { existsSync, lstatSync, mkdirSync, readdirSync, renameSync, rmdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import type { EvalMetrics } from '../reporters/events.js';
import { removeOwnFiles, unusedPath, withIoErrors } from '../support/files.js';
import { type CheckpointFolder, padded } from './checkpoints/checkpoint-folder.js';
import { readIfValid } from './read-if-valid.js';

export const BEST_FOLDER = 'best';
/** Says which evaluation a best model had. The loss tells apart two attempts at one step. */
const STAMP_FILE = 'evaluation.json';

const STAMP = z.object({ step: z.int(), loss: z.number(), data: z.string().optional() });
const FORMER = /^best-(\d+)$/;

export const isFormerBest = (name: string): boolean => FORMER.test(name);

/** The one of `evaluations` whose model is in the run's best/. */
export function stampedAmong(run: string, evaluations: readonly EvalMetrics[]): EvalMetrics | undefined {
  const stamp = readIfValid(join(run, BEST_FOLDER, STAMP_FILE), STAMP);
  return (
    stamp &&
    evaluations.find(({ step, loss, data }) => step === stamp.step && loss === stamp.loss && data === stamp.data)
  );
}

/** For one rank. `steps` are those whose evaluations were the best so far, in order. */
export class BestFolder {
  readonly path: string;
  /** Where to save a new best model, for `promote`. */
  readonly candidate: string;
  readonly #discarded: string;
  readonly #isOwn: (name: string) => boolean;

  constructor(
    run: string,
    readonly checkpoints: CheckpointFolder,
    isResultFile: (name: string) => boolean,
  ) {
    this.#isOwn = (name) => name === STAMP_FILE || isResultFile(name);
    this.path = join(run, BEST_FOLDER);
    this.candidate = join(run, `.${BEST_FOLDER}.next`);
    this.#discarded = join(run, `.${BEST_FOLDER}.discarded`);
  }

  /** Puts the candidate, which had this evaluation, in place of the best model of `steps`. */
  promote({ step, loss, data }: EvalMetrics, steps: readonly number[]): void {
    const stamp = join(this.candidate, STAMP_FILE);
    withIoErrors(`write ${stamp}`, () =>
      writeFileSync(stamp, `${JSON.stringify({ step, loss, data })}\n`, { flush: true }),
    );
    const beaten = steps.at(-1);
    const isNeeded = beaten !== undefined && this.#needed(steps).includes(beaten);
    this.#replaceWith(this.candidate, isNeeded ? this.#former(beaten) : this.#discarded);
  }

  /** Undoes what a run did after the last of `steps`. */
  rewind(steps: readonly number[]): void {
    const last = steps.at(-1);
    if (last !== undefined && this.#holdsModel(this.#former(last)))
      this.#replaceWith(this.#former(last), this.#discarded);
    this.prune(steps);
  }

  prune(steps: readonly number[]): void {
    const needed = this.#needed(steps);
    const formers = this.checkpoints.entries().flatMap((name) => FORMER.exec(name)?.slice(1).map(Number) ?? []);
    const spare = formers.filter((step) => !needed.includes(step)).map((step) => this.#former(step));
    for (const path of spare) withIoErrors(`remove ${path}`, () => removeOwnFiles(path, this.#isOwn));
    for (const path of [this.candidate, this.#discarded]) withIoErrors(`remove ${path}`, () => this.#clear(path));
  }

  /** The best step as of each checkpoint. */
  #needed(steps: readonly number[]): number[] {
    return this.checkpoints.steps().flatMap((saved) => steps.findLast((step) => step <= saved) ?? []);
  }

  /** Pruning leaves a user's files in a former best model's folder. */
  #holdsModel(folder: string): boolean {
    return existsSync(folder) && readdirSync(folder).some(this.#isOwn);
  }

  #former(step: number): string {
    return join(this.checkpoints.path, `best-${padded(step)}`);
  }

  #replaceWith(source: string, aside: string): void {
    withIoErrors(`write ${this.path}`, () => {
      const replaces = existsSync(this.path);
      if (replaces) {
        this.#clear(aside);
        renameSync(this.path, aside);
      }
      renameSync(source, this.path);
      if (replaces && lstatSync(aside).isDirectory())
        this.#takeOver(
          aside,
          readdirSync(aside).filter((name) => !this.#isOwn(name)),
        );
    });
  }

  /** Removes a folder, from which a user's files go to best/. */
  #clear(folder: string): void {
    const others = removeOwnFiles(folder, this.#isOwn);
    if (others.length === 0) return;
    mkdirSync(this.path, { recursive: true });
    this.#takeOver(folder, others);
    rmdirSync(folder);
  }

  #takeOver(folder: string, names: readonly string[]): void {
    for (const name of names) renameSync(join(folder, name), unusedPath(join(this.path, name)));
  }
}
