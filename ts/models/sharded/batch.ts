import { checkOptions, ShardlineError } from '../../native/index.js';

/** Documents laid end to end. Attention, positions and the label shift stop at their boundaries. */
export interface PackedBatch {
  /** All documents' token ids. */
  readonly tokens: ArrayLike<number>;
  /** Where each document starts, and then the number of tokens. */
  readonly boundaries: readonly number[];
  /** Aligned with `tokens`; by default the tokens themselves. */
  readonly labels?: ArrayLike<number>;
  /** A number for each document that no other in the run has. A model with dropout needs it, to key its masks. */
  readonly exampleIds?: readonly number[];
  /** How many consecutive documents each example has. What those start with in common is computed once, where that is exact. */
  readonly groups?: readonly number[];
  /** For each token, the experts to take in place of the routers' choice, as a `Sampler` records them. */
  readonly experts?: Int32Array;
}

/** [batch, time]. Padding is removed before the model runs, so it costs nothing and changes nothing. */
export interface PaddedBatch {
  /** A row of token ids for each document. */
  readonly tokens: readonly ArrayLike<number>[];
  /** 0 marks padding, on either side. */
  readonly mask?: readonly ArrayLike<number>[];
  /** Aligned with `tokens`; by default the tokens themselves. */
  readonly labels?: readonly ArrayLike<number>[];
  /** A number for each document that no other in the run has. A model with dropout needs it, to key its masks. */
  readonly exampleIds?: readonly number[];
}

/** The documents of one rank's forward pass. There may be none. */
export type Batch = PackedBatch | PaddedBatch;

/** How labels become targets. */
export interface TargetOptions {
  /** The label of a row without a target; -100 by default. */
  ignoreIndex?: number;
  /** True by default: a row predicts the next label of its document. False if the labels are shifted already. */
  shift?: boolean;
}

/** A batch in the form that the model computes with. */
export interface Rows {
  /** One id for each row, without padding. */
  readonly tokens: Int32Array;
  /** Where each document starts, and then the number of rows. */
  readonly boundaries: readonly number[];
  /** The label that each row predicts, or the ignore index. */
  readonly targets: Int32Array;
  /** The number of targets in each document. */
  readonly targetCounts: readonly number[];
}

function integers(name: string, values: ArrayLike<number>): Int32Array {
  const exact = new Int32Array(values);
  if (values instanceof Int32Array) return exact;
  const odd = exact.findIndex((value, i) => value !== values[i]);
  if (odd >= 0) throw new ShardlineError('index', `${name}[${odd}] is ${values[odd]}, which is not a token id`);
  return exact;
}

function unpad({ tokens, mask, labels = tokens }: PaddedBatch): Pick<PackedBatch, 'tokens' | 'boundaries' | 'labels'> {
  if (tokens.length > 0 && typeof tokens[0] !== 'object') {
    throw new ShardlineError('shape', 'a batch needs rows of tokens, or else flat tokens with `boundaries`');
  }
  for (const [name, rows] of Object.entries({ mask: mask ?? tokens, labels })) {
    if (rows.length !== tokens.length || rows.some((row, i) => row.length !== tokens[i]?.length)) {
      throw new ShardlineError('shape', `a padded batch's ${name} must have the shape of its tokens`);
    }
  }
  const real = (rows: readonly ArrayLike<number>[]): number[][] =>
    rows.map((row, i) => Array.from(row).filter((_, time) => !mask || mask[i]?.[time]));
  const documents = real(tokens);
  const boundaries = [0];
  for (const { length } of documents) boundaries.push((boundaries.at(-1) ?? 0) + length);
  return { tokens: documents.flat(), labels: real(labels).flat(), boundaries };
}

function checkBoundaries(boundaries: readonly number[], tokens: number): void {
  const ordered = boundaries.every((at, i) => Number.isInteger(at) && at >= (boundaries[i - 1] ?? 0));
  if (!ordered || boundaries[0] !== 0 || boundaries.at(-1) !== tokens) {
    throw new ShardlineError('shape', `boundaries must rise from 0 to the ${tokens} tokens, but are [${boundaries}]`);
  }
}

/** Checks a batch, removes its padding, and shifts its labels within each document. */
export function rowsOf(batch: Batch, options: TargetOptions = {}): Rows {
  checkOptions('rowsOf', options, ['ignoreIndex', 'shift']);
  const { ignoreIndex = -100, shift = true } = options;
  if ('boundaries' in batch)
    checkOptions('a packed batch', batch, ['tokens', 'boundaries', 'labels', 'exampleIds', 'groups', 'experts']);
  else checkOptions('a padded batch', batch, ['tokens', 'mask', 'labels', 'exampleIds']);
  const { tokens, boundaries, labels = tokens } = 'boundaries' in batch ? batch : unpad(batch);
  checkBoundaries(boundaries, tokens.length);
  if (labels.length !== tokens.length) {
    throw new ShardlineError('shape', `a batch has ${tokens.length} tokens, but ${labels.length} labels`);
  }
  if (batch.exampleIds && batch.exampleIds.length !== boundaries.length - 1) {
    throw new ShardlineError(
      'shape',
      `a batch has ${boundaries.length - 1} documents, but ${batch.exampleIds.length} example ids`,
    );
  }
  const exactTokens = integers('tokens', tokens);
  const targets = integers('labels', labels);
  const targetCounts = boundaries.slice(1).map((end, document) => {
    const own = targets.subarray(boundaries[document], end);
    if (shift) own.copyWithin(0, 1).fill(ignoreIndex, -1);
    return own.reduce((count, target) => count + Number(target !== ignoreIndex), 0);
  });
  return { tokens: exactTokens, boundaries, targets, targetCounts };
}
