// The requests to the Hub. @huggingface/hub makes those of its API, over a fetch that adds the route, the token and retries.
// Those for a file are plain ones, since the library needs a server with ranges, and hides whether one was honoured.
import { setTimeout as sleep } from 'node:timers/promises';
import { datasetInfo, listFiles, modelInfo } from '@huggingface/hub';
import { type Response as Answer, fetch } from 'undici';
import { ShardlineError } from '../native/index.js';
import { isCommit, isTreeEntry, type RepoId, staysInside, type Tree, type TreeEntry } from './cache.js';
import { HubError, type Retry, Unavailable } from './errors.js';
import { explain, Network, routeName } from './network.js';
import { findEndpoint, findToken, isSet, type Timeout, timeoutMs } from './settings.js';

const RETRIES = { connection: 2, busy: 5 };
/** The Hub counts requests over five minutes. */
const LONGEST_WAIT_SECONDS = 600;
const MOST_REDIRECTS = 10;
/** Sizes and ranges count a file's own bytes. */
const AS_STORED = { 'accept-encoding': 'identity' };

export interface Revision {
  readonly commit: string;
  /** A model's. A data set may have more files than this answer holds, so its tree lists them. */
  readonly paths: readonly string[];
}

export interface RemoteFile {
  readonly path: string;
  readonly size: number;
  /** Names the content. On the Hub it is the SHA-256 of a large file, and the Git hash of a small one. */
  readonly hash: string;
}

export interface Patience {
  /** Whether a failure ends the attempts at once, since a cached copy can stand in. */
  readonly hasCopy: () => boolean;
  readonly onWait: (message: string) => void;
  readonly signal: AbortSignal;
}

/** How long a busy server asks to be left alone. */
export function askedWait({ headers }: Answer): Retry {
  const [, reset] = /;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)/.exec(headers.get('ratelimit') ?? '') ?? [];
  // The time to the reset is rounded down.
  if (reset) return { seconds: Number(reset) + 1 };
  const after = headers.get('retry-after') ?? '';
  const seconds = /^[\d.]+$/.test(after) ? Number(after) : Math.ceil((Date.parse(after) - Date.now()) / 1000);
  return seconds >= 0 ? { seconds } : 'busy';
}

/** Talks to the Hub about one repository. */
export class HubClient {
  readonly #endpoint = findEndpoint();
  readonly #hubUrl = this.#endpoint.url.href.replace(/\/+$/, '');
  readonly #token = findToken();
  readonly #network = new Network();
  readonly #repo: RepoId;
  readonly #page: string;
  readonly #patience: Patience;

