// The checks of what callers give to generation.
import { ShardlineError } from '../../native/index.js';
import type { DecoderConfig } from '../decoder-parts.js';
import type { SamplingOptions } from './sampling.js';

export const SAMPLING_OPTIONS = ['temperature', 'topK', 'topP', 'repetitionPenalty'] as const;

type Rule = readonly [name: string, value: unknown, holds: boolean, wording: string];

const isCount = (value: number): boolean => Number.isSafeInteger(value) && value >= 0;

export function checkRules(caller: string, rules: readonly Rule[]): void {
  for (const [name, value, holds, wording] of rules) {
    if (!holds) throw new ShardlineError('argument', `${caller}: ${name} is ${value}, but must be ${wording}`);
  }
}

export function countRule(name: string, value: number, { least = 0, orInfinity = false } = {}): Rule {
  const holds = (isCount(value) && value >= least) || (orInfinity && value === Infinity);
  return [name, value, holds, `a whole number, ${least} or more`];
}

export const listRule = (name: string, values: readonly number[], wording: string): Rule => [
  name,
  values,
  Array.isArray(values) && values.every(isCount),
  `a list of ${wording}`,
];

export const stopRule = (tokens: readonly number[]): Rule => listRule('stopTokens', tokens, 'token ids');

export function samplingRules({ temperature = 0, topK = 0, topP = 1, repetitionPenalty = 1 }: SamplingOptions): Rule[] {
  const penalizes = Number.isFinite(repetitionPenalty) && repetitionPenalty > 0;
  return [
    ['temperature', temperature, Number.isFinite(temperature) && temperature >= 0, 'a number, 0 or more'],
    countRule('topK', topK),
    ['topP', topP, Number.isFinite(topP) && topP > 0 && topP <= 1, 'above 0 and at most 1'],
    ['repetitionPenalty', repetitionPenalty, penalizes, 'a number above 0'],
  ];
}

export function checkTokens(caller: string, what: string, tokens: readonly number[], vocabularySize: number): void {
  const odd = tokens.findIndex((token) => !isCount(token) || token >= vocabularySize);
  if (odd < 0) return;
  const rule = `must be a token id below ${vocabularySize}`;
  throw new ShardlineError('index', `${caller}: ${what} has ${JSON.stringify(tokens[odd])} at ${odd}, which ${rule}`);
}

export function checkPrompt(caller: string, prompt: readonly number[], config: DecoderConfig): void {
  if (prompt.length === 0 || prompt.length > config.maxPositions) {
    const rule = `must have from 1 to ${config.maxPositions}, the model's number of positions`;
    throw new ShardlineError('argument', `${caller}: the prompt has ${prompt.length} tokens, but ${rule}`);
  }
  checkTokens(caller, 'the prompt', prompt, config.vocabularySize);
}
