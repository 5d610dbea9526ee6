import type { PretrainedDecoder } from '../../../models/pretrained.js';
import { usableTokenizer } from '../../../models/text-files.js';
import { type ChatSettings, templateSourceOf } from '../../../run/chat-settings.js';
import { optionsOfCheckpoint } from '../../../run/resume/stored-options.js';
import { turnTokens } from '../../../text/chat/index.js';

/**
 * The first release spelled out the template's tokens that the tokenizer lacked. No token can be added within a run, so
 * such a run goes on that way while it keeps its template.
 */
export function resumesSpelledFrames(
  settings: ChatSettings & { readonly resume?: boolean; readonly out?: string },
  decoder: PretrainedDecoder,
): boolean {
  const stored = settings.resume && settings.out !== undefined && optionsOfCheckpoint(settings.out);
  if (!stored) return false;
  const source = templateSourceOf(settings, decoder.folder);
  if (settings.chatTemplate !== undefined && source !== stored.templateSource) return false;
  const tokenizer = usableTokenizer(decoder);
  return tokenizer !== undefined && turnTokens(tokenizer, source, settings.templateArgs).missing.length > 0;
}
