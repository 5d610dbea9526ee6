// Experts that a pass is given in place of its routers' choice: for each token, each router's in turn.
import { ShardlineError } from '../../native/index.js';
import type { Block } from '../../nn/layers/block.js';
import { MixtureOfExperts } from '../../nn/layers/experts.js';
import { type Device, type Tensor, tensor } from '../../tensor/index.js';

/** In all of a token's places for a router, it leaves the choice to that router. */
export const ROUTERS_CHOICE = -1;

/** A layer with one mixture of experts. */
export interface Router {
  readonly layer: number;
  readonly experts: number;
  readonly topK: number;
  /** Where its experts start among a token's. */
  readonly first: number;
}

export const expertsPerToken = (routers: readonly Router[]): number =>
  routers.reduce((count, { topK }) => count + topK, 0);

export function routersOf(layers: readonly Block[]): Router[] {
  const routers: Router[] = [];
  for (const [layer, block] of layers.entries()) {
    const [mixture, another] = block.modules().filter((module) => module instanceof MixtureOfExperts);
    if (!mixture || another) continue;
    const { experts, routing } = mixture.options;
    routers.push({ layer, experts, topK: routing.topK, first: expertsPerToken(routers) });
  }
  return routers;
}

export function checkExperts(given: Int32Array, tokens: number, routers: readonly Router[]): void {
  const width = expertsPerToken(routers);
  if (!(given instanceof Int32Array) || given.length !== tokens * width) {
    const rule = `an Int32Array with ${width} for each of its ${tokens} tokens, as a sampler records them`;
    throw new ShardlineError('shape', `a batch has ${given.length} experts, but needs ${rule}`);
  }
  for (let token = 0; token < tokens; token++) {
    for (const { layer, experts, topK, first } of routers) {
      const start = token * width + first;
      if (isChoice(given, start, topK, experts)) continue;
      const found = `token ${token} is given the experts [${given.subarray(start, start + topK)}] in layer ${layer}`;
      throw new ShardlineError('index', `${found}; give different ones below ${experts}, or ${ROUTERS_CHOICE} for all`);
    }
  }
}

function isChoice(given: Int32Array, start: number, count: number, experts: number): boolean {
  const isLeftOpen = given[start] === ROUTERS_CHOICE;
  for (let at = start; at < start + count; at++) {
    const expert = given[at] as number;
    if (isLeftOpen ? expert !== ROUTERS_CHOICE : expert < 0 || expert >= experts) return false;
    if (!isLeftOpen && given.indexOf(expert, start) !== at) return false;
  }
  return true;
}

/** i32 [rows, topK] by layer. `places` has each row's token, unless every token has a row. */
export function expertsByLayer(
  given: Int32Array,
  routers: readonly Router[],
  places: Int32Array | undefined,
  device: Device,
): Map<number, Tensor> {
  const width = expertsPerToken(routers);
  const entries = routers.map(({ layer, topK, first }) => {
    const rows = places?.length ?? given.length / width;
    const own = new Int32Array(rows * topK);
    for (let row = 0; row < rows; row++) {
      const start = (places?.[row] ?? row) * width + first;
      for (let choice = 0; choice < topK; choice++) own[row * topK + choice] = given[start + choice] as number;
    }
    return [layer, tensor(own, { device }).reshape([rows, topK])] as const;
  });
  return new Map(entries);
}
