"""OpenEnv's protocol. Its own client is not used: after a lost connection, it goes on in a new game without a word."""

import json
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import httpx

from vlm_rl.errors import UserError
from vlm_rl.utils.http import http_client

_SECONDS = 20.0  # to connect, and to close
_MAX_MESSAGE_BYTES = 100 << 20  # as in OpenEnv's client


class InvalidAction(ValueError):
    """Its message is for the model."""


@cache  # a refusal is not kept
def schemas_of(url: str) -> dict[str, Any]:
    """The JSON schemas of the server's `action` and `observation`."""
    try:
        answer = http_client(_is_local(url)).get(f"{url}/schema", timeout=_SECONDS).raise_for_status().json()
        return {name: dict(answer[name]) for name in ("action", "observation")} | answer
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"env.url={url} does not answer as an OpenEnv server ({reason}): start it first") from None


class Session:
    """One connection, for which the server holds one game."""

    def __init__(self, url: str) -> None:
        from websockets.sync.client import connect

        connection = connect(
            f"ws{url.removeprefix('http')}/ws",
            proxy=None if _is_local(url) else True,
            open_timeout=_SECONDS,
            ping_interval=None,  # a busy server may not answer. `env.call_timeout` bounds each call
            max_size=_MAX_MESSAGE_BYTES,
        )
        self._url, self._open = url, ExitStack()
        self._socket = self._open.enter_context(connection)

    def call(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        from websockets import ConnectionClosed

        with suppress(ConnectionClosed):  # a server that is full says so and closes, and that can still be read
            self._socket.send(json.dumps({"type": kind, "data": data}))
        answer = json.loads(self._socket.recv())
        if answer["type"] != "error":
            return answer["data"]
        error = answer["data"]
        if error.get("code") == "CAPACITY_REACHED":
            raise UserError(
                f"env.url={self._url} takes only {error.get('max_sessions')} session(s) at once, and each open episode "
                "needs one. Raise max_concurrent_envs in the server's create_app. Or lower both env.concurrency and "
                "algorithm.group_size to that number, divided by the number of ranks."
            )
        if error.get("code") == "VALIDATION_ERROR" and kind == "step":
            faults = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.get("errors", ()))
            raise InvalidAction("; ".join(faults))
        raise RuntimeError(f"the server's {kind} failed: {error.get('message')}")

    def close(self) -> None:
        """The server closes its end once the session is free, so waiting for that makes room for the next one."""
        from websockets import WebSocketException

        with suppress(WebSocketException, TimeoutError):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv(_SECONDS)
        self._open.close()


def _is_local(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
