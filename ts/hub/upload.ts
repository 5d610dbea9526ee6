// Writes to a model's repository. @huggingface/hub speaks the protocol, over a fetch that adds the route, the token and retries.
import { commit, createRepo, modelInfo } from '@huggingface/hub';
import { type Response as Answer, fetch, type RequestInit as Init } from 'undici';
import { messageOf, ShardlineError } from '../native/index.js';
import { badInput } from '../support/bad-input.js';
import { askedWait, HubClient } from './client.js';
import { HubError, Unavailable } from './errors.js';
import { explain, Network, routeName } from './network.js';
import { findEndpoint, findToken, isSet } from './settings.js';

const BRANCH = 'main';

export interface RemoteModel {
  readonly isPrivate: boolean;
  readonly commit: string;
  readonly paths: readonly string[];
}

export interface Change {
  readonly title: string;
  /** The commit that the change was made for. The Hub refuses it if another has come since. */
  readonly parent: string;
  /** By their paths in the repository. A URL is a local file's, which is read in pieces. */
  readonly files: ReadonlyMap<string, Blob | URL>;
  readonly deleted: readonly string[];
}

interface Listeners {
  readonly onWait: (message: string) => void;
  /** A large file, or a part of one, has arrived. */
  readonly onSent: (bytes: number) => void;
}

export class Uploader implements AsyncDisposable {
  /** The repository's address. */
  readonly page: string;
  readonly #endpoint = findEndpoint();
  readonly #hubUrl = this.#endpoint.url.href.replace(/\/+$/, '');
  readonly #network = new Network();
  readonly #over = new AbortController();
  readonly #authorization: string;
  readonly #client: HubClient;

  constructor(
    readonly name: string,
    readonly listeners: Listeners,
  ) {
    if (isSet('HF_HUB_OFFLINE')) throw badInput('nothing can be uploaded with HF_HUB_OFFLINE; unset it');
    const token = findToken();
    const authorization = this.#endpoint.authorization ?? (token && `Bearer ${token}`);
    const withheld = isSet('HF_HUB_DISABLE_IMPLICIT_TOKEN') ? 'unset HF_HUB_DISABLE_IMPLICIT_TOKEN and ' : '';
    if (!authorization)
      throw badInput(`an upload needs a token; ${withheld}set HF_TOKEN to one that may write to ${name}`);
    this.#authorization = authorization;
    this.page = `${this.#hubUrl}/${name}`;
    const patience = { hasCopy: () => false, onWait: listeners.onWait, signal: this.#over.signal };
    this.#client = new HubClient({ type: 'model', name }, patience);
  }

  /** Undefined if the token sees no such repository. */
  find(): Promise<RemoteModel | undefined> {
    return this.#calling(async (route) => {
      try {
        const found = await modelInfo({
          ...route,
          name: this.name,
          revision: BRANCH,
          additionalFields: ['sha', 'filePaths'],
        });
        return { isPrivate: found.private === true, commit: found.sha, paths: found.filePaths };
      } catch (error) {
        if (error instanceof HubError && error.reason === 'not-found') return undefined;
        throw error;
      }
    });
  }

  /** Gives the repository as the Hub then describes it, which may be one that another has just made. */
  async create(isPrivate: boolean): Promise<RemoteModel> {
    const failure = await this.#calling((route) =>
      createRepo({ ...route, repo: this.name, private: isPrivate, accessToken: '' }),
    ).then(
      () => new HubError('not-found', `${this.#hubUrl} has made ${this.name}, but does not show it. Try again`),
      (error: unknown) => error,
    );
    const found = await this.find();
    if (!found) throw failure;
    return found;
  }

  async read(commit: string, path: string): Promise<string> {
    return (await this.#fetch(`${this.page}/resolve/${commit}/${path}`)).text();
  }

  /** All of it arrives, or none. Large files go by Git LFS, which passes over those that the Hub has. */
  async commit({ title, parent: parentCommit, files, deleted }: Change): Promise<string> {
    const operations = [
      ...[...files].map(([path, content]) => ({ operation: 'addOrUpdate', path, content }) as const),
      ...deleted.map((path) => ({ operation: 'delete', path }) as const),
    ];
    const made = await this.#calling((route) =>
      commit({ ...route, repo: this.name, branch: BRANCH, title, parentCommit, operations, useXet: false }),
    );
    return String(made?.commit.oid);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#over.abort();
    await Promise.all([this.#network.dispatcher.destroy(), this.#client.close()]);
  }

  get #failed(): string {
    return `cannot push to ${this.name}`;
  }

  async #calling<T>(calls: (route: { hubUrl: string; fetch: typeof globalThis.fetch }) => Promise<T>): Promise<T> {
    try {
      return await calls({ hubUrl: this.#hubUrl, fetch: (url, init) => this.#fetch(String(url), init as Init) });
    } catch (error) {
      if (error instanceof ShardlineError) throw error;
      throw new HubError('unreachable', `${this.#failed}: ${messageOf(error)}. Check HF_ENDPOINT, and try again`);
    }
  }

  /** Only the endpoint gets the token. The addresses for large files are signed, so no message shows them. */
  #fetch(address: string, { method, body, signal, ...init }: Init = {}): Promise<Response> {
    const url = new URL(address);
    const headers = new Headers({ ...(init.headers as Record<string, string>), 'user-agent': 'shardline' });
    if (url.origin === this.#endpoint.url.origin) headers.set('authorization', this.#authorization);
    // In order to follow a redirect, fetch would keep all of a file in memory.
    const streaming = body instanceof Blob ? ({ redirect: 'error', window: null } as const) : {};
    const request = { method, body, signal, headers: [...headers], dispatcher: this.#network.dispatcher, ...streaming };
    return this.#client.withRetries(async () => {
      const fail = (error: unknown): never => {
        throw explain(error, url, this.#failed, 'at');
      };
      const answer = await fetch(url, request).catch(fail);
      const text = await answer.text().catch(fail);
      if (!answer.ok) throw this.#refusal(answer, text, url);
      if (body instanceof Blob) this.listeners.onSent(body.size);
      return new Response(text || null, { headers: [...answer.headers] });
    });
  }

  #refusal(answer: Answer, text: string, url: URL): HubError {
    const { status, headers } = answer;
    const said = headers.get('x-error-message') ?? /"error":\s*"((?:[^"\\]|\\.){1,300})/.exec(text)?.[1];
    const problem = `${this.#failed}: ${routeName(url)} answered HTTP ${status}${said ? ` (${said})` : ''}`;
    if (status === 408 || status === 429 || status >= 500)
      return new Unavailable(
        'unreachable',
        problem,
        'Try again later; the files that have arrived are kept',
        askedWait(answer),
      );
    if (url.origin !== this.#endpoint.url.origin) return new Unavailable('unreachable', problem, 'Try again');
    if (headers.get('x-error-code') === 'RepoNotFound')
      return new Unavailable('not-found', problem, `Check that the token in HF_TOKEN may write to ${this.name}`);
    if (status === 401 || status === 403)
      return new Unavailable('gated', problem, `Set HF_TOKEN to a token that may write to ${this.name}`);
    if (status === 412)
      return new Unavailable('unreachable', problem, `${this.page} has changed meanwhile; push again`);
    return new Unavailable(status === 404 ? 'not-found' : 'unreachable', problem, 'Check the name, and HF_ENDPOINT');
  }
}
