"""What the terminal shows."""

import math
import re
import sys
import textwrap
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from vlm_rl.utils.collectives import rank
from vlm_rl.utils.secrets import without_known_secrets

SECONDS_BETWEEN_LINES = 10
CATEGORIES_SHOWN = 12
_INTERVAL = "  95% interval"
_NOT_METRICS = ("tried", "supervised_steps", "rl_steps")

# Control characters other than tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a model, an env or a data file: without secrets, and with what could steer a terminal spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], without_known_secrets(text))


def quoted(reply: str) -> str:
    line = " ".join(reply.split())
    return f'"{line}"' if len(line) <= 100 else f'"{line[:97]}..."'


def notify(message: str, own_rank: bool = False) -> None:
    """Print above any progress bar. Only the first rank does, unless the others cannot know of it."""
    if own_rank or not rank():
        tqdm.write(printable(f"[rank {rank()}] {message}" if rank() else message), file=sys.stderr)


class Progress:
    """A bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._total, self._done = label, total, done
        self._last_line = -math.inf
        self.restart_clock()
        self._bar = tqdm(
            desc=f"{label} {done}/{total}",
            total=total,
            initial=done,
            bar_format="{percentage:3.0f}%|{bar:20}| {desc}",
            dynamic_ncols=True,
            leave=None,  # an evaluation's bar goes away if it is under the run's
            disable=rank() > 0 or not sys.stderr.isatty(),
        )

    def restart_clock(self) -> None:
        # Time left follows the recent pace: early steps, with cold caches, are slower than the rest.
        self._recent = deque([(time.monotonic(), self._done)], maxlen=50)

    def advance(self, done: int, reward: float | None, loss: float | None = None, limit: float = math.inf) -> None:
        """A supervised step has a `loss` and no reward. `limit` is the most seconds that may be left."""
        now, (then, done_then) = time.monotonic(), self._recent[0]
        self._done = done
        self._recent.append((now, done))
        left = (now - then) / max(done - done_then, 1) * max(self._total - done, 0)
        value = f"reward {_number(reward)}" if loss is None else f"supervised loss {_number(loss)}"
        status = f"{self._label} {done}/{self._total}  {value}  {tqdm.format_interval(max(min(left, limit), 0))} left"
        if not self._bar.disable:
            self._bar.n = done
            self._bar.set_description_str(status)
        elif not rank() and (done >= self._total or now - self._last_line >= SECONDS_BETWEEN_LINES):
            self._last_line = now
            print(status, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()


def run_headings(has_supervised: bool, has_rl: bool) -> dict[str, str]:
    """The names of a training run's evaluations. With a warm start, each says which training it follows."""
    if not has_supervised:
        return {"baseline": "before", "model": "after"}
    if not has_rl:
        return {"baseline": "untrained", "model": "supervised"}
    return {"baseline": "untrained", "warm_start": "warm start", "model": "after RL"}


def results_table(results: Mapping[str, Mapping[str, Any]], headings: Mapping[str, str]) -> str:
    """eval.json's main metrics, then the model's verdict. `headings` gives the columns' order and names."""
    columns = {heading: _cells(results[name]) for name, heading in headings.items() if name in results}
    for name, heading in headings.items():
        for what in ("images", "frames"):
            if control := results.get(name, {}).get(f"shuffled_{what}"):
                columns[f"{heading}, {what} shuffled"] = _cells(control)
    model = results.get("model", {})
    if "constant_answer" in model:
        columns["constant answer"] = _cells(model["constant_answer"])
    if "relabelled_baseline" in model:
        columns[f"{headings['baseline']}, relabelled"] = _cells(model["relabelled_baseline"])
    found = dict.fromkeys(key for column in columns.values() for key in column)
    keys = sorted(found, key=lambda key: key not in ("reward", _INTERVAL))
    rows = [["", *columns]] + [[printable(key), *(own.get(key, "-") for own in columns.values())] for key in keys]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    for finding in model.get("verdict", []):
        label = f"{finding['level']}:".ljust(9)
        lines.append(textwrap.fill(printable(finding["text"]), 110, initial_indent=label, subsequent_indent=" " * 9))
    return "\n".join(lines[: len(rows)] + [""] * (len(lines) > len(rows)) + lines[len(rows) :])


def _cells(results: Mapping[str, Any]) -> dict[str, str]:
    cells = {}
    for key, value in results.items():
        if isinstance(value, int | float | None) and not key.startswith("reward/") and key not in _NOT_METRICS:
            cells[key] = _number(value)
        if key == "reward" and (interval := results.get("intervals", {}).get(key)):
            cells[_INTERVAL] = " to ".join(map(_number, interval))
    for parts in (results.get("by_env", {}), results.get("by_category", {})):
        if 1 < len(parts) <= CATEGORIES_SHOWN:
            cells |= {f"reward in {name!s:.30}": _number(own["reward"]) for name, own in parts.items()}
    for name, own in results.get("val_sets", {}).items():
        cells |= {f"{key} on {name}": _number(own[key]) for key in ("reward", "accuracy") if key in own}
    return cells


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.3f}"
