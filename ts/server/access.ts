// Who may call the server.
//
// Note: a page in the user's browser is on this machine too
// So loopback alone keeps no site out. A browser names the page in Origin, except to the page's own host. A site can point its
// own name at 127.0.0.1 to become that host, which then shows in Host. And it cannot send JSON elsewhere without asking.
import { createHash, timingSafeEqual } from 'node:crypto';
import { BlockList, isIP } from 'node:net';
import type { RequestHandler } from 'express';
import { option } from '../native/index.js';
import { ApiError } from './errors.js';

export interface Access {
  readonly apiKey: string | undefined;
  /** The name that the server was told to listen on. */
  readonly host: string;
  readonly allowOrigin?: readonly string[];
}

const LOOPBACK = new BlockList();
LOOPBACK.addSubnet('127.0.0.0', 8);
LOOPBACK.addAddress('::1', 'ipv6');

export const isLoopback = (address: string): boolean =>
  isIP(address) !== 0 && LOOPBACK.check(address, isIP(address) === 6 ? 'ipv6' : 'ipv4');

/** Digests have one length, so the time tells nothing of the key's either. */
const digest = (key: string): Buffer => createHash('sha256').update(key).digest();

export function guard({ apiKey, host, allowOrigin = [] }: Access): RequestHandler {
  const isOwnName = (header = ''): boolean => {
    const name = header
      .replace(/:\d+$/, '')
      .replace(/^\[(.*)\]$/, '$1')
      .toLowerCase();
    return name === 'localhost' || name === host.toLowerCase() || isLoopback(name);
  };
  return ({ headers, method }, response, next) => {
    const { origin, authorization = '' } = headers;
    if (apiKey === undefined && !isOwnName(headers.host))
      throw new ApiError(
        403,
        'host_not_allowed',
        'without a key, this server answers only to localhost and its addresses',
      );
    const isOfPage = origin !== undefined || (headers['sec-fetch-site'] ?? 'none') !== 'none';
    if (isOfPage && !allowOrigin.includes(origin ?? ''))
      throw new ApiError(
        403,
        'origin_not_allowed',
        `a page may call this server only if ${option('allowOrigin')} names it`,
      );
    if (origin) response.set({ 'access-control-allow-origin': origin, vary: 'origin' });
    // A browser asks first, and without the key.
    if (origin && method === 'OPTIONS')
      return void response
        .set('access-control-allow-headers', headers['access-control-request-headers'] ?? '')
        .sendStatus(204);
    const [, key = ''] = /^Bearer +(.*)$/i.exec(authorization) ?? [];
    if (apiKey !== undefined && !timingSafeEqual(digest(key), digest(apiKey)))
      throw new ApiError(401, 'invalid_api_key', "send the server's key, as Authorization: Bearer KEY");
    next();
  };
}
