"""The output file, and beside it a hidden store of the replies so far, from which the same command continues."""

import json
import logging
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from vlm_rl.errors import UserError
from vlm_rl.utils.disk import checksum
from vlm_rl.utils.tables import WRITERS, Write

log = logging.getLogger(__name__)


class Prediction(NamedTuple):
    reply: str | None = None
    stop_reason: str = "error"
    error: str | None = None


class Output:
    """Every job writes the whole file again, in the order of the input. So a row is never doubled or torn."""

    def __init__(self, store: sqlite3.Connection, write: Write) -> None:
        self._store, self.write = store, write

    def known(self, keys: Sequence[str]) -> dict[str, Prediction]:
        query = "SELECT key, reply, stop_reason FROM replies WHERE key = ?"
        return {row[0]: Prediction(*row[1:]) for key in keys for row in self._store.execute(query, [key])}

    def keep(self, new: Mapping[str, Prediction]) -> None:
        """A row that failed is not kept, so the next job tries it again."""
        rows = [(key, one.reply, one.stop_reason) for key, one in new.items() if not one.error]
        with self._store:
            self._store.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", rows)


@contextmanager
def open_output(path: Path, columns: Sequence[str], identity: Mapping[str, Any]) -> Iterator[Output]:
    """`identity` holds, by a name for messages, all that must stay the same within one file."""
    stored, other = path.with_name(f".{path.name}.progress"), "name another --out, or remove that file to start again"
    if path.exists() and not stored.exists():
        raise UserError(f"--out {path} exists, and predict did not write it here: {other}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(stored, timeout=0)) as store:
            store.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;"
                "CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT);"
                "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT, stop_reason TEXT); COMMIT"
            )
            notes = {name: json.loads(value) for name, value in store.execute("SELECT name, value FROM notes")}
            then, now = notes.get("identity", {}), json.loads(json.dumps(identity))
            if changed := [name for name in now if then.get(name) != now[name]]:
                if path.exists():
                    raise UserError(f"{path} holds the replies for another {changed[0]}: {other}")
                store.execute("DELETE FROM replies")
            if path.exists() and notes.get("checksum") not in (None, checksum(path)):
                _keep_edited(path)
            _note(store, identity=now, checksum=None)
            try:
                with WRITERS[path.suffix.lower()](path, columns) as write:
                    yield Output(store, write)
            finally:
                _note(store, checksum=checksum(path) if path.is_file() else None)
    except sqlite3.Error as error:
        fix = "wait for the other job that writes it" if "locked" in str(error) else "name another --out"
        raise UserError(f"cannot keep the progress of {path} in {stored.name} ({error}): {fix}") from None
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"{error.filename}: {error.strerror}. Name an --out that you can write") from None


def _note(store: sqlite3.Connection, **values: Any) -> None:
    with store:
        rows = [(name, json.dumps(value)) for name, value in values.items()]
        store.executemany("INSERT OR REPLACE INTO notes VALUES (?, ?)", rows)


def _keep_edited(path: Path) -> None:
    aside = next(one for number in count(1) if not (one := path.with_stem(f"{path.stem}_edited_{number}")).exists())
    path.rename(aside)
    log.warning(f"{path} has been edited since predict wrote it, so that version is kept as {aside.name}")
