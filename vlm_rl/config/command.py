"""Hydra: composes a command line into checked `Settings`, before torch is imported."""

import argparse
import difflib
import logging
import os
import re
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn
from hydra.errors import HydraException, OverrideParseException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vlm_rl.config import verl_keys
from vlm_rl.config.catalog import find_recipes, help_text
from vlm_rl.config.choices import Choices, choices_in, choices_in_files, with_choices
from vlm_rl.config.repeating import store_recipe, values_to_repeat
from vlm_rl.config.stored import hide_secrets_in
from vlm_rl.config.validation import validate
from vlm_rl.errors import UserError, exit_on_user_error
from vlm_rl.job.launch import under_torchrun
from vlm_rl.models.trained import with_command_line
from vlm_rl.report import refresh
from vlm_rl.settings import Settings
from vlm_rl.settings.fields import validated
from vlm_rl.utils.nested import dotted_items, leaves
from vlm_rl.utils.paths import shipped_folder
from vlm_rl.utils.secrets import HIDDEN, remember_secrets, without_known_secrets, without_secrets

log = logging.getLogger(__name__)

_CONF = str(shipped_folder("conf"))
_program = ContextVar[list[str]]("program")
# The text of each recipe that has a file. Parsing them all again would double a `compose`'s time.
_stored_recipes: dict[tuple[ConfigStore, str], bytes | None] = {}


def run_command(command: Callable[[Settings], Any], about: str, writes_folder: bool = True) -> None:
    """Run `command` once, or once for each job of a sweep. What it returns is the job's objective."""

    program = _running_program()

    def job(config: DictConfig) -> Any:
        _remember(program)  # a launcher may run the job in a fresh process
        log_to_console()
        if sweeping := HydraConfig.get().mode == RunMode.MULTIRUN:
            hide_secrets_in(Path(HydraConfig.get().sweep.dir, "multirun.yaml"))
        settings = _as_chosen(to_settings(config), HydraConfig.get().overrides.task, _choices_in_own_files())
        remember_secrets([asdict(settings), list(HydraConfig.get().overrides.task)])
        if not writes_folder:
            return command(settings)
        if under_torchrun() and (sweeping or not settings.output_dir):
            raise UserError(
                "under torchrun, every rank needs the same folder: set output_dir, and leave out --multirun"
            )
        if sweeping or not settings.output_dir:  # a sweep's output_dir holds a folder for each job
            settings.output_dir = HydraConfig.get().runtime.output_dir
        settings.output_dir = str(Path(settings.output_dir).expanduser().absolute())
        try:
            return command(settings)
        finally:
            has_begun = Path(settings.output_dir, "config.yaml").exists()
            if sweeping and has_begun and (page := refresh(HydraConfig.get().sweep.dir)):
                print(f"The sweep's jobs so far are compared in {page}")

    log_to_console()
    remember_secrets(sys.argv)
    sys.excepthook = _print_traceback
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and they are explained here
    with exit_on_user_error(), _errors_without_secrets(), _explained_errors():
        flags = _own_flags()
        if flags.help:
            sys.stdout.write(help_text(about, flags.config_dir) + "\n")  # in one piece, for `| head`
            return
        _register(flags.config_dir, writes_folder)
        hydra.main(_CONF, "config", version_base="1.3")(job)()


def compose(overrides: Sequence[str], config_dir: str | None = None, base: Mapping[str, Any] | None = None) -> Settings:
    """The settings of a command line, for use from Python.

    `config_dir` holds further recipes. `base` holds stored values, which take the place of a recipe.
    """
    with _explained_errors():
        _register(config_dir)
        if base:
            _store_values(ConfigStore.instance(), "stored", base)
            overrides = ["+recipe=stored", *overrides]
        with hydra.initialize_config_dir(_CONF, version_base="1.3"):
            return _as_chosen(to_settings(hydra.compose("config", list(overrides))), overrides, Choices(frozenset()))


def parse_value(text: str) -> Any:
    """What Hydra makes of the text after an override's equals sign."""
    with suppress(HydraException):
        if not (override := OverridesParser.create().parse_override(f"key={text}")).is_sweep_override():
            return override.value()
    raise UserError("Hydra cannot read this as one value: quote it, or put a list in brackets")


