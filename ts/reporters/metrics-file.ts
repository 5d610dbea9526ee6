// Reads a log, such as metrics.jsonl, or takes it back to the step that a run resumes from.
import { closeSync, fstatSync, openSync, readSync, truncateSync } from 'node:fs';
import { isFile, withIoErrors } from '../support/files.js';

const CHUNK_BYTES = 1 << 20;
/** Experts' loads are nearly all of a line, so they are parsed for about this many steps, and for the latest. */
const SAMPLED_LOADS = 2000;
const LATEST_LOADS = 50;

/**
 * Whether it begins with a step and then `field`. A kill may have cut the first line short, and a power cut may have
 * left zeros in its place.
 */
export function isOwnLog(path: string, field = 'loss'): boolean {
  const opening = `{"step":,"${field}":`;
  const head = Buffer.alloc(2 * opening.length);
  withIoErrors(`read ${path}`, () => {
    const file = openSync(path, 'r');
    try {
      readSync(file, head);
    } finally {
      closeSync(file);
    }
  });
  const text = head
    .toString('latin1')
    .replaceAll('\0', '')
    .replace(/(?<=:)\d+/, '');
  return opening.startsWith(text.slice(0, opening.length));
}

/** The lines that are whole, with their line feeds. A kill may have cut the last one short. */
export function* wholeLines(path: string, from = 0): Generator<Buffer> {
  const file = openSync(path, 'r');
  try {
    let buffer = Buffer.alloc(CHUNK_BYTES);
    for (let position = from; ; ) {
      const chunk = buffer.subarray(0, readSync(file, buffer, 0, buffer.length, position));
      let start = 0;
      for (let end = chunk.indexOf(10); end >= 0; end = chunk.indexOf(10, start)) {
        yield chunk.subarray(start, end + 1);
        start = end + 1;
      }
      position += start;
      if (start > 0) continue;
      if (chunk.length < buffer.length) return;
      buffer = Buffer.alloc(2 * buffer.length);
    }
  } finally {
    closeSync(file);
  }
}

function readTail(path: string, most: number): string {
  const file = openSync(path, 'r');
  try {
    const { size } = fstatSync(file);
    const tail = Buffer.alloc(Math.min(size, most));
    return tail.toString('utf8', 0, readSync(file, tail, 0, tail.length, size - tail.length));
  } finally {
    closeSync(file);
  }
}

/** The lines within a log's last `most` bytes, without those that are cut or damaged. */
export function readLog<Line>(path: string, most = Number.POSITIVE_INFINITY): Line[] {
  const text = isFile(path) ? withIoErrors(`read ${path}`, () => readTail(path, most)) : '';
  return text.split('\n').flatMap((line) => {
    try {
      return [JSON.parse(line) as Line];
    } catch {
      return [];
    }
  });
}

function withoutLoad(line: Buffer): string {
  const start = line.indexOf(',"expertLoad":[[');
  if (start < 0) return line.toString('latin1');
  return line.toString('latin1', 0, start) + line.toString('latin1', line.lastIndexOf(']]') + 2);
}

/** Drops the lines after `step`, and passes on the others. */
export function rewind<Metrics>(path: string, step: number, onLine?: (metrics: Metrics) => void): void {
  const stride = Math.ceil(step / SAMPLED_LOADS);
  let kept = 0;
  for (const line of wholeLines(path)) {
    const ofLine = Number(/^{"step":(\d+),/.exec(line.toString('latin1', 0, 32))?.[1]);
    if (!(ofLine <= step)) break;
    kept += line.length;
    const needsLoad = ofLine % stride === 0 || ofLine > step - LATEST_LOADS;
    try {
      onLine?.(JSON.parse(needsLoad ? line.toString('latin1') : withoutLoad(line)));
    } catch {
      // A damaged line is a gap in the charts, and no reason to refuse a resume.
    }
  }
  truncateSync(path, kept);
}