  constructor(repo: RepoId, patience: Patience) {
    [this.#repo, this.#patience] = [repo, patience];
    this.#page = `${this.#hubUrl}/${repo.type === 'dataset' ? 'datasets/' : ''}${repo.name}`;
  }

  lookUp(revision: string): Promise<Revision> {
    return this.#asking(revision, async (route) => {
      const { name, type } = this.#repo;
      // Without the library's choice of fields, the answer is the one that every mirror has.
      const fetch = (url: unknown) => route.fetch(String(url).replace(/\?.*/, ''));
      const { sha, filePaths } =
        type === 'model'
          ? await modelInfo({ ...route, fetch, name, additionalFields: ['sha', 'filePaths'] })
          : { ...(await datasetInfo({ ...route, name, additionalFields: ['sha'] })), filePaths: [] };
      if (!isCommit(sha)) throw new Error('no commit');
      for (const path of filePaths) if (!staysInside(path)) throw this.#badPath(path);
      return { commit: sha, paths: filePaths };
    });
  }

  treeOf(commit: string): Promise<Tree> {
    return this.#asking(commit, async (route) => {
      const tree = new Map<string, TreeEntry>();
      const listing = listFiles({ ...route, repo: this.#repo, recursive: true });
      for await (const { type, path, size, oid = '', lfs, xetHash } of listing) {
        if (type === 'directory') continue;
        const entry = { size, blob_id: oid, lfs_sha256: lfs?.oid, lfs_size: lfs?.size, xet_hash: xetHash };
        if (!isTreeEntry(path, entry)) throw this.#badPath(path);
        tree.set(path, entry);
      }
      return tree;
    });
  }

  /** Follows redirects itself, since the one to a large file's storage has that file's hash. */
  describe(commit: string, path: string): Promise<RemoteFile> {
    return this.withRetries(async () => {
      using watch = this.#watch('HF_HUB_ETAG_TIMEOUT');
      let url = this.#urlOf(commit, path);
      for (let hop = 0; hop < MOST_REDIRECTS; hop++) {
        const { ok, headers } = await this.#request(url, AS_STORED, watch.signal, commit, 'HEAD');
        if (!ok && !headers.has('x-linked-size')) {
          const location = headers.get('location') ?? '';
          if (!URL.canParse(location, url.href)) break;
          url = new URL(location, url);
          continue;
        }
        const hash = (headers.get('x-linked-etag') ?? headers.get('etag') ?? '').replace(/^W\/|"/g, '');
        const size = headers.get('x-linked-size') ?? headers.get('content-length') ?? '';
        if (/^[\w-]+$/.test(hash) && /^\d+$/.test(size)) return { path, hash, size: Number(size) };
        break;
      }
      const problem = `${this.#failed} from ${routeName(url)}: it gave no ETag or size for ${path}`;
      throw new Unavailable('unreachable', problem, 'Check HF_ENDPOINT');
    });
  }

  /** A file's bytes from `from` on, each chunk with its position. A server without ranges starts at 0. */
  async *read(commit: string, path: string, from: number, size: number): AsyncGenerator<[number, Uint8Array]> {
    const url = this.#urlOf(commit, path);
    using watch = this.#watch('HF_HUB_DOWNLOAD_TIMEOUT');
    try {
      const headers = { ...AS_STORED, ...(from > 0 && { range: `bytes=${from}-` }) };
      const answer = await this.#request(url, headers, watch.signal, commit);
      let position = answer.status === 206 ? from : 0;
      for await (const chunk of answer.body ?? []) {
        watch.refresh();
        yield [position, chunk];
        position += chunk.length;
      }
      if (position < size) throw new Error(`${path} ended after ${position} of ${size} bytes`);
    } catch (error) {
      throw this.#failure(error, url);
    }
  }

  /** Repeats an attempt that fails in a way that may pass. */
  async withRetries<T>(attempt: () => Promise<T>): Promise<T> {
    const { hasCopy, onWait, signal } = this.#patience;
    for (let retries = 0; ; retries++) {
      try {
        return await attempt();
      } catch (error) {
        if (!(error instanceof Unavailable && error.retry) || hasCopy()) throw error;
        const seconds = typeof error.retry === 'object' ? error.retry.seconds : 0.25 * 2 ** retries;
        const most = error.retry === 'connection' ? RETRIES.connection : RETRIES.busy;
        if (retries >= most || seconds > LONGEST_WAIT_SECONDS) throw error;
        if (seconds >= 1) onWait(`${error.problem}; trying again in ${seconds} s`);
        await sleep(seconds * 1000, undefined, { signal });
      }
    }
  }

  close(): Promise<void> {
    return this.#network.dispatcher.destroy();
  }

  #urlOf(commit: string, path: string): URL {
    return new URL(`${this.#page}/resolve/${commit}/${path.split('/').map(encodeURIComponent).join('/')}`);
  }

  #badPath(path: string): HubError {
    const file = `${JSON.stringify(path)}, which cannot be a file of ${this.#repo.name}`;
    return new HubError('corrupt', `${this.#hubUrl} lists ${file}. Check HF_ENDPOINT`);
  }

  get #login(): string {
    if (this.#token) return 'check that your token is valid and has access';
    const withheld = isSet('HF_HUB_DISABLE_IMPLICIT_TOKEN') ? 'unset HF_HUB_DISABLE_IMPLICIT_TOKEN and ' : '';
    return `${withheld}set HF_TOKEN to a token that has access`;
  }

  /** Aborts a request that is silent for too long, or no longer wanted. */
  #watch(timeout: Timeout) {
    const [controller, { signal }, milliseconds] = [new AbortController(), this.#patience, timeoutMs(timeout)];
    signal.throwIfAborted();
    const timer = setTimeout(
      () => controller.abort(new Error(`nothing came for ${milliseconds / 1000} s (${timeout})`)),
      milliseconds,
    );
    const abort = () => controller.abort();
    signal.addEventListener('abort', abort);
    return {
      signal: controller.signal,
      refresh: () => timer.refresh(),
      [Symbol.dispose]() {
        clearTimeout(timer);
        signal.removeEventListener('abort', abort);
      },
    };
  }

  /** Runs calls of the library. Each answer is read whole before the library sees it, so that a broken one is retried. */
  async #asking<T>(
    revision: string,
    calls: (route: { hubUrl: string; revision: string; fetch: typeof globalThis.fetch }) => Promise<T>,
  ): Promise<T> {
    const asked = new Set<string>();
    const get = async (url: URL): Promise<Response> => {
      using watch = this.#watch('HF_HUB_ETAG_TIMEOUT');
      try {
        const answer = await this.#request(url, { accept: 'application/json' }, watch.signal, revision);
        const headers = new Headers([...answer.headers]);
        // The library would take a link in any other spelling for the end of a listing.
        const [, next] = /<([^>]*)>[^<]*\brel="?next\b/i.exec(headers.get('link') ?? '') ?? [];
        if (next) headers.set('link', `<${new URL(next, answer.url)}>; rel="next"`);
        return new Response(await answer.text(), { headers });
      } catch (error) {
        throw this.#failure(error, url);
      }
    };
    const fetchOnce = (url: unknown): Promise<Response> => {
      if (asked.has(String(url))) throw new Error('pages without end');
      asked.add(String(url));
      return this.withRetries(() => get(new URL(String(url))));
    };
    try {
      return await calls({ hubUrl: this.#hubUrl, revision, fetch: fetchOnce });
    } catch (error) {
      if (error instanceof ShardlineError) throw error;
      const problem = `${routeName(this.#endpoint.url)} does not answer about ${this.#repo.name} as the Hub does`;
      throw new Unavailable('unreachable', problem, 'Check HF_ENDPOINT, and whether the network wants you to sign in');
    }
  }

  /** Only the endpoint gets the token: a listing may link to another host, and fetch drops it on a redirect to one. */
  async #request(
    url: URL,
    given: Record<string, string>,
    signal: AbortSignal,
    revision: string,
    method = 'GET',
  ): Promise<Answer> {
    const login = this.#endpoint.authorization ?? (this.#token && `Bearer ${this.#token}`);
    const authorization = url.origin === this.#endpoint.url.origin && login;
    const headers = { 'user-agent': 'shardline', ...given, ...(authorization && { authorization }) };
    let hop = url;
    // After a redirect, it is the last host that an error must name.
    const dispatcher = this.#network.dispatcher.compose((dispatch) => (options, handler) => {
      hop = new URL(String(options.origin));
      return dispatch(options, handler);
    });
    const redirect = method === 'HEAD' ? 'manual' : 'follow';
    const answer = await fetch(url, { method, redirect, headers, signal, dispatcher }).catch((error: unknown) => {
      throw this.#failure(error, hop);
    });
    if (answer.ok || (answer.status < 400 && answer.headers.has('location'))) return answer;
    await answer.body?.cancel().catch(() => {});
    throw this.#refusal(answer, url, revision);
  }

  #failure(error: unknown, url: URL): HubError {
    return error instanceof HubError ? error : explain(error, url, this.#failed);
  }

  get #failed(): string {
    return `cannot get ${this.#repo.name}`;
  }

  #refusal(answer: Answer, asked: URL, revision: string): HubError {
    const { status, headers } = answer;
    const [{ name, type }, code, url] = [this.#repo, headers.get('x-error-code'), new URL(answer.url)];
    const answered = `${this.#failed} from ${routeName(url)}: it answered HTTP ${status}`;
    if (code === 'GatedRepo')
      return new Unavailable('gated', `${name} is gated`, `Accept its terms at ${this.#page}, and ${this.#login}`);
    if (code === 'RevisionNotFound')
      return new HubError('not-found', `${name} has no revision ${revision}. See its branches at ${this.#page}`);
    if (status === 429) {
      const retry = askedWait(answer);
      const when = typeof retry === 'object' ? `in ${retry.seconds} s` : 'later';
      const fix = `Try again ${when}${this.#token ? '' : '; with a token in HF_TOKEN, the limit is higher'}`;
      return new Unavailable('unreachable', `${answered} (too many requests)`, fix, retry);
    }
    if (status === 408 || status >= 500)
      return new Unavailable('unreachable', answered, 'Try again later', askedWait(answer));
    if (url.origin !== this.#endpoint.url.origin)
      return new Unavailable('unreachable', answered, `Check that ${url.host} is not blocked`);
    if (status === 403) return new Unavailable('gated', answered, `To get ${this.#page}, ${this.#login}`);
    if (status === 404 && asked.pathname.includes(`/resolve/${revision}/`))
      return new Unavailable('not-found', `${answered} for ${asked.pathname}, which it lists`, 'Try again later');
    if (status === 404 && !code && asked.pathname.includes(`/tree/${revision}`)) {
      const fix = `Check that it has this commit, and that a mirror in HF_ENDPOINT serves ${asked.pathname}`;
      return new Unavailable('not-found', `${answered} for the list of files`, fix);
    }
    if (status !== 404 && status !== 401) return new Unavailable('unreachable', answered, 'Check HF_ENDPOINT');
    // Without a token, the Hub answers 401 both for a private repository and for one that does not exist.
    const missing = type === 'model' ? 'neither a folder nor a model' : 'not a data set';
    const fix = `Check the name; if it is private, ${this.#login}`;
    return new Unavailable('not-found', `${name} is ${missing} on ${this.#hubUrl}`, fix);
  }
}
