"""Prunes checkpoints. A run keeps the last few, the best one, and the weights that resuming needs."""

import logging
import os
import shutil
from pathlib import Path

import yaml

from vlm_rl.checkpoint.best import steps_worth_keeping
from vlm_rl.models.trained import BEST, DESCRIPTION_FILE, checkpoints_in
from vlm_rl.settings import TrainerSettings
from vlm_rl.utils.disk import sync

log = logging.getLogger(__name__)

_DEFAULT_KEEP = TrainerSettings().keep_checkpoints
_PIN_FILE = "pinned"
START_FOLDER = "starting_weights"
_ORIGIN_FILE = "origin.txt"


def prune(run: Path, keep: int) -> None:
    folders = checkpoints_in(run)
    steps = list(folders)
    if len(steps) <= keep:
        return
    for step in set(steps[:-keep]) - steps_worth_keeping(run):
        if keep != _DEFAULT_KEEP or not (folders[step] / _PIN_FILE).exists():
            _remove(folders[step])


def adopt(run: Path, keep: int) -> None:
    """Apply a changed `keep` when resuming. An explicit value prunes at once; the default removes nothing."""
    config = run / "config.yaml"
    before = yaml.safe_load(config.read_bytes())["trainer"].get("keep_checkpoints", -1) if config.exists() else keep
    if keep == before or keep < 0:
        return
    if keep != _DEFAULT_KEEP:
        prune(run, keep)
    elif not 0 < before < keep and (folders := checkpoints_in(run)):
        for folder in folders.values():
            (folder / _PIN_FILE).touch()
        log.warning(
            f"The {len(folders)} checkpoints that {run} has kept so far stay, beside the newest {keep}. "
            "Any other value of trainer.keep_checkpoints prunes them too."
        )


def remove_diverged(run: Path) -> None:
    for folder in run.glob("checkpoints/diverged_step_*"):
        _remove(folder)


def _remove(folder: Path) -> None:
    trash = folder.with_name(".pruned")
    shutil.rmtree(trash, ignore_errors=True)
    shutil.rmtree(folder.rename(trash))  # renamed first, so that a kill leaves no partly deleted checkpoint


def keep_weights(run: Path, checkpoint: Path, name: str = START_FOLDER) -> None:
    """Copy a checkpoint's weights. It may be pruned, but resuming needs them as the reference model."""
    kept, partial = run / name, run / f".{name}"
    if checkpoint.resolve() == kept.resolve():
        return
    for stale in (kept, partial):
        shutil.rmtree(stale, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        for path in checkpoint.glob("weights*.safetensors"):
            _link_or_copy(path, partial / path.name)
        shutil.copyfile(checkpoint / DESCRIPTION_FILE, partial / DESCRIPTION_FILE)
        (partial / _ORIGIN_FILE).write_text(origin_of(checkpoint), "utf-8")
        for path in (*partial.iterdir(), partial):
            sync(path)
        partial.rename(kept)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        log.warning(f"{checkpoint} could not be copied ({error}): keep it, since this run needs it to resume")


def start_of(run: Path, model_path: str) -> str:
    """Return `model_path`. When resuming, return the run's own copy of the checkpoint that it started from."""
    kept = run / START_FOLDER
    if kept.is_dir() and checkpoints_in(run) and may_have_named(model_path, Path(origin_of(kept))):
        return str(kept)
    return model_path


def may_have_named(path: str, checkpoint: Path) -> bool:
    """Whether `path` may once have meant `checkpoint`. A run's folder and its `best` link move on as it trains."""
    named = Path(path).expanduser()
    if named.name == BEST:
        return checkpoint in (named.resolve(), named.parent.resolve() / checkpoint.name)
    return checkpoint in (named.resolve(), named.resolve() / "checkpoints" / checkpoint.name)


def origin_of(checkpoint: Path) -> str:
    """Return the checkpoint's absolute path. For a copy, return the path of the original."""
    note = checkpoint / _ORIGIN_FILE
    return note.read_text("utf-8") if note.exists() else str(checkpoint.resolve())


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)
