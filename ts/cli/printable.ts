// Text from users' files and from models, made safe to show on a terminal.

/** JSON has no escape for DEL or the C1 controls, and terminals obey those too. */
function spelledOut(character: string): string {
  const short = JSON.stringify(character).slice(1, -1);
  return short === character ? `\\u{${character.codePointAt(0)?.toString(16)}}` : short;
}

/** Spells out the control characters, except line feeds and tabs. */
export const printable = (text: string): string => text.replace(/[^\P{Cc}\n\t]/gu, spelledOut);

/** Also spells out what would break or reorder a line, or not be seen. The joiner within emoji and scripts stays. */
export const escaped = (text: string): string =>
  text.replace(/(?![\u200C\u200D])[\\\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, spelledOut);
