"""From a reference to an image (a path, bytes, base64, a URL, or a dict of one) to its file's bytes."""

import base64
import os
import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

import httpx
from fsspec.core import url_to_fs

from vlm_rl.errors import BadRow, Unreachable
from vlm_rl.utils.http import http_client, is_transient

MAX_BYTES = 256 * 2**20
HTTP_TIMEOUT = 20.0  # seconds of silence
HTTP_DEADLINE = 120.0  # seconds for one attempt, however steadily the bytes trickle in
HTTP_PAUSES = (0.5, 2.0)  # seconds before each retry

_DICT_KEYS = ("bytes", "image", "image_url", "url", "path")
# A JPEG's base64 starts like an absolute path, so go by how JPEG, PNG, GIF, WebP, BMP, TIFF, AVIF, MP4 and WebM
# files begin.
_BASE64 = re.compile(r"(/9j/|_9j_|iVBORw|R0lGOD|UklGR|Qk[0-3]|SUkq|TU0A|AAAA|GkXf)[\w+/\s-]{40,}={0,2}", re.ASCII)


def unwrap(reference: Any) -> Any:
    """What a dict such as `{bytes, path}` or `{image_url: {url}}` refers to; None if it holds nothing."""
    while isinstance(reference, Mapping):
        reference = next((reference[key] for key in _DICT_KEYS if reference.get(key)), None)
    return os.fspath(reference) if isinstance(reference, os.PathLike) else reference


def is_inline(text: str) -> bool:
    """Whether `text` is the image itself, as base64 or a `data:` URI, and not its address."""
    return text.startswith("data:") or bool(_BASE64.fullmatch(text.strip()))


def describe(reference: Any, kind: str = "image") -> str:
    """The image's name in messages."""
    target = unwrap(reference)
    if not isinstance(target, str) and isinstance(reference, Mapping):
        target = reference.get("path")
    if not isinstance(target, str) or is_inline(target):
        return f"the embedded {kind}"
    return f"the {kind} {target[:300]!r}"


def read_image_bytes(reference: Any, base: str = "", kind: str = "image") -> bytes:
    """The image's file as stored. A relative path is looked for in `base`, then in the working folder."""
    target = unwrap(reference)
    if not isinstance(target, str | bytes | bytearray | None):
        raise BadRow(
            f"{target!r:.60} is not {'an' if kind == 'image' else 'a'} {kind}: give a path, a URL, bytes or base64"
        )
    try:
        data = _read(target.strip(), str(base)) if isinstance(target, str) else bytes(target or b"")
        _check_size(len(data))
    except _TooLarge:
        raise BadRow(f"{describe(reference, kind)} is larger than {MAX_BYTES >> 20} MB: scale it down") from None
    except Exception as error:  # each fsspec backend has its own errors
        reason = str(error) or type(error).__name__
        fault = Unreachable if is_outage(error) else BadRow
        raise fault(
            f"{describe(reference, kind)} cannot be read ({reason}): correct the reference or access"
        ) from error
    if not data:
        raise BadRow(f"{describe(reference, kind)} is empty: replace it")
    return data


def is_outage(error: BaseException | None) -> bool:
    """Whether a server, and not what was asked of it, is at fault. Object stores wrap such errors in their own."""
    return error is not None and (is_transient(error) or is_outage(error.__cause__ or error.__context__))


class _TooLarge(Exception):
    pass


def _check_size(size: int | None) -> None:
    if size and size > MAX_BYTES:
        raise _TooLarge


def _read(text: str, base: str) -> bytes:
    if not text:
        return b""
    if text.startswith("data:"):
        header, _, payload = text.partition(",")
        return _from_base64(payload) if header.endswith(";base64") else unquote_to_bytes(payload)
    if _BASE64.fullmatch(text):
        return _from_base64(text)
    relative = "://" not in text and not os.path.isabs(text) and not text.startswith("~")
    places = [f"{base.rstrip('/')}/{text.removeprefix('./')}", text] if relative and base else [text]
    for place in places:
        try:
            if place.lower().startswith(("http://", "https://")):
                return _download(place)
            filesystem, path = url_to_fs(place)
            with filesystem.open(path, "rb") as file:
                _check_size(getattr(file, "size", None))
                return file.read(MAX_BYTES + 1)
        except FileNotFoundError:
            continue
    raise FileNotFoundError(f"not found in {base} or the working folder" if len(places) > 1 else "not found")


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text + "==", altchars=b"-_")  # takes both alphabets, with or without padding


def _download(url: str) -> bytes:
    from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_chain, wait_fixed

    retrying = Retrying(
        retry=retry_if_exception(is_transient),
        wait=wait_chain(*map(wait_fixed, (*HTTP_PAUSES, 0))),
        stop=stop_after_attempt(len(HTTP_PAUSES) + 1),
        reraise=True,
    )
    return retrying(_download_once, url)


def _download_once(url: str) -> bytes:
    deadline, data = time.monotonic() + HTTP_DEADLINE, bytearray()
    uncompressed = {"Accept-Encoding": "identity"}
    with http_client().stream("GET", url, headers=uncompressed, timeout=HTTP_TIMEOUT) as response:
        if response.status_code == 404:
            raise FileNotFoundError(url)
        if not response.is_success:
            status = f"HTTP Error {response.status_code}: {response.reason_phrase}"
            raise httpx.HTTPStatusError(status, request=response.request, response=response)
        _check_size(int(response.headers.get("Content-Length", 0)))
        for chunk in response.iter_bytes():
            data += chunk
            _check_size(len(data))
            if time.monotonic() > deadline:
                raise TimeoutError(f"still downloading after {HTTP_DEADLINE:g} s")
    return bytes(data)
