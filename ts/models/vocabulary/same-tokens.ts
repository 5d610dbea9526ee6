import { badInput, quoted } from '../../support/bad-input.js';
import type { PretrainedDecoder } from '../pretrained.js';
import { checkPredictsTokens } from '../score-head.js';
import { usableTokenizer } from '../text-files.js';

/**
 * Refuses an `other` model, such as a teacher, unless each id is the same token to both. `name` is for the error. Returns
 * over how many first ids their logits can be compared: all if they have equally many, and else the tokenizer's.
 */
export function checkSameTokens(own: PretrainedDecoder, other: PretrainedDecoder, name: string): number {
  checkPredictsTokens(other, name, 'give a causal model');
  const [ownRows, otherRows] = [own.config.vocabularySize, other.config.vocabularySize];
  const [ours, theirs] = [usableTokenizer(own), usableTokenizer(other)];
  const fix = "Give one with the trained model's tokenizer";
  if (!ours || !theirs) {
    if (ownRows === otherRows) return ownRows;
    const lack = 'and without both tokenizers nothing says which of them are the same';
    throw badInput(`${name} has ${otherRows} tokens and the trained model ${ownRows}, ${lack}. ${fix}`);
  }
  for (let id = 0; id < Math.max(ours.vocabularySize, theirs.vocabularySize); id++) {
    const [token, otherToken] = [ours.tokenOf(id), theirs.tokenOf(id)];
    if (token === otherToken) continue;
    const [here, there] = [token, otherToken].map((text) => (text === undefined ? 'no token' : quoted(text)));
    throw badInput(
      `${name} has other tokens: the id ${id} is ${there} to it, but ${here} to the trained model. ${fix}`,
    );
  }
  const used = Math.min(ours.vocabularySize, ownRows);
  if (otherRows >= used) return ownRows === otherRows ? ownRows : used;
  throw badInput(
    `${name} has no row for the token ${quoted(ours.tokenOf(otherRows) ?? '')}. ${fix}, and a row for each`,
  );
}
