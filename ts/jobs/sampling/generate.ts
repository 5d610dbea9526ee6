// What `shardline generate` does: from a prompt and its flags to a stream of text.
import { setImmediate } from 'node:timers/promises';
import type { z } from 'zod';
import { renderPrompt } from '../../data/index.js';
import { generate } from '../../models/generation/generate.js';
import { Sampler } from '../../models/generation/sampler.js';
import type { SamplingOptions } from '../../models/generation/sampling.js';
import { textUntil } from '../../models/generation/stop-texts.js';
import { loadDecoder } from '../../models/load.js';
import type { PretrainedDecoder } from '../../models/pretrained.js';
import { checkPredictsTokens } from '../../models/score-head.js';
import { native, option } from '../../native/index.js';
import { GENERATE_SCHEMA } from '../../options/commands.js';
import { badOption, parseOptions } from '../../options/parse-options.js';
import { choosePlacement } from '../../options/placement.js';
import type { GenerateTextOptions } from '../../options/published.js';
import { fetching, type Reporter } from '../../reporters/events.js';
import { counted } from '../../reporters/figures.js';
import { Player, type Question } from '../../rollouts/player.js';
import { isModule, Tools, toolSchemasOf } from '../../rollouts/tools.js';
import { endTokens, templateSourceOf, withTemplate } from '../../run/chat-settings.js';
import { setThreads } from '../../tensor/index.js';
import { turnTokens } from '../../text/chat/index.js';
import type { Tokenizer } from '../../text/tokenizer.js';
import { withBase } from '../setup/adapter-as-model.js';
import { applyAdapterSettings, keepPacked } from '../setup/adapters.js';
import { importModules } from '../setup/imports.js';
import { describeBf16Fault } from '../setup/kernels.js';
import { precisionFor } from '../setup/precision.js';
import { samplingOf } from './sampled-rows.js';

type GenerateSettings = z.output<typeof GENERATE_SCHEMA>;

function rawPrompt(settings: GenerateSettings, tokenizer: Tokenizer): Int32Array {
  const idle = (['system', 'tools'] as const).find((name) => settings[name] !== undefined);
  if (idle) throw badOption(`${option(idle)} needs a chat template; put its text in ${option('prompt')} instead`);
  return tokenizer.encode(settings.prompt);
}

/** The whole text of an episode in which the model may call `tools`. */
async function withTools(
  decoder: PretrainedDecoder,
  question: Question,
  settings: GenerateSettings & { sampling: SamplingOptions; templateSource: string | undefined },
  { tools, report }: { tools: Tools; report: Reporter },
): Promise<string> {
  const { sampling, seed } = settings;
  const player = new Player(decoder.tokenizer(), { ...settings, stopTokens: decoder.eosTokens }, tools);
  using sampler = new Sampler(decoder);
  using sequence = sampler.open(question.tokens, { ...sampling, seed, key: [], maxTokens: question.budget });
  const { completion, messages } = await sampler.serve(() => player.play(sequence, question));
  for (const { role, content } of messages)
    if (role !== 'assistant') report({ type: 'note', message: `a tool gave: ${content}` });
  return completion;
}

/** Does what `shardline generate --prompt` does, and yields the text in pieces of whole characters. */
export async function* generateText(
  options: GenerateTextOptions,
  { onEvent: report = () => {} }: { onEvent?: Reporter } = {},
): AsyncGenerator<string, void> {
  const settings = withBase(parseOptions(GENERATE_SCHEMA, options));
  await importModules(settings);
  const { model, revision, threads, raw, tools, maxNewTokens, seed, stop = [] } = settings;
  const { device, precision: usual } = choosePlacement(settings);
  if (threads !== undefined) setThreads(threads);
  using decoder = await loadDecoder(model, { revision, ...fetching(report) });
  const dtype = settings.precision ?? precisionFor(decoder.folder, settings.adapter, usual, report);
  const fault = device === 'cpu' && dtype === 'bf16' && native.cpuBf16Verdict().fault;
  if (fault) report({ type: 'warning', message: describeBf16Fault(fault) });
  for (const parameter of decoder.parameters()) parameter.reset({ dtype });
  applyAdapterSettings(decoder, settings);
  keepPacked(decoder, settings);
  checkPredictsTokens(decoder, settings.adapter ?? model, `give it as ${option('reward')} beside a causal model`);
  using tokenizer = decoder.tokenizer();
  const source = templateSourceOf(await withTemplate(settings, decoder.folder, { report }), decoder.folder);
  const isChat = !raw && (source ?? tokenizer.chatTemplate) !== undefined;
  const { system, templateArgs } = settings;
  const messages = [
    ...(system === undefined ? [] : [{ role: 'system', content: system }]),
    { role: 'user', content: settings.prompt },
  ];
  using callable = isChat && tools && isModule(tools) ? await Tools.open(tools, settings.callTimeout) : undefined;
  const chat = { tools: callable?.definitions ?? (isChat ? await toolSchemasOf(settings) : undefined), templateArgs };
  const prompt = isChat
    ? renderPrompt(tokenizer, messages, { ...chat, chatTemplateSource: source })
    : rawPrompt(settings, tokenizer);
  const { maxPositions } = decoder.config;
  if (prompt.length >= maxPositions) {
    const size = `the prompt has ${counted(prompt.length, 'token')}${isChat ? ' with its chat template' : ''}`;
    throw badOption(`${size}, but the model's limit is ${maxPositions} with the answer; shorten ${option('prompt')}`);
  }

  const sampling = samplingOf(settings, decoder.folder);
  decoder.initialize({ device });
  if (callable) {
    const budget = Math.min(maxNewTokens, maxPositions - prompt.length);
    const question = { tokens: prompt, prompt: { row: '{}', messages, ...chat }, budget };
    yield await withTools(
      decoder,
      question,
      { ...settings, sampling, templateSource: source },
      { tools: callable, report },
    );
    return;
  }

  const stops = [stop].flat();
  const special = stops.filter((one) => tokenizer.specialTokens.includes(one));
  const stopTokens = [
    ...endTokens(tokenizer, source, settings),
    ...special.flatMap((one) => tokenizer.idOf(one) ?? []),
  ];
  const tokens = generate(decoder, prompt, { ...sampling, maxNewTokens, seed, stopTokens });
  // Some templates mark a tool call with a special token, and some the end of the reasoning.
  const hasChannels = isChat && turnTokens(tokenizer, source, templateArgs).channels.length > 0;
  const stream = tokenizer.decodeStream({ skipSpecialTokens: tools === undefined && !hasChannels });
  // Some tokenizers drop the space before a text's first word, which a continuation needs.
  if (!isChat) for (const token of prompt) stream.push(token);
  for (const piece of textUntil(tokens, stream, stops)) {
    if (piece !== '') yield piece;
    await setImmediate();
  }
}
