"""One server's HTTP interface."""

import json
import time
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

_OPENER = build_opener(ProxyHandler({}))  # a machine's proxy is for the internet


class ServerError(Exception):
    """A call failed, and may work another time."""


class Refused(ServerError):
    """The server is well, and would refuse the same call again."""


@dataclass(frozen=True, slots=True)
class Client:
    url: str
    key: str = field(repr=False)
    timeout: float

    def call(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
        """POST `body`, or GET if there is none. Each call has its own connection, since an error closes it."""
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        request = Request(f"{self.url}/{path}", None if body is None else json.dumps(body).encode(), headers)
        try:
            with _OPENER.open(request, timeout=timeout or self.timeout) as response:
                answer = response.read()
                return json.loads(answer) if response.headers.get_content_type() == "application/json" else answer
        except HTTPError as error:
            reason = f"/{path} answered {error.code}: {error.read(1000).decode(errors='replace')}"
            if error.code in (401, 403):
                reason += " (start it with --admin-api-key KEY, and set SGLANG_ADMIN_API_KEY=KEY for this run)"
            raise (Refused if error.code < 500 else ServerError)(reason) from None
        except TimeoutError:
            raise ServerError(f"/{path} gave no answer in time (see rollout.request_timeout)") from None
        except (OSError, HTTPException, ValueError) as error:
            raise ServerError(f"/{path} failed: {error}") from None

    def is_up(self) -> bool:
        try:
            self.call("ready", timeout=10)
        except ServerError:
            time.sleep(0.2)  # callers ask in a loop
            return False
        return True

    def flush(self) -> None:
        """Drop every cached prefix, once the server is idle."""
        self.call("flush_cache?timeout=60", {})
