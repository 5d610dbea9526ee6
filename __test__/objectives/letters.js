// The fixtures' tiny models with a tokenizer of their 24 ids: 23 letters and an end token.
import { cpSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fixturePath, readJson } from '../models/support.js';

/** TRL's results, with the tokenizer and the pairs that they are for. */
export const DPO = readJson(fixturePath('..', 'dpo.json'));

export function writeLetters(folder) {
  const config = { tokenizer_class: 'PreTrainedTokenizerFast', eos_token: DPO.end, pad_token: DPO.end };
  writeFileSync(join(folder, 'tokenizer.json'), JSON.stringify(DPO.tokenizer));
  writeFileSync(join(folder, 'tokenizer_config.json'), JSON.stringify(config));
  return folder;
}

export function letterModel(folder, name) {
  cpSync(fixturePath(name), folder, { recursive: true });
  return writeLetters(folder);
}
