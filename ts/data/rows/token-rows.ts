// Rows that say for each token, or for each stretch of text, whether it is a target.
import { badInput, quoted } from '../../support/bad-input.js';
import { isRecord } from '../../support/files.js';
import { MASKED } from '../examples.js';
import { asList, asText, type Field, numberIn } from './fields.js';
import type { Reading } from './reading.js';
import type { Row, SegmentedRow } from './row.js';

/** TRL's. */
const USUAL_MASKS = ['completion_mask', 'assistant_masks'];
/** A 1 marks a target in all of them. */
const TARGET_MASKS: ReadonlySet<string> = new Set([
  ...USUAL_MASKS,
  ...['loss_mask', 'loss_masks', 'label_mask', 'labels_mask', 'target_mask', 'train_mask', 'response_mask'],
  ...['assistant_mask', 'assistant_tokens_mask', 'completion_masks', 'action_mask', 'loss_weights', 'weights'],
]);

export const TOKEN_EXTRAS = ['labels', 'attention_mask', ...TARGET_MASKS];

/** Names that may say which tokens are targets, but not in one way. */
const MAY_MASK = /mask|^(labels?|target)_ids$|^(prompt|context|source|prefix)_len(gth)?$|^answer_start/i;

export function asIds(field: Field): number[] {
  const ids = asList(field, 'token ids');
  const bad = ids.findIndex((id) => !Number.isSafeInteger(id));
  if (bad >= 0) throw badInput(`${field.name}[${bad}] is ${quoted(ids[bad])}, but must be a whole number`);
  return ids as number[];
}

function asMask(field: Field, length: number): unknown[] {
  const mask = asList(field, 'zeros and ones');
  if (mask.length === length && mask.every((flag) => flag === 0 || flag === 1 || typeof flag === 'boolean'))
    return mask;
  throw badInput(`${field.name} must hold a 0 or a 1 for each of the ${length} input_ids`);
}

function checkNothingElseMasks(reading: Reading): void {
  for (const { field } of reading.unread().map(({ remark }) => remark)) {
    if (field === undefined || field === 'special_tokens_mask' || !MAY_MASK.test(field)) continue;
    const mapping = /mask/i.test(field)
      ? `If a 1 in it marks a target, give ${reading.columnsWith({ loss_mask: field })}`
      : `Say that in "labels", where ${MASKED} masks a token`;
    const fix = `${mapping}; to train on every token, give ${reading.without(field)}`;
    throw badInput(`${quoted(field)} may say which tokens are targets, but trainers differ on how. ${fix}`);
  }
}

export function readTokens(reading: Reading): Extract<Row, { form: 'tokens' }> {
  const given = (field: string) => (reading.peek(field) ?? '') !== '';
  const tokens = asIds(reading.take('input_ids'));
  let labels = given('labels') ? asIds(reading.take('labels')) : tokens;
  if (labels.length !== tokens.length) {
    const fix = `Give each token a label, and ${MASKED} to mask it`;
    throw badInput(`there are ${tokens.length} input_ids but ${labels.length} labels. ${fix}`);
  }
  const attended = given('attention_mask') ? asMask(reading.take('attention_mask'), tokens.length) : undefined;
  for (const { field, name } of reading.filled(TARGET_MASKS)) {
    const mask = asMask(reading.take(field), tokens.length);
    labels = labels.map((label, at) => (mask[at] ? label : MASKED));
    reading.remark(USUAL_MASKS.includes(field) ? 'context' : 'masked', `has its targets chosen by ${name}`);
  }
  if (labels === tokens) checkNothingElseMasks(reading);
  const unpadded = (ids: number[]) => (attended ? ids.filter((_, at) => attended[at]) : ids);
  return { form: 'tokens', tokens: unpadded(tokens), labels: unpadded(labels) };
}

/** Axolotl's rows without a template. */
export function readSegments(reading: Reading): SegmentedRow {
  const field = reading.take('segments');
  const segments = asList(field, 'segments').map((segment, at) => {
    const name = `${field.name}[${at}]`;
    const label = isRecord(segment) ? numberIn(segment.label) : undefined;
    if (!isRecord(segment) || (label !== 0 && label !== 1))
      throw badInput(`${name} does not say whether it is trained. Write it as {"text": "...", "label": true}`);
    return { text: asText({ name: `"text" in ${name}`, value: segment.text }), isTarget: label === 1 };
  });
  reading.remark('masked', `has its targets chosen by the labels of its ${field.name}`);
  return { form: 'segments', segments };
}
