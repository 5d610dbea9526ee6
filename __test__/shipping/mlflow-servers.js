// An MLflow on loopback: a small one written from the REST API's documentation, or the real one if SHARDLINE_TEST_MLFLOW
// names its program. A gate before it fails as a test wants.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { text } from 'node:stream/consumers';
import { setTimeout } from 'node:timers/promises';
import { listen } from '../hub/mock-hub.js';
import { scratchFolder } from '../support/scratch.js';

const MISSING = [404, { error_code: 'RESOURCE_DOES_NOT_EXIST', message: 'missing' }];

function mock() {
  const [experiments, runs] = [['Default'], []];
  const shown = ({ info, params, tags, points }) => {
    const latest = new Map(points.toSorted((a, b) => a.step - b.step).map((point) => [point.key, point]));
    return { info, data: { params, tags, metrics: [...latest.values()] } };
  };
  return (path, given) => {
    const run = runs.find(({ info }) => info.run_id === given.run_id);
    if (given.run_id && !run) return MISSING;
    const index = experiments.indexOf(given.experiment_name);
    if (path === 'experiments/get-by-name')
      return index < 0 ? MISSING : [200, { experiment: { experiment_id: `${index}` } }];
    if (path === 'experiments/create') return [200, { experiment_id: `${experiments.push(given.name) - 1}` }];
    if (path === 'runs/get') return [200, { run: shown(run) }];
    if (path === 'metrics/get-history')
      return [200, { metrics: run.points.filter(({ key }) => key === given.metric_key) }];
    if (path === 'runs/update') return [200, { run_info: Object.assign(run.info, given) }];
    if (path === 'runs/create') {
      const { tags, ...info } = given;
      runs.push({ info: { ...info, run_id: `run${runs.length}`, status: 'RUNNING' }, tags, params: [], points: [] });
      return [200, { run: shown(runs.at(-1)) }];
    }
    if (path === 'runs/search') {
      const fits = ({ tags }) =>
        !given.filter || tags.some(({ key, value }) => given.filter === `tags.\`${key}\` = '${value}'`);
      return [
        200,
        {
          runs: runs
            .filter(({ info }) => given.experiment_ids.includes(info.experiment_id))
            .filter(fits)
            .map(shown),
        },
      ];
    }
    const { metrics = [], params = [], tags = [] } = given;
    const changes = params.some(({ key, value }) => run.params.some((old) => old.key === key && old.value !== value));
    if (changes || metrics.length > 1000) return [400, { error_code: 'INVALID_PARAMETER_VALUE' }];
    run.points.push(...metrics);
    run.params.push(...params);
    run.tags.push(...tags);
    return [200, {}];
  };
}

async function real(t, program) {
  const [{ url, stop }, folder] = [await listen(t), scratchFolder(t)];
  stop();
  const flags = [
    '--host',
    '127.0.0.1',
    '--port',
    new URL(url).port,
    '--workers',
    '1',
    '--backend-store-uri',
    `sqlite:///${folder}/db`,
  ];
  const quiet = { MLFLOW_DISABLE_TELEMETRY: 'true', DO_NOT_TRACK: 'true', MLFLOW_SERVER_ENABLE_JOB_EXECUTION: 'false' };
  const server = spawn(program, ['server', ...flags], {
    cwd: folder,
    env: { ...process.env, ...quiet },
    detached: true,
    stdio: 'inherit',
  });
  const exited = once(server, 'exit');
  t.teardown(() => server.exitCode === null && process.kill(-server.pid) && exited);
  for (let tries = 0; !(await fetch(`${url}/health`).catch(() => {})); tries++) {
    if (server.exitCode !== null || tries > 300) throw new Error('MLflow has not started');
    await setTimeout(500);
  }
  return async (path, given, method) => {
    const post = { method, headers: { 'content-type': 'application/json' }, body: JSON.stringify(given) };
    const address = `${url}/api/2.0/mlflow/${path}`;
    const answer = await (method === 'GET' ? fetch(`${address}?${new URLSearchParams(given)}`) : fetch(address, post));
    return [answer.status, await answer.json()];
  };
}

/** `fault(path, body)` may say that the server is 'down', that it 'hangs', or that its answer is 'lost'. */
export async function useMlflow(t) {
  const program = process.env.SHARDLINE_TEST_MLFLOW;
  const backend = program ? await real(t, program) : mock();
  const gate = { fault: () => undefined, logins: new Set() };
  const { url } = await listen(t, async (request, response) => {
    const { pathname, searchParams } = new URL(request.url, url);
    const given = request.method === 'GET' ? Object.fromEntries(searchParams) : JSON.parse(await text(request));
    const path = pathname.replace('/api/2.0/mlflow/', '');
    const fault = gate.fault(path, given);
    gate.logins.add(request.headers.authorization);
    if (fault === 'hangs') return;
    const [status, body] = fault === 'down' ? [503, {}] : await backend(path, given, request.method);
    if (fault === 'lost') request.socket.destroy();
    else response.writeHead(status).end(JSON.stringify(body));
  });
  for (const name of Object.keys(process.env)) if (/^MLFLOW_|_PROXY$/i.test(name)) delete process.env[name];
  Object.assign(process.env, { MLFLOW_TRACKING_URI: url, MLFLOW_EXPERIMENT_NAME: 'tuning' });

  const ask = async (...args) => (await backend(...args))[1];
  const byKey = (pairs = []) => Object.fromEntries(pairs.map(({ key, value }) => [key, value]));
  /** The experiment's records, each with all the points of each metric. */
  async function records() {
    const { experiment } = await ask('experiments/get-by-name', { experiment_name: 'tuning' }, 'GET');
    const { runs = [] } = experiment
      ? await ask('runs/search', { experiment_ids: [experiment.experiment_id] }, 'POST')
      : {};
    const all = runs.map(async ({ info, data }) => {
      const points = {};
      for (const { key } of data.metrics ?? []) {
        const { metrics } = await ask(
          'metrics/get-history',
          { run_id: info.run_id, metric_key: key, max_results: 9999 },
          'GET',
        );
        points[key] = metrics.map(({ step, value }) => [step, value]).sort(([a], [b]) => a - b);
      }
      return { name: info.run_name, status: info.status, params: byKey(data.params), tags: byKey(data.tags), points };
    });
    return await Promise.all(all);
  }
  return Object.assign(gate, { records });
}
