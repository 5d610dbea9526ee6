/** A save in flight, which reads weights and optimizer state where they lie. */
export interface Snapshot {
  /** Copies what it has not read yet. */
  detach(): void;
}

export const attachedSnapshots = new Set<Snapshot>();

/** Whatever changes weights or optimizer state in place calls this first. */
export function detachSnapshots(): void {
  for (const snapshot of attachedSnapshots) snapshot.detach();
  attachedSnapshots.clear();
}
