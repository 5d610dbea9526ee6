import type { StoredParameter } from '../records/format/manifest.js';
import { StoredRecord } from '../records/format/stored-record.js';
import { findCheckpoint } from '../run/checkpoints/checkpoint-folder.js';
import { trainerStateIn } from '../run/checkpoints/checkpoint-state.js';
import { sizeOf } from '../tensor/tensor.js';

/** What `inspectCheckpoint` found. */
export interface CheckpointSummary {
  /** The checkpoint's folder. */
  readonly path: string;
  /** Of the record format. */
  readonly version: number;
  /** The number of ranks that wrote it. */
  readonly ranks: number;
  /** The size of its shard files. */
  readonly bytes: number;
  /** The stored elements of each storage type. */
  readonly parameters: Readonly<Record<string, number>>;
  /** The elements of a frozen base, of which there are only fingerprints. */
  readonly fingerprinted: number;
  /** The names of its groups' algorithms. */
  readonly optimizers: readonly string[];
  /** What is pending of a step that was not finished. */
  readonly window?: { readonly microbatches: number; readonly targets: number };
  /** Absent unless `train` wrote it. */
  readonly run?: { readonly model: string; readonly step: number; readonly steps: number; readonly examples: number };
}

const elementsOf = (parameters: readonly StoredParameter[]): number =>
  parameters.reduce((total, { shape }) => total + sizeOf(shape), 0);

/** Verifies every byte of a record, or of a run's newest checkpoint, and describes it. */
export function inspectCheckpoint(checkpoint: string): CheckpointSummary {
  const path = findCheckpoint(checkpoint);
  using record = new StoredRecord(path);
  record.verify();
  const { version, files, parameters, optimizer = [], window } = record.manifest;
  const stored = parameters.filter(({ fingerprint }) => fingerprint === undefined);
  const types = [...new Set(stored.map(({ dtype }) => dtype))];
  const state = trainerStateIn(record.state);
  return {
    path,
    version,
    ranks: files.length,
    bytes: files.reduce((total, { bytes }) => total + bytes, 0),
    parameters: Object.fromEntries(
      types.map((type) => [type, elementsOf(stored.filter(({ dtype }) => dtype === type))]),
    ),
    fingerprinted: elementsOf(parameters) - elementsOf(stored),
    optimizers: [...new Set(optimizer.map(({ algorithm }) => algorithm))],
    window: window?.microbatches ? { microbatches: window.microbatches, targets: Number(window.count) } : undefined,
    run: state && { model: state.identity.model.name, step: state.step, steps: state.steps, examples: state.position },
  };
}
