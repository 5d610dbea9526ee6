import { setTimeout } from 'node:timers/promises';
import { exchangeJson } from '../../distributed/job/exchange-json.js';
import { signalsHeard } from '../../distributed/job/process-signals.js';
import { Interrupted, type SignalWatch } from '../../distributed/job/signal-watch.js';
import { messageOf, option, ShardlineError } from '../../native/index.js';
import { usesAdapter } from '../../options/model-options.js';
import type { TrainSettings } from '../../options/options.js';
import { capture, captureAsync, type PendingRecord } from '../../records/capture.js';
import type { CaptureOptions, RecordContents } from '../../records/contents.js';
import type { Reporter } from '../../reporters/events.js';
import { RolloutError } from '../../rollouts/episode.js';
import { scope } from '../../tensor/index.js';
import { isIoError, Outage } from '../outage.js';
import type { RunFolder } from '../run-folder.js';
import type { CheckpointState } from './checkpoint-state.js';

/** A moment between two waves. `training` is collective, and may make tensors in the open scope. */
export interface Moment {
  readonly step: number;
  /** Of the next step, if it has begun. One that has only its samples has 0. */
  readonly microbatches: number | undefined;
  /** The last gradient was not finite, so older checkpoints may be the only good ones. */
  readonly isSuspect: boolean;
  /** Each rank has whole gradients of its own, which make a checkpoint many times as large. */
  readonly isBulky: boolean;
  training(): RecordContents<CheckpointState>;
}

/** Where requests to save and to stop come from. */
export interface Controls {
  readonly signals: SignalWatch;
  /** Resolves once the callbacks that the run waits for, which may stop it, have ended. */
  handled(): Promise<void>;
}

/** Decides when a run saves and stops. All ranks call it at the same points, and reach the same decisions. */
export class Checkpointer implements Disposable {
  readonly #options: CaptureOptions;
  /** Of the saves that training does not wait for. Rank 0's decides. */
  readonly #outage: Outage;
  #pending: PendingRecord | undefined;
  /** The path of the latest checkpoint that is committed. */
  #latest: string | undefined;
  #isLatestSuspect = false;
  #isWanted = false;
  #hasStopped = false;
  #savedAt = performance.now();

  constructor(
    readonly folder: RunFolder,
    readonly settings: TrainSettings,
    readonly controls: Controls,
    readonly report: Reporter,
    resumedFrom: string | undefined,
  ) {
    this.#options = { group: folder.group, frozen: usesAdapter(settings) ? 'fingerprint' : 'store' };
    this.#outage = new Outage(settings.timeout, report);
    this.#latest = resumedFrom;
  }

