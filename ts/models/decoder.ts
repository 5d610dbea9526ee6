import type { DividedTokens } from '../distributed/context/divided-tokens.js';
import { checkOptions, ShardlineError } from '../native/index.js';
import type { Block, BlockOutput } from '../nn/layers/block.js';
import { Dropout, type RowKeys } from '../nn/layers/dropout.js';
import { Experts, type Routing } from '../nn/layers/experts.js';
import type { KeyCache } from '../nn/mixers/key-cache.js';
import { batches, type Documents, Mixer, positionsOf } from '../nn/mixers/mixer.js';
import { type Rotary, rotariesIn } from '../nn/mixers/rotary.js';
import { type AnyModule, Module } from '../nn/module.js';
import { scope, Tensor, tensor } from '../tensor/index.js';
import { isMeta } from '../tensor/meta.js';
import { indexSelect } from '../tensor/ops/general.js';
import { rowKeys } from '../tensor/ops/layers.js';
import { checkParts, type DecoderConfig, type DecoderParts } from './decoder-parts.js';
import { Head } from './head.js';
import { Input } from './input.js';
import { dividedLayout } from './pass/divided-layout.js';
import { continuedLayout, type Layout, type Past, wholeLayout } from './pass/documents.js';
import { checkExperts, expertsByLayer, type Router, routersOf } from './pass/given-experts.js';
import { checkGroups, routingOfTokens, sharingLayout } from './pass/shared-starts.js';
import { tileCount, tilesFor } from './pass/tiling.js';

/** Documents laid end to end. */
export interface DecoderInput {
  /** The documents' token ids. */
  readonly tokens: Int32Array;
  /** Where each document starts, and then the number of tokens. */
  readonly boundaries: readonly number[];
  /** Keys dropout: the run's seed, and a number for each document that no other in the run has. */
  readonly random?: { readonly seed: number; readonly exampleIds: readonly number[] };
  /** How many consecutive documents each example has. What those start with in common is computed once, where that is exact. */
  readonly groups?: readonly number[];
  /** For each token, the experts to take in place of the routers' choice, as a `Sampler` records them. */
  readonly experts?: Int32Array;
  /** @internal For generation: what each document goes on after. */
  readonly past?: readonly Past[];
  /** @internal For generation with more than one document. */
  readonly cache?: KeyCache;
  /** @internal The pass then computes, and gives, only this rank's rows. */
  readonly divided?: DividedTokens;
  /** @internal For spread experts: the most tiles that any of their ranks wants. */
  readonly agreedTiles?: number;
}

/** What `pack` or `rowsOf` gives serves as input too. */
const BATCH_FIELDS = ['labels', 'exampleIds', 'targets', 'targetCounts'] as const;
type InputOrBatch = DecoderInput & Partial<Record<(typeof BATCH_FIELDS)[number], unknown>>;
const INTERNAL_FIELDS = ['past', 'cache', 'divided', 'agreedTiles'] as const;
const INPUT_FIELDS = [
  'tokens',
  'boundaries',
  'random',
  'groups',
  'experts',
  ...INTERNAL_FIELDS,
  ...BATCH_FIELDS,
] as const;

/** What a function that runs in place of a layer is given. */
export interface LayerInput {
  /** The layer's number, from 0. */
  readonly index: number;
  /** The layer, with its parameters at hand. */
  readonly layer: Block;
  /** Its input, [tokens, hidden]. */
  readonly hidden: Tensor;
  /** The layer's own computation. */
  run(hidden: Tensor): Tensor;
}

/** What calling a decoder gives. `decoder.head.call(hidden)` makes logits of it. */
export interface DecoderOutput {
  /** [tokens, hidden], before the head. */
  hidden: Tensor;
  /** One per expert layer. */
  routings: Routing[];
  /** For the head, if it has an adapter with dropout. */
  keys?: RowKeys;
}

/** A causal language model, around the blocks that its family builds. It knows nothing of ranks: sharding is applied to it. */
export class Decoder extends Module<[input: DecoderInput, aroundLayer?: (call: LayerInput) => Tensor], DecoderOutput> {
  /** The embeddings. */
  readonly input: Input;
  /** In the order in which they run. */
  readonly layers: readonly Block[];
  /** The last norm and the output weight. */
  readonly head: Head;
  /** Its sizes. */
  readonly config: DecoderConfig;
  readonly #routers: readonly Router[];
  readonly #rotaries: readonly Rotary[];

  /** @internal */
  constructor(parts: DecoderParts) {
    checkParts(parts);
    super();
    this.config = parts.config;
    this.input = new Input(parts.config, parts.embedding);
    this.layers = [...parts.layers];
    this.head = new Head(parts.config, parts.head, this.input.tokens.weight);
    this.#routers = routersOf(this.layers);
    this.#rotaries = rotariesIn(this);
  }

  /** @internal The routed experts of each layer that has any. */
  get expertLayers(): Experts[] {
    return this.modules().filter((module) => module instanceof Experts);
  }

  /** @internal The parts that run one after another. */
  stages(): AnyModule[] {
    return [this.input, ...this.layers, this.head];
  }

  /** @internal The layers that can be given their experts. */
  get routers(): readonly Router[] {
    return this.#routers;
  }

  /** @internal Whether the same tokens give other results at the start of a document of one length than of the other. */
  differsBetween(length: number, other: number): boolean {
    return this.#rotaries.some((rotary) => rotary.differsBetween(length, other));
  }

