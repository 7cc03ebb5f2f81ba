"""A row's ground truth as a JSON object, and that object as text."""

import json
import math
from collections.abc import Mapping
from typing import Any

from vlm_rl.envs.extract.parser import MAX_DEPTH, Pairs, strict_json
from vlm_rl.envs.extract.values import Number, plain
from vlm_rl.errors import BadRow

_FIX = 'give one JSON object, such as {"total": "12.00"}'


def truth_of(ground_truth: Any) -> dict[str, Any]:
    """From an object, or from its text. Donut's `gt_parse` around it is removed."""
    value = ground_truth
    if isinstance(value, str):
        text = value.rpartition("<answer>")[2].partition("</answer>")[0] if value.endswith("</answer>") else value
        try:
            value = strict_json(text.strip().removeprefix("```json").strip("`"))
        except (ValueError, RecursionError) as error:
            raise BadRow(f"the ground truth {ground_truth!r:.80} is not JSON ({error}): {_FIX}") from None
    value = _as_json(value, 0)
    if isinstance(value, dict):
        value = value.get("gt_parse", value)
    if not isinstance(value, dict):
        raise BadRow(f"the ground truth {ground_truth!r:.80} is not a JSON object: {_FIX}")
    return value


def json_text(value: Any) -> str:
    """As `json.dumps` writes it, but with each number spelled as in the data."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json_text(key)}: {json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(json_text, value))}]"
    return str(value) if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)


def _as_json(value: Any, depth: int) -> Any:
    if depth >= MAX_DEPTH:
        raise BadRow(f"the ground truth is nested more than {MAX_DEPTH} levels deep: flatten it")
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        value = value.tolist()
    if isinstance(value, Mapping | Pairs):
        found, seen = {}, set()
        for key, item in value.items() if isinstance(value, Mapping) else value:
            if plain(str(key)) in seen:
                raise BadRow(f"the ground truth repeats the key {key!r}: rename one, or put the values in a list")
            seen.add(plain(str(key)))
            found[str(key)] = _as_json(item, depth + 1)
        return found
    if isinstance(value, list | tuple):
        return [_as_json(item, depth + 1) for item in value]
    if value is None or isinstance(value, str | bool):
        return value
    if value != value:  # NaN is how tables spell an empty cell
        return None
    return Number(value) if isinstance(value, int | float) and abs(value) != math.inf else str(value)
