// The two sides of a preference pair, once they are tokens.
import { MASKED } from '../examples.js';
import type { Finding } from '../report.js';
import { sharedLength } from '../rows/pairs.js';
import type { Draft } from './encoder.js';

/** A sequence's first token is predicted from nothing. */
function firstTarget({ labels }: Draft): number {
  const at = labels.findIndex((label: number, place: number) => place > 0 && label !== MASKED);
  return at < 0 ? labels.length : at;
}

/**
 * One answer's first token may take in the end of the prompt, as a word does the space before it. Both answers then
 * start there, so that they are scored after the same tokens.
 */
export function alignTargets(sides: readonly Draft[]): readonly Draft[] {
  const [chosen, rejected] = sides as [Draft, Draft];
  const start = Math.min(sharedLength(chosen.tokens, rejected.tokens), ...sides.map(firstTarget));
  return sides.map((side) => {
    const end = firstTarget(side);
    if (end === start || end === side.labels.length) return side;
    const labels = Int32Array.from(side.labels);
    labels.set(side.tokens.slice(start, end), start);
    return { ...side, labels };
  });
}

/** Why a pair would prefer nothing, once each side is cut to `maxLength`. */
export function reasonToDrop(sides: readonly Draft[], maxLength: number): Finding | undefined {
  const [chosen, rejected] = sides as [Draft, Draft];
  const shared = sharedLength(chosen.tokens, rejected.tokens);
  if (sides.every(({ tokens, rest }) => tokens.length === shared && !rest)) return 'equalAnswers';
  return shared >= maxLength || sides.some((side) => firstTarget(side) >= maxLength) ? 'equalByCut' : undefined;
}
