// How connections are made: through which proxy, and trusting which certificates.
import { readdirSync, readFileSync } from 'node:fs';
import { BlockList, isIP } from 'node:net';
import { delimiter, join } from 'node:path';
import { type ConnectionOptions, createSecureContext, rootCertificates, type SecureContext } from 'node:tls';
import { Agent, type Dispatcher, Pool, ProxyAgent } from 'undici';
import { messageOf } from '../native/index.js';
import { isFile } from '../support/files.js';
import { Unavailable } from './errors.js';
import { type Address, parseAddress } from './settings.js';

const SYSTEM_BUNDLES = ['/etc/ssl/certs/ca-certificates.crt', '/etc/pki/tls/cert.pem', '/etc/ssl/cert.pem'];

/** The lower-case spelling wins, even when it is empty. */
const spellingOf = (name: string): string => (name.toLowerCase() in process.env ? name.toLowerCase() : name);
const familyOf = (address: string) => (isIP(address) === 6 ? 'ipv6' : 'ipv4');
const withoutBrackets = (host: string): string => host.replace(/^\[|\]$/g, '');

/** Whether an entry of NO_PROXY covers `url`. undici's own reading leaves out subdomains and ranges of addresses. */
function exempts(entry: string, url: URL): boolean {
  const host = withoutBrackets(url.hostname);
  const [, network = '', bits] = /^(.+)\/(\d+)$/.exec(entry) ?? [];
  if (isIP(network) && Number(bits) <= (isIP(network) === 6 ? 128 : 32)) {
    const range = new BlockList();
    range.addSubnet(network, Number(bits), familyOf(network));
    return range.check(host, familyOf(host));
  }
  if (entry === '*' || entry === host) return true;
  const [, scheme, name = '', port] = /^(?:(\w+:)\/\/)?(.*?)(?::(\d+))?\/?$/.exec(entry) ?? [];
  if (scheme && scheme !== url.protocol) return false;
  if (port && port !== (url.port || (url.protocol === 'https:' ? '443' : '80'))) return false;
  return withoutBrackets(name) === host || host.endsWith(`.${name.replace(/^\*?\./, '')}`);
}

function proxyFor(url: URL): (Address & { readonly variable: string }) | undefined {
  const names = [url.protocol === 'https:' ? 'HTTPS_PROXY' : 'HTTP_PROXY', 'ALL_PROXY'];
  const variable = names.map(spellingOf).find((name) => process.env[name]?.trim());
  const exempt = process.env[spellingOf('NO_PROXY')]?.toLowerCase().match(/[^,\s]+/g) ?? [];
  if (!variable || exempt.some((entry) => exempts(entry, url))) return undefined;
  const value = process.env[variable]?.trim() ?? '';
  const address = parseAddress(value.includes('://') ? value : `http://${value}`);
  if (address && /^https?:$/.test(address.url.protocol)) return { ...address, variable };
  const problem = /^socks/i.test(value) ? 'names a SOCKS proxy, which is not supported' : "is not a proxy's address";
  const fix = `Set ${names[0]} to http://HOST:PORT, or to http://USER:PASSWORD@HOST:PORT with the password percent-encoded`;
  throw new Unavailable('unreachable', `${variable} ${problem}`, fix);
}

/** What cannot be read adds nothing; `explain` says so if a certificate is then refused. */
function orNone(read: () => string[]): string[] {
  try {
    return read();
  } catch {
    return [];
  }
}

const certificatesIn = (file: string): string[] =>
  orNone(() => readFileSync(file, 'latin1').match(/-----BEGIN [A-Z ]*CERTIFICATE-----[^-]+-----END [^-]+-----/g) ?? []);

function certificatesOf(variable: string): string[] {
  const path = process.env[variable];
  if (!path) return [];
  if (variable !== 'SSL_CERT_DIR') return certificatesIn(path);
  const filesIn = (folder: string) => orNone(() => readdirSync(folder).map((name) => join(folder, name)));
  return path.split(delimiter).flatMap(filesIn).filter(isFile).flatMap(certificatesIn);
}

const CERTIFICATE_VARIABLES = ['SSL_CERT_FILE', 'SSL_CERT_DIR', 'NODE_EXTRA_CA_CERTS'];

