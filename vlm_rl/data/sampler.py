"""The order of training tasks. It follows from the seed and two counters an env, so resuming is exact."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vlm_rl.data.dataset import Dataset
from vlm_rl.data.router import Route, Router
from vlm_rl.errors import BadRow, UserError
from vlm_rl.settings import DataSettings
from vlm_rl.types import Row, Stage, Task
from vlm_rl.utils.seeds import derive_seed

STATE_VERSION = 1
MAX_TRIES = 1000  # rows in a row that are bad, or that `priority` turns down

_FULL_TASK = Stage()
log = logging.getLogger(__name__)


class EnvFault(BadRow):
    """The env failed to open a row. Before training that is a bad row; later it costs that row's episodes alone."""


class _Order:
    """An endless sequence of rows. The buckets take turns, and each runs through its own epochs."""

    def __init__(self, buckets: list[np.ndarray], shuffle: bool, seed: int) -> None:
        self.size = sum(map(len, buckets))
        self._buckets, self._shuffle, self._seed = buckets, shuffle, seed
        self._permutations: dict[int, tuple[int, np.ndarray]] = {}

    def __getitem__(self, position: int) -> int:
        bucket = self._pick(-1, len(self._buckets), position)
        rows = self._buckets[bucket]
        return int(rows[self._pick(bucket, len(rows), position // len(self._buckets))])

    def _pick(self, name: int, size: int, position: int) -> int:
        epoch, offset = divmod(position, size)
        if not self._shuffle or size == 1:
            return offset
        if name not in self._permutations or self._permutations[name][0] != epoch:
            # Unlike Generator's, RandomState's numbers are the same in every NumPy release.
            random = np.random.RandomState(derive_seed(self._seed, name, epoch) % 2**32)
            self._permutations[name] = epoch, random.permutation(size)
        return int(self._permutations[name][1][offset])


class TaskSampler:
    """`check` raises `BadRow` for a task that cannot be played. The sampler adds the file and row."""

    def __init__(
        self,
        dataset: Dataset,
        routes: Sequence[Route],
        settings: DataSettings,
        seed: int,
        check: Callable[[Task], None],
    ) -> None:
        self.router = Router(dataset, routes)
        self._dataset, self._settings, self._seed, self._check = dataset, settings, seed, check
        values = _value_numbers(dataset, settings.balance_by) if settings.balance_by else None
        self._orders = {
            route.env: _Order(
                _buckets(self.router.route_rows(route.env), values), settings.shuffle, derive_seed(seed, route.env)
            )
            for route in routes
        }
        self._tasks = dict.fromkeys(self._orders, 0)  # handed out
        self._positions = dict.fromkeys(self._orders, 0)  # in each order: also counts the rows passed over
        self._bad_rows: set[int] = set()

    @property
    def skipped(self) -> int:
        """How many different rows have been skipped."""
        return len(self._bad_rows)

    def draw(self, count: int, stage: Stage, priority: Callable[[int], float] | None = None) -> list[Task]:
        """The next `count` tasks. `priority(index)`, in (0, 1], is the chance that a row is taken when its turn comes.

        A draw that raises does not move the sampler, so a checkpoint saved after it repeats the same draw.
        """
        first = sum(self._tasks.values())
        counts, positions = dict(self._tasks), dict(self._positions)
        envs = []
        for _ in range(count):  # the env that is furthest behind its share
            envs.append(min(self.router.routes, key=lambda route: (counts[route.env] + 0.5) / route.weight).env)
            counts[envs[-1]] += 1
        tasks: dict[int, Task] = {}
        bad_streaks: dict[str, set[int]] = {env: set() for env in envs}
        while slots := [slot for slot in range(count) if slot not in tasks]:
            indexes = [self._next_index(envs[slot], positions, priority) for slot in slots]
            for slot, index, row in zip(slots, indexes, self._dataset.rows(indexes), strict=True):
                env = envs[slot]
                task = self._checked(row, stage, derive_seed(self._seed, "task", first + slot), running=True)
                if isinstance(task, Task):
                    tasks[slot] = task
                    bad_streaks[env].clear()
                    continue
                if self._settings.on_bad_row == "error":
                    raise BadRow(f"{task}\nMend the row, or set data.on_bad_row=skip.") from task
                self._skip(index, task)
                bad_streaks[env].add(index)
                if len(bad_streaks[env]) >= min(self._orders[env].size, MAX_TRIES):
                    raise BadRow(
                        f"{self._dataset.key}: all {len(bad_streaks[env])} rows tried for env {env!r} are bad, "
                        f"so there is nothing to train on. The last: {task}"
                    )
        self._tasks, self._positions = counts, positions
        return [tasks[slot] for slot in range(count)]

    def check_sample(self) -> int:
        """Check `data.check_rows` rows without decoding their images, and return how many were checked."""
        indexes = self._dataset.spread(self._settings.check_rows)
        results = (self._checked(row, _FULL_TASK, self._seed) for row in self._dataset.rows(indexes, pixels=False))
        # Only the text is kept: a traceback would hold on to the image's bytes.
        bad = {index: str(result) for index, result in zip(indexes, results, strict=True) if isinstance(result, BadRow)}
        all_bad = len(bad) == len(indexes) >= min(len(self._dataset), 32)
        if all_bad or (bad and self._settings.on_bad_row == "error"):
            lines = list(bad.values())
            shown = 5 if all_bad else 256
            raise BadRow(
                f"{self._dataset.key}: {len(bad)} of the {len(indexes)} rows checked are bad:\n  "
                + "\n  ".join(lines[:shown] + [f"and {len(lines) - shown} more"] * (len(lines) > shown))
                + ("" if all_bad else "\nMend them, or set data.on_bad_row=skip.")
            )
        for index, message in bad.items():
            self._skip(index, message)
        return len(indexes)

    def check_stage(self, stage: Stage) -> None:
        """Open a few rows of each env at `stage`, so that a mistake in its parameters does not wait for it."""
        for order in self._orders.values():
            rows = self._dataset.rows([order[position] for position in range(min(order.size, 4))], pixels=False)
            good = [row for row in rows if isinstance(self._checked(row, _FULL_TASK, self._seed), Task)]
            results = [self._checked(row, stage, self._seed) for row in good]
            if results and not any(isinstance(result, Task) for result in results):
                raise UserError(f"curriculum.stages.{stage.index} ({stage.name}) fails, as on {results[0]}")

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "tasks": dict(self._tasks),
            "positions": dict(self._positions),
            "bad_rows": sorted(self._bad_rows),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["version"] > STATE_VERSION:
            raise UserError(f"the checkpoint's sampler has the newer format version {state['version']}: upgrade vlm_rl")
        if state["tasks"].keys() != self._orders.keys():
            raise UserError(
                f"the checkpoint was trained on the envs {list(state['tasks'])}, not {list(self._orders)}: "
                "use the same envs, or start a new run"
            )
        self._tasks, self._positions = dict(state["tasks"]), dict(state["positions"])
        self._bad_rows |= set(state["bad_rows"])

    def _next_index(self, env: str, positions: dict[str, int], priority: Callable[[int], float] | None) -> int:
        for _ in range(MAX_TRIES):
            index = self._orders[env][positions[env]]
            positions[env] += 1
            if priority is None or derive_seed(self._seed, "accept", env, positions[env]) / 2**63 < priority(index):
                break
        return index

    def _checked(self, row: Row | BadRow, stage: Stage, seed: int, running: bool = False) -> Task | BadRow:
        if isinstance(row, BadRow):
            return row
        task = Task(row, self.router.env_of(row.index), stage, seed)
        try:
            self._check(task)
        except BadRow as error:
            # Such a fault may be one rank's alone, so it must not change what is drawn.
            if not (running and isinstance(error, EnvFault)):
                return BadRow(f"{self._dataset.locate(row.index)}: {error}")
            log.warning(f"{self._dataset.locate(row.index)}: {error}")
        return task

    def _skip(self, index: int, reason: BadRow | str) -> None:
        if index not in self._bad_rows:
            self._bad_rows.add(index)
            log.warning(f"Skipping {reason}")


def _value_numbers(dataset: Dataset, column: str) -> np.ndarray:
    """A number for each row, the same for equal values."""
    numbers: dict[Any, int] = {}
    try:
        return np.array([numbers.setdefault(value, len(numbers)) for value in dataset.column(column)])
    except UserError as error:
        raise UserError(f"data.balance_by: {error}") from error
    except TypeError:
        raise UserError(f"data.balance_by: {column} holds lists or structs: name a column of plain values") from None


def _buckets(rows: np.ndarray, values: np.ndarray | None) -> list[np.ndarray]:
    if values is None:
        return [rows]
    rows = rows[np.argsort(values[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(values[rows])) + 1)
