// Tokenizers as transformers reads and extends them, and as they are saved.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import { saveDecoder } from '../../dist/index.js';
import { tokenizerDifferences } from '../../dist/text/pretrained/differences.js';
import { Tokenizer } from '../../dist/text/tokenizer.js';
import { fixturePath, open, readJson } from '../models/support.js';
import { scratchFolder } from '../support/scratch.js';

const { texts, added, addedText, bases, cases } = readJson(fixturePath('..', 'tokenizers.json'));

function write(t, files) {
  const folder = scratchFolder(t);
  for (const [name, fields] of Object.entries(files)) writeFileSync(join(folder, name), JSON.stringify(fields));
  return folder;
}

const folderOf = (t, { base, files }) => write(t, { 'tokenizer.json': bases[base], ...files });
const idsOf = (tokenizer, some) => some.map((text) => [...tokenizer.encode(text)]);

test('every way to declare tokens and spaces gives the ids of transformers', (t) => {
  for (const [name, entry] of Object.entries(cases)) {
    const folder = folderOf(t, entry);
    const tokenizer = Tokenizer.load(folder);
    const { ids, eos, size, plain, withAdded } = entry;
    t.deepEqual(idsOf(tokenizer, texts), ids, name);
    t.deepEqual([tokenizer.eosId ?? null, tokenizer.vocabularySize], [eos, size], name);
    t.is(tokenizer.decode(ids[3], { skipSpecialTokens: true }), plain, name);
    t.deepEqual(idsOf(Tokenizer.from({ folder, addTokens: added }), [addedText]), [withAdded], name);
  }
});

test('the order of the keys in tokenizer.json makes no difference', (t) => {
  const entry = cases['Llama, not legacy'];
  const reversed = Object.fromEntries(Object.entries(bases.pieces).reverse());
  t.deepEqual(idsOf(Tokenizer.load(write(t, { ...entry.files, 'tokenizer.json': reversed })), texts), entry.ids);
});

test("Llama's class does not replace the steps of a file that is not like Llama's", (t) => {
  const [, marksSpaces] = bases.pieces.normalizer.normalizers;
  for (const changes of [{ normalizer: marksSpaces }, { pre_tokenizer: { type: 'Digits', individual_digits: true } }]) {
    const file = { 'tokenizer.json': { ...bases.pieces, ...changes } };
    const [alone, classed] = [file, { ...file, ...cases['Llama, not legacy'].files }].map((files) => write(t, files));
    t.deepEqual(idsOf(Tokenizer.load(classed), texts), idsOf(Tokenizer.load(alone), texts));
  }
});

test('a saved tokenizer.json gives those ids by itself, and the other files agree with it', async (t) => {
  for (const [name, entry] of Object.entries(cases)) {
    const decoder = await open(t, fixturePath('llama'));
    decoder.tokenizerSource = { folder: folderOf(t, entry), addTokens: added };
    const out = join(scratchFolder(t), 'out');
    saveDecoder(decoder, out);
    const json = readJson(out, 'tokenizer.json');
    for (const folder of [out, write(t, { 'tokenizer.json': json })]) {
      t.deepEqual(idsOf(Tokenizer.load(folder), [addedText]), [entry.withAdded], name);
    }
    const config = readJson(out, 'tokenizer_config.json');
    t.deepEqual(
      config.added_tokens_decoder,
      Object.fromEntries(json.added_tokens.map(({ id, ...token }) => [id, token])),
      name,
    );
    t.is(readJson(out, 'added_tokens.json')['<two words>'], entry.withAdded.at(-1), name);
    t.false(Array.isArray(config.extra_special_tokens), name);
  }
});

test('a saved config says nothing that a reader would follow away from tokenizer.json', async (t) => {
  const plain = { tokenizer_class: 'PreTrainedTokenizerFast', model_input_names: ['input_ids', 'attention_mask'] };
  for (const [name, fields] of Object.entries({
    'a step that the class lacks': plain,
    'saved by transformers 5': plain,
    Mistral: { ...plain, eos_token: '</s>', padding_side: 'left' },
    'Llama with other framing': { tokenizer_class: 'LlamaTokenizer', add_bos_token: true, add_eos_token: false },
    Qwen: { tokenizer_class: 'Qwen2Tokenizer' },
    'Qwen3.5': { tokenizer_class: 'Qwen3_5Tokenizer' },
  })) {
    const decoder = await open(t, fixturePath('llama'));
    decoder.tokenizerSource = { folder: folderOf(t, cases[name]) };
    const out = join(scratchFolder(t), 'out');
    saveDecoder(decoder, out);
    t.like(readJson(out, 'tokenizer_config.json'), fields, name);
  }
});

test('a token that is blank or a list is refused, and the advised ones are added', (t) => {
  const folder = folderOf(t, cases.Qwen);
  for (const wrong of ['', ' ', '<b> <c>', '[INST] [/INST]', '["<b>"']) {
    const { message } = t.throws(() => Tokenizer.from({ folder, addTokens: ['<a>', wrong] }), { code: 'argument' });
    const addTokens = /'(.*)'$/.exec(message)[1].split(',');
    const { size } = cases.Qwen;
    t.deepEqual([...Tokenizer.from({ folder, addTokens }).encode(addTokens.join(''))], [size, size + 1]);
  }
});

test('what the other files change about tokenizer.json is said in words', (t) => {
  const said = (name) => tokenizerDifferences({ folder: folderOf(t, cases[name]) }).join('; ');
  t.regex(said('the older list'), /reads <y>, <x> as/);
  t.regex(said('Llama, not legacy'), /^the space before.*LlamaTokenizer$/);
  for (const name of ['Mistral', 'a step that the class lacks', 'older files beside a newer config'])
    t.notRegex(said(name), /now reads|the space|eos_token/);
});

test("a class's EOS comes before config.json's id if the model has it, and that is said in words", (t) => {
  const { base, files, eos } = cases['GPT-2 without names'];
  const own = bases[base];
  const withConfig = (fields, json = own) =>
    write(t, { ...files, 'tokenizer.json': json, 'config.json': { model_type: 'gpt2', bos_token_id: eos, ...fields } });
  const read = (folder) => [Tokenizer.load(folder).eosId, tokenizerDifferences({ folder })];
  t.deepEqual(read(withConfig({ eos_token_id: eos })), [eos, []]);
  t.deepEqual(read(withConfig({ eos_token_id: 3 })), [
    eos,
    ['eos_token is now <|endoftext|>, the default of the class GPT2Tokenizer'],
  ]);
  t.deepEqual(read(withConfig({ eos_token_id: 3, vocab_size: eos })), [3, []]);
  const renamed = JSON.parse(JSON.stringify(own).replaceAll('<|endoftext|>', '<|stop|>'));
  t.deepEqual(read(withConfig({ eos_token_id: 3 }, renamed)), [3, []]);
});

test('a config in UTF-16 is saved in UTF-8', async (t) => {
  const folder = folderOf(t, cases.Qwen);
  const config = cases.Qwen.files['tokenizer_config.json'];
  writeFileSync(join(folder, 'tokenizer_config.json'), `\uFEFF${JSON.stringify(config)}`, 'utf16le');
  const decoder = await open(t, fixturePath('llama'));
  decoder.tokenizerSource = { folder };
  saveDecoder(decoder, join(folder, 'out'));
  t.is(readJson(folder, 'out', 'tokenizer_config.json').tokenizer_class, config.tokenizer_class);
});
