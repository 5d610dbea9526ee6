// @huggingface/jinja ignores the argument of strip, lstrip and rstrip and takes off all white space, so Qwen3's
// `content.lstrip('\n')` would lose a leading space that transformers keeps. Such calls go to these functions instead.
import { isRecord } from '../records/files.js';

function stripper(left: boolean, right: boolean) {
  return (text: string, characters: string): string => {
    const all = [...text];
    const kept = (character: string) => !characters.includes(character);
    if (!all.some(kept)) return '';
    return all.slice(left ? all.findIndex(kept) : 0, right ? all.findLastIndex(kept) + 1 : undefined).join('');
  };
}

/** To be passed to the template as variables. */
export const STRIP_FUNCTIONS = {
  python_strip: stripper(true, true),
  python_lstrip: stripper(true, false),
  python_rstrip: stripper(false, true),
};

/** Rewrites `text.strip(characters)` as `python_strip(text, characters)` throughout a parsed template. */
export function redirectStripCalls(node: unknown): void {
  if (typeof node !== 'object' || node === null) return;
  for (const child of node instanceof Map ? node.values() : Object.values(node)) redirectStripCalls(child);
  if (!isRecord(node) || node.type !== 'CallExpression') return;
  const { callee, args } = node;
  if (!isRecord(callee) || !isRecord(callee.property) || !Array.isArray(args) || args.length !== 1) return;
  const name = `python_${callee.property.value}`;
  if (name in STRIP_FUNCTIONS)
    Object.assign(node, { callee: { type: 'Identifier', value: name }, args: [callee.object, ...args] });
}
