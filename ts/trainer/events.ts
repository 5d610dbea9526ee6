import type { DownloadProgress } from '../models/hub.js';

/** One line of metrics.jsonl. */
export interface StepMetrics {
  /** From 1. */
  readonly step: number;
  /** The mean cross-entropy per target, with label smoothing and without the router's term. Null without targets. */
  readonly loss: number | null;
  /** Before clipping. */
  readonly gradNorm: number | null;
  readonly lr: number;
  /** The number of targets. */
  readonly tokens: number;
  readonly seconds: number;
  /** Counts all tokens that went through the model, whether they were targets or not. */
  readonly tokensPerSecond: number;
  /** Set when the gradient was not finite, so that nothing was updated. */
  readonly skipped?: true;
  /** For each expert layer, the rows that went to each expert. */
  readonly expertLoad?: readonly (readonly number[])[];
}

/** What a run tells its user. Only rank 0 reports. */
export type RunEvent =
  | ({ readonly type: 'download' } & DownloadProgress)
  | { readonly type: 'note' | 'warning'; readonly message: string }
  | { readonly type: 'step'; readonly metrics: StepMetrics; readonly steps: number }
  | { readonly type: 'checkpoint'; readonly path: string }
  | { readonly type: 'evaluating'; readonly done: number; readonly examples: number };

export type Reporter = (event: RunEvent) => void;
