// The Hub's side of an upload, on loopback: its documented endpoints for repositories and commits, and Git LFS's batch API
// with a storage server of its own.
import { createHash } from 'node:crypto';
import { buffer } from 'node:stream/consumers';
import { listen } from '../hub/mock-hub.js';
import { scratchFolder } from '../support/scratch.js';

export const TOKEN = 'hf_writer';
export const PART_BYTES = 4096;

const sha256 = (bytes) => createHash('sha256').update(bytes).digest('hex');

/** `repos` has each one's `isPrivate` and `files`. `intercept` may give a status in place of an answer. */
export async function useMockUploads(t) {
  const hub = { repos: {}, requests: [], intercept: () => undefined };
  const [objects, parts] = [new Map(), new Map()];
  const serving = (host, answer) => async (request, response) => {
    const { method, url, headers } = request;
    const seen = { host, method, path: url.split('?')[0], headers, body: await buffer(request) };
    hub.requests.push(seen);
    const early = hub.intercept(seen);
    const [status, body, more] = early ? [early, { error: 'not now' }] : answer(seen);
    response.writeHead(status, { 'content-type': 'application/json', ...more });
    response.end(Buffer.isBuffer(body) ? body : JSON.stringify(body));
  };

  const storage = await listen(
    t,
    serving('storage', ({ path, headers, body }) => {
      if (!headers['content-length']) return [411, {}];
      if (path === `/${sha256(body)}`) objects.set(sha256(body), body);
      parts.set(sha256(body), body);
      return [200, {}, { etag: sha256(body) }];
    }),
  );

  function uploadOf({ oid, size }) {
    if (objects.has(oid)) return { oid, size };
    const href = `${storage.url}/${oid}`;
    if (size <= PART_BYTES) return { oid, size, actions: { upload: { href: `${href}?signature=secret` } } };
    const header = { chunk_size: String(PART_BYTES) };
    for (let part = 1; part <= Math.ceil(size / PART_BYTES); part++)
      header[String(part).padStart(5, '0')] = `${href}/${part}?signature=secret`;
    return { oid, size, actions: { upload: { href: `${hub.url}/api/complete_multipart`, header } } };
  }

  function commit(repo, body) {
    const [header, ...operations] = String(body)
      .split('\n')
      .map((line) => JSON.parse(line));
    if (header.value.parentCommit !== repo.sha) return [412, { error: 'A commit has happened since' }];
    if (operations.some(({ key, value }) => key === 'lfsFile' && !objects.has(value.oid)))
      return [422, { error: 'no such object' }];
    for (const { key, value } of operations) {
      if (key === 'deletedFile') delete repo.files[value.path];
      else repo.files[value.path] = key === 'lfsFile' ? objects.get(value.oid) : Buffer.from(value.content, 'base64');
    }
    repo.sha = sha256(body).slice(0, 40);
    return [200, { commitOid: repo.sha, commitUrl: `${hub.url}/commit/${repo.sha}` }];
  }

  function answer({ path, headers, body }) {
    if (headers.authorization !== `Bearer ${TOKEN}`) return [401, { error: 'Invalid credentials' }];
    if (path === '/api/repos/create') {
      const { organization, name, visibility } = JSON.parse(body);
      hub.repos[`${organization}/${name}`] = { isPrivate: visibility === 'private', files: {}, sha: '0'.repeat(40) };
      return [200, { url: `${hub.url}/${organization}/${name}` }];
    }
    if (path === '/api/complete_multipart') {
      const whole = Buffer.concat(JSON.parse(body).parts.map(({ etag }) => parts.get(etag)));
      objects.set(sha256(whole), whole);
      return [200, {}];
    }
    const [, id, action, rest] = /^(?:\/api\/models)?\/([^/]+\/[^/]+?)(?:\.git)?\/(\w+)\/(.*)$/.exec(path);
    const repo = hub.repos[id];
    if (!repo) return [404, { error: 'Repository not found' }, { 'x-error-code': 'RepoNotFound' }];
    const siblings = Object.keys(repo.files).map((rfilename) => ({ rfilename }));
    if (action === 'revision') return [200, { id, private: repo.isPrivate, sha: repo.sha, siblings }];
    if (action === 'resolve') return [200, Buffer.from(repo.files[rest.slice(41)])];
    if (action === 'info') return [200, { objects: JSON.parse(body).objects.map(uploadOf) }];
    if (action === 'commit') return commit(repo, body);
    const modeOf = (name) => (/\.(safetensors|gguf)$/.test(name) ? 'lfs' : 'regular');
    return [200, { files: JSON.parse(body).files.map(({ path }) => ({ path, uploadMode: modeOf(path) })) }];
  }

  hub.url = (await listen(t, serving('hub', answer))).url;
  for (const name of Object.keys(process.env)) if (/^(HF_|HUGGING)|_PROXY$/i.test(name)) delete process.env[name];
  Object.assign(process.env, { HF_ENDPOINT: hub.url, HF_HOME: scratchFolder(t), HF_TOKEN: TOKEN });
  return hub;
}
