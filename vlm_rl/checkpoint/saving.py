"""Saves and finds a run's checkpoints. A folder gets its final name only when all of it is on the disk."""

import json
import logging
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from vlm_rl.checkpoint.best import best_step, former_best_step, link_best
from vlm_rl.checkpoint.pruning import adopt, keep_weights, may_have_named, prune, remove_diverged
from vlm_rl.errors import SaveFailed, UserError
from vlm_rl.models.shards import shard_paths
from vlm_rl.models.trained import (
    DESCRIPTION_FILE,
    OPTIMIZER_FILE,
    PROMPTING_FILE,
    STATE_FILE,
    WEIGHTS_FILE,
    ModelSource,
    checkpoints_in,
    find_checkpoint,
    read_versioned_json,
)
from vlm_rl.tracking.files import read_records
from vlm_rl.utils import collectives
from vlm_rl.utils.disk import checksum, sync

log = logging.getLogger(__name__)

FORMAT_VERSION = 4  # 2: checksums, and a tensor file for each rank. 3: callbacks' states. 4: the warm start's end
_WARM_START_FOLDER, _REFERENCE_FOLDER = "warm_start_weights", "reference"
_OLDER_IDENTITY = {"model.quantization": None, "optim.name": "adamw"}  # of a checkpoint that does not store them
_PARSE_ERRORS = (ValueError, KeyError, TypeError, SafetensorError)


def checkpoint_to_resume(run: Path, resume: str) -> Path | None:
    has_logs = (run / "metrics.jsonl").exists()
    if (run / "eval.json").exists() and not has_logs:
        raise UserError(f"{run} holds an evaluation, which training would overwrite: name another output_dir")
    if (run / "summary.json").exists() and not checkpoints_in(run):
        raise UserError(f"{run} holds a finished run whose checkpoints are gone: name another output_dir")
    if resume == "never":
        if has_logs or checkpoints_in(run):
            raise UserError(f"resume=never, but {run} already holds a run: name another output_dir, or use resume=auto")
        return None
    if resume == "auto":
        return _latest_complete(run)
    chosen, newest = find_checkpoint(resume), _latest_complete(run)
    chosen, origin = chosen and chosen.resolve(), newest and _read_state(newest)["branched_from"]
    if newest and (chosen == newest.resolve() or (origin and may_have_named(resume, Path(origin)))):
        return newest  # the origin may have been pruned since
    if chosen is None or not _is_complete(chosen):
        raise UserError(f"resume={resume} is not a complete checkpoint: give a step_N folder, auto or never")
    step = _read_state(chosen)["step"]
    if newest or any(record["step"] <= step for record in read_records(run / "metrics.jsonl")):
        raise UserError(
            f"resume={resume} would overwrite the run in {run}: name another output_dir, or use resume=auto"
        )
    return chosen


def check_shared(run: Path) -> None:
    """Every rank writes a part of each checkpoint. Check at the start that all ranks see the folder."""
    if collectives.world_size() == 1:
        return
    token = run / collectives.broadcast(f".shared_{time.time_ns()}")
    _on_first_rank(run, lambda: token.mkdir(parents=True))
    seen = collectives.all_gather(token.exists())
    _on_first_rank(run, token.rmdir)
    if not all(seen):
        raise UserError(f"rank {seen.index(False)} does not see rank 0's {run}: put output_dir on a shared file system")


def _latest_complete(run: Path) -> Path | None:
    folders = list(checkpoints_in(run).values())
    damaged = list(takewhile(lambda folder: not _is_complete(folder), reversed(folders)))
    if folders and len(damaged) == len(folders):
        raise UserError(
            f"every checkpoint in {run} is damaged or lacks a file: restore one, or name another output_dir"
        )
    collectives.barrier()
    for folder in damaged if collectives.rank() == 0 else ():
        aside = folder.rename(folder.with_name(f"damaged_{folder.name}_{time.time_ns()}"))
        log.warning(f"{folder} is damaged, so the one before it is used. It is now {aside.name}")
    return folders[-len(damaged) - 1] if folders else None


