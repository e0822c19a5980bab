"""The endpoints."""

import dataclasses
import time

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opkiln._serve.access import Access
from opkiln._serve.answers import AnswerMaker
from opkiln._serve.engine import Engine
from opkiln._serve.errors import ApiError
from opkiln._serve.exchange import Exchange, Places, Shared
from opkiln._serve.metrics import Metrics
from opkiln._serve.protocol import Body, ChatBody, CompletionBody, parse
from opkiln._serve.replies import ChatReply, CompletionReply, Json, Reply
from opkiln._text.language_model import LanguageModel, parts_of

_CLIENT_LEFT = 499  # As nginx counts a request that got no status.


@dataclasses.dataclass(frozen=True)
class Limits:
    max_queue: int  # Answers beyond those in the batch.
    max_body_bytes: int
    max_new_tokens: int | None


def make_app(
    model: LanguageModel, name: str, engine: Engine, access: Access, limits: Limits
) -> ASGIApp:
    text_model, scheduler = parts_of(model)
    if (codec := text_model.codec) is None:
        raise ValueError(f"{text_model.name} has no tokenizer, so it can't be served")
    places = Places(scheduler.max_sequences + limits.max_queue)
    metrics = Metrics(scheduler, lambda: places.held)
    shared = Shared(engine, places, metrics, limits.max_body_bytes)
    maker = AnswerMaker(model, limits.max_new_tokens)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "opkiln"}
    card["max_model_len"] = model.context
    # FastAPI's own pages would load scripts from elsewhere.
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    def check_name(asked: str) -> None:
        if asked != name:
            message = f"the model {asked!r:.200} is not served here; {name!r} is"
            raise ApiError(404, message, "model", "model_not_found")

    def prepare_chat(data: bytes) -> tuple[Body, Reply]:
        body = parse(ChatBody, data)
        check_name(body.model)
        return body, ChatReply(name, codec, maker.for_chat(body), body.n)

    def prepare_completion(data: bytes) -> tuple[Body, Reply]:
        body = parse(CompletionBody, data)
        check_name(body.model)
        return body, CompletionReply(name, codec, maker.for_completion(body), body.n, body.echo)

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(shared, prepare_chat)

    @app.post("/v1/completions")
    async def complete() -> Response:
        return Exchange(shared, prepare_completion)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{asked:path}")
    async def get_model(asked: str) -> Json:
        check_name(asked)
        return card

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def report() -> Response:
        return Response(metrics.text(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(_request: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(_request: Request, error: HTTPException) -> Response:
        return ApiError(error.status_code, error.detail).response()

    @app.exception_handler(ClientDisconnect)
    async def give_up(_request: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=_CLIENT_LEFT)

    @app.exception_handler(Exception)
    async def fail(_request: Request, _error: Exception) -> Response:
        return ApiError(500, "the server failed; see its log").response()

    return _guarded(app, access, metrics)


def _guarded(app: ASGIApp, access: Access, metrics: Metrics) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            access.check(Headers(scope=scope), scope["path"])
        except ApiError as error:
            handler: ASGIApp = error.response()
        else:
            handler = app
        try:
            await handler(scope, receive, noting_status)
        finally:
            metrics.requests.labels(status).inc()

    return guarded
