"""Functions and classes that have no file of their own, as in a notebook: naming them, and telling a redefinition."""

import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from vlm_rl.errors import UserError
from vlm_rl.utils.user_files import files_of, is_installed

PASSED = f"{__name__}:passed."  # with a function's name, its `_target_`


class _Passed:
    """Its attributes are the functions that the running call of the Python API was given."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UserError(
            f"the reward {name} was passed from Python: pass it again, as in rewards={{{name!r}: FUNCTION}}, "
            f"or put it in a file and set env.rewards.{name}._target_=FILE.py:FUNCTION"
        )


passed = _Passed()


@contextmanager
def passing(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    vars(passed).update(functions)
    try:
        yield
    finally:
        vars(passed).clear()


def passed_to_ranks() -> bytes:
    """Each rank gets a copy, with the variables that it uses."""
    import cloudpickle

    try:
        return cloudpickle.dumps(vars(passed))
    except Exception as error:  # an object's own `__reduce__` may raise anything
        fix = "create that object inside the function, or put the reward in a file"
        raise UserError(
            f"a reward that was passed from Python cannot be copied to the ranks ({error}): {fix}"
        ) from None


def sources_of_passed() -> str:
    """As far as Python still has them."""
    texts = []
    for name, function in vars(passed).items():
        with suppress(OSError, TypeError):
            texts.append(f"# env.rewards.{name}\n{textwrap.dedent(inspect.getsource(function))}")
    return "\n".join(texts)


def described(value: Any, seen: dict[int, Any] | None = None) -> Any:
    """Its code, with the user's functions and the plain values that it refers to. Equal in every process."""
    if isinstance(value, str | bytes | int | float | Path | None):
        return value
    seen = {} if seen is None else seen
    if id(value) in seen:
        return "..."
    seen[id(value)] = value  # it is kept, so that its id is not used again
    return [type(value).__name__, *(described(part, seen) for part in _parts(value))]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, ModuleType):
        return [path.read_bytes() for path in files_of(value.__name__)]
    if isinstance(value, FunctionType) and not is_installed(Path(value.__code__.co_filename)):
        used = [value.__globals__.get(name) for name in names_in(value.__code__)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty one
                used.append(cell.cell_contents)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *used]
    if isinstance(value, type):
        members = [own for name, own in vars(value).items() if callable(own) or not name.startswith("__")]
        return [*members, *value.__bases__] if _is_live(value) else [value.__qualname__]
    if _is_live(type(value)):
        return [type(value), getattr(value, "__dict__", None)]
    return [getattr(value, name, None) for name in ("__wrapped__", "pattern")]  # a decorator's, and a regex's


def names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for own in code.co_consts if isinstance(own, CodeType) for name in names_in(own))]


def _is_live(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or getattr(module, "__spec__", None) is None