def _is_complete(folder: Path) -> bool:
    """Whether its files are there, as they were written. Format 1 has no checksums, so only lengths are checked."""
    state: dict[str, Any] | None = None
    with collectives.shared_errors(), _explained(folder), suppress(FileNotFoundError, *_PARSE_ERRORS):
        found, description = (json.loads((folder / name).read_bytes()) for name in (STATE_FILE, DESCRIPTION_FILE))
        if max(found["format_version"], description["format_version"]) <= FORMAT_VERSION:
            for path in _tensor_files(folder):
                safe_open(path, "pt")
        state = found
    if not all(collectives.all_gather(bool(state))) or not state:
        return False
    # A newer format cannot be verified. Reading it raises an error that says to upgrade.
    return not 2 <= state["format_version"] <= FORMAT_VERSION or state.get("checksums") == _checksums(folder, state)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Report an I/O error, so that a file that cannot be reached is not mistaken for a damaged one."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{path}: {error}") from None


def _tensor_files(folder: Path) -> list[Path]:
    return [path for name in (WEIGHTS_FILE, OPTIMIZER_FILE) for path in shard_paths(folder, name)]


def _checksums(folder: Path, state: Mapping[str, Any]) -> dict[str, int]:
    """Return the CRC-32 of the state and of each tensor file. The ranks divide the files among them."""

    def of_file(path: Path) -> int:
        with _explained(path):
            return checksum(path)

    paths = _tensor_files(folder)
    by_rank = sorted(paths, key=lambda path: path.name.partition("-")[2])  # each then reads what it has just written
    sums = dict(collectives.map_across_ranks(lambda own: [(path, of_file(path)) for path in own], by_rank))
    rest = json.dumps({key: value for key, value in state.items() if key != "checksums"})
    return {STATE_FILE: zlib.crc32(rest.encode())} | {path.name: sums[path] for path in paths}


def _read_state(folder: Path) -> dict[str, Any]:
    return read_versioned_json(folder / STATE_FILE, FORMAT_VERSION)


