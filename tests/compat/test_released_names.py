"""Every name of the release still imports, and takes the calls that it took."""

import inspect
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

LINES = Path(__file__).with_name("released_names.txt").read_text().splitlines()
BY_MODULE = {}
for line in LINES:
    module, name, arguments = re.fullmatch(r"(.+):(.+)\((.*)\)", line).groups()
    BY_MODULE.setdefault(module, []).append((name, arguments.split(", ") if arguments else []))


def check_takes(function, released):
    signature = inspect.signature(function)
    if released[:1] == ["cls"] and inspect.ismethod(function):
        released = released[1:]
    names = [argument.rstrip("=") for argument in released]
    named = [one.name for one in signature.parameters.values() if "VAR" not in one.kind.name]
    assert named[: len(names)] == names
    for parameter in signature.parameters.values():
        is_optional = parameter.default is not parameter.empty or "VAR" in parameter.kind.name
        assert is_optional or parameter.name in released, f"{parameter.name} has become required"


@pytest.mark.parametrize("module", BY_MODULE)
def test_released_names_take_their_arguments(module):
    if ".megatron" in module:
        pytest.importorskip("megatron.core")
    for name, released in BY_MODULE[module]:
        found = attrgetter(name)(import_module(module))
        assert callable(found), name
        if released:
            check_takes(found, released)