def to_settings(config: DictConfig) -> Settings:
    values: Any = OmegaConf.to_container(config, resolve=False)
    values.pop("hydra", None)
    if isinstance(values.get("recipe"), dict):
        raise UserError("a recipe in a folder named recipe/ must start with the line: # @package _global_")
    if theirs := [key for key in leaves(values) if key.startswith(verl_keys.PREFIX)]:
        raise UserError(verl_keys.hint(theirs[0]))
    if isinstance(envs := values.get("eval", {}).get("envs"), dict):
        envs |= {name: _env_option(name, env) for name, env in envs.items() if isinstance(env, str)}
    with _explained_errors():
        resolved = OmegaConf.to_container(OmegaConf.merge(_schema(), values), resolve=True, throw_on_missing=True)
    for key, value in leaves(values).items():
        if HIDDEN in str(value):
            raise UserError(f"{key} holds {HIDDEN} where a secret was: give its value, as in '${{oc.env:VARIABLE}}'")
    validate(settings := validated(Settings, resolved))
    return settings


def _env_option(set_name: str, option: str) -> Any:
    """What `env=OPTION` would give. A launcher's job may run where Hydra is not set up."""
    is_set_up = GlobalHydra.instance().is_initialized()
    with nullcontext() if is_set_up else hydra.initialize_config_dir(_CONF, version_base="1.3"):
        if option not in (known := GlobalHydra.instance().config_loader().get_group_options("env")):
            raise UserError(f"eval.envs.{set_name}={option} is not an env: choose one of {', '.join(known)}")
        return OmegaConf.to_container(hydra.compose(f"env/{option}").env, resolve=False)


def _as_chosen(settings: Settings, overrides: Sequence[str], in_files: Choices) -> Settings:
    typed = choices_in(overrides)
    settings.algorithm.check_name((typed | in_files).covers)
    settings = with_choices(settings, typed | in_files)
    if "trainer.total_steps" in typed.keys and "trainer.epochs" not in typed.keys:  # a recipe's epochs would beat it
        settings.trainer.epochs = None
    return with_command_line(settings, typed.keys)


def _choices_in_own_files() -> Choices:
    job = HydraConfig.get()
    sources = [one for one in job.runtime.config_sources if one.schema == "file" and one.path != _CONF]
    if job.job.config_name != "config" or any(one.provider == "main" for one in sources):
        return Choices()  # the whole config is the user's
    return choices_in_files([Path(one.path) for one in sources], job.runtime.choices)


@cache
def _schema() -> DictConfig:
    return OmegaConf.structured(Settings)


def resume_command(folder: Path) -> str | None:
    """The command line that resumes this job, without its secrets. None outside a command."""
    if not HydraConfig.initialized():
        return None

    def still_holds(key: str, value: str) -> bool:
        if key != "resume":
            return key != "output_dir"
        return value != "never" and not Path(value.strip("'\"")).expanduser().resolve().is_relative_to(folder.resolve())

    overrides = [item for item in HydraConfig.get().overrides.task if still_holds(*item.partition("=")[::2])]
    sources = HydraConfig.get().runtime.config_sources  # not sys.argv, which is the launcher's in its jobs
    config_dir = [word for one in sources if one.provider == "command-line" for word in ("--config-dir", one.path)]
    place = str(folder) if re.fullmatch(r"[\w/.-]+", str(folder), re.ASCII) else f'"{folder}"'
    return shlex.join(
        ["python", *_program.get(_running_program()), *config_dir, *map(_hidden, overrides), f"output_dir={place}"]
    )


def _hidden(override: str) -> str:
    """Quoted, so that Hydra can read it, and the user is then told what is missing."""
    key, _, value = (hidden := without_secrets(override)).partition("=")
    return override if hidden == override else hidden if value[:1] in "'\"" else f"{key}={value!r}"


def _print_traceback(kind: type[BaseException], error: BaseException, _: object) -> None:
    sys.stderr.write(without_known_secrets("".join(traceback.format_exception(error))))


@contextmanager
def _errors_without_secrets() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(without_known_secrets(str(error))) from None


def _running_program() -> list[str]:
    """What follows `python`: a user's own script may define what the config names."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return ["-m", spec.name.removesuffix(".__main__")]
    return [main.__file__] if getattr(main, "__file__", None) and main.__file__ else ["-m", "vlm_rl.main"]


class CheckSweep(Callback):
    """Checks every job of a grid before the first one starts."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if not config.hydra.sweeper._target_.endswith("BasicSweeper"):
            return
        loader = GlobalHydra.instance().config_loader()
        # An exit, because Hydra turns a callback's exception into a warning.
        with exit_on_user_error(), _errors_without_secrets(), _explained_errors():
            grid = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
            overrides = OverridesParser.create(loader).parse_overrides([*grid, *config.hydra.overrides.task])
            for job in BasicSweeper.split_arguments(overrides, None)[0]:
                try:
                    to_settings(loader.load_sweep_config(config, job))
                except UserError as error:
                    raise UserError(f"in the job with {' '.join(job)}: {error}") from None


class HideSecrets(Callback):
    """Hydra prints the overrides of a job that has failed."""

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        job_return.overrides = without_secrets(job_return.overrides)


