"""The code that a run was made with: a copy of the user's own files, and a digest of all that scores replies."""

import hashlib
import logging
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from vlm_rl.settings import Settings
from vlm_rl.utils.live_code import described
from vlm_rl.utils.secrets import code_without_secrets
from vlm_rl.utils.targets import is_target, split_target
from vlm_rl.utils.user_files import content_of, files_of

log = logging.getLogger(__name__)

# As a tool or an expert is named. Other dotted text names no module of the user's that has been imported.
_TARGET = re.compile(r"(.+\.py:|[\w.]+[.:])\w+(\.\w+)*")


def keep_code(settings: Settings, folder: Path, finished_steps: int = 0) -> None:
    """In `user_code/`. On resuming, say which have changed, and keep the copy that the earlier steps ran with."""
    copy, files = folder / "user_code", _files_named(settings)
    before = {path.relative_to(copy): code_without_secrets(path.read_bytes()) for path in copy.rglob("*.py")}
    if before == files:
        return
    if finished_steps and (changed := [str(name) for name in files if before.get(name, files[name]) != files[name]]):
        log.warning(f"Changed since step {finished_steps}, and used as it is now: {', '.join(changed)}")
    if finished_steps and before and not (kept := folder / f"user_code_until_step_{finished_steps}").exists():
        shutil.copytree(copy, kept)
    for name in before.keys() - files.keys():
        (copy / name).unlink()
    for name, content in files.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(content)


def code_digest(*envs: Mapping[str, Any]) -> str:
    """Of the built-in envs, and of whatever an env's config names. Call it once that has been imported."""
    parts: list[Any] = [_built_in_code()]
    for source, name in (split_target(target) for env in envs for target in _targets_in(env) if is_target(target)):
        module = sys.modules.get(source)
        target = getattr(module, name.partition(".")[0], None)
        is_in_main = "__main__" in (source, getattr(target, "__module__", None))
        if module and (is_in_main or not getattr(module, "__file__", None)):  # as in a notebook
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


def _files_named(settings: Settings) -> dict[Path, bytes]:
    algorithm = settings.algorithm
    targets = [*_targets_in(settings.env), *_targets_in(settings.trainer.callbacks), *algorithm.parts]
    targets += _targets_in(settings.eval.envs)
    targets += [view.images for view in algorithm.all_views.values() if view.images]
    targets += filter(None, [settings.model.family])
    origins: dict[Path, Path] = {}
    files = {}
    for source in dict.fromkeys(split_target(target)[0] for target in targets if is_target(target)):
        for path, name in files_of(source).items():
            while origins.setdefault(name, path) != path:  # one of the same name, from another folder
                name = path.parent.name / name if path.parent.name else "_" / name
            files[name] = code_without_secrets(content_of(source, path))
    return files


def _targets_in(config: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _targets_in(value)
        elif isinstance(value, list):
            yield from _targets_in(dict(enumerate(value)))
        elif isinstance(value, str) and (key == "_target_" or _TARGET.fullmatch(value)):
            yield value
