// The model's side of generation: one pass over pieces of several texts.
import { exchangeJson } from '../../distributed/job/exchange-json.js';
import type { Group } from '../../distributed/job/group.js';
import { keepsWeights } from '../../distributed/sharding/keep-whole.js';
import { Experts } from '../../nn/layers/experts.js';
import { KeyCache } from '../../nn/mixers/key-cache.js';
import { batches, Mixer } from '../../nn/mixers/mixer.js';
import type { AnyModule } from '../../nn/module.js';
import type { Parameter } from '../../nn/parameter.js';
import { joined, offsetsOf } from '../../support/arrays.js';
import type { Version } from '../../tensor/autograd/version.js';
import { type Device, memoryUse, noGrad, scope, type Tensor, tensor } from '../../tensor/index.js';
import { concat, indexSelect } from '../../tensor/ops/general.js';
import { DTYPE_BYTES, sizeOf } from '../../tensor/tensor.js';
import type { Decoder, DecoderOutput } from '../decoder.js';
import type { Past } from '../pass/documents.js';
import { expertsPerToken } from '../pass/given-experts.js';
import { ShardedDecoder } from '../sharded/sharded-decoder.js';
import { type Choice, chooseTokens, type Draw } from './sampling.js';

/** Whole weights may take this share of the memory that is free. The cache and the passes need the rest. */
const WEIGHTS_SHARE = 1 / 3;

/** The next tokens of a text. */
export interface Piece extends Past {
  readonly tokens: readonly number[];
  /** If the text ends here, and a token is to follow. */
  readonly draw?: Draw;
}

export interface PieceResult {
  readonly choice?: Choice;
  readonly experts?: Int32Array;
}

export function inEvaluation<T>(modules: readonly AnyModule[], body: () => T): T {
  const training = modules.filter((module) => module.training);
  for (const module of training) module.training = false;
  try {
    return scope(() => noGrad(body));
  } finally {
    for (const module of training) module.training = true;
  }
}

const isGathered = ({ placement: { ranks = 1, offload } }: Parameter): boolean => ranks > 1 || offload === 'weights';

export class Passes {
  readonly decoder: Decoder;
  readonly cache = new KeyCache();
  /** The ranks that must run each pass together. */
  readonly group: Group | undefined;
  /** Whether a pass takes more than one text. */
  readonly batches: boolean;
  /** Whether a text may be cut into pieces anywhere. */
  readonly isCausal: boolean;
  /** 0 unless experts are recorded. */
  readonly expertsPerToken: number;
  readonly #sharded: ShardedDecoder | undefined;
  readonly #modules: readonly AnyModule[];
  #keepsWeights = false;
  /** The head with its adapter's columns, and the versions of the values that it was made of. */
  #head: { readonly versions: readonly Version[]; weight?: Tensor } | undefined;

  constructor(model: ShardedDecoder | Decoder, recordsExperts = false) {
    this.#sharded = model instanceof ShardedDecoder ? model : undefined;
    this.decoder = model instanceof ShardedDecoder ? model.model : model;
    this.group = this.#sharded?.mesh.data;
    this.#modules = this.decoder.modules();
    const mixers = this.#modules.filter((module) => module instanceof Mixer);
    // A mixer that is called for each text would exchange its experts' rows more often on some ranks than on others.
    const suits = (mixer: Mixer): boolean => batches(mixer) || !mixer.modules().some((part) => part instanceof Experts);
    this.batches = this.decoder.layers.every(batches) && mixers.every(suits);
    this.isCausal = mixers.every(({ isCausal }) => isCausal);
    this.expertsPerToken = recordsExperts ? expertsPerToken(this.decoder.routers) : 0;
  }

  get device(): Device {
    return this.decoder.head.weight.device;
  }

  /** Collective. Until `release`, weights are gathered only once: if `wanted`, or by default if all ranks have the room. */
  hold(wanted: boolean | undefined, limit = memoryUse(this.device).limit): void {
    const { group, device } = this;
    const gathered = this.decoder.parameters().filter(isGathered);
    if (!group || (group.size === 1 && gathered.length === 0)) return;
    const bytes = gathered.reduce((sum, { localShape, dtype }) => sum + sizeOf(localShape) * DTYPE_BYTES[dtype], 0);
    const neighbours = device === 'cpu' ? group.hosts.filter((host) => host === group.hosts[group.rank]).length : 1;
    const fits = bytes <= WEIGHTS_SHARE * (limit / neighbours - memoryUse(device).live);
    this.#keepsWeights = exchangeJson(group, 'the room for whole weights', wanted ?? fits).every(Boolean);
  }

  /** Frees the cache, and the weights that only generation has kept whole. */
  release(): void {
    this.cache.clear();
    this.#head?.weight?.dispose();
    this.#head = undefined;
    if (this.#keepsWeights && !this.#modelKeepsWeights)
      for (const one of this.decoder.parameters()) one.kept = undefined;
    this.#keepsWeights = false;
  }

  /** Collective. There may be no pieces. */
  run(pieces: readonly Piece[]): PieceResult[] {
    const boundaries = offsetsOf(pieces.map(({ tokens }) => tokens.length));
    const tokens = joined(
      Int32Array,
      pieces.map((piece) => piece.tokens),
    );
    const lastRows = Int32Array.from(
      pieces.flatMap(({ draw }, index) => (draw ? (boundaries[index + 1] ?? 0) - 1 : [])),
    );
    const pass = (decoder: Decoder) => {
      const { hidden, routings } = decoder.call({
        tokens,
        boundaries,
        past: pieces,
        cache: this.batches ? this.cache : undefined,
      });
      if (lastRows.length === 0) return { routings };
      const last = indexSelect(hidden, 0, tensor(lastRows, { device: hidden.device }));
      return { routings, logits: decoder.head.exactLogits(last, this.#widenedHead()) };
    };
    return inEvaluation(this.#modules, () => {
      const keeps = this.#keepsWeights || this.#modelKeepsWeights;
      const { routings, logits } = this.#sharded ? this.#sharded.infer(pass, keeps) : pass(this.decoder);
      const recorded = this.#recorded(routings);
      const choices = (
        logits
          ? chooseTokens(
              logits,
              pieces.flatMap(({ draw }) => draw ?? []),
            )
          : []
      ).values();
      const experts = recorded?.read() as Int32Array | undefined;
      const at = (index: number): number => (boundaries[index] ?? 0) * this.expertsPerToken;
      return pieces.map(({ draw }, index) => ({
        choice: draw && choices.next().value,
        experts: experts?.slice(at(index), at(index + 1)),
      }));
    });
  }

  /** Nothing is held where weights are gathered for each pass, to save memory. */
  #widenedHead(): { weight?: Tensor } | undefined {
    const { head } = this.decoder;
    const isWhole = !isGathered(head.weight) || this.#keepsWeights || this.#modelKeepsWeights;
    if (!head.lora || !isWhole) return undefined;
    const versions = head.parameters().map(({ version }) => version);
    if (this.#head?.versions.every((version, at) => version === versions[at])) return this.#head;
    this.#head?.weight?.dispose();
    this.#head = { versions };
    return this.#head;
  }

  get #modelKeepsWeights(): boolean {
    return keepsWeights(this.#sharded?.keepsWhole ?? 'none');
  }

  /** Nothing, if a family's own block does not say what its router decided. */
  #recorded(routings: DecoderOutput['routings']) {
    if (this.expertsPerToken === 0 || routings.length !== this.decoder.routers.length) return undefined;
    return concat(
      routings.map(({ experts }) => experts),
      1,
    );
  }
}
