import { refusePromise } from '../ownership.js';

let recording = true;

/** Whether ops record what `backward` needs. */
export const isRecording = (): boolean => recording;

export function withRecording<T>(enabled: boolean, body: () => T): T {
  const before = recording;
  recording = enabled;
  try {
    return body();
  } finally {
    recording = before;
  }
}

/** Runs `body` without recording a graph, so that nothing is saved for a backward pass. */
export function noGrad<T>(body: () => T): T {
  const result = withRecording(false, body);
  refusePromise(result, 'noGrad');
  return result;
}
