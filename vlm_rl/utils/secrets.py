"""Keeping keys, tokens and passwords out of the files that people pass on."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "(hidden)"

_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authori[sz]ation|(^|_)(auth|bearer|cookies?|creds|headers|pass|pwd|sig"
    r"|signature|key|api_?keys?|(access|api|auth)_?tokens?|token)(_id|_value|_?\d+)?$"
)
# Columns, the names of environment variables, and a tokenizer's tokens.
_HARMLESS_NAME = re.compile(
    r"(^|_)(image|video|prompt|answer|label|text|question|reward|score|sort|group|info|column|field|input|output)_key$"
    r"|_env$|(^|_)(bos|eos|pad|unk|sep|mask|stop|start|end|image|video|answer|think|special|per|by)_token|token_id$"
)
_URL = re.compile(r"(?!drawn:)\b[a-z][a-z0-9+.-]{0,20}://[^\s'\"<>]+", re.IGNORECASE)
_IN_URL = re.compile(
    r"://(?P<user>[^/?#]+|[^/?#:]+:(?!\d+[/?#])[^@]+)@"
    r"|[?&#;][\w.-]+=(?!\d{1,4}(?:[&#,\]]|$))(?P<query>[^&#,\]]+)"
)
_IN_WEB_PATH = re.compile(
    r"(?<=[^/]/)(?=[\w:-]*\d)(?=[\w:-]*[a-z])(?=[\w:-]*[A-Z])[\w:-]*[A-Za-z0-9]{20}[\w:-]*(?=[/?]|$)"
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]{1,200})['"]?(?:=|: ?)(?=(?:"([^"]+)"|'([^']+)'|((?:[^\s,{}'"]|,(?![\w.+~@/-]+[=:]))+)))"""
)
_TOKEN = re.compile(
    r"\b(?:Bearer|Basic) ([\w.~+/=-]*\d[\w.~+/=-]*)"
    r"|\b((?:sk-|hf_|gh[pousr]_|glpat-|xox[abp]-|AKIA|AIza|eyJ)(?=[\w.-]*[\dA-Z])[\w.-]{16,})"
)
# What may be an ordinary word is hidden where it stands, but is not searched for elsewhere.
_ORDINARY = re.compile(r".{0,5}|[A-Z]?[a-z_]{1,11}")

_known: set[str] = set()


def without_secrets(config: Any) -> Any:
    """A config, or a command's words, with `HIDDEN` for what is named or shaped like a secret."""
    return _replaced(_hidden(config), secrets_in(config) | _known)


def secrets_in(config: Any) -> set[str]:
    """With those of the environment, which `${oc.env:NAME}` may have put under any key."""
    variables = {name: value for name, value in os.environ.items() if name not in ("PWD", "OLDPWD") and len(value) > 11}
    named = [value for name, value in variables.items() if _is_secret_name(name) and not os.path.isabs(value)]
    found = {*_secrets(config), *named} - {HIDDEN}
    spellings = {form for secret in found for form in (secret, unquote(secret), quote(secret, safe=""))}
    return {secret for secret in spellings if not _ORDINARY.fullmatch(secret)}


def remember_secrets(config: Any) -> None:
    """For `without_known_secrets`, in this process. A reward's error may well quote its URL."""
    _known.clear()
    _known.update(secrets_in(config))


def without_known_secrets(value: Any, secrets: Iterable[str] | None = None) -> Any:
    secrets = _known if secrets is None else secrets
    return _replaced(value, secrets) if secrets else value


def _is_secret_name(name: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).lower()
    return bool(_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def _is_value(value: Any) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool) and value != ""


def _hidden(value: Any, is_secret: bool = False) -> Any:
    if isinstance(value, Mapping):
        # A reward part may be called `key` or `pass`; its own options are judged by their names.
        is_secret = is_secret and "_target_" not in value
        return {key: _hidden(item, is_secret or _is_secret_name(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(item, is_secret) for item in value]
    if is_secret and _is_value(value):
        return HIDDEN
    for start, end in sorted(_spans(value), reverse=True) if isinstance(value, str) else ():
        value = value[:start] + HIDDEN + value[end:]
    return value


def _secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets(item, (is_secret and "_target_" not in value) or _is_secret_name(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, is_secret)
    elif _is_value(value):
        text = str(value)
        for secret in [text] * is_secret + [text[start:end] for start, end in _spans(text)]:
            yield from (secret, re.split("[: ]", secret)[-1])  # of user:password, and of Bearer token


def _spans(text: str) -> list[tuple[int, int]]:
    """Where the secrets in a text lie. No two overlap."""
    spans = [match.span(match.lastindex or 0) for match in _TOKEN.finditer(text)]
    # In prose, as in a prompt's "Key: red is north", only a command line's `=` makes an assignment.
    for match in _ASSIGNMENT.finditer(text) if re.match(r"\S+=", text) else ():
        start, end = match.span(match.lastindex or 0)
        if any(map(_is_secret_name, match[1].split("."))) and not match[1].endswith(("_target_", ".weight")):
            spans.append((match.end(), len(text)) if match.start() < 3 else (start, end))
    for url in _URL.finditer(text):
        found = [match.span(match.lastindex or 0) for match in _IN_URL.finditer(url[0])]
        found += [match.span() for match in _IN_WEB_PATH.finditer(url[0]) if url[0].startswith("http")]
        spans += [(url.start() + start, url.start() + end) for start, end in found]
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


def _replaced(value: Any, secrets: Iterable[str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _replaced(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, secrets) for item in value]
    for secret in sorted(secrets, key=len, reverse=True) if isinstance(value, str) else ():
        value = value.replace(secret, HIDDEN)
    return value
