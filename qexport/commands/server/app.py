"""Serves a model over HTTP, as OpenAI's API does.

The web server has a thread of its own and only passes messages. The model answers one request at a
time on the main thread, where a template's time limit and Ctrl-C both work.
"""

import asyncio
import contextlib
import ipaddress
import json
import queue
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as Http
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from qexport import errors
from qexport.commands.server.replies import Json
from qexport.commands.server.requests import ApiError, RequestObject
from qexport.errors import InputError

MAX_BODY_BYTES = 2 << 20
_MAX_WAITING = 256

# Takes a request, a function that sends a reply or a chunk, and one that raises after a hang-up.
Handler = Callable[[Any, Callable[[Json], None], Callable[[], None]], None]


@dataclass(frozen=True)
class Endpoint:
    path: str
    request: type[RequestObject]
    handler: Handler
    most_bytes: int = MAX_BODY_BYTES


class _HungUp(BaseException):
    """Stops the work for a disconnected client. It is not an Exception, since nothing failed."""


@dataclass
class _Job:
    handler: Handler
    request: RequestObject
    loop: asyncio.AbstractEventLoop
    replies: asyncio.Queue[Json | ApiError | None] = field(default_factory=asyncio.Queue)
    abandoned: bool = False

    def send(self, reply: Json | ApiError | None) -> None:
        self.loop.call_soon_threadsafe(self.replies.put_nowait, reply)

    def check(self) -> None:
        if self.abandoned:
            raise _HungUp


def listen(host: str, port: int) -> socket.socket:
    """Bind the socket, so that an address in use is reported before the model is loaded."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host} port {port}: {error}. Choose another with --host or --port."
        ) from None


class Server:
    def __init__(self, model: str, endpoints: Sequence[Endpoint], listener: socket.socket) -> None:
        self._endpoints, self._listener = endpoints, listener
        self._jobs = queue.Queue[_Job](_MAX_WAITING)
        self._is_local = _is_loopback(listener.getsockname()[0])
        self._card = {
            "id": model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "qexport",
        }

    def run(self) -> None:
        """Serve until a signal ends the process."""
        routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            *(Route(e.path, partial(self._answer, e), methods=["POST"]) for e in self._endpoints),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _error_response)
        app = Starlette(routes=routes, exception_handlers=handlers)
        web = uvicorn.Server(uvicorn.Config(app, log_level="critical", lifespan="off"))
        threading.Thread(target=web.run, args=([self._listener],), daemon=True).start()
        while True:
            self._work(self._jobs.get())

    def _work(self, job: _Job) -> None:
        try:
            job.check()
            job.handler(job.request, job.send, job.check)
        except _HungUp:
            pass
        except ApiError as error:
            job.send(error)
        except Exception as cause:
            failure = errors.explain(cause)
            job.send(ApiError(str(failure), status=400 if isinstance(failure, InputError) else 500))
        job.send(None)

    async def _models(self, http: Http) -> Response:
        self._refuse_web_pages(http)
        name = http.path_params.get("name")
        if name and name != self._card["id"]:
            raise ApiError(f"Only {self._card['id']} is served.", "model", "model_not_found", 404)
        return _json(self._card if name else {"object": "list", "data": [self._card]})

    async def _answer(self, endpoint: Endpoint, http: Http) -> Response:
        self._refuse_web_pages(http)
        request = _parse(await _body(http, endpoint.most_bytes), endpoint.request)
        job = _Job(endpoint.handler, request, asyncio.get_running_loop())
        try:
            self._jobs.put_nowait(job)
        except queue.Full:
            raise ApiError("Too many requests are waiting. Try again later.", status=429) from None
        # Even a stream waits for its first reply, so that a refusal has its own status.
        reply, gone = asyncio.create_task(job.replies.get()), asyncio.ensure_future(http.receive())
        await asyncio.wait([reply, gone], return_when=asyncio.FIRST_COMPLETED)
        gone.cancel()
        if not reply.done():
            job.abandoned = reply.cancel()
            raise ClientDisconnect
        if isinstance(first := reply.result(), ApiError):
            raise first
        if getattr(job.request, "stream", False):
            return StreamingResponse(_events(job, first), media_type="text/event-stream")
        return _json(first)

    def _refuse_web_pages(self, http: Http) -> None:
        """Reject requests from web pages in the user's browser to a server that is only local."""
        named = [f"//{http.headers.get('host', 'localhost')}", *http.headers.getlist("origin")]
        with contextlib.suppress(ValueError):
            if not self._is_local or all(_is_loopback(urlsplit(n).hostname or "") for n in named):
                return
        raise ApiError(
            "This server answers only as localhost. Start it with --host to serve others.",
            status=403,
        )


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


async def _body(http: Http, most: int) -> bytes:
    too_large = ApiError(f"A request may have {most:,} bytes. Shorten it.", status=413)
    if int(http.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    async for piece in http.stream():
        body += piece
        if len(body) > most:
            raise too_large
    return bytes(body)


def _parse(body: bytes, kind: type[RequestObject]) -> RequestObject:
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        param = str(fault["loc"][0]) if fault["loc"] else None
        place = ".".join(map(str, fault["loc"]))[:200] or "The request"
        raise ApiError(f"{place}: {fault['msg']}.", param) from None
    request.refuse_unknown_fields()
    return request


async def _events(job: _Job, reply: Json | ApiError | None) -> AsyncIterator[str]:
    try:
        while reply is not None:
            yield f"data: {json.dumps(reply.body if isinstance(reply, ApiError) else reply)}\n\n"
            reply = await job.replies.get()
        yield "data: [DONE]\n\n"
    finally:
        job.abandoned = True


def _json(value: object, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")


async def _error_response(http: Http, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {http.method} {http.url.path}", status=error.status_code)
    found = error if isinstance(error, ApiError) else ApiError("The client has gone.")
    return _json(found.body, found.status)
