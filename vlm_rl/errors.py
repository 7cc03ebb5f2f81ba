"""Errors that the user can fix. Commands print them without a traceback."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from signal import SIGINT


class UserError(ValueError):
    """The message names the file, row or key, and the fix."""


class BadRow(UserError):
    """One row cannot be used. `data.on_bad_row` decides whether that stops the run."""


class Unreachable(BadRow):
    """A row's server did not answer. Many such rows in a row are an outage, and are not skipped."""


class LastingFault(UserError):
    """Raised on every rank at the same point. The run saves a checkpoint and stops."""


class SaveFailed(UserError):
    """A checkpoint could not be written."""


class RankFailed(Exception):
    """Its message is the rank's traceback."""


class Interrupted(KeyboardInterrupt):
    """A signal has ended the job. Its arguments are the signal's number and what to tell the user."""


@contextmanager
def explained_shortages() -> Iterator[None]:
    """Running out of memory or disk is the user's to fix."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        raise UserError(
            f"out of memory: {str(error).partition('. ')[0] or 'an allocation failed'}.\n"
            "To train in less: lower backend.max_tokens_per_pack or model.max_pixels, set "
            "backend.gradient_checkpointing=true, model.lora.rank=16 or backend.cpu_offload=true, or raise nproc. "
            "Under LoRA, model.quantization=nf4 keeps the decoder in 4 bits.\n"
            "To sample in less: lower rollout.kv_cache_mb. `python -m vlm_rl.check` estimates each part."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"the disk is full ({error}): free some of it, and the same command resumes from the last checkpoint"
        ) from None


def refuse_any(*faults: tuple[bool, str]) -> None:
    for present, message in faults:
        if present:
            raise UserError(message)


def require_bitsandbytes(setting: str) -> None:
    if not find_spec("bitsandbytes"):
        raise UserError(f"{setting} needs bitsandbytes: install the `bitsandbytes` extra, or pip install bitsandbytes")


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