/** A list of our own replaces Node's, so it repeats that. */
function trustedAuthorities(): SecureContext {
  const isChosen = process.env.SSL_CERT_FILE || process.env.SSL_CERT_DIR;
  const system = isChosen ? [] : SYSTEM_BUNDLES.filter(isFile).slice(0, 1).flatMap(certificatesIn);
  const all = [...rootCertificates, ...system, ...CERTIFICATE_VARIABLES.flatMap(certificatesOf)];
  // Parsing is slow, and most are on several lists, with other line lengths.
  return createSecureContext({ ca: [...new Map(all.map((pem) => [pem.replace(/\s/g, ''), pem])).values()] });
}

/** Connections to a proxy. When one hangs up on a request for a tunnel, undici would ask again without end. */
function tunnelsOf(proxy: URL, options: object): Dispatcher {
  const pool = new Pool(proxy, options);
  const connect = pool.connect.bind(pool);
  const giveUp = (error: unknown) => Promise.reject(new Error(messageOf(error), { cause: error }));
  return Object.assign(pool, { connect: (request: Dispatcher.ConnectOptions) => connect(request).catch(giveUp) });
}

/** The connections of one client. Each host gets its own route, since downloads are redirected to storage servers. */
export class Network {
  readonly dispatcher = new Agent({ factory: (origin) => this.#routeTo(new URL(origin)) });
  #authorities: SecureContext | undefined;

  /** `tls` replaces the usual certificates. */
  constructor(readonly tls?: ConnectionOptions) {}

  #routeTo(url: URL): Dispatcher {
    const proxy = proxyFor(url);
    if (url.protocol === 'https:' || proxy?.url.protocol === 'https:') this.#authorities ??= trustedAuthorities();
    const tls = this.tls ?? { secureContext: this.#authorities };
    if (!proxy) return new Pool(url, { connect: tls });
    // Proxies commonly allow tunnels only for HTTPS.
    const plain = { uri: proxy.url.origin, token: proxy.authorization, proxyTunnel: false };
    return new ProxyAgent({ ...plain, clientFactory: tunnelsOf, requestTls: tls, proxyTls: tls });
  }
}

/** `url`'s origin, and the proxy on the way to it. */
export function routeName(url: URL): string {
  const proxy = proxyFor(url);
  return proxy ? `${url.origin} through the proxy ${proxy.url.origin} in ${proxy.variable}` : url.origin;
}

function rootCause(error: unknown): unknown {
  const inner = error instanceof AggregateError ? error.errors[0] : error instanceof Error && error.cause;
  return inner ? rootCause(inner) : error;
}

/** Why a request to `url` brought no answer. `failed` begins the message. */
export function explain(error: unknown, url: URL, failed: string, preposition = 'from'): Unavailable {
  const cause = rootCause(error);
  if (cause instanceof Unavailable) return cause;
  // OpenSSL's own message is mostly a place in its source.
  const { code = '', reason } = Object(cause) as { code?: string; reason?: string };
  const message = reason && /^ERR_SSL/.test(code) ? `TLS failed (${reason})` : messageOf(cause).trim();
  const start = `${failed} ${preposition} ${routeName(url)}`;
  if (/CERT_(HAS_EXPIRED|NOT_YET_VALID|ALTNAME_INVALID)/.test(code)) {
    const fix = "Check the address and this machine's clock, or have the certificate replaced";
    return new Unavailable('unreachable', `${start}: its certificate is not valid (${message})`, fix);
  }
  if (/CERT|UNABLE_TO_VERIFY/.test(code)) {
    const empty = CERTIFICATE_VARIABLES.find((name) => process.env[name] && certificatesOf(name).length === 0);
    const fix = `Set SSL_CERT_FILE to a PEM file with the authority that signed it${empty ? `; no certificate can be read from ${process.env[empty]} in ${empty}` : ''}`;
    return new Unavailable('unreachable', `${start}: its certificate is not trusted (${message})`, fix);
  }
  const proxy = proxyFor(url);
  // undici gives a proxy's status only in its message.
  const status = Number(/^Proxy .*\((\d+)\)/.exec(message)?.[1]);
  if (status === 407) {
    const fix = `Set ${proxy?.variable ?? 'HTTPS_PROXY'} to http://USER:PASSWORD@HOST:PORT with a login that it accepts`;
    return new Unavailable('unreachable', `${start}: the proxy wants a login (HTTP 407)`, fix);
  }
  const fix = proxy
    ? `Check the proxy, or add ${url.hostname} to NO_PROXY`
    : 'Check the connection; behind a proxy, set HTTPS_PROXY';
  const problem = `${start}: ${status ? `the proxy answered HTTP ${status}` : message}`;
  return new Unavailable('unreachable', problem, fix, status < 500 ? undefined : 'connection');
}
