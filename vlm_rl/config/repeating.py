"""A run's folder as a recipe: `--config-dir RUN +recipe=repeat`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from vlm_rl.config.stored import stored_values, where_it_was
from vlm_rl.utils.paths import shipped_folder


def values_to_repeat(run: Path) -> dict[str, Any]:
    """Its config, with the user's files and the starting weights taken from the folder, wherever that is now."""
    # Imported late, because every command imports this module before it has read its command line.
    from vlm_rl.checkpoint.pruning import START_FOLDER
    from vlm_rl.tracking.provenance import read_provenance
    from vlm_rl.tracking.user_code import FOLDER, with_kept_files

    provenance, values = read_provenance(run), stored_values(run)
    values = with_kept_files(values, provenance.get("user_code", {}), run / FOLDER, provenance.get("directory"))
    for section, keys in {"data": ("train", "val", "val_sets"), "model": ("path",), "algorithm": ("teacher",)}.items():
        values[section] |= {key: where_it_was(values[section][key], provenance) for key in keys}
    if (run / START_FOLDER).is_dir():
        values["model"]["path"] = str(run / START_FOLDER)
    return {key: value for key, value in values.items() if key not in ("output_dir", "resume")}


def store_recipe(name: str, values: Mapping[str, Any]) -> None:
    """Each group's section becomes an option of its own, so that `rollout=vllm` replaces it as in any recipe."""
    store, values = ConfigStore.instance(), _literal(values)
    groups = [key for key in values if (shipped_folder("conf") / key).is_dir()]
    for group in groups:
        store.store(name, values.pop(group), group=group)
    defaults = [{f"override /{group}": name} for group in groups]
    store.store(name, {"defaults": defaults, **values}, group="recipe", package="_global_")


def _literal(value: Any) -> Any:
    """The values are resolved already, so a `${` in one is text."""
    if isinstance(value, Mapping):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
