// A step's samples in a checkpoint: all their arrays in one tensor, and a short description of each in the state.
import type { Example } from '../../data/examples.js';
import type { Samples } from '../../objectives/samples.js';
import type { CheckpointState, StoredSamples } from './checkpoint-state.js';

/** The samples of the step that is under way. */
export interface StepSamples extends Pick<Samples, 'examples'> {
  readonly leftOut: number;
  /** How many of the examples have been trained on. The run's position stays before their prompts until all are. */
  readonly used: number;
}

type Values = Float32Array | Int32Array;
type Sample = Example & { readonly perToken?: Readonly<Record<string, Values>> };

const arraysOf = ({ tokens, labels, perToken = {} }: Sample): Values[] => [tokens, labels, ...Object.values(perToken)];

export function describeSamples({ examples, ...counts }: StepSamples): StoredSamples {
  const describe = ({ tokens, boundaries, numbers, perToken }: Sample): StoredSamples['examples'][number][number] => ({
    length: tokens.length,
    boundaries,
    numbers,
    perToken:
      perToken &&
      Object.entries(perToken).map(([name, values]) => ({
        name,
        dtype: values instanceof Float32Array ? 'f32' : 'i32',
        length: values.length,
      })),
  });
  return { ...counts, examples: examples.map((own) => own.map(describe)) };
}

/** The bits of each example's tokens, labels and values for each token, end to end. */
export function wordsOfSamples({ examples }: StepSamples): Int32Array {
  const arrays = examples.flat().flatMap(arraysOf);
  const words = new Int32Array(arrays.reduce((total, { length }) => total + length, 0));
  let at = 0;
  for (const { buffer, byteOffset, length } of arrays) {
    words.set(new Int32Array(buffer, byteOffset, length), at);
    at += length;
  }
  return words;
}

export function storedSamples({ stepSoFar }: CheckpointState, words: Int32Array): StepSamples | undefined {
  const { sampled, samples } = stepSoFar;
  if (samples) {
    const examples = samples.map(({ tokens, labels, ...group }) => [
      { tokens: Int32Array.from(tokens), labels: Int32Array.from(labels), ...group },
    ]);
    return { examples, leftOut: 0, used: 0 };
  }
  if (!sampled) return undefined;
  let at = 0;
  const take = (length: number): Int32Array => {
    at += length;
    return words.slice(at - length, at);
  };
  const read = ({ length, perToken, ...group }: StoredSamples['examples'][number][number]): Sample => {
    const [tokens, labels] = [take(length), take(length)];
    const arrays = perToken?.map((array) => {
      const bits = take(array.length);
      return [array.name, array.dtype === 'f32' ? new Float32Array(bits.buffer) : bits];
    });
    return { tokens, labels, ...group, ...(arrays && { perToken: Object.fromEntries(arrays) }) };
  };
  return { ...sampled, examples: sampled.examples.map((own) => own.map(read)) };
}
