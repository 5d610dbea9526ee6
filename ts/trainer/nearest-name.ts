// Finds what a misspelt command, flag or option was meant to be.

export const snakeCase = (name: string): string =>
  name
    .replace(/^-+/, '')
    .replace(/([a-z\d])([A-Z])/g, '$1_$2')
    .replaceAll('-', '_')
    .toLowerCase();

/** A name's letters and pairs of letters, with its two ends. */
function piecesOf(name: string): string[] {
  const letters = [...snakeCase(name)];
  return [...letters, ...['^', ...letters].map((letter, at) => letter + (letters[at] ?? '$'))];
}

/** The share of their pieces that two names have in common. Unlike an edit distance, it ties a word to its longer forms. */
function likeness(a: string, b: string): number {
  const [own, others] = [piecesOf(a), piecesOf(b)];
  const total = own.length + others.length;
  const shared = own.filter((piece) => others.includes(piece) && others.splice(others.indexOf(piece), 1));
  return (2 * shared.length) / total;
}

export const nearest = (given: string, names: readonly string[]): string =>
  names.reduce((best, name) => (likeness(given, name) > likeness(given, best) ? name : best));
