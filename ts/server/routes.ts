// OpenAI's endpoints.
import express, { type ErrorRequestHandler, type Express, type RequestHandler } from 'express';
import { messageOf } from '../native/index.js';
import { quoted } from '../support/bad-input.js';
import { parseWithSpelling } from '../text/jinja/json.js';
import { type Access, guard } from './access.js';
import { type Answer, sendAnswer, sendEvent } from './answer.js';
import { answerChat } from './chats.js';
import { answerCompletion } from './completions.js';
import { ApiError, invalid } from './errors.js';
import { chatRequest, completionRequest, type SamplingRequest } from './requests.js';
import type { ServedModel } from './served-model.js';

/** Tokenizing holds up all other requests, so a body may be only as long as a prompt that fits can be. */
const BODY_BYTES = { perToken: 32, least: 2 ** 20 };

export interface Routing extends Access {
  readonly models: readonly ServedModel[];
  /** Ends the requests that are under way, with its reason. */
  readonly closing: AbortSignal;
  /** Hears of failures that are no client's fault. */
  readonly warn: (message: string) => void;
}

function jsonIn(body: unknown): unknown {
  if (typeof body !== 'string') throw new ApiError(415, 'unsupported_media_type', 'send a body of application/json');
  try {
    return parseWithSpelling(body);
  } catch (error) {
    throw invalid(null, `the body is not valid JSON: ${messageOf(error)}`);
  }
}

export function routes({ models, closing, warn, ...access }: Routing): Express {
  const limit = Math.max(BODY_BYTES.least, ...models.map(({ context }) => BODY_BYTES.perToken * context));
  const created = Math.floor(Date.now() / 1000);
  const described = ({ settings, context }: ServedModel) => ({
    ...{ id: settings.name, object: 'model', created, owned_by: 'shardline' },
    max_model_len: context,
  });

  function find(name: string | undefined): ServedModel {
    const found =
      name === undefined && models.length === 1 ? models[0] : models.find(({ settings }) => settings.name === name);
    if (found) return found;
    const choices = `this server has ${models.map(({ settings }) => JSON.stringify(settings.name)).join(', ')}`;
    if (name === undefined) throw invalid('model', `model is required; ${choices}`);
    throw new ApiError(404, 'model_not_found', `there is no model ${quoted(name)}; ${choices}`, 'model');
  }

  const answering = <Request extends SamplingRequest>(
    parse: (body: unknown) => Request,
    answer: (model: ServedModel, request: Request) => Answer,
  ): RequestHandler[] => [
    express.text({ type: 'application/json', limit }),
    async ({ body, socket }, response) => {
      closing.throwIfAborted();
      if (socket.destroyed) return;
      const request = parse(jsonIn(body));
      const [model, wanted] = [find(request.model), new AbortController()];
      const abort = (): void => wanted.abort(closing.reason ?? new ApiError(499, 'closed', 'the client has left'));
      // The response of a pipelined request hears nothing of its connection until its turn.
      socket.on('close', abort);
      closing.addEventListener('abort', abort);
      try {
        await sendAnswer(model, answer(model, request), response, wanted.signal);
      } finally {
        socket.off('close', abort);
        closing.removeEventListener('abort', abort);
      }
    },
  ];

  function asApiError(error: unknown): ApiError {
    if (error instanceof ApiError) return error;
    // Express's own errors have one.
    const { status = 500 } = Object(error) as { status?: number };
    if (status === 413) return new ApiError(413, 'request_too_large', `the body has more than ${limit} bytes`);
    if (status < 500) return new ApiError(status, 'invalid_request', messageOf(error));
    warn(`a request failed: ${messageOf(error)}`);
    return new ApiError(500, 'internal_error', "the request failed; the server's log says why");
  }

  const fail: ErrorRequestHandler = (thrown, _request, response, _next) => {
    const { status, body } = asApiError(thrown);
    if (response.headersSent) sendEvent(response, body);
    else
      response
        .status(status)
        .set(status === 429 ? { 'retry-after': '1' } : {})
        .json(body);
    response.end();
  };

  return express()
    .disable('x-powered-by')
    .disable('etag')
    .use(guard(access))
    .get('/v1/models', (_, response) => void response.json({ object: 'list', data: models.map(described) }))
    .get('/v1/models/*name', ({ params }, response) => void response.json(described(find(params.name.join('/')))))
    .post('/v1/chat/completions', answering(chatRequest, answerChat))
    .post('/v1/completions', answering(completionRequest, answerCompletion))
    .use(({ method, path }) => {
      const known = 'GET /v1/models, POST /v1/chat/completions and POST /v1/completions';
      throw new ApiError(404, 'unknown_url', `there is no ${method} ${quoted(path)}; this server has ${known}`);
    })
    .use(fail);
}
