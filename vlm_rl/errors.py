"""Errors that the user can mend. Commands print them without a traceback."""

import errno
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from signal import SIGINT

_RANGES: dict[str, Callable[[float], bool]] = {
    "at least -1": lambda value: value >= -1,
    "at least 0": lambda value: value >= 0,
    "at least 1": lambda value: value >= 1,
    "at least 2": lambda value: value >= 2,
    "above 0": lambda value: value > 0,
    "above 0 and at most 1": lambda value: 0 < value <= 1,
    "from 0 to 1": lambda value: 0 <= value <= 1,
}


class UserError(ValueError):
    """The message names the file, row or key, and the fix."""


class BadRow(UserError):
    """One row cannot be used. `data.on_bad_row` decides whether that stops the run."""


class LastingFault(UserError):
    """Raised on every rank at the same point. The run saves a checkpoint and stops."""


class Interrupted(KeyboardInterrupt):
    """A signal has ended the job. Its arguments are the signal's number and what to tell the user."""


@contextmanager
def explained_shortages() -> Iterator[None]:
    """Running out of memory or disk is the user's to mend."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        raise UserError(
            f"out of memory: {str(error).partition('. ')[0] or 'an allocation failed'}.\n"
            "To train in less: lower backend.max_tokens_per_pack or model.max_pixels, set "
            "backend.gradient_checkpointing=true, model.lora.rank=16 or backend.cpu_offload=true, or raise nproc.\n"
            "To sample in less: lower rollout.kv_cache_mb. `python -m vlm_rl.check` estimates each part."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"the disk is full ({error}): free some of it, and the same command goes on from the last checkpoint"
        ) from None


def refuse_any(*faults: tuple[bool, str]) -> None:
    for present, message in faults:
        if present:
            raise UserError(message)


def check_choices(settings: object, choices: Mapping[str, Sequence[str]], prefix: str = "") -> None:
    """`choices` holds the values that each key may have. A key that is None passes."""
    for key, allowed in choices.items():
        if (value := attrgetter(key)(settings)) not in (None, *allowed):
            raise UserError(f"{prefix}{key}={value} is unknown: choose one of {', '.join(allowed)}")


def check_ranges(settings: object, ranges: Mapping[str, str], prefix: str = "") -> None:
    """`ranges` holds the keys, between spaces, that must lie in each range. A key that is None passes."""
    for allowed, keys in ranges.items():
        for key in keys.split():
            value = attrgetter(key)(settings)
            if value is not None and not (math.isfinite(value) and _RANGES[allowed](value)):
                raise UserError(f"{prefix}{key}={value} is out of range: set it to a number {allowed}")


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        with explained_shortages():
            yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt as stop:
        number, message = stop.args if isinstance(stop, Interrupted) else (SIGINT, "interrupted")
        print(message, file=sys.stderr)
        raise SystemExit(128 + number) from None