class Checkpoints:
    """`identity` holds what a resumed run must not change, by config key. Every rank makes every call."""

    def __init__(self, run: Path, source: ModelSource, identity: Mapping[str, Any], keep: int = -1) -> None:
        self._run, self._source, self._identity, self._keep = run, source, json.loads(json.dumps(identity)), keep
        self._branched_from: str | None = None  # another run's checkpoint, so that the same command can be run again
        self._reference: Path | None = None
        self._saved_at = time.monotonic()

    def save(self, step: int, state: Mapping[str, Any], write_weights: Callable[[Path], None]) -> None:
        self._write(self.folder_of(step), step, state, write_weights)
        self.link_best()

    def prune(self) -> None:
        if self._keep > 0:
            _on_first_rank(self._run, lambda: prune(self._run, self._keep))

    def link_best(self) -> None:
        _on_first_rank(self._run, lambda: link_best(self._run))

    def would_be_best(self, step: int) -> bool:
        return self._from_first_rank(lambda: best_step(self._run, [step])) == step

    def former_best(self) -> int | None:
        """Return the step that was best before the scoring changed, if it has not been evaluated again yet."""
        step = self._from_first_rank(lambda: former_best_step(self._run))
        return step if step and _is_complete(self.folder_of(step)) else None

    def has(self, step: int) -> bool:
        return collectives.broadcast(self.folder_of(step).exists())

    def folder_of(self, step: int) -> Path:
        return self._run / "checkpoints" / f"step_{step}"

    def save_diverged(self, step: int, state: Mapping[str, Any], write_weights: Callable[[Path], None]) -> None:
        """Save under a name that is never resumed from, replacing any earlier diverged checkpoint."""
        _on_first_rank(self._run, lambda: remove_diverged(self._run))
        self._write(self._run / "checkpoints" / f"diverged_step_{step}", step, state, write_weights)

    def set_aside(self, folder: Path) -> None:
        """Rename a checkpoint that turned out to have diverged, unless it belongs to another run."""
        if self._is_own(folder) and folder.name.startswith("step_"):
            _on_first_rank(self._run, lambda: remove_diverged(self._run))
            _on_first_rank(folder, lambda: folder.rename(folder.with_name(f"diverged_{folder.name}")))
            self.link_best()

    def adopt(self) -> None:
        """On resuming, apply `keep` to the checkpoints that the run already has."""
        self.link_best()
        _on_first_rank(self._run, lambda: adopt(self._run, self._keep))

    def is_overdue(self, minutes: float) -> bool:
        """Whether `minutes` have passed since the last save, by the clock of rank 0."""
        return minutes > 0 and collectives.broadcast(time.monotonic() - self._saved_at >= 60 * minutes)

    def resume_from(self, folder: Path) -> dict[str, Any]:
        """Return the checkpoint's state, or raise if it does not match this run."""
        state = _read_state(folder)
        self._branched_from = state["branched_from"] if self._is_own(folder) else str(folder.resolve())
        for key, then in (_OLDER_IDENTITY | state["identity"]).items():
            now = self._identity.get(key, then)
            if not (now.startswith(then) if "fingerprint" in key else now == then):  # an older one has fewer digits
                raise UserError(
                    f"cannot resume {folder}: {key} was {then} and is now {now}. Change it back, "
                    f"or start a new run from these weights with model.path={folder} and another output_dir."
                )
        return state

    def keep_warm_start(self, weights: Path, is_reference: bool) -> None:
        """Keep the weights at the end of the warm start. If they are the KL reference, later checkpoints do too."""
        _on_first_rank(self._run, lambda: keep_weights(self._run, weights, _WARM_START_FOLDER))
        self._reference = self._run / _WARM_START_FOLDER if is_reference else None

    def find_warm_start(self, resumed: Path, step: int) -> Path | None:
        """The weights at the end of the warm start, which was at `step`. `resumed` may belong to another run."""
        run = resumed.resolve().parent.parent
        places = resumed / _REFERENCE_FOLDER, run / _WARM_START_FOLDER, run / "checkpoints" / f"step_{step}"
        return collectives.broadcast(next(filter(Path.is_dir, places), None))

    def _from_first_rank(self, find: Callable[[], int | None]) -> int | None:
        """Only rank 0 writes the logs, so only rank 0 is sure to see all of them."""
        with collectives.shared_errors(), _explained(self._run):
            found = None if collectives.rank() else find()
        return collectives.broadcast(found)

    def _is_own(self, folder: Path) -> bool:
        return folder.resolve().parent.parent == self._run.resolve()

    def _write(self, final: Path, step: int, state: Mapping[str, Any], write_weights: Callable[[Path], None]) -> None:
        partial = final.with_name(f".partial_{step}")  # NFS may still remember where an earlier one went
        header = {"format_version": FORMAT_VERSION, "step": step, "identity": self._identity}
        record = json.loads(json.dumps({**header, "branched_from": self._branched_from, **state}))
        try:
            _on_first_rank(partial, lambda: _make_partial(partial))
            write_weights(partial)
            record["checksums"] = _checksums(partial, record)
            _on_first_rank(partial, lambda: self._complete(partial, record, final))
        except UserError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise SaveFailed(
                f"step {step} could not be saved: {error}\nThe earlier checkpoints are untouched. If the disk is full, "
                "free some of it, or lower trainer.keep_checkpoints; the same command then resumes."
            ) from None
        self._saved_at = time.monotonic()

    def _complete(self, partial: Path, record: Mapping[str, Any], final: Path) -> None:
        self._source.write(partial)
        if (self._run / PROMPTING_FILE).exists():
            sync(Path(shutil.copy(self._run / PROMPTING_FILE, partial)))
        if self._reference:
            keep_weights(partial, self._reference, _REFERENCE_FOLDER)
        (partial / STATE_FILE).write_text(json.dumps(record))
        for path in (partial / DESCRIPTION_FILE, partial / STATE_FILE, partial):
            sync(path)
        partial.rename(final)
        sync(final.parent)


def _make_partial(folder: Path) -> None:
    for stale in folder.parent.glob(".partial*"):
        shutil.rmtree(stale, ignore_errors=True)
    folder.mkdir(parents=True)


def _on_first_rank(place: Path, work: Callable[[], object]) -> None:
    with collectives.shared_errors(), _explained(place):
        if collectives.rank() == 0:
            work()
