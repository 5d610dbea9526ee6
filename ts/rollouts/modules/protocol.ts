// What a rank and the process of a user's module tell each other.

/** The process's one argument. */
export interface ModuleSetup {
  readonly path: string;
  /** The option that names the module, which says how its exports are read. */
  readonly kind: 'reward' | 'tools';
  /** The time limit of a call. */
  readonly seconds: number;
}

export interface Offer {
  readonly name: string;
  /** A tool's definition, as chat templates take it. */
  readonly definition?: unknown;
}

export interface Call {
  readonly name: string;
  /** A tool's arguments, or what a reward gets besides the row. */
  readonly input: unknown;
  /** As JSON. */
  readonly row: string;
}

/** A failure reads after the function's name, as in "threw TypeError: ...". */
export type Outcome = { readonly value: number | string } | { readonly failure: string; readonly isLate?: boolean };

export type Reply =
  | { readonly kind: 'loaded'; readonly offers: Offer[] }
  | { readonly kind: 'refused'; readonly message: string }
  | { readonly kind: 'started'; readonly id: number }
  | { readonly kind: 'ended'; readonly id: number; readonly outcome: Outcome }
  /** With `wasIdle`, the thread had next to nothing to do meanwhile, so no other call has held this one up. */
  | { readonly kind: 'late'; readonly id: number; readonly wasIdle: boolean }
  | { readonly kind: 'crashing'; readonly message: string };

/** `setTimeout` takes a longer delay for 1 ms. */
export const delayOf = (seconds: number): number => Math.min(seconds * 1000, 2 ** 31 - 1);
