"""Finds the overrides that a script would give to verl, and holds them as verl's config."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml

from vlm_rl.config.command import parse_value
from vlm_rl.config.verl_keys import KEYS, PREFIX, has_no_effect, lacking, short_name
from vlm_rl.errors import UserError
from vlm_rl.from_verl.shell import Command, Shell, read_script
from vlm_rl.from_verl.words import UNKNOWN, UNSET
from vlm_rl.utils.nested import leaves

T = TypeVar("T")

_TRAINER = "verl.trainer.main_ppo"
_PROGRAM = re.compile(r"(.*/)?(verl|recipe)[./][\w./]*(main|trainer)\w*(\.py)?")
_OVERRIDE = re.compile(r"[+~]*[\w@/]+(\.[\w@/]+)+=")
_ENGINES = {"ppo_trainer": "dp", "ppo_megatron_trainer": "megatron"}  # by --config-name
_KINDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}


class VerlConfig:
    """A launch's keys over verl's defaults. It records which were read, and all that the user must be told."""

    def __init__(self, folder: str = ".") -> None:
        self.folder = Path(folder)  # where verl would start
        self.given: dict[str, str] = {}  # as the script wrote them
        self.refusals: list[str] = []
        self.notes: list[str] = []
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        """After a fault it gives the default, so that the other keys are still checked."""
        default = KEYS[key].default
        kind, default = (default, None) if isinstance(default, type) else (type(default), default)
        if kind is dict:
            inner = [name for name in self.given if name.startswith(f"{key}.")]
            whole = self.value(key) if isinstance(self.value(key), dict) else {}
            return leaves(whole) | {name.removeprefix(f"{key}."): self.value(name) for name in inner}
        if (value := self.value(key, default)) is None or kind is object:
            return default if value is None else value
        if type(value) is kind or (type(value), kind) in ((int, float), (int, str), (float, str)):
            return kind(value)
        self.refuse(key, f"it must be {_KINDS[kind]}")
        return default

    def value(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        if key not in self.given:
            return default
        text = re.sub(r"\$\{([\w.]+)\}", lambda one: self.given.get(short_name(one[1]), one[0]), self.given[key])
        if names := UNKNOWN.findall(text):
            why = "is not set: export it" if UNSET.fullmatch(f"⟦{names[0]}⟧") else "would need the script to run"
            self.refuse(key, f"{names[0]} {why}")
        elif "${" in text:
            self.refuse(key, "this interpolation cannot be followed: write its value")
        else:
            try:
                return parse_value(text)
            except UserError as error:
                self.refuse(key, str(error))
        return default

    def is_known(self, key: str) -> bool:
        return not re.search(r"⟦|\$\{", self.given.get(key, ""))

    def choice(self, key: str, ours: Mapping[Any, T]) -> T:
        if (value := self[key]) not in ours:
            self.refuse(key, f"we have {', '.join(str(name) for name in ours if name is not None)}")
        return ours.get(value, next(iter(ours.values())))

    def require(self, key: str, values: Sequence[Any], reason: str) -> None:
        if self.value(key, values[0]) not in values:
            self.refuse(key, reason)

    def refuse(self, key: str, reason: str) -> None:
        name = PREFIX * key.startswith(("model.", "actor.", "rollout.")) + key
        if not any(line.startswith((f"{name}=", f"{name}:")) for line in self.refusals):
            self.refusals.append(f"{name}={self.given[key]}: {reason}" if key in self.given else f"{name}: {reason}")

    def settle_unread(self) -> list[str]:
        """Refuses the remaining keys that would change the result, and returns those that would not."""
        idle = []
        for key in [key for key in self.given if key not in self._read]:
            if rule := lacking(key):
                self.require(key, *rule)
            elif has_no_effect(key) or any(f"{key}.".startswith(f"{name}.") for name in KEYS):
                idle.append(key)
            else:
                self.refuse(key, "this key is not known here, and it may change the result")
        return idle

    def add(self, override: str) -> None:
        name, _, text = override.partition("=")
        key = short_name(name.lstrip("+~"))
        if name.startswith("~"):
            self.given.pop(key, None)
        elif text != "null" or key == name.lstrip("+").removeprefix(PREFIX):  # under an older name, null is unset
            self.given[key] = text


def is_override(argument: str) -> bool:
    return bool(re.match(r"[^/]*=|~[\w.]+$", argument))


def read_launch(script: str | None, arguments: Sequence[str]) -> VerlConfig:
    """Overrides among the arguments win over the script's. The other arguments are its $1, $2 and so on."""
    positional = [word for word in arguments if not is_override(word)]
    shell = Shell(script or "", positional)
    launch = _launch_of(script, shell) if script else Command([_TRAINER], ".", False)
    verl = VerlConfig(launch.folder)
    program, *rest = launch.words
    if not program.removesuffix(".py").replace("/", ".").endswith(_TRAINER):
        fix = "use algorithm=sft" if "sft" in program else "give the overrides that apply to it as a list"
        raise UserError(f"{script} starts {program}, and only {_TRAINER} can be converted: {fix}")
    words = iter([*(word for word in rest if word not in positional), *filter(is_override, arguments)])
    for word in words:
        flag, _, value = word.partition("=")
        if flag in ("--config-name", "-cn", "--config-path", "-cp", "--config-dir", "-cd"):
            value = (value or next(words, "")).removesuffix(".yaml")
            if flag in ("--config-name", "-cn") and value not in _ENGINES:
                verl.refusals.append(f"{flag}={value}: that file is not read: write its keys as overrides")
            elif flag in ("--config-name", "-cn"):
                verl.given.setdefault("model_engine", _ENGINES[value])
        elif not UNSET.sub("", word):
            verl.notes.append(f"{word} is not set, so it adds no override.")
        elif re.fullmatch(r"[+~]*[\w.@/]+", flag) and ("=" in word or word.startswith("~")):
            verl.add(word)
        else:
            problem = "is not known without running the script" if UNKNOWN.search(flag) else "is not KEY=VALUE"
            verl.refusals.append(f"`{word}` {problem}: write the overrides that it stands for")
    # A comment, an empty line or a space after a backslash ends a command, and the author rarely meant that.
    for stray in (one.words[0] for one in shell.commands if _OVERRIDE.match(one.words[0])):
        verl.refusals.append(f"`{stray}` is cut off from the command: end the line above it with a backslash")
    verl.notes += [f"The script sources {path}, which is not here. What it sets is missing." for path in shell.unread]
    if names := sorted(shell.words.from_environment - {"HOME", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH"}):
        verl.notes.append(f"These variables were read from your environment: {', '.join(names)}.")
    return verl


def _launch_of(script: str, shell: Shell) -> Command:
    text = read_script(script)
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    if lines and all(line.startswith("- ") for line in lines):  # as in Hydra's overrides.yaml
        with suppress(yaml.YAMLError):
            return Command([_TRAINER, *map(str, yaml.safe_load(text))], ".", False)
    if lines and re.match(r"""['"]?(\+*\w+\.[\w.]+=|model_engine=|--config)""", lines[0]):
        text = f'overrides=(\n{text}\n)\npython -m {_TRAINER} "${{overrides[@]}}"'
    shell.follow(text, script)
    launches = [
        command._replace(words=command.words[place:])
        for command in shell.commands
        for place, word in enumerate(command.words)
        if _PROGRAM.fullmatch(word) and (command.words[place - 1] == "-m" or "python" in command.words[place - 1])
    ]
    if not launches:
        raise UserError(f"{script} reaches no `python -m {_TRAINER}`, and is not a list of KEY=VALUE overrides")
    if len(launches) > 1 or launches[0].in_loop:
        raise UserError(f"{script} may start verl several times, and a recipe is one run: keep one of them")
    return launches[0]
