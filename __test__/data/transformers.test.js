import { readFileSync } from 'node:fs';
import { Tokenizer } from '../../dist/models/tokenizer.js';
import { hubModel } from '../support/hub.js';
import { load } from './load.js';

const CASES = JSON.parse(readFileSync(new URL('../fixtures/tokens.json', import.meta.url)));
const { folder, hubTest } = await hubModel('HuggingFaceTB/SmolLM2-135M-Instruct', { weights: false });

hubTest("a downloaded tokenizer gives transformers' ids and masks", async (t) => {
  const rows = CASES.map(({ row }) => row);
  const { arrays } = await load(t, rows, { using: Tokenizer.load(folder) });
  t.deepEqual(
    arrays,
    CASES.map(({ tokens, labels }) => ({ tokens, labels })),
  );
});
