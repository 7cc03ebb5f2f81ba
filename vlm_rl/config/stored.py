"""The config that a run's folder holds, and how a later job's differs from it."""

import glob
import logging
import os
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml

from vlm_rl.errors import UserError
from vlm_rl.models.trained import as_of_step
from vlm_rl.settings import Settings
from vlm_rl.utils.disk import replacing
from vlm_rl.utils.nested import leaves
from vlm_rl.utils.secrets import without_secrets

log = logging.getLogger(__name__)


def write_settings(settings: Settings, folder: Path) -> None:
    with replacing(folder / "config.yaml") as partial:
        partial.write_text(_as_yaml(without_secrets(asdict(settings))), "utf-8")


def hide_secrets_in(path: Path) -> None:
    """Of a YAML file that Hydra or an earlier release wrote."""
    if path.exists() and (clean := without_secrets(stored := yaml.safe_load(path.read_bytes()))) != stored:
        with replacing(path, shared=True) as partial:
            partial.write_text(_as_yaml(clean), "utf-8")


def stored_values(folder: Path, step: int | None = None) -> dict[str, Any]:
    """Its config in today's schema; empty if it has none. A key that is newer than the run has its default."""
    if not (path := folder / "config.yaml").exists():
        return {}
    path = path if step is None else as_of_step(path, step)
    try:
        stored = yaml.safe_load(path.read_bytes())
        stored["eval"].setdefault("seed", stored["seed"] or None)  # before it had a key, `seed` chose the rows
        if stored["algorithm"].get("teacher") or "teacher" in stored["algorithm"].get("views", {}):
            stored["algorithm"].setdefault("teacher_top_k", 0)
        return _in_schema(stored, Settings())
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(f"{path} is damaged: restore it, or remove it to resume with this command's settings") from None


def where_it_was(source: Any, provenance: dict[str, Any]) -> Any:
    """A relative path or glob of a stored config, from the folder that the run was started in, if it is still there."""
    if isinstance(source, dict):
        return {name: where_it_was(one, provenance) for name, one in source.items()}
    if isinstance(source, list):
        return [where_it_was(one, provenance) for one in source]
    if not source or not (directory := provenance.get("directory")):
        return source
    path = os.path.join(directory, source)
    return path if os.path.exists(path) or glob.glob(source, root_dir=directory) else source


def note_changed_settings(settings: Settings, folder: Path, step: int) -> None:
    """On resuming with other settings, say which, and keep the config that the earlier steps ran with."""
    if not (changes := _changes(settings, folder)):
        return
    log.warning("Changed from here on: " + ", ".join(f"{key} ({old} to {new})" for key, (old, new) in changes.items()))
    if not (kept := folder / f"config_until_step_{step}.yaml").exists():
        (folder / "config.yaml").rename(kept)
        hide_secrets_in(kept)


def refuse_to_replace(settings: Settings, folder: Path) -> None:
    """A run that never reached a checkpoint starts again. Only the same experiment may do that to its logs.

    More may change than on resuming: a run that ran out of memory may try again with LoRA, for one.
    """
    logs = folder / "metrics.jsonl"
    if not (logs.exists() and logs.stat().st_size):
        return
    for key, (old, _) in _changes(settings, folder).items():
        if key in ("model.path", "env._target_", "algorithm.name", "data.train", "seed"):
            raise UserError(f"{folder} holds the logs of a run with {key}={old}: name another output_dir")
    if settings.resume == "auto":
        log.warning(f"{folder} has no checkpoint, so it starts again. trainer.checkpoint_minutes saves along the way.")


def _changes(settings: Settings, folder: Path) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each key that differs from the folder's config."""
    if not (then := leaves(without_secrets(stored_values(folder)))):
        return {}
    now = leaves(without_secrets(asdict(settings)))
    keys = [key for key in then | now if key not in ("resume", "output_dir")]
    return {key: (then.get(key), now.get(key)) for key in keys if then.get(key) != now.get(key)}


def _in_schema(stored: Any, defaults: Any) -> Any:
    if not is_dataclass(defaults):
        return stored
    sections = {one.name: getattr(defaults, one.name) for one in fields(defaults)}
    return {key: _in_schema(stored.get(key, {} if is_dataclass(own) else own), own) for key, own in sections.items()}


def _as_yaml(values: Any) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
