// Reading a model's files, with errors that name the file.
import { readFileSync, statSync } from 'node:fs';
import { messageOf, ShardlineError } from '../native/index.js';

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

function statOf(path: string) {
  try {
    return statSync(path);
  } catch {
    return undefined;
  }
}

export const isFile = (path: string): boolean => statOf(path)?.isFile() ?? false;
export const isFolder = (path: string): boolean => statOf(path)?.isDirectory() ?? false;

/** Runs `body`, and turns what the system throws into an 'io' error that says what was being done. */
export function withIoErrors<T>(action: string, body: () => T): T {
  try {
    return body();
  } catch (error) {
    if (error instanceof ShardlineError) throw error;
    throw new ShardlineError('io', `cannot ${action}: ${messageOf(error)}`, { cause: error });
  }
}

/** The text of a UTF-8 file, without its byte-order mark. */
export function readText(path: string): string {
  return withIoErrors(`read ${path}`, () => new TextDecoder().decode(readFileSync(path)));
}

export function readJsonObject(path: string): Record<string, unknown> {
  const text = readText(path);
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new ShardlineError('format', `${path} is not valid JSON: ${messageOf(error)}`);
  }
  if (!isRecord(value)) throw new ShardlineError('format', `${path} must hold a JSON object`);
  return value;
}
