"""Keeps released names working, from outside: no other code mentions them. `table.py` lists them."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from inspect import getattr_static
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from vlm_rl._compat.table import MOVED

_ADAPTERS = "vlm_rl._compat."


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self._names: dict[str, dict[str, str]] = {}  # by the module that is given them
        for released, present in MOVED.items():
            module, _, name = released.partition(":")
            if name:
                self._names.setdefault(MOVED.get(module, module), {})[name] = present

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MOVED:
            return ModuleSpec(name, _Alias())
        if name in self._names and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithReleasedNames(name, spec.origin, self._names[name])
            return spec
        return None


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        """The very same module, so that patching one patches the other."""
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


class _WithReleasedNames(SourceFileLoader):
    def __init__(self, name: str, path: str, names: dict[str, str]) -> None:
        super().__init__(name, path)
        self._names = names

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = self._find
        for name, present in self._names.items():
            owner, _, method = name.rpartition(".")
            if owner:
                _add_method(getattr(module, owner), method, present)

    def _find(self, name: str) -> Any:
        if name in self._names:
            return resolve_name(self._names[name])
        if "*" in self._names and not name.startswith("__"):
            return getattr(import_module(self._names["*"]), name)
        raise AttributeError(f"module {self.name!r} has no attribute {name!r}")


class _Adapter:
    """A method that is imported when it is first used."""

    def __init__(self, place: str) -> None:
        self._place = place

    def __get__(self, instance: object, owner: type) -> Any:
        return resolve_name(self._place).__get__(instance, owner)


class _Rerouted:
    """Today's method, unless the function at `place` has another for this instance."""

    def __init__(self, method: Any, place: str) -> None:
        self._method, self._place = method, place

    def __get__(self, instance: object, owner: type) -> Any:
        other = None if instance is None else resolve_name(self._place)(instance)
        return (other or self._method).__get__(instance, owner)


def is_replaced(instance: object, name: str) -> bool:
    """Whether a program has overridden or patched a released method that today's code would not call."""
    return not isinstance(getattr_static(instance, name, None), _Adapter | None)


def _add_method(owner: Any, name: str, present: str) -> None:
    if name in vars(owner):
        setattr(owner, name, _Rerouted(vars(owner)[name], present))
    elif present.startswith(_ADAPTERS):
        setattr(owner, name, _Adapter(present))
    else:
        _add_second_name(owner, name, present.rpartition(".")[2])


def _add_second_name(owner: Any, name: str, new_name: str) -> None:
    """Also to the subclasses to come, which may override the method under either."""

    def on_subclass(subclass: Any, **options: Any) -> None:
        super(owner, subclass).__init_subclass__(**options)
        own = vars(subclass)
        if (name in own) != (new_name in own):
            setattr(subclass, *((new_name, own[name]) if name in own else (name, own[new_name])))

    setattr(owner, name, getattr_static(owner, new_name))
    owner.__init_subclass__ = classmethod(on_subclass)
