"""The endpoint: one server on loopback for a process, which listens only while an episode is open."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any, NamedTuple
from urllib.request import getproxies

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from vlm_rl.envs.agent.errors import ApiError
from vlm_rl.envs.agent.request import ChatRequest, read_request
from vlm_rl.envs.agent.response import MODEL, events
from vlm_rl.utils.background import in_background
from vlm_rl.utils.event_loop import until_done

_HOST = "127.0.0.1"

Submit = Callable[[ChatRequest], Future[dict[str, Any]]]  # gives the request's completion


class _Episode(NamedTuple):
    key: str
    submit: Submit
    max_mb: float
    abandoned: dict[bytes, list[Future[dict[str, Any]]]]  # by body: requests whose client stopped waiting


_episodes: dict[str, _Episode] = {}  # by the name in their URLs
_servers: list["_Server"] = []  # one, while there are episodes
_lock = Lock()


@contextmanager
def serving(submit: Submit, max_mb: float) -> Iterator[tuple[str, str]]:
    """Gives one episode's base URL and its key, which is valid only there and only within the block."""
    name, key = secrets.token_hex(8), f"sk-{secrets.token_hex(24)}"
    with _lock:
        _watch_forks()
        _servers[:] = _servers or [_Server()]
        _episodes[name] = _Episode(key, submit, max_mb, {})
        url = f"http://{_HOST}:{_servers[0].port}/episodes/{name}/v1"
    try:
        yield url, key
    finally:
        with _lock:
            del _episodes[name]
            if not _episodes:
                _servers.pop().stop()


def bypass_proxy() -> None:
    """Where a proxy is set, as on many clusters, a program's client would send it the key and the images."""
    proxies = getproxies()
    exempt = proxies.get("no", "").replace(",", " ").split()
    if proxies.keys() & {"http", "all"} and not {_HOST, "*"}.intersection(exempt):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*exempt, _HOST])


class _Server(uvicorn.Server):
    def __init__(self) -> None:
        routes = [
            Route("/episodes/{name}/v1/chat/completions", _complete, methods=["POST"]),
            Route("/episodes/{name}/v1/models", _list_models),
        ]
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(_REFUSED, _refuse))
        quiet: dict[str, Any] = {"log_config": None, "log_level": "error", "access_log": False}
        # Clients close their idle connections first. Otherwise a request could meet one that is being closed.
        times: dict[str, Any] = {"timeout_keep_alive": 3600, "timeout_graceful_shutdown": 5}
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", **quiet, **times))
        self.socket = socket.create_server((_HOST, 0), backlog=self.config.backlog)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each response waits 40 ms
        self.port = self.socket.getsockname()[1]
        self._stopping, self._closed = Future[None](), Future[None]()
        self._serving = in_background(lambda: asyncio.run(self.serve([self.socket])))

    async def main_loop(self) -> None:
        """uvicorn's own polls for its end, which every batch of episodes would wait for."""
        await until_done(self._stopping)
        for listener in self.servers:
            listener.close()
        self._closed.set_result(None)

    def stop(self) -> None:
        """Returns once the port is closed. Responses that are under way are still sent."""
        self._stopping.set_result(None)
        wait([self._closed, self._serving], return_when=FIRST_COMPLETED)


def _forget_in_fork() -> None:
    """A forked child must not keep the port open."""
    global _lock
    for server in _servers:
        server.socket.close()
    _servers.clear()
    _episodes.clear()
    _lock = Lock()


@cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_forget_in_fork)


async def _complete(http: Request) -> Response:
    episode, body = _authorized(http), bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > episode.max_mb * 2**20:
            message = f"the body is over {episode.max_mb:g} MB: send fewer images, or raise env.max_request_mb"
            raise ApiError(message, code="request_too_large", status=413)
    request = read_request(sent := bytes(body))
    # A client that times out asks again. A second turn would train on a reply that the program never received.
    if earlier := episode.abandoned.get(sent):
        answered = earlier.pop(0)
    else:
        answered = await run_in_threadpool(episode.submit, request)  # it decodes images
    if await _client_leaves_before(answered, http):
        episode.abandoned.setdefault(sent, []).append(answered)
        raise ClientDisconnect
    if request.stream:
        return Response("".join(events(answered.result(), request)), media_type="text/event-stream")
    return JSONResponse(answered.result())


async def _client_leaves_before(answered: Future[Any], http: Request) -> bool:
    leaving, ready = asyncio.ensure_future(http.receive()), asyncio.ensure_future(until_done(answered))
    done, pending = await asyncio.wait([leaving, ready], return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return leaving in done


async def _list_models(http: Request) -> Response:
    _authorized(http)
    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "vlm_rl"}
    return JSONResponse({"object": "list", "data": [model]})


def _authorized(http: Request) -> _Episode:
    episode, given = _episodes.get(http.path_params["name"]), http.headers.get("authorization", "")
    if not episode or not secrets.compare_digest(given.encode(), f"Bearer {episode.key}".encode()):
        message = "the key is not this episode's, or the episode has ended: use its own endpoint's base_url and api_key"
        raise ApiError(message, code="invalid_api_key", status=401)
    return episode


_REFUSED = (ApiError, HTTPException, ClientDisconnect)


async def _refuse(_: Request, error: Exception) -> Response:
    if not isinstance(error, ApiError):
        message = "the endpoint serves only POST chat/completions and GET models, below endpoint.base_url"
        error = ApiError(message, code="unknown_url", status=getattr(error, "status_code", 400))
    return JSONResponse(error.body, error.status)
