"""Errors that the user can mend. Commands print them without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from signal import SIGINT


class UserError(ValueError):
    """The message names the file, row or key, and the fix."""


class BadRow(UserError):
    """One row cannot be used. `data.on_bad_row` decides whether that stops the run."""


class LastingFault(UserError):
    """Raised on every rank at the same point. The run saves a checkpoint and stops."""


class Interrupted(KeyboardInterrupt):
    """A signal has ended the job. Its arguments are the signal's number and what to tell the user."""


def refuse_any(*faults: tuple[bool, str]) -> None:
    for present, message in faults:
        if present:
            raise UserError(message)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt as stop:
        number, message = stop.args if isinstance(stop, Interrupted) else (SIGINT, "interrupted")
        print(message, file=sys.stderr)
        raise SystemExit(128 + number) from None
