"""The code that a run was made with: a copy of the user's own files, and a digest of all that scores replies."""

import hashlib
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from vlm_rl.settings import Settings
from vlm_rl.utils.live_code import PASSED, described, sources_of_passed
from vlm_rl.utils.secrets import HIDDEN, code_without_secrets
from vlm_rl.utils.targets import is_target, split_target
from vlm_rl.utils.user_files import content_of, files_of

log = logging.getLogger(__name__)

KeptFiles = dict[str, list[str]]  # for each file or module that the config names, its copies: its own one first

FOLDER = "user_code"
PASSED_FILE = "passed_functions.txt"  # to be read: without the notebook's other cells, it may not run
_TEMPLATE = "prompt_template.jinja"

# As a tool or an expert is named. Other dotted text names no module of the user's that has been imported.
_TARGET = re.compile(r"(.+\.py:|[\w.]+[.:])\w+(\.\w+)*")


def keep_code(settings: Settings, folder: Path, finished_steps: int = 0) -> KeptFiles:
    """In `user_code/`. On resuming, say which have changed, and keep the copy that the earlier steps ran with."""
    copy, (files, by_source) = folder / FOLDER, _files_named(settings)
    held = (path for path in copy.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    before = {path.relative_to(copy): code_without_secrets(path.read_bytes()) for path in held}
    if before == files:
        return by_source
    if finished_steps and (changed := [str(name) for name in files if before.get(name, files[name]) != files[name]]):
        log.warning(f"Changed since step {finished_steps}, and used as it is now: {', '.join(changed)}")
    if finished_steps and before and not (kept := folder / f"{FOLDER}_until_step_{finished_steps}").exists():
        shutil.copytree(copy, kept)
    for name in before.keys() - files.keys():
        if name.suffix == ".py":  # any other file may be the user's own notes
            (copy / name).unlink()
    for name, content in files.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(content)
    return by_source


def kept_for(config: Mapping[str, Any], kept: KeptFiles) -> KeptFiles:
    """Those that this part of the config names."""
    sources = {split_target(target)[0] for target in _targets_in(config)}
    return {source: names for source, names in kept.items() if source in sources}


def with_kept_files(value: Any, kept: KeptFiles, copy: Path, directory: str | None) -> Any:
    """A stored config that names the files in `copy` in place of the user's own. The run was started in `directory`."""
    if isinstance(value, Mapping):
        return {key: with_kept_files(item, kept, copy, directory) for key, item in value.items()}
    if isinstance(value, list):
        return [with_kept_files(item, kept, copy, directory) for item in value]
    if not isinstance(value, str):
        return value
    if value in kept and Path(kept[value][0]).suffix != ".py":
        return str(_kept_file(value, kept[value], copy, directory))
    source = next((one for one in kept if value.startswith((f"{one}:", f"{one}.")) and _TARGET.fullmatch(value)), None)
    if source is None or not (first := copy / kept[source][0]).is_file():
        return value
    if source == "__main__":  # importing a script without this guard would start its training
        return f"{first}:{value[len(source) + 1 :]}" if b"if __name__" in first.read_bytes() else value
    if source.endswith(".py"):
        return f"{_kept_file(source, kept[source], copy, directory)}{value[len(source) :]}"
    if str(copy) not in sys.path:  # a module may import its package by name
        sys.path.append(str(copy))
    return value


def _kept_file(source: str, names: list[str], copy: Path, directory: str | None) -> Path:
    """The original if it is unchanged, because the copy has neither its secrets nor the data files beside it."""
    first = Path(directory or "", Path(source).expanduser())
    copies = [code_without_secrets((copy / name).read_bytes()) for name in names if (copy / name).is_file()]
    if directory and first.is_file():
        originals = files_of(str(first)) if source.endswith(".py") else [first]
        if [code_without_secrets(path.read_bytes()) for path in originals] == copies:
            return first
    if any(HIDDEN.encode() in content for content in copies):
        log.warning(f"The copy of {source} in {copy} has {HIDDEN} where a secret was: put the secret back there.")
    return copy / names[0]


def code_digest(*envs: Mapping[str, Any]) -> str:
    """Of the built-in envs, and of whatever an env's config names. Call it once that has been imported."""
    parts: list[Any] = [_built_in_code()]
    for source, name in (split_target(target) for env in envs for target in _targets_in(env) if is_target(target)):
        module = sys.modules.get(source)
        target = getattr(module, name.partition(".")[0], None)
        is_in_main = "__main__" in (source, getattr(target, "__module__", None))
        if f"{source}:{name}".startswith(PASSED):
            parts.append(described(getattr(target, name.partition(".")[2])))
        elif module and (is_in_main or not getattr(module, "__file__", None)):  # as in a notebook
            parts.append(described(target))
        elif own := files_of(source):
            parts += (content_of(source, path) for path in own)
        elif module and Path(str(module.__file__)).is_file():  # of an installed package
            parts.append(Path(str(module.__file__)).read_bytes())
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


@cache
def _built_in_code() -> str:
    files = sorted(Path(__file__).parents[1].glob("envs/**/*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _files_named(settings: Settings) -> tuple[dict[Path, bytes], KeptFiles]:
    algorithm = settings.algorithm
    targets = [*_targets_in(settings.env), *_targets_in(settings.trainer.callbacks), *algorithm.parts]
    targets += _targets_in(settings.eval.envs)
    targets += [view.images for view in algorithm.all_views.values() if view.images]
    targets += filter(None, [settings.model.family])
    origins: dict[Path, Path] = {}
    files, by_source = {}, dict[str, list[str]]()
    for source in dict.fromkeys(split_target(target)[0] for target in targets if is_target(target)):
        for path, name in files_of(source).items():
            while origins.setdefault(name, path) != path:  # one of the same name, from another folder
                name = path.parent.name / name if path.parent.name else "_" / name
            files[name] = code_without_secrets(content_of(source, path))
            by_source.setdefault(source, []).append(name.as_posix())
    if os.path.isfile(template := os.path.expanduser(settings.data.prompt_template or "")):
        files[Path(_TEMPLATE)] = code_without_secrets(Path(template).read_bytes())
        by_source[str(settings.data.prompt_template)] = [_TEMPLATE]
    if sources := sources_of_passed():
        files[Path(PASSED_FILE)] = code_without_secrets(sources.encode())
    return files, by_source


def _targets_in(config: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _targets_in(value)
        elif isinstance(value, list):
            yield from _targets_in(dict(enumerate(value)))
        elif isinstance(value, str) and (key == "_target_" or _TARGET.fullmatch(value)):
            yield value
