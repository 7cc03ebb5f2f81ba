"""The HTTP client that downloads, judges and inference servers share."""

import os
import ssl
from functools import cache
from threading import Lock

import httpx

_locks: dict[int, Lock] = {}


def http_client(direct: bool = False) -> httpx.Client:
    """`direct` is for our own servers: no proxy, and a connection for each call, since their errors close it."""
    process = os.getpid()  # a forked process must not use its parent's connections, nor its lock
    with _locks.setdefault(process, Lock()):  # or each of many threads would load the certificates for its own
        return _client(direct, process)


@cache
def _client(direct: bool, _process: int) -> httpx.Client:
    return httpx.Client(
        headers={"User-Agent": "vlm_rl"},
        verify=ssl.create_default_context(),  # the system's certificates, which a cluster may have added to
        trust_env=not direct,
        follow_redirects=True,
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0 if direct else 32),
    )


def is_transient(error: BaseException) -> bool:
    """Whether the same request may work another time."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code in (408, 429)
    return isinstance(error, httpx.TransportError | TimeoutError | ConnectionError)
