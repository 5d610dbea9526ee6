import { setImmediate } from 'node:timers/promises';
import { exchangeJson } from '../distributed/exchange-json.js';
import { capture, captureAsync, type PendingRecord } from '../records/capture.js';
import type { CaptureOptions, RecordContents } from '../records/contents.js';
import { usesAdapter } from './adapters.js';
import type { CheckpointState } from './checkpoint-state.js';
import type { Reporter } from './events.js';
import type { TrainSettings } from './options.js';
import type { RunFolder } from './run-folder.js';
import { Interrupted, type SignalWatch } from './signals.js';

/** A moment between two waves. `training` is collective. */
export interface Moment {
  readonly step: number;
  readonly microbatches: number;
  /** The last gradient was not finite, so older checkpoints may be the only good ones. */
  readonly isSuspect: boolean;
  training(): RecordContents<CheckpointState>;
}

/** Where requests to save and to stop come from. */
export interface Controls {
  readonly signals: SignalWatch;
  /** Resolves once the callbacks that the run waits for, which may stop it, have ended. */
  handled(): Promise<void>;
}

/** Decides when a run saves and stops. All ranks call it at the same points, and reach the same decisions. */
export class Saver implements Disposable {
  readonly #options: CaptureOptions;
  #pending: PendingRecord | undefined;
  /** The path of the latest checkpoint that was begun. */
  #latest: string | undefined;
  #isLatestSuspect = false;
  #isWanted = false;
  #savedAt = performance.now();

  constructor(
    readonly folder: RunFolder,
    readonly settings: TrainSettings,
    readonly controls: Controls,
    readonly report: Reporter,
    resumedFrom: string | undefined,
  ) {
    this.#options = { group: folder.group, frozen: usesAdapter(settings) ? 'fingerprint' : 'store' };
    this.#latest = resumedFrom;
  }

  /** Called after each wave of training or evaluation, and after a step's end. Throws `Interrupted` once it has saved. */
  async atBoundary(moment: Moment): Promise<void> {
    const { saveEvery, saveMinutes, replicas } = this.settings;
    const { group } = this.folder;
    await this.controls.handled();
    // Signals are read in the loop's poll phase, which only the second turn is sure to pass.
    await setImmediate();
    await setImmediate();
    const { save, stop } = this.controls.signals.take();
    const isTime = group.rank === 0 && performance.now() - this.#savedAt >= saveMinutes * 60_000;
    // An evaluation comes here many times at one moment.
    const isNew = moment.step > 0 && this.folder.checkpoints.pathFor(moment.step, moment.microbatches) !== this.#latest;
    const isDue = saveEvery !== undefined && isNew && moment.microbatches === 0 && moment.step % saveEvery === 0;
    const isScheduled = (isTime || isDue) && !moment.isSuspect;
    const votes = exchangeJson(group, 'whether to save', { save: save || isScheduled, stop });
    const status = votes.find((vote) => vote.stop !== undefined)?.stop;
    if (status !== undefined) {
      await this.saveNow(moment);
      const sequel = this.settings.checkpoints ? 'start it again with --resume to go on' : 'no checkpoint was saved';
      this.report({ type: 'note', message: `stopped; ${sequel}` });
      this.folder.stop();
      throw new Interrupted(status);
    }
    if (this.#pending?.tryCommit()) this.#committed(this.#pending.folder);
    this.#isWanted ||= votes.some((vote) => vote.save);
    // A record from inside a step adds up the replicas' gradients early, which would change the run's rounding.
    const hasReplicas = (replicas === 'hosts' ? group.hostCount : replicas) > 1;
    if (!this.#isWanted || (hasReplicas && moment.microbatches > 0)) return;
    this.#isWanted = false;
    const path = await this.#prepare(moment);
    if (path) this.#pending = captureAsync(path, moment.training(), this.#options);
  }

  /** Returns once this moment's checkpoint is committed. */
  async saveNow(moment: Moment): Promise<void> {
    const path = await this.#prepare(moment);
    if (!path) return;
    capture(path, moment.training(), this.#options);
    this.#committed(path);
  }

  prune(): void {
    if (!this.#isLatestSuspect)
      this.folder.onFirstRank('prune', () => this.folder.checkpoints.prune(this.settings.keep));
  }

  /** Gives up a checkpoint that is still being written. */
  [Symbol.dispose](): void {
    this.#pending?.dispose();
  }

  /** Commits the checkpoint that is being written, if there is one. */
  async settle(): Promise<void> {
    if (!this.#pending) return;
    await this.#pending.commit();
    this.#committed(this.#pending.folder);
  }

  /** The path for this moment's checkpoint, if it needs one. */
  async #prepare({ step, microbatches, isSuspect }: Moment): Promise<string | undefined> {
    await this.settle();
    this.#isLatestSuspect = isSuspect;
    const path = this.folder.checkpoints.pathFor(step, microbatches);
    if (!this.settings.checkpoints || path === this.#latest) return undefined;
    this.folder.syncMetrics();
    this.#latest = path;
    this.#savedAt = performance.now();
    return path;
  }

  #committed(path: string): void {
    this.#pending = undefined;
    this.report({ type: 'checkpoint', path });
    this.prune();
  }
}
