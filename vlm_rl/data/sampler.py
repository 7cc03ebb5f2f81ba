"""The order of training tasks. It follows from the seed and two counters an env, so resuming is exact."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from vlm_rl.data.bad_rows import OutageWatch, refusal, task_or_fault
from vlm_rl.data.dataset import Dataset
from vlm_rl.data.prefetch import Prefetcher
from vlm_rl.data.router import Route, Router
from vlm_rl.errors import BadRow, UserError
from vlm_rl.settings import DataSettings
from vlm_rl.types import Observation, Row, Stage, Task
from vlm_rl.utils.collectives import all_gather_list, map_across_ranks, own_share, shared_errors
from vlm_rl.utils.seeds import derive_seed
from vlm_rl.utils.signals import raise_if_stop_requested

Priority = Callable[[int], float]

STATE_VERSION = 1
MAX_TRIES = 1000  # rows in a row that are bad, or that `priority` turns down

_FULL_TASK = Stage()
log = logging.getLogger(__name__)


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


class DataSampler:
    """`check` raises `BadRow` for a task that cannot be rolled out. The file and row are added to it here."""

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
        self._loader = Prefetcher(dataset.row_or_fault)

    def prepare_rows_with(self, prepare: Callable[[Observation], None]) -> None:
        """From now on, the thread that has loaded a row also calls this on its messages."""
        self._loader.close()
        self._loader = Prefetcher(partial(_prepared_row, self._dataset, prepare))

    def sample_tasks(
        self, count: int, stage: Stage, priority: Priority | None = None, progress: tuple[int, int] = (0, 0)
    ) -> dict[int, Task]:
        """This rank's of the next `count` tasks, by slot. Every rank calls it, and loads and checks only its own.

        `priority(index)`, in (0, 1], is the chance that a row is taken when its turn comes. A call that raises
        changes no state, so a checkpoint that is saved after it gives the same tasks again.
        """
        envs, positions, own = self._next_envs(count), dict(self._positions), own_share(count)
        tasks: dict[int, Task] = {}
        skipped: dict[int, BadRow] = {}
        bad_streaks: dict[str, set[int]] = {env: set() for env in envs}
        slots, outage = list(range(count)), OutageWatch()
        while slots:  # each open slot takes its env's next row, and ranks tell each other the bad ones
            indexes = {slot: self._next_index(envs[slot], positions, priority) for slot in slots}
            with shared_errors():
                found = self._load({slot: indexes[slot] for slot in slots if slot in own}, stage, progress)
            tasks |= {slot: task for slot, task in found.items() if isinstance(task, Task)}
            faults = dict(all_gather_list(item for item in found.items() if isinstance(item[1], BadRow)))
            with shared_errors():
                for slot, index in indexes.items():
                    outage.note(fault := faults.get(slot))
                    streak = bad_streaks[envs[slot]]
                    if isinstance(fault, BadRow):
                        skipped[index] = fault
                        streak.add(index)
                        self._refuse_unless_skipped(fault, envs[slot], len(streak))
                    else:
                        streak.clear()
            slots = sorted(faults)
        for index, fault in skipped.items():
            self._skip(index, fault)
        self._tasks = {env: done + envs.count(env) for env, done in self._tasks.items()}
        self._positions = positions
        return dict(sorted(tasks.items()))

    def prefetch(self, count: int, priority: Priority | None = None) -> None:
        """Start loading the rows that the next `sample_tasks` will want, unless priorities change before it."""
        positions = dict(self._positions)
        indexes = [self._next_index(env, positions, priority) for env in self._next_envs(count)]
        self._loader.prefetch([indexes[slot] for slot in own_share(count)])

    def first_rows(self, count: int) -> Sequence[int]:
        """The rows that the first `count` places of each env's order hold. It changes no state."""
        if count >= len(self._dataset):
            return range(len(self._dataset))
        return sorted({order[position] for order in self._orders.values() for position in range(count)})

    def close(self) -> None:
        self._loader.close()

    def check_sample(self) -> int:
        """Check `data.check_rows` rows without decoding their images, and return how many were checked."""
        indexes = self._dataset.spread(self._settings.check_rows)

        def faults(own: list[int]) -> Iterator[tuple[int, str]]:
            for index, row in zip(own, self._dataset.rows(own, pixels=False), strict=True):
                if isinstance(result := self._task(row, _FULL_TASK, self._seed), BadRow):
                    yield index, str(result)  # a traceback would hold on to the image's bytes

        bad = dict(map_across_ranks(faults, indexes))
        all_bad = len(bad) == len(indexes) >= min(len(self._dataset), 32)
        if all_bad or (bad and self._settings.on_bad_row == "error"):
            lines = list(bad.values())
            shown = 5 if all_bad else 256
            raise BadRow(
                f"{self._dataset.key}: {len(bad)} of the {len(indexes)} rows checked are bad:\n  "
                + "\n  ".join(lines[:shown] + [f"and {len(lines) - shown} more"] * (len(lines) > shown))
                + ("" if all_bad else "\nFix them, or set data.on_bad_row=skip.")
            )
        for index, message in bad.items():
            self._skip(index, message)
        return len(indexes)

    def check_stage(self, stage: Stage) -> None:
        """Open a few rows of each env at `stage`, so that a mistake in its parameters does not wait for it."""

        def faults(own: list[int]) -> Iterator[str | None]:
            for row in self._dataset.rows(own, pixels=False):
                if isinstance(self._task(row, _FULL_TASK, self._seed), Task):
                    yield None if isinstance(result := self._task(row, stage, self._seed), Task) else str(result)

        for order in self._orders.values():
            results = map_across_ranks(faults, [order[position] for position in range(min(order.size, 4))])
            if results and all(results):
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
            raise UserError(f"the checkpoint's data sampler has the newer version {state['version']}: upgrade vlm_rl")
        if state["tasks"].keys() != self._orders.keys():
            raise UserError(
                f"the checkpoint was trained on the envs {list(state['tasks'])}, not {list(self._orders)}: "
                "use the same envs, or start a new run"
            )
        self._tasks, self._positions = dict(state["tasks"]), dict(state["positions"])
        self._bad_rows |= set(state["bad_rows"])

    def _load(self, indexes: Mapping[int, int], stage: Stage, progress: tuple[int, int]) -> dict[int, Task | BadRow]:
        first, found, outage = sum(self._tasks.values()), dict[int, Task | BadRow](), OutageWatch()
        for slot, row in zip(indexes, self._loader.take(list(indexes.values())), strict=True):
            raise_if_stop_requested()
            outage.note(row)  # without waiting for the rest of a large batch to fail
            found[slot] = self._task(row, stage, derive_seed(self._seed, "task", first + slot), progress)
        return found

    def _refuse_unless_skipped(self, fault: BadRow, env: str, streak: int) -> None:
        if self._settings.on_bad_row == "error":
            raise refusal(fault) from fault
        if streak >= min(self._orders[env].size, MAX_TRIES):
            raise BadRow(
                f"{self._dataset.key}: all {streak} rows tried for env {env!r} are bad, "
                f"so there is nothing to train on. The last: {fault}"
            )

    def _next_envs(self, count: int) -> list[str]:
        """Each slot goes to the env that is furthest behind its share."""
        counts, envs = dict(self._tasks), []
        for _ in range(count):
            envs.append(min(self.router.routes, key=lambda route: (counts[route.env] + 0.5) / route.weight).env)
            counts[envs[-1]] += 1
        return envs

    def _next_index(self, env: str, positions: dict[str, int], priority: Priority | None) -> int:
        for _ in range(MAX_TRIES):
            index = self._orders[env][positions[env]]
            positions[env] += 1
            if priority is None or derive_seed(self._seed, "accept", env, positions[env]) / 2**63 < priority(index):
                break
        return index

    def _task(
        self, row: Row | BadRow, stage: Stage, seed: int, progress: tuple[int, int] | None = None
    ) -> Task | BadRow:
        """`progress` is None before training."""
        if isinstance(row, BadRow):
            return row
        task = Task(row, self.router.env_of(row.index), stage, seed, progress=progress or (0, 0))
        return task_or_fault(task, self._check, self._dataset.locate(row.index), in_training=progress is not None)

    def _skip(self, index: int, reason: BadRow | str) -> None:
        if index not in self._bad_rows:
            self._bad_rows.add(index)
            log.warning(f"Skipping {reason}")


def _prepared_row(dataset: Dataset, prepare: Callable[[Observation], None], index: int) -> Row | BadRow:
    if isinstance(row := dataset.row_or_fault(index), Row):
        with suppress(Exception):  # the env may show other images. If not, the row's check or its pass meets this again
            prepare(row.messages)
    return row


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
