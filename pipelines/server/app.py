"""The HTTP side of the server, on Starlette: its paths, who may call them, and the limits on what they send."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from ...data.errors import QuorankError
from .bodies import Body, Refusal
from .openapi import describe
from .served_model import POST_EVENTS, RANK, RECOMMEND, ServedModel
from .service import Service
from .settings import MAX_BODY_BYTES, MAX_BODY_SECONDS, MAX_WAITING, MAX_WAITING_BYTES

_HEALTH = "/health"
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_log = logging.getLogger("quorank.serve")


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


class _Request(NamedTuple):
    method: str
    headers: dict[bytes, bytes]
    receive: Receive


class _Endpoint(NamedTuple):
    """This is a plain ASGI application. Starlette's requests and middleware would take a tenth of the server's time."""

    answer: Callable[[_Request], Awaitable[Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.answer(_Request(scope["method"], dict(scope["headers"]), receive))
        await response(scope, receive, send)


Handler = Callable[[_Request], Awaitable[Response]]


class Api:
    """This answers HTTP requests with a service. `app` is its ASGI application."""

    def __init__(self, service: Service, token: bytes | None) -> None:
        self._service, self._token = service, token
        self._waiting = self._waiting_bytes = 0
        service.metrics.waiting.set_function(lambda: self._waiting)
        handlers: dict[tuple[str, str], Handler] = {
            ("POST", RANK): partial(self._queue, RANK, service.rank),
            ("POST", RECOMMEND): partial(self._queue, RECOMMEND, service.recommend),
            ("POST", POST_EVENTS): partial(self._queue, POST_EVENTS, service.post),
            ("POST", "/reload"): self._reload,
            ("GET", _HEALTH): self._health,
            ("GET", "/metrics"): self._metrics,
            ("GET", "/openapi.json"): self._openapi,
        }
        routes = [
            Route(path, _Endpoint(partial(self._answer, method, path, own))) for (method, path), own in handlers.items()
        ]
        self._paths = ", ".join(f"{method} {path}" for method, path in handlers)
        self.app = Router(routes, redirect_slashes=False, default=_Endpoint(self._lost), lifespan=self._watching)

    @asynccontextmanager
    async def _watching(self, _: Router) -> AsyncIterator[None]:
        watching = asyncio.create_task(self._service.watch())
        yield
        watching.cancel()

    async def _lost(self, _: _Request) -> Response:
        return _json({"error": f"there is no such path; this server takes {self._paths}"}, 404)

    async def _answer(self, method: str, path: str, handler: Handler, request: _Request) -> Response:
        if request.method != method and (request.method, method) != ("HEAD", "GET"):
            return _json({"error": f"this path takes {method} {path}"}, 405, {"allow": method})
        started = time.perf_counter()
        try:
            if path != _HEALTH and (refusal := self._forbidden(request)):
                raise refusal
            response = await handler(request)
        except Refusal as refusal:
            response = _json({"error": str(refusal)}, refusal.status, _HEADERS.get(refusal.status))
        except QuorankError as error:
            response = _json({"error": str(error)[:2000]}, 422)
        except Exception:
            _log.exception("%s failed", path)
            response = _json({"error": "the server failed; its log has the cause"}, 500)
        self._service.metrics.count_request(path, response.status_code, time.perf_counter() - started)
        return response

    def _forbidden(self, request: _Request) -> Refusal | None:
        if self._token is None:
            # Any page in a browser on this machine could otherwise post events to loopback.
            return (
                Refusal(403, "a request with an Origin header needs a server with a token")
                if b"origin" in request.headers
                else None
            )
        scheme, _, token = request.headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token):
            return None
        return Refusal(401, "send the server's token in the header Authorization: Bearer TOKEN")

    async def _queue(
        self, path: str, queue: Callable[[ServedModel, Body], Awaitable[Body]], request: _Request
    ) -> Response:
        content = bytearray()
        self._waiting += 1
        try:
            await self._receive(request, content)
            model = self._service.model
            answer = await queue(model, model.body_type(path).read(content))
            return _json(answer, headers={"quorank-model": model.version})
        finally:
            self._waiting -= 1
            self._waiting_bytes -= len(content)

    async def _receive(self, request: _Request, content: bytearray) -> None:
        """Read a body piece by piece, since its length need not be declared."""
        self._require_room(int(request.headers.get(b"content-length", 0)))
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_BODY_SECONDS):
                while (message := await request.receive())["type"] == "http.request":
                    content += message["body"]
                    self._waiting_bytes += len(message["body"])
                    self._require_room(len(content))
                    if not message["more_body"]:
                        return
        raise Refusal(408, f"the whole body did not come within {MAX_BODY_SECONDS} seconds")

    def _require_room(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise Refusal(413, f"the body has over {MAX_BODY_BYTES:,} bytes; send less at once")
        if self._waiting > MAX_WAITING or self._waiting_bytes > MAX_WAITING_BYTES:
            raise Refusal(429, f"over {MAX_WAITING:,} requests or {MAX_WAITING_BYTES:,} bytes are waiting; try again")

    async def _reload(self, request: _Request) -> Response:
        await self._service.reload()
        if self._service.refused:
            raise Refusal(409, self._service.refused)
        return await self._health(request)

    async def _health(self, request: _Request) -> Response:
        """A probe needs no token, and without one learns nothing more."""
        details = {"version": self._service.model.version, "refused": self._service.refused}
        return _json({"status": "ok"} | ({} if self._forbidden(request) else details))

    async def _metrics(self, _: _Request) -> Response:
        return Response(generate_latest(self._service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _openapi(self, _: _Request) -> Response:
        return _json(describe(self._service.model, self._token is not None))
