// MLflow's REST API, with the variables that its own client reads.
import { readFileSync } from 'node:fs';
import type { ConnectionOptions } from 'node:tls';
import { fetch } from 'undici';
import { Network } from '../../hub/network.js';
import { isSet, parseAddress } from '../../hub/settings.js';
import { messageOf } from '../../native/index.js';
import { isRecord } from '../../support/files.js';

const TIMEOUT_SECONDS = 120;

export class MlflowError extends Error {
  constructor(
    message: string,
    /** Such as RESOURCE_DOES_NOT_EXIST. */
    readonly code?: unknown,
  ) {
    super(message);
  }
}

function tlsSettings(): ConnectionOptions | undefined {
  const { MLFLOW_TRACKING_SERVER_CERT_PATH: authority, MLFLOW_TRACKING_CLIENT_CERT_PATH: own } = process.env;
  const isInsecure = isSet('MLFLOW_TRACKING_INSECURE_TLS');
  if (!authority && !own && !isInsecure) return undefined;
  const [ca, pem] = [authority, own].map((path) => (path ? readFileSync(path) : undefined));
  return { ca, cert: pem, key: pem, rejectUnauthorized: !isInsecure };
}

export class MlflowClient {
  /** Without a password, so that messages may show it. */
  readonly url: string;
  readonly #headers: Record<string, string>;
  readonly #network = new Network(tlsSettings());

  /** Throws if the variables ask for what is not implemented. */
  constructor() {
    const {
      MLFLOW_TRACKING_USERNAME: user,
      MLFLOW_TRACKING_PASSWORD: password,
      MLFLOW_WORKSPACE: workspace,
    } = process.env;
    const token = process.env.MLFLOW_TRACKING_TOKEN?.trim();
    const address = parseAddress(process.env.MLFLOW_TRACKING_URI ?? '');
    if (!address || !/^https?:$/.test(address.url.protocol))
      throw new MlflowError('MLFLOW_TRACKING_URI must be the http or https address of an `mlflow server`');
    if (process.env.MLFLOW_TRACKING_AUTH || isSet('MLFLOW_TRACKING_AWS_SIGV4'))
      throw new MlflowError(
        'MLFLOW_TRACKING_AUTH and MLFLOW_TRACKING_AWS_SIGV4 are not supported; use a token or a password',
      );
    // Checked here because the error from fetch would quote the token.
    if (/[^!-~]/.test(token ?? '')) throw new MlflowError('MLFLOW_TRACKING_TOKEN has stray characters');
    const basic = user && password && `Basic ${Buffer.from(`${user}:${password}`).toString('base64')}`;
    const authorization = basic || (token && `Bearer ${token}`) || address.authorization;
    this.url = address.url.origin + address.url.pathname.replace(/\/+$/, '');
    this.#headers = {
      'content-type': 'application/json',
      ...(authorization && { authorization }),
      ...(workspace && { 'x-mlflow-workspace': workspace }),
    };
  }

  /** Undefined for what does not exist. */
  get<T>(path: string, query: Record<string, string>): Promise<T | undefined> {
    return this.#call<T>(`${path}?${new URLSearchParams(query)}`).catch((error: MlflowError) => {
      if (error.code !== 'RESOURCE_DOES_NOT_EXIST') throw error;
      return undefined;
    });
  }

  post<T>(path: string, body: object): Promise<T> {
    return this.#call(path, JSON.stringify(body));
  }

  async #call<T>(path: string, body?: string): Promise<T> {
    const seconds = Number(process.env.MLFLOW_HTTP_REQUEST_TIMEOUT) || TIMEOUT_SECONDS;
    const answer = await fetch(`${this.url}/api/2.0/mlflow/${path}`, {
      ...{ method: body ? 'POST' : 'GET', body, headers: this.#headers, dispatcher: this.#network.dispatcher },
      signal: AbortSignal.timeout(Math.ceil(1000 * seconds)),
    }).catch((error: Error) => {
      throw new MlflowError(messageOf(error.cause ?? error) || 'it cannot be reached');
    });
    const said = await answer.json().catch(() => undefined);
    if (answer.ok && isRecord(said)) return said as T;
    const { error_code: code, message = "not as MLflow's API does" } = isRecord(said) ? said : {};
    throw new MlflowError(`it answered HTTP ${answer.status} (${String(message).slice(0, 300)})`, code);
  }
}
