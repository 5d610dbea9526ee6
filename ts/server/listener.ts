// The server's socket.
import { lookup } from 'node:dns/promises';
import { once, setMaxListeners } from 'node:events';
import { createServer, type RequestListener, type Server } from 'node:http';
import type { AddressInfo } from 'node:net';
import { setImmediate } from 'node:timers/promises';
import { messageOf, option } from '../native/index.js';
import { badInput } from '../support/bad-input.js';
import { isLoopback } from './access.js';
import { ApiError } from './errors.js';

export const KEY_VARIABLE = 'SHARDLINE_API_KEY';
const LIMITS = { headersTimeout: 20_000, requestTimeout: 60_000, keepAliveTimeout: 30_000 };
const MOST_CONNECTIONS = 2048;

/** It takes its port before the model is loaded, so that one in use costs no wait. Requests wait for `start`. */
export class Listener {
  readonly #server: Server;
  readonly #closing = new AbortController();
  #start: (handle: RequestListener) => void = () => {};

  private constructor() {
    const started = new Promise<RequestListener>((resolve) => {
      this.#start = resolve;
    });
    this.#server = createServer(LIMITS, async (request, response) => (await started)(request, response));
    this.#server.maxConnections = MOST_CONNECTIONS;
    setMaxListeners(0, this.closing);
  }

  static async open(host: string, port: number, hasKey: boolean, warn: (message: string) => void): Promise<Listener> {
    const refuse = (error: NodeJS.ErrnoException): never => {
      const isPort = error.code === 'EADDRINUSE' || error.code === 'EACCES';
      const fix = `give another ${option(isPort ? 'port' : 'host')}`;
      throw badInput(`cannot listen on port ${port} of ${host}: ${messageOf(error)}; ${fix}`);
    };
    const { address } = await lookup(host.replace(/^\[(.*)\]$/, '$1')).catch(refuse);
    if (!isLoopback(address) && !hasKey) {
      const fix = `set ${KEY_VARIABLE} to a long random key, or leave ${option('host')} out`;
      throw badInput(`on ${host}, other machines could use the model; ${fix}`);
    }
    if (!isLoopback(address))
      warn('the key and the texts travel unencrypted; beyond a trusted network, put HTTPS in front');
    const listener = new Listener();
    await once(listener.#server.listen(port, address), 'listening').catch(refuse);
    listener.#server.on('error', (error) => warn(`cannot take a connection: ${messageOf(error)}`));
    return listener;
  }

  /** Is aborted when the server closes. */
  get closing(): AbortSignal {
    return this.#closing.signal;
  }

  get origin(): string {
    const { address, family, port } = this.#server.address() as AddressInfo;
    return `http://${family === 'IPv6' ? `[${address}]` : address}:${port}`;
  }

  start(handle: RequestListener): void {
    this.#start(handle);
  }

  async close(): Promise<void> {
    const closed = once(this.#server.close(), 'close');
    this.#closing.abort(new ApiError(503, 'shutting_down', 'the server is shutting down'));
    // The requests under way send that error.
    await setImmediate();
    this.#server.closeAllConnections();
    await closed;
  }
}
