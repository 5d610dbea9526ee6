/** Where a range meets one of the equal runs that a parameter consists of, such as its experts' matrices. */
export interface RunPart {
  /** Which run it is. */
  readonly index: number;
  readonly inRun: number;
  readonly inRange: number;
  readonly length: number;
}

export function* cutIntoRuns(range: { start: number; length: number }, runLength: number): Generator<RunPart> {
  for (let inRange = 0; inRange < range.length; ) {
    const at = range.start + inRange;
    const inRun = at % runLength;
    const length = Math.min(runLength - inRun, range.length - inRange);
    yield { index: Math.floor(at / runLength), inRun, inRange, length };
    inRange += length;
  }
}
