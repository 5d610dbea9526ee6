// /v1/chat/completions. A request is read as a row of the data is, so the model gets the prompts that it was trained on.
import { RowReader } from '../data/rows/forms.js';
import { PROMPTS } from '../data/rows/prompts.js';
import { TextUntil } from '../models/generation/stop-texts.js';
import { Chats, Dialogue } from '../text/chat/index.js';
import type { Chat } from '../text/chat/template.js';
import type { Answer } from './answer.js';
import { chatChoice } from './chat-choice.js';
import { streamAfter } from './completions.js';
import { blaming, invalid, unsupported } from './errors.js';
import type { ChatRequest, Tool } from './requests.js';
import type { ServedModel } from './served-model.js';

const NAMES = { id: 'chatcmpl', whole: 'chat.completion', event: 'chat.completion.chunk' };

interface Template {
  readonly day: string;
  readonly chats: Chats;
  readonly dialogue: Dialogue;
}

const reader = new RowReader({}, PROMPTS);
const templates = new WeakMap<ServedModel, Template>();

/** Some templates print the date. */
function templateOf(model: ServedModel): Template {
  const [known, now] = [templates.get(model), new Date()];
  if (known?.day === now.toDateString()) return known;
  const { decoder, templateSource, templateArgs } = model.settings;
  const template = {
    day: now.toDateString(),
    chats: new Chats(decoder.tokenizer(), templateSource, templateArgs, now),
    dialogue: new Dialogue(decoder.tokenizer(), { chatTemplateSource: templateSource, templateArgs }),
  };
  templates.set(model, template);
  return template;
}

/** The tools that the model is shown, and whether it must call one of them, or the one that is `named`. */
function toolsOf({ tools = [], tool_choice: choice }: ChatRequest): {
  tools?: Tool[];
  isForced: boolean;
  named?: string;
} {
  const isForced = choice !== 'auto' && choice !== 'none';
  const names = tools.map((tool) => tool.function.name);
  const named = typeof choice === 'object' ? choice.function.name : names.length === 1 ? names[0] : undefined;
  if (isForced && names.length === 0)
    throw invalid('tool_choice', 'tool_choice asks for a call, but there are no tools');
  if (named && !names.includes(named))
    throw invalid('tool_choice', `tool_choice names ${named}, which is not in tools`);
  return { tools: choice === 'none' || names.length === 0 ? undefined : tools, isForced, named };
}

function chatOf(request: ChatRequest, tools: Tool[] | undefined, { template }: Chats): Chat {
  const { messages, reasoning_effort: effort, chat_template_kwargs: own } = request;
  if (effort && !template.mentions('reasoning_effort'))
    throw unsupported('reasoning_effort', "the model's chat template has no such variable");
  const variables = effort ? { reasoning_effort: effort, ...own } : own;
  // As a prompt, a last turn of the assistant's is one to go on with.
  return reader.read({ prompt: messages, tools, chat_template_kwargs: variables }).row as Chat;
}

export function answerChat(model: ServedModel, request: ChatRequest): Answer {
  const { decoder, endTokens, maxNewTokens } = model.settings;
  const { n, stop, max_completion_tokens: asked = request.max_tokens } = request;
  const tokenizer = decoder.tokenizer();
  model.checkQueue(n);
  const { chats, dialogue } = blaming('model', () => templateOf(model));
  const { tools, isForced, named } = toolsOf(request);
  const chat = blaming('messages', () => chatOf(request, tools, chats));
  if (chat.tools) blaming('tools', () => dialogue.checkTools(chat));
  const text = blaming('messages', () => chats.checkedPrompt(chat, () => {}));
  const call = isForced ? dialogue.startOfCall(chat, text, named) : '';
  const prompt = tokenizer.encodeEscaped(text + call).ids;
  const maxTokens = model.roomAfter(prompt, 'messages', asked, maxNewTokens);

  const stopTokens = [...endTokens, ...dialogue.stopTokens(chat)];
  const isSingle = !request.parallel_tool_calls || typeof request.tool_choice === 'object';
  const turn = { start: dialogue.openingIn(chat, text) + call, mostCalls: isSingle ? 1 : Infinity };
  const choices = Array.from({ length: n }, () => ({
    ...{ prompt, maxTokens, stopTokens },
    text: new TextUntil(streamAfter(tokenizer, prompt, false), stop),
    ...chatChoice(dialogue, chat, turn),
  }));
  return { request, names: NAMES, choices };
}
