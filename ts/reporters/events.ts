import type { DownloadProgress, FetchOptions } from '../hub/repository.js';
import type { Spelling } from '../native/index.js';

/** Metrics also have the figures that their objective names. Each is a number, or in a file null if it is not finite. */
export interface Figures {
  /** One of the objective's figures. */
  readonly [figure: string]: unknown;
}

/** One line of metrics.jsonl. */
export interface StepMetrics extends Figures {
  /** From 1. */
  readonly step: number;
  /** The objective's mean, without the router's term: by default the cross-entropy per target. Null without targets. */
  readonly loss: number | null;
  /** Before clipping. */
  readonly gradNorm: number | null;
  /** The step's learning rate. */
  readonly lr: number;
  /** The number of targets. */
  readonly tokens: number;
  /** The step's time, without evaluations. */
  readonly seconds: number;
  /** Counts all tokens that went through the model, whether they were targets or not. */
  readonly tokensPerSecond: number;
  /** The most bytes of tensors that any one rank has held on its device so far, since its process started. */
  readonly peakMemory?: number;
  /** Set when the gradient was not finite, so that nothing was updated. */
  readonly skipped?: true;
  /** For each expert layer, the rows that went to each expert. */
  readonly expertLoad?: readonly (readonly number[])[];
}

/** What an objective makes of some examples, each of which counts once. */
export interface Score extends Figures {
  /** The objective's mean: by default the cross-entropy per target, without label smoothing. */
  readonly loss: number;
  /** The exponential of the loss. It is a figure of supervised tuning, which another objective may lack. */
  readonly perplexity: number;
  /** The share of the targets that were the likeliest token. It is a figure of supervised tuning too. */
  readonly accuracy: number;
  /** The number of targets. */
  readonly tokens: number;
  /** The number of examples. */
  readonly examples: number;
}

/** The figures of one source of the data that was evaluated on. */
export interface SourceMetrics extends Score {
  /** Its `name`, or else its path. */
  readonly name: string;
}

/** What `evaluate` gives. */
export interface EvalResult extends Score {
  /** Where the data has several sources, each that has a target. */
  readonly sources?: readonly SourceMetrics[];
}

/** The means over the samples of some rows. Each reward's own is under `reward/NAME`. */
export interface RewardScore extends Figures {
  /** The sum of the rewards. */
  readonly reward: number;
  /** The sampled tokens, over all turns. */
  readonly length: number;
  /** The share of the samples that reached the limit. */
  readonly cutShare: number;
  /** The number of sampled tokens in all. */
  readonly tokens: number;
  /** The number of rows. */
  readonly examples: number;
}

/** What `evaluate` gives with a `reward` and no objective. */
export interface RewardResult extends RewardScore {
  /** Where the data has several sources, each with its `name`, or else its path. */
  readonly sources?: readonly (RewardScore & { readonly name: string })[];
}

/** One line of eval.jsonl. */
export interface EvalMetrics extends EvalResult {
  /** The steps that were finished, from 0. */
  readonly step: number;
  /** The evaluation's time. */
  readonly seconds: number;
  /** A fingerprint of the held-out data, which a resume may change. */
  readonly data?: string;
  /** Set when no earlier evaluation on that data was as good, which by default means a loss as low. */
  readonly best?: true;
}

/** What a run tells its user. Only rank 0 reports. Later releases may add types, so pass over unknown ones. */
export type RunEvent =
  | ({ readonly type: 'download' } & DownloadProgress)
  | { readonly type: 'note' | 'warning'; readonly message: string }
  | { readonly type: 'step'; readonly metrics: StepMetrics; readonly steps: number }
  | { readonly type: 'evaluation'; readonly metrics: EvalMetrics }
  | { readonly type: 'upload'; readonly bytes: number; readonly totalBytes: number }
  | { readonly type: 'tokenizing'; readonly bytes: number; readonly totalBytes: number }
  | { readonly type: 'checkpoint'; readonly path: string }
  | { readonly type: 'evaluating'; readonly done: number; readonly examples: number }
  | { readonly type: 'generating'; readonly done: number; readonly examples: number };

export type Reporter = (event: RunEvent) => void;

/** An event as a person or a program gets it, with the options in its message spelled. */
export const spelledEvent = (event: RunEvent, spell: Spelling): RunEvent =>
  'message' in event ? { ...event, message: spell(event.message) } : event;

/** Has a download tell `report` how it goes. */
export const fetching = (report: Reporter): FetchOptions => ({
  onProgress: (progress) => report({ type: 'download', ...progress }),
  onNote: (message) => report({ type: 'note', message }),
});
