"""Calling a function that the config names, so that its faults are reported in the user's terms."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vlm_rl.errors import UserError
from vlm_rl.utils.targets import check_arguments, describe_error, describe_place


@dataclass(frozen=True, slots=True)
class Hook:
    key: str  # in the config
    function: Callable[..., Any]
    expected: str  # what it must return, in words
    options: Mapping[str, Any] = field(default_factory=dict)

    def check_signature(self, *arguments: str, options_key: str = "") -> None:
        """That it can be called with as many positional `arguments`, and the options."""
        signature = inspect.signature(self.function)
        try:
            given = signature.bind_partial(*arguments).arguments
            if options_key:
                check_arguments(self.function, self.options, options_key, given)
            signature.bind(*arguments, **self.options)
        except TypeError:
            takes = f"takes {signature}, but is called with ({', '.join(arguments)})"
            raise UserError(f"{self.key}: {describe_place(self.function)} {takes}") from None
        if inspect.isclass(self.function) or inspect.iscoroutinefunction(self.function):
            raise UserError(f"{self.key}: {describe_place(self.function)} must be a plain function, made by `def`")

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.function(*arguments, **self.options)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            raise UserError(f"{self.key} raised {describe_error(error)}. Expected {self.expected}.") from error

    def refusal(self, what: str) -> UserError:
        return UserError(f"{self.key}: {describe_place(self.function)} {what}. Expected {self.expected}.")


def describe_value(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"{'a tensor' if hasattr(value, 'backward') else 'an array'} of shape {list(value.shape)}"
    return f"a {type(value).__name__} of {len(value)}" if isinstance(value, list | tuple | dict) else f"{value!r:.60}"
