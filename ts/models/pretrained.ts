import type { StoredTensor } from '../safetensors/reader.js';
import { Tokenizer } from '../text/tokenizer.js';
import type { TokenizerSource } from '../text/tokenizer-files.js';
import { Decoder } from './decoder.js';
import type { Family } from './families/family.js';
import type { Multimodal } from './families/multimodal.js';
import type { ModelSettings } from './families/registry.js';
import type { WeightsSource } from './weights/model-weights.js';
import { findLoadedNames, findStoredNames, type StoredNames } from './weights/stored-names.js';

/** What a model's folder says about it. */
export interface ModelSource extends ModelSettings, WeightsSource {
  /** Whether the files overrule a config that ties the head to the embedding. */
  readonly untied?: boolean;
  /** Whether the files have a score head in place of the usual one. */
  readonly isRewardModel: boolean;
  readonly configText: string;
  readonly rawConfig: Readonly<Record<string, unknown>>;
  readonly eosTokens: readonly number[];
  /** Empty for a model that starts from scratch. */
  readonly tensors: ReadonlyMap<string, StoredTensor>;
}

/** A decoder from a Hugging Face folder. `loadDecoder` makes one. */
export class PretrainedDecoder extends Decoder {
  /** The absolute path of the model's files. */
  readonly folder: string;
  /** @internal How they hold weights that are not plain floats, if they have any. */
  readonly fileQuantization: WeightsSource['fileQuantization'];
  /** @internal */
  readonly family: Family;
  /** @internal What this text model is nested in, if anything. */
  readonly multimodal: Multimodal | undefined;
  /** @internal The fields that the family has read. */
  readonly textFields: Readonly<Record<string, unknown>>;
  /** @internal The fields of config.json. */
  readonly rawConfig: Readonly<Record<string, unknown>>;
  /** @internal The text of config.json, which unlike its parsed fields tells 1.0 from 1. */
  readonly configText: string;
  /** The ids that end a text, from the config and the generation config. A student also has its teacher's. */
  readonly eosTokens: readonly number[];
  /** @internal Whether its parameters start at random. */
  readonly fromScratch: boolean;
  /** @internal Whether the model's own head is its embedding, whatever an adapter has made of them. */
  readonly tiedInFiles: boolean;
  /** @internal The tokens that were added or named since it was loaded. An adapter trains their rows. */
  addedIds: readonly number[] = [];
  /** @internal Whether data may use tokens that only the tokenizer has, for which the tables then grow. */
  mayGrow = true;
  /** Private, or each search for the parameters would go through every expert's name. */
  #names: StoredNames;
  readonly #loadedNames: ReadonlyMap<string, string | undefined>;
  /** What the family's schema made of the config. */
  readonly #settings: unknown;
  #tokenizerSource: TokenizerSource;
  #tokenizer: Tokenizer | undefined;

  /** @internal */
  constructor(source: ModelSource) {
    const parts = source.family.build(source.config);
    super(source.untied ? { ...parts, config: { ...parts.config, tied: false } } : parts);
    this.folder = source.folder;
    this.fileQuantization = source.fileQuantization;
    this.#tokenizerSource = { folder: source.folder };
    this.fromScratch = source.tensors.size === 0;
    this.tiedInFiles = this.config.tied;
    this.family = source.family;
    this.multimodal = source.multimodal;
    this.textFields = source.textFields;
    this.rawConfig = source.rawConfig;
    this.configText = source.configText;
    this.eosTokens = source.eosTokens;
    this.#names = findStoredNames(this, source, source.tensors);
    this.#loadedNames = findLoadedNames(this, source);
    this.#settings = source.config;
  }

  /** @internal What the family changes in a saved config. */
  get savedFields(): Readonly<Record<string, unknown>> {
    return this.family.savedFields?.(this.#settings, this.config) ?? {};
  }

  /** @internal The files' names for the parameters. */
  get names(): StoredNames {
    return this.#names;
  }

  /** @internal */
  set names(names: StoredNames) {
    this.#names = names;
  }

  /** @internal Sampling stops at these ids too, and so does what is saved. */
  stopAlsoAt(ids: readonly number[]): void {
    Object.assign(this, { eosTokens: [...new Set([...this.eosTokens, ...ids])] });
  }

  /** @internal What PEFT calls the parameter at a path, unless that is an adapter's. */
  loadedNameOf(path: string): string | undefined {
    return this.#loadedNames.get(path);
  }

  /** @internal The model's own files, unless an adapter or added tokens have changed that. */
  get tokenizerSource(): TokenizerSource {
    return this.#tokenizerSource;
  }

  /** @internal */
  set tokenizerSource(source: TokenizerSource) {
    [this.#tokenizerSource, this.#tokenizer] = [source, undefined];
  }

  /**
   * The model's tokenizer, or its adapter's, with any added tokens. It is loaded at the first call, and stays usable
   * after the decoder is disposed of.
   */
  tokenizer(): Tokenizer {
    this.#tokenizer ??= Tokenizer.from(this.tokenizerSource);
    return this.#tokenizer;
  }
}