  /** Runs all but the head. `aroundLayer` runs in place of each layer, and returns the next hidden state. */
  protected forward(input: DecoderInput, aroundLayer?: (call: LayerInput) => Tensor): DecoderOutput {
    checkOptions("Decoder's call", input as InputOrBatch, INPUT_FIELDS);
    checkOptions("Decoder's random", input.random, ['seed', 'exampleIds']);
    const { tokens, boundaries, groups, experts, past, cache, divided } = input;
    if (groups) checkGroups(groups, boundaries.length - 1);
    if (experts) checkExperts(experts, tokens.length, this.#routers);
    // The caller's function expects a row for each token.
    const sharing = aroundLayer || divided ? undefined : this.#sharingLayout(input);
    const layout =
      sharing ??
      (divided && dividedLayout(tokens, divided)) ??
      (past ? continuedLayout(tokens, boundaries, past, cache) : wholeLayout(tokens, boundaries));
    const documents = this.#documentsOf(layout, input);
    const { device } = documents.positions;
    const given = experts && expertsByLayer(experts, this.#routers, layout.places, device);
    const ownTiles = past ? 0 : tileCount(boundaries, layout.tokens.length, device);
    const tiles = this.layers.map((layer) => tilesFor(layer, ownTiles, input.agreedTiles));
    const { hidden, routings } = this.#runLayers(layout.tokens, documents, given, tiles, aroundLayer);
    const rows = sharing && documents.whole?.rows;
    if (rows)
      return { hidden: indexSelect(hidden, 0, rows), routings: routings.map((one) => routingOfTokens(one, rows)) };
    return { hidden, routings, ...(this.head.lora?.dropout.probability && { keys: documents.keys }) };
  }

  #runLayers(
    ids: Int32Array,
    documents: Documents & { positions: Tensor },
    experts: ReadonlyMap<number, Tensor> | undefined,
    tiles: readonly Documents['tiles'][],
    aroundLayer: ((call: LayerInput) => Tensor) | undefined,
  ): DecoderOutput {
    const { positions, keys } = documents;
    const routings: Routing[] = [];
    let [hidden, shared] = this.input.withParameters(() => {
      const tokens = tensor(ids, { device: positions.device });
      const embedded = this.input.call(tokens, positions, keys);
      return [viewOf(embedded), this.input.sideInputs?.call(embedded, { tokens, ids, keys }) ?? {}] as const;
    });
    for (const [index, layer] of this.layers.entries()) {
      using before = hidden;
      const earlier = routings.length;
      const ownKeys = keys && experts ? { ...keys, experts: experts.get(index) } : keys;
      [hidden] = layer.withParameters(() => {
        const run = (x: Tensor): Tensor => {
          const output = checked(layer.call(x, { ...documents, keys: ownKeys, shared, tiles: tiles[index] }), index);
          if (output.routing) routings.push(output.routing);
          for (const [name, part] of Object.entries(output.shared ?? {})) shared = { ...shared, [name]: viewOf(part) };
          return output.hidden;
        };
        const after = aroundLayer ? aroundLayer({ index, layer, hidden: before, run }) : run(before);
        // What the loss and later layers need is returned too, so that it outlives this scope.
        return [viewOf(after), routings.slice(earlier), shared] as const;
      });
    }
    return { hidden, routings };
  }

  /** A plan shares nothing, since its tokens are made up and it looks for the worst case. */
  #sharingLayout({ tokens, boundaries, groups, experts }: DecoderInput): Layout | undefined {
    if (!groups?.some((count) => count > 1) || isMeta(this.head.weight.device)) return undefined;
    const isExact = (module: AnyModule): boolean =>
      module instanceof Mixer
        ? batches(module) && module.isCausal
        : !(module instanceof Dropout && module.training && module.probability > 0);
    if (!this.layers.every(batches) || !this.modules().every(isExact)) return undefined;
    return sharingLayout({ tokens, boundaries, groups, experts }, (one, other) => this.differsBetween(one, other));
  }

  #documentsOf(layout: Layout, { random, experts }: DecoderInput): Documents & { positions: Tensor } {
    const [{ tokens, boundaries, wholeBoundaries, lengths, sources }, { maxPositions }] = [layout, this.config];
    const { device } = this.head.weight;
    const places = positionsOf(boundaries, tokens.length, wholeBoundaries);
    if (this.input.positions && places.some((place) => place >= maxPositions)) {
      throw new ShardlineError('index', `a document is longer than the model's ${maxPositions} positions; shorten it`);
    }
    const exampleIds = new Float64Array(tokens.length);
    for (const [part, end] of boundaries.slice(1).entries()) {
      const document = sources?.[part] ?? part;
      exampleIds.fill(random?.exampleIds[document] ?? document, boundaries[part], end);
    }
    return scope(() => {
      const positions = tensor(places, { device });
      const tables = this.#rotaries.map((rotary) => ({
        rotary,
        angles: rotary.anglesAt(positions, boundaries, lengths),
      }));
      const hasKeys = this.training || experts;
      const keys = hasKeys ? { seed: random?.seed ?? 0, rows: rowKeys(exampleIds, places, device) } : undefined;
      return { boundaries, positions, tables, keys, ...layout.earlier(device) };
    });
  }
}

/** A layer's input is freed after it, so what may be that very tensor goes on as a view. */
const viewOf = (x: Tensor): Tensor => x.reshape(x.shape);

function checked(output: BlockOutput, index: number): BlockOutput {
  if (output?.hidden instanceof Tensor) return output;
  throw new ShardlineError('model', `the block of layer ${index} must return { hidden }, with a tensor`);
}
