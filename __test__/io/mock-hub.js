import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:http';

export const COMMIT = 'c0ffee'.padEnd(40, '1');
const isLarge = (name) => name.endsWith('.safetensors');
export const etagOf = (name, content) =>
  createHash(isLarge(name) ? 'sha256' : 'sha1')
    .update(content)
    .digest('hex');

async function listen(t, handler) {
  const server = createServer(handler).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const stop = () => server.close().closeAllConnections();
  t.teardown(stop);
  return { url: `http://127.0.0.1:${server.address().port}`, stop };
}

/**
 * Serves the model acme/tiny on loopback. As on the real Hub, large files redirect to a storage server. Set `intercept`
 * to answer the Hub's requests otherwise, and `sendLarge` to change how storage sends a body.
 */
export async function mockHub(t, files) {
  const hub = { requests: [], intercept: () => false, sendLarge: (response, body) => response.end(body) };
  const record = (server, { method, url, headers }) =>
    hub.requests.push({ server, method, url, token: headers.authorization, range: headers.range });

  const storage = await listen(t, (request, response) => {
    record('storage', request);
    const from = Number(/\d+/.exec(request.headers.range ?? '0'));
    response.statusCode = from > 0 ? 206 : 200;
    hub.sendLarge(response, Buffer.from(files[request.url.slice(1)]).subarray(from));
  });

  const { url, stop } = await listen(t, (request, response) => {
    record('hub', request);
    if (hub.intercept(request, response)) return;
    const [, revision] = /^\/api\/models\/acme\/tiny\/revision\/([^/]+)$/.exec(request.url) ?? [];
    const [, name] = request.url.split(`/acme/tiny/resolve/${COMMIT}/`);
    if (['main', 'refs%2Fpr%2F1', COMMIT].includes(revision)) {
      response.end(JSON.stringify({ sha: COMMIT, siblings: Object.keys(files).map((rfilename) => ({ rfilename })) }));
    } else if (revision) response.writeHead(404, { 'x-error-code': 'RevisionNotFound' }).end();
    else if (!(name in files)) response.writeHead(401).end();
    else {
      const [etag, size] = [`"${etagOf(name, files[name])}"`, Buffer.byteLength(files[name])];
      const linked = { location: `${storage.url}/${name}`, 'x-linked-etag': etag, 'x-linked-size': size };
      if (isLarge(name)) response.writeHead(302, linked).end();
      else response.writeHead(200, { etag: `W/${etag}`, 'content-length': size }).end(files[name]);
    }
  });
  return Object.assign(hub, { url, stop });
}
