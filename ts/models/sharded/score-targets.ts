import { scope, type Tensor, tensor } from '../../tensor/index.js';
import * as ops from '../../tensor/ops/general.js';
import { wideLogits } from '../head.js';
import type { HeadRows } from './sharded-decoder.js';

/** The logits that exist at once. They are fewer than in training's loss, so that evaluation needs no more memory. */
const CHUNK_LOGITS = { cpu: 2 ** 24, cuda: 2 ** 27 };
const [LEAST_CHUNK_ROWS, MOST_CHUNK_ROWS] = [128, 512];

const scoredRowsAtOnce = (device: keyof typeof CHUNK_LOGITS, vocabularySize: number): number =>
  Math.min(MOST_CHUNK_ROWS, Math.max(LEAST_CHUNK_ROWS, Math.floor(CHUNK_LOGITS[device] / vocabularySize)));

export interface TargetScores {
  /** The cross-entropies, added up in f64. */
  readonly lossSum: Tensor;
  /** How many targets were the likeliest token, in f64. */
  readonly correct: Tensor;
  readonly count: number;
}

/** Projects only the rows that have a target, each once, to f32 logits. It is for use without gradients. */
export function scoreTargets({ hidden, head, softcap, targets }: HeadRows): TargetScores {
  const { device } = hidden;
  const rows = [...targets.keys()].filter((row) => (targets[row] ?? -1) >= 0);
  const chunkRows = scoredRowsAtOnce(device, head.dim(0));
  const indices = (values: number[]): Tensor => tensor(values, { dtype: 'i64', device });
  const total = (values: Tensor): Tensor => ops.sum(ops.cast(values, 'f64'));
  let lossSum = tensor(0, { dtype: 'f64', device });
  let correct = lossSum;
  for (let first = 0; first < rows.length; first += chunkRows) {
    const chunk = rows.slice(first, first + chunkRows);
    [lossSum, correct] = scope((): [Tensor, Tensor] => {
      const labels = indices(chunk.map((row) => targets[row] ?? 0));
      const chosen = ops.indexSelect(hidden, 0, indices(chunk));
      const logits = wideLogits(chosen, head, softcap);
      const atLabels = ops.gather(logits, 1, labels.reshape([chunk.length, 1]));
      return [
        ops.add(lossSum, ops.sub(total(ops.logSumExp(logits, 1)), total(atLabels))),
        ops.add(correct, total(ops.eq(ops.argmax(logits, 1), labels))),
      ];
    });
  }
  return { lossSum, correct, count: rows.length };
}