  /** Called after each wave of training or evaluation, and after a step's end. Throws `Interrupted` once it has saved. */
  async atBoundary(moment: Moment): Promise<void> {
    const { folder, controls } = this;
    await controls.handled();
    await signalsHeard();
    folder.checkStillOwn();
    const votes = exchangeJson(folder.group, 'whether to save', {
      save: controls.signals.takeSave() || this.#isScheduled(moment),
      stop: controls.signals.stop,
      isPausing: this.#outage.pause > 0,
      failure: folder.logFailure,
    });
    const status = votes.find((vote) => vote.stop !== undefined)?.stop;
    if (status !== undefined) await this.#stop(moment, status);
    if (votes[0]?.failure) await this.#fail(moment, votes[0].failure);
    await this.#orLater(() => this.#pending?.tryCommit() && this.#committed(this.#pending.folder));
    this.#isWanted ||= votes.some((vote) => vote.save);
    if (!this.#isWanted || votes[0]?.isPausing) return;
    await this.settle();
    this.#isWanted = false;
    await this.#orLater(() => {
      const path = this.#prepare(moment);
      if (path) this.#pending = scope(() => captureAsync(path, this.#contentsOf(moment), this.#options));
    });
  }

  /** For an error that ends a run between two waves. One from sampling is on all ranks alike, so they can still save. */
  async endWith(error: unknown, moment: () => Moment): Promise<never> {
    if (error instanceof Interrupted && !this.#hasStopped) await this.#stop(moment(), error.status);
    if (!(error instanceof RolloutError && this.settings.checkpoints)) throw error;
    await this.saveNow(moment());
    throw new RolloutError(`${messageOf(error)}. The run is saved, and goes on with ${option('resume')}`);
  }

  /** Returns once this moment's checkpoint is committed. */
  async saveNow(moment: Moment): Promise<void> {
    await this.settle();
    await this.persist(() => this.#save(moment));
  }

  /** Runs `write` until the disk takes it. If it fails, it must do so on all ranks. */
  async persist(write: () => void): Promise<void> {
    const outage = new Outage(this.settings.timeout, this.report);
    for (;;) {
      try {
        return write();
      } catch (error) {
        await setTimeout(this.#endure(outage, error));
      }
    }
  }

  prune(): void {
    if (this.#isLatestSuspect) return;
    try {
      this.folder.onFirstRank('prune', () => this.folder.checkpoints.prune(this.settings.keep));
    } catch (error) {
      if (!isIoError(error)) throw error;
      this.report({ type: 'warning', message: error.message });
    }
  }

  /** Gives up a checkpoint that is still being written. */
  [Symbol.dispose](): void {
    this.#pending?.dispose();
  }

  /** Commits the checkpoint that is being written, if there is one. */
  async settle(): Promise<void> {
    const pending = this.#pending;
    if (pending) await this.#orLater(() => pending.commit().then(() => this.#committed(pending.folder)));
  }

  #isScheduled(moment: Moment): boolean {
    const { saveEvery, saveMinutes } = this.settings;
    const minutes = saveMinutes * (moment.isBulky ? 2 : 1);
    const isTime = this.folder.group.rank === 0 && performance.now() - this.#savedAt >= minutes * 60_000;
    // An evaluation comes here many times at one moment.
    const isNew = moment.step > 0 && this.#pathFor(moment) !== (this.#pending?.folder ?? this.#latest);
    const isDue =
      saveEvery !== undefined && isNew && moment.microbatches === undefined && moment.step % saveEvery === 0;
    return (isTime || isDue) && !moment.isSuspect;
  }

  async #stop(moment: Moment, status: number): Promise<never> {
    this.#hasStopped = true;
    await this.saveNow(moment);
    await this.persist(() => this.folder.stop());
    const sequel = this.settings.checkpoints
      ? `start it again with ${option('resume')} to go on`
      : 'no checkpoint was saved';
    this.report({ type: 'note', message: `stopped; ${sequel}` });
    throw new Interrupted(status);
  }

  /** Ends a run whose logs cannot be written. A checkpoint may still be. */
  async #fail(moment: Moment, failure: string): Promise<never> {
    try {
      await this.settle();
      this.#save(moment);
    } catch (error) {
      if (!isIoError(error)) throw error;
    }
    throw new ShardlineError('io', failure);
  }

  /** Runs a part of a save. If the disk fails it, training goes on, and a later moment is saved instead. */
  async #orLater(part: () => unknown): Promise<void> {
    try {
      await part();
    } catch (error) {
      [this.#pending, this.#isWanted] = [undefined, true];
      this.#endure(this.#outage, error);
    }
  }

  /** The pause before the next attempt. It throws on all ranks if there should be none. */
  #endure(outage: Outage, error: unknown): number {
    if (!isIoError(error)) throw error;
    return this.folder.onFirstRank('whether to try again', () => {
      outage.endure(error);
      return outage.pause;
    });
  }

  #pathFor({ step, microbatches }: Moment): string {
    return this.folder.checkpoints.pathFor(step, microbatches);
  }

  /** The ranks' states differ in timings and paths, and the first one's serves any layout. */
  #contentsOf(moment: Moment): RecordContents<CheckpointState> {
    const training = moment.training();
    return this.folder.group.rank === 0 ? training : { ...training, state: undefined };
  }

  #save(moment: Moment): void {
    const path = this.#prepare(moment);
    if (!path) return;
    scope(() => capture(path, this.#contentsOf(moment), this.#options));
    this.#committed(path);
  }

  /** The path for this moment's checkpoint, if it needs one. */
  #prepare(moment: Moment): string | undefined {
    this.#isLatestSuspect = moment.isSuspect;
    const path = this.#pathFor(moment);
    if (!this.settings.checkpoints || path === this.#latest) return undefined;
    this.folder.prepareCheckpoint(path);
    this.#savedAt = performance.now();
    return path;
  }

  #committed(path: string): void {
    [this.#pending, this.#latest] = [undefined, path];
    this.#outage.end();
    this.report({ type: 'checkpoint', path });
    this.prune();
  }
}
