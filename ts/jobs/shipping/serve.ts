// What `shardline serve` does: from its flags to models behind OpenAI's protocol.
import type { z } from 'zod';
import { isAdapterFolder } from '../../models/adapters/save.js';
import { loadDecoder } from '../../models/load.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { checkPredictsTokens } from '../../models/score-head.js';
import { SharedWeights } from '../../models/weights/shared-weights.js';
import { native, option } from '../../native/index.js';
import { SERVE_SCHEMA } from '../../options/commands.js';
import { badOption, parseOptions } from '../../options/parse-options.js';
import { choosePlacement } from '../../options/placement.js';
import type { ServeOptions } from '../../options/published.js';
import { fetching, type Reporter } from '../../reporters/events.js';
import { endTokens, withTemplate } from '../../run/chat-settings.js';
import { KEY_VARIABLE, Listener } from '../../server/listener.js';
import { routes } from '../../server/routes.js';
import { ServedModel } from '../../server/served-model.js';
import { isFolder } from '../../support/files.js';
import { setThreads } from '../../tensor/index.js';
import { checkTemplateArgs } from '../../text/chat/template.js';
import { withBase } from '../setup/adapter-as-model.js';
import { applyAdapterSettings } from '../setup/adapters.js';
import { importModules } from '../setup/imports.js';
import { describeBf16Fault } from '../setup/kernels.js';
import { precisionFor } from '../setup/precision.js';

type ServeSettings = z.output<typeof SERVE_SCHEMA>;

/** What `serve` gives. */
export interface ModelServer extends AsyncDisposable {
  /** The base URL for an OpenAI client, such as `http://127.0.0.1:8000/v1`. */
  readonly url: string;
  /** What a request's `model` may be: the adapters, and then their base. */
  readonly models: readonly string[];
  /** Ends the answers that are under way with an error, and frees the port and the weights. */
  close(): Promise<void>;
}

interface Named {
  readonly name: string;
  readonly adapter?: string;
}

/** A folder's name may have an equals sign too. */
function namedAdapter(given: string): Named {
  const [, name = given, adapter = given] = (!isFolder(given) && /^([^=]+)=(.+)$/s.exec(given)) || [];
  return { name, adapter };
}

function namesOf({ model, name = model, adapter = [] }: ServeSettings): Named[] {
  const all = [...adapter.map(namedAdapter), { name, adapter: isAdapterFolder(model) ? model : undefined }];
  const twice = all.find((one, at) => all.findIndex((other) => other.name === one.name) !== at);
  if (twice)
    throw badOption(`two models are named ${twice.name}; give one another name with ${option('adapter')} NAME=DIR`);
  return all;
}

/** Adds each decoder to `opened` as soon as there is something to dispose of. */
async function openModels(
  settings: ServeSettings,
  opened: PretrainedDecoder[],
  report: Reporter,
): Promise<ServedModel[]> {
  const named = namesOf(settings);
  const { model, revision } = withBase({ model: settings.model, revision: settings.revision });
  const { device, precision: usual } = choosePlacement(settings);
  const { folder } = await loadDecoder(model, { revision, ...fetching(report) });
  const dtype =
    settings.precision ?? named.reduce((type, { adapter }) => precisionFor(folder, adapter, type, report), usual);
  const fault = device === 'cpu' && dtype === 'bf16' && native.cpuBf16Verdict().fault;
  if (fault) report({ type: 'warning', message: describeBf16Fault(fault) });

  const weights = new SharedWeights(device);
  const models: ServedModel[] = [];
  for (const { name, adapter } of named) {
    const [decoder, own] = [await loadDecoder(folder, { dtype }), { ...settings, adapter }];
    opened.push(decoder);
    applyAdapterSettings(decoder, own);
    checkPredictsTokens(decoder, adapter ?? model, 'serve a causal model');
    const { templateSource } = await withTemplate(own, folder, { report });
    const ends = [...decoder.eosTokens, ...endTokens(decoder.tokenizer(), templateSource, own)];
    const load = (): void => weights.initialize(decoder);
    // Beside adapters on a 4-bit base, the plain one would take several times their memory, so it waits for a request.
    if (adapter !== undefined || named.length === 1) load();
    models.push(new ServedModel({ ...settings, name, decoder, load, endTokens: ends, templateSource }));
  }
  return models;
}

/** Does what `shardline serve` does, and resolves once the server answers. */
export async function serve(
  options: ServeOptions,
  { onEvent: report, apiKey = process.env[KEY_VARIABLE] || undefined }: { onEvent: Reporter; apiKey?: string },
): Promise<ModelServer> {
  const settings = parseOptions(SERVE_SCHEMA, options);
  const { host, port, threads, allowOrigin } = settings;
  if (apiKey !== undefined && (typeof apiKey !== 'string' || !/^[!-~]+$/.test(apiKey)))
    throw badOption(
      `the server's key, as in ${KEY_VARIABLE}, must be of ASCII letters, digits and signs, without spaces`,
    );
  checkTemplateArgs(settings.templateArgs);
  const warn = (message: string): void => report({ type: 'warning', message });
  const listener = await Listener.open(host, port, apiKey !== undefined, warn);

  const [decoders, models]: [PretrainedDecoder[], ServedModel[]] = [[], []];
  let closed: Promise<void> | undefined;
  const close = (): Promise<void> => {
    closed ??= listener.close().then(async () => {
      await Promise.all(models.map((model) => model.idle()));
      for (const decoder of decoders) decoder.dispose();
    });
    return closed;
  };
  try {
    await importModules(settings);
    if (threads !== undefined) setThreads(threads);
    models.push(...(await openModels(settings, decoders, report)));
  } catch (error) {
    await close();
    throw error;
  }
  listener.start(routes({ models, apiKey, host, allowOrigin, warn, closing: listener.closing }));
  const names = models.map(({ settings }) => settings.name);
  return { url: `${listener.origin}/v1`, models: names, close, [Symbol.asyncDispose]: close };
}
