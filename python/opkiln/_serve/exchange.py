"""One request for text, from its body to the end of its response."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any

from fastapi import Request, Response
from starlette.types import Message, Receive, Scope, Send

from opkiln._serve.engine import Engine
from opkiln._serve.errors import ApiError
from opkiln._serve.guides import SchemaError
from opkiln._serve.metrics import Metrics
from opkiln._serve.protocol import Body
from opkiln._serve.replies import Json, Reply

# For a client to send its body, or to take some of its response. Then it loses its place.
PATIENCE_SECONDS = 60.0
_BLOCK_BYTES = 2**16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
_encode = json.JSONEncoder(separators=(",", ":")).encode
_log = logging.getLogger("opkiln.serve")


class Places:
    """Counts the answers that are being read, awaited, made or sent."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0

    @contextlib.contextmanager
    def holding(self, count: int) -> Iterator[None]:
        if self.held + count > self.limit:
            raise ApiError(429, "the queue is full; try again later", code="queue_full")
        self.held += count
        try:
            yield
        finally:
            self.held -= count


@dataclasses.dataclass(frozen=True)
class Shared:
    engine: Engine
    places: Places
    metrics: Metrics
    max_body_bytes: int


class Exchange(Response):
    """It does all its work as it is sent, so one block holds whatever the request takes."""

    def __init__(self, shared: Shared, prepare: Callable[[bytes], tuple[Body, Reply]]) -> None:
        super().__init__()
        self._shared, self._prepare = shared, prepare
        self._start = time.perf_counter()
        self._has_token = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, places = send, self._shared.places
        with places.holding(1):
            data = await self._read(Request(scope, receive))
            # Tokenizing, or compiling a schema, must not hold up the other streams.
            body, reply = await asyncio.to_thread(self._prepare, data)
            del data
            if len(reply.answers) > places.limit:
                raise ApiError(400, f"this server takes {places.limit} answers at most", "n")
            with places.holding(len(reply.answers) - 1):
                await _until_disconnected(self._respond(body, reply), receive)

    async def _read(self, request: Request) -> bytes:
        limit, data = self._shared.max_body_bytes, bytearray()
        too_large = ApiError(413, f"the body must be at most {limit} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                async for part in request.stream():
                    data += part
                    if len(data) > limit:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, "the body took too long to arrive") from None
        return bytes(data)

    async def _respond(self, body: Body, reply: Reply) -> None:
        try:
            with self._shared.engine.making(reply.answers, body.stream) as news:
                await (self._stream(body, reply, news) if body.stream else self._whole(reply, news))
        except TimeoutError:
            pass  # The client has stopped reading. uvicorn closes a response that isn't ended.
        finally:
            usage, metrics = reply.usage(), self._shared.metrics
            metrics.prompt_tokens.inc(usage["prompt_tokens"])
            metrics.cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
            metrics.generated_tokens.inc(usage["completion_tokens"])

    async def _whole(self, reply: Reply, news: asyncio.Event) -> None:
        while not all(answer.is_done for answer in reply.answers):
            await self._wait(reply, news)
        _raise_any_error(reply)
        self._observe_end()
        data = await asyncio.to_thread(lambda: _encode(reply.whole()).encode())
        await self._begin(
            [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
        )
        await self._write(data, is_last=True)

    async def _stream(self, body: Body, reply: Reply, news: asyncio.Event) -> None:
        await self._begin(_STREAM_HEADERS)
        try:
            while not reply.is_finished:
                await self._wait(reply, news)
                await self._write(_events(reply.chunks()))
        except ApiError as error:
            last = [error.body]
        else:
            self._observe_end()
            last = [reply.usage_chunk()] if body.stream_options.include_usage else []
        await self._write(_events(last) + b"data: [DONE]\n\n", is_last=True)

    async def _wait(self, reply: Reply, news: asyncio.Event) -> None:
        await news.wait()
        news.clear()
        _raise_any_error(reply)
        if not self._has_token and any(it.result.tokens for it in reply.answers):
            self._has_token = True
            self._shared.metrics.first_token.observe(time.perf_counter() - self._start)

    def _observe_end(self) -> None:
        self._shared.metrics.duration.observe(time.perf_counter() - self._start)

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._patiently({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        for start in range(0, len(data), _BLOCK_BYTES):
            end = start + _BLOCK_BYTES
            has_more = not is_last or end < len(data)
            await self._patiently(
                {"type": "http.response.body", "body": data[start:end], "more_body": has_more}
            )

    async def _patiently(self, message: Message) -> None:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await self._send(message)


def _events(chunks: Iterable[Json]) -> bytes:
    return "".join(f"data: {_encode(chunk)}\n\n" for chunk in chunks).encode()


def _raise_any_error(reply: Reply) -> None:
    for answer in reply.answers:
        if isinstance(answer.error, SchemaError):
            raise ApiError(400, str(answer.error), "response_format")
        if answer.error is not None:
            _log.error("opkiln: an answer failed: %s", answer.error)
            raise ApiError(500, f"the model failed: {answer.error}")


async def _until_disconnected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    working, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait([working])
    finally:
        working.cancel()
        watching.cancel()
    if not working.cancelled():
        working.result()
