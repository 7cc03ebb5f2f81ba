"""The config that a run's folder holds, and how a later job's differs from it."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from vlm_rl.errors import UserError
from vlm_rl.settings import Settings
from vlm_rl.utils.disk import replacing
from vlm_rl.utils.secrets import without_secrets

log = logging.getLogger(__name__)

_FOUND_NOW = {"data.prompt_key": "prompt", "data.image_key": "images"}  # an earlier release's defaults
_REDRAWN = {  # a recipe's training set in an earlier release, and now
    ("drawn://geospot/train?rows=32", "drawn://geospot.markers/train?rows=32"),
    ("drawn://nlvr2/train?rows=72", "drawn://nlvr2.either/train?rows=64"),
}


def write_settings(settings: Settings, folder: Path) -> None:
    with replacing(folder / "config.yaml") as partial:
        partial.write_text(_as_yaml(without_secrets(asdict(settings))), "utf-8")


def hide_secrets_in(path: Path) -> None:
    """Of a YAML file that Hydra or an earlier release wrote."""
    if path.exists() and (clean := without_secrets(stored := yaml.safe_load(path.read_bytes()))) != stored:
        with replacing(path, shared=True) as partial:
            partial.write_text(_as_yaml(clean), "utf-8")


def with_rows_of(folder: Path, settings: Settings) -> Settings:
    """The settings of a run that is resumed, with the rows that it began with."""
    if not (stored := _stored(folder)):
        return settings
    began = stored["eval.seed"]
    if settings.eval.seed not in (None, began or 0):
        raise UserError(
            f"{folder} was evaluated with eval.seed={began or 0}, and keeps its rows: leave out eval.seed, "
            "or evaluate it on others with `python -m vlm_rl.eval`"
        )
    settings = replace(settings, eval=replace(settings.eval, seed=began))
    sets = {split: stored[f"data.{split}"] for split in ("train", "val")}
    if (str(sets["train"]), str(settings.data.train)) in _REDRAWN:
        log.warning(f"This run began on {sets['train']}, and goes on with that and its validation rows.")
        trainer = replace(settings.trainer, sft_steps=stored["trainer.sft_steps"])
        settings = replace(settings, data=replace(settings.data, **sets), trainer=trainer)
    return settings


def note_changed_settings(settings: Settings, folder: Path, step: int) -> None:
    """On resuming with other settings, say which, and keep the config that the earlier steps ran with."""
    if not (changes := _changes(settings, folder)):
        return
    log.warning("Changed from here on: " + ", ".join(f"{key} ({old} to {new})" for key, (old, new) in changes.items()))
    if any(key.startswith(("data.val", "eval.", "env.")) for key in changes):
        log.warning("The baseline was evaluated before that change, and may no longer compare.")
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
    if not (then := _stored(folder)):
        return {}
    now = _leaves(without_secrets(asdict(settings)))
    then |= {key: None for key, usual in _FOUND_NOW.items() if then[key] == usual and now[key] is None}
    keys = [key for key in then | now if key not in ("resume", "output_dir")]
    return {key: (then.get(key), now.get(key)) for key in keys if then.get(key) != now.get(key)}


def _stored(folder: Path) -> dict[str, Any]:
    """By dotted key. An earlier release did not have every key, and chose the evaluated rows by `seed`."""
    if not (path := folder / "config.yaml").exists():
        return {}
    stored = _leaves(without_secrets(yaml.safe_load(path.read_bytes())))
    return _leaves(asdict(Settings())) | {"eval.seed": stored.get("seed") or None} | stored


def _leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in dotted_items(values, "") if not isinstance(value, Mapping)}


def _as_yaml(values: Any) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def dotted_items(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping):
            yield from dotted_items(value, f"{prefix}{key}.")