def _remember(program: list[str]) -> None:
    _program.set(program)  # not in `job` itself, which a launcher pickles with all that it names


def _own_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--help", "-h", action="store_true")
    return parser.parse_known_args()[0]


def _register(config_dir: str | None = None, writes_folder: bool = False) -> None:
    store = ConfigStore.instance()
    if "schema.yaml" not in store.repo:
        store.store("schema", Settings)
    if config_dir and all(Path(config_dir, name).is_file() for name in ("config.yaml", "provenance.json")):
        _store_recipes(store, find_recipes(None))
        _store_values(store, "repeat", values_to_repeat(Path(config_dir).absolute()))
    else:
        _store_recipes(store, find_recipes(config_dir))
    OmegaConf.register_new_resolver(
        "folder", lambda chosen, default: os.path.expanduser(chosen or default), replace=True
    )
    OmegaConf.register_new_resolver("unless", lambda other, value: None if other else value, replace=True)
    # A shortened run keeps both kinds of step.
    OmegaConf.register_new_resolver("warm_start", lambda steps, total: min(steps, total * 3 // 5), replace=True)
    # A per-token discount would erase the reward of a long reply.
    OmegaConf.register_new_resolver("discount", lambda value, tokens: value if tokens <= 256 else 1.0, replace=True)
    # The embedded engine refuses a server's keys, and a recipe should also run with `rollout=embedded`.
    OmegaConf.register_new_resolver(
        "if_server", lambda engine, value, other: other if engine == "embedded" else value, replace=True
    )
    store.store("command", {} if writes_folder else {"hydra": {"run": {"dir": "."}}}, package="_global_")


def _store_recipes(store: ConfigStore, recipes: Mapping[str, Path]) -> None:
    """The store lasts as long as the process, so the recipes of an earlier call are taken out of it."""
    for owner, name in list(_stored_recipes):
        if owner is store and name not in recipes:
            del _stored_recipes[store, name], store.repo["recipe"][f"{name}.yaml"]
    for name, path in recipes.items():
        if _stored_recipes.get((store, name)) == (text := path.read_bytes()):
            continue
        try:
            recipe: Any = OmegaConf.load(path)
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML: {error}") from None
        if isinstance(recipe, DictConfig):
            store.store(name, recipe, group="recipe", package="_global_")
            _stored_recipes[store, name] = text


def _store_values(store: ConfigStore, name: str, values: Mapping[str, Any]) -> None:
    store_recipe(name, values)
    _stored_recipes[store, name] = None


def _unknown_key(key: str) -> str:
    if key == "recipe":
        return "a recipe is added with a plus sign: +recipe=NAME"
    if key.startswith("env."):
        return f"{key} is not a key of this env's config: --cfg job shows its keys, and +{key}=... adds a new one"
    if key.startswith(tuple(f"{name}." for name, value in dotted_items(asdict(Settings())) if value == {})):
        return f"{key} is added with a plus sign: +{key}=..."
    known = [name for name, _ in dotted_items(asdict(Settings()))]
    leaf = key.rpartition(".")[2]
    close = [other for other in known if other.endswith(f".{leaf}")]
    if (verls := verl_keys.hint(key)) and (key != leaf or not close):
        return verls
    close = close or difflib.get_close_matches(key, known, n=1)
    return f"{key} is not a config key. " + (f"Did you mean {close[0]}?" if close else "--cfg job shows them all.")


@contextmanager
def _explained_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        message = str(error).partition("\nConfig search path")[0].strip()
        if unknown := re.match(r"Could not override '([^']+)'", message):
            raise UserError(_unknown_key(unknown[1])) from None
        cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
        if isinstance(cause, OmegaConfBaseException):
            reason = str(cause).splitlines()[0]
            if " not in " in reason and cause.full_key:
                raise UserError(_unknown_key(cause.full_key)) from None
            message = f"{cause.full_key}: {reason}" if cause.full_key else f"{message}: {reason}"
        if isinstance(error, OverrideParseException):
            key, _, value = (override := without_secrets(error.override)).partition("=")
            message = f"cannot read {override}: write KEY=VALUE, quoting special characters as '{key}=\"{value}\"'"
        raise UserError(message) from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UserError(
            f"{error.filename}: {error.strerror}. Check that output_dir is a folder you can write to."
        ) from None


def log_to_console() -> None:
    """Our messages and Hydra's, but not every library's."""
    for logger in map(logging.getLogger, ("vlm_rl", "hydra", "hydra_plugins")):
        logger.handlers = [logging.StreamHandler(sys.stderr)]
        logger.setLevel(logging.INFO)
        logger.propagate = False
