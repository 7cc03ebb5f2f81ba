"""Plain Python data, arrays and tensors as JSON values, and back as they were. Unlike a pickle, it runs no code."""

import base64
import sys
from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}


def encode(value: Any) -> Any:
    """Every JSON object in the result has one key, which names a type."""
    if isinstance(value, np.generic):
        return encode(value.item())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(encode, value))
    if isinstance(value, deque):
        return {"deque": [encode(list(value)), value.maxlen]}
    for name, kind in (_SEQUENCES | _MAPPINGS).items():
        if isinstance(value, kind):
            return {name: encode(list(map(list, value.items()) if isinstance(value, dict) else value))}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        return {"array": [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        from safetensors.torch import save

        return {"tensor": base64.b64encode(save({"value": value.detach().cpu().contiguous()})).decode()}
    raise TypeError(f"it holds a {type(value).__name__}")


def decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(decode, value)) if isinstance(value, list) else value
    [(name, content)] = value.items()
    if name == "tensor":
        from safetensors.torch import load

        return load(base64.b64decode(content))["value"]
    if name == "array":
        return np.frombuffer(base64.b64decode(content[2]), content[0]).reshape(content[1]).copy()
    if name == "deque":
        return deque(*decode(content))
    return _MAPPINGS[name](dict(decode(content))) if name in _MAPPINGS else _SEQUENCES[name](decode(content))
