// The functions that score episodes.
import type { Prompt } from '../data/examples.js';
import { option } from '../native/index.js';
import { badInput } from '../support/bad-input.js';
import { isFile } from '../support/files.js';
import { type Episode, RolloutError } from './episode.js';
import { HostedModule } from './modules/hosted-module.js';
import { DEFAULT_CALL_SECONDS, isModule } from './tools.js';

/** Anything else is a reward model's folder, or its id on the Hub. */
export const isRewardModule = (path: string): boolean => isModule(path) || isFile(path);

/** Each reward is reported as a figure, whose name has only these characters. */
export const asName = (name: string): string => name.replace(/[^\w.-]/g, '_');

/** What an episode answers, and where that is in the data. */
export interface Scored {
  readonly prompt: Prompt;
  readonly place: string | undefined;
}

export function badReward(name: string, path: string, failure: string, { prompt, place }: Scored): RolloutError {
  const row = prompt.row.length > 200 ? `${prompt.row.slice(0, 200)}…` : prompt.row;
  return new RolloutError(`the reward "${name}" of ${path} ${failure}, on ${place ? `${place}: ` : 'the row '}${row}`);
}

interface RewardFunction {
  readonly name: string;
  readonly exported: string;
  readonly module: HostedModule;
}

export class RewardFunctions implements Disposable {
  readonly #functions: RewardFunction[] = [];

  static async open(paths: readonly string[], seconds = DEFAULT_CALL_SECONDS): Promise<RewardFunctions> {
    const rewards = new RewardFunctions();
    try {
      for (const path of paths) {
        if (!isFile(path)) throw badInput(`${option('reward')} ${path} is not there; give a module that exists`);
        const module = new HostedModule({ path, kind: 'reward', seconds });
        for (const { name } of await module.offers())
          rewards.#functions.push({ name: asName(name), exported: name, module });
      }
      return rewards;
    } catch (error) {
      rewards[Symbol.dispose]();
      throw error;
    }
  }

  get names(): string[] {
    return this.#functions.map(({ name }) => name);
  }

  async score({ completion, messages }: Episode, about: Scored): Promise<Record<string, number>> {
    const { prompt } = about;
    const input = { prompt: prompt.messages ?? prompt.text, completion, messages };
    const scores = this.#functions.map(async ({ name, exported, module }) => {
      const outcome = await module.call({ name: exported, input, row: prompt.row });
      if ('value' in outcome) return [name, outcome.value];
      const fix = outcome.isLate ? ` (${option('callTimeout')})` : '';
      throw badReward(exported, module.setup.path, outcome.failure + fix, about);
    });
    return Object.fromEntries(await Promise.all(scores));
  }

  /** Ends all calls. The rewards can still be used. */
  [Symbol.dispose](): void {
    for (const { module } of this.#functions) module[Symbol.dispose]();
  }
}
