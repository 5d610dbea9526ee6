import { ShardlineError } from '../native/index.js';

/*
 * Note: memory never waits for the garbage collector
 * Node runs native finalizers only when the event loop turns, which it does not do during a step. So whatever holds
 * native memory belongs to the innermost open scope, and is freed when that scope ends.
 */

const openScopes: Set<Owned>[] = [];

/** Something that holds native memory. It is freed by its scope, by `dispose()` or by `using`. */
export abstract class Owned implements Disposable {
  #owner = openScopes.at(-1)?.add(this);
  #disposed = false;

  /** Whether this has been freed. */
  get disposed(): boolean {
    return this.#disposed;
  }

  /** Takes this out of its scope. The caller must dispose of it. */
  keep(): this {
    this.#owner?.delete(this);
    this.#owner = undefined;
    return this;
  }

  /** Frees this now. Doing so again has no effect. */
  dispose(): void {
    if (this.#disposed) return;
    this.#disposed = true;
    this.keep().release();
  }

  /** Calls `dispose`, for `using`. */
  [Symbol.dispose](): void {
    this.dispose();
  }

  /** @internal Moves this from the scope that is ending to the one around it. */
  escape(ending: Set<Owned>): void {
    if (this.#owner === ending) this.keep().#owner = openScopes.at(-1)?.add(this);
  }

  /** @internal */
  protected abstract release(): void;
}

/** Everything owned that a value holds, through arrays, maps, sets and fields. */
function ownedIn(value: unknown, found: Owned[] = [], seen = new Set<object>()): Owned[] {
  if (typeof value !== 'object' || value === null || ArrayBuffer.isView(value) || seen.has(value)) return found;
  seen.add(value);
  if (value instanceof Owned) {
    found.push(value);
    return found;
  }
  const isCollection = Array.isArray(value) || value instanceof Map || value instanceof Set;
  for (const part of isCollection ? value.values() : Object.values(value)) ownedIn(part, found, seen);
  return found;
}

/** Frees everything, newest first, and returns the errors that doing so raised. */
function close(ending: Set<Owned>): unknown[] {
  const errors: unknown[] = [];
  for (const owned of [...ending].reverse()) {
    try {
      owned.dispose();
    } catch (error) {
      errors.push(error);
    }
  }
  return errors;
}

export function refusePromise(result: unknown, what: string): void {
  if (result instanceof Promise) {
    // The callback goes on after its tensors are freed; the error below explains the one that it will meet.
    result.catch(() => {});
    throw new ShardlineError('argument', `${what} takes a synchronous callback; await before or after it`);
  }
}

/**
 * Runs `body` and frees the tensors that it made, also when it throws. What it returns moves to the enclosing scope,
 * and what the backward pass needs lives as long as the result that depends on it.
 */
export function scope<T>(body: () => T): T {
  const owned = new Set<Owned>();
  openScopes.push(owned);
  let result: T;
  try {
    result = body();
    refusePromise(result, 'scope');
  } catch (error) {
    openScopes.pop();
    close(owned);
    throw error;
  }
  openScopes.pop();
  if (owned.size > 0) for (const returned of ownedIn(result)) returned.escape(owned);
  const errors = close(owned);
  if (errors.length > 0) throw errors[0];
  return result;
}
