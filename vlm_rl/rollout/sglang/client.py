"""One server's HTTP interface."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from vlm_rl.utils.http import http_client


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
        """POST `body`, or GET if there is none."""
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            response = http_client(direct=True).request(
                method, f"{self.url}/{path}", content=content, headers=headers, timeout=timeout or self.timeout
            )
            if response.is_success:
                is_json = response.headers.get("Content-Type", "").startswith("application/json")
                return response.json() if is_json else response.content
        except httpx.TimeoutException:
            raise ServerError(f"/{path} gave no answer in time (see rollout.request_timeout)") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise ServerError(f"/{path} failed: {error}") from None
        reason = f"/{path} answered {response.status_code}: {response.text[:1000]}"
        if response.status_code in (401, 403):
            reason += " (start it with --admin-api-key KEY, and set SGLANG_ADMIN_API_KEY=KEY for this run)"
        raise (ServerError if response.is_server_error else Refused)(reason)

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
