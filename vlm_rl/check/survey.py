"""Reads a whole dataset as training would, and reports what it found."""

import heapq
import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from vlm_rl.check.answers import TrueAnswers
from vlm_rl.data.dataset import Dataset
from vlm_rl.data.router import Router
from vlm_rl.data.sampler import DataSampler
from vlm_rl.envs.rewards import NO_REWARD
from vlm_rl.errors import BadRow
from vlm_rl.job.build import check_stages, check_states, task_check
from vlm_rl.job.first_prompt import describe_prompt
from vlm_rl.job.tasks import Tasks
from vlm_rl.models.loading import ModelLoader
from vlm_rl.settings import DataSettings, Settings
from vlm_rl.tracking.console import printable
from vlm_rl.types import Row, Stage, Task

_LISTED_IN_FULL = 50  # rows
_LISTED_OF_A_KIND = 3
_PARTICULARS = re.compile(r"""^.*? row \d+: |'[^']*'|"[^"]*"|\d+""")


class Survey:
    def __init__(self, settings: Settings, tasks: Tasks, dataset: Dataset, loader: ModelLoader) -> None:
        self._settings, self._dataset, self._envs, self._family = settings, dataset, tasks.all_envs, loader.family
        self._training = dataset.key == "data.train"
        self._check = task_check(tasks, loader, self._training)
        self._router = Router(dataset, tasks.routes_of(dataset), allow_empty=not self._training)
        if self._training:
            check_stages(settings, DataSampler(dataset, tasks.routes, settings.data, settings.seed, self._check))
            check_states(settings, tasks, dataset)
        # The default of data.check_rows is for the quick check that starts a run.
        is_default = settings.data.check_rows == DataSettings().check_rows
        self._indexes = dataset.spread(-1 if is_default else settings.data.check_rows)
        self._bad: list[str] = []
        self._rejected: list[str] = []
        self._prompt_lengths: dict[int, int] = {}  # by row
        self._answers: dict[str, TrueAnswers] = {}
        self._example = ""

    def read_rows(self) -> None:
        rows = self._dataset.rows(self._indexes)
        for row in tqdm(rows, self._dataset.key, len(self._indexes), leave=False, unit=" rows", disable=None):
            if isinstance(row, BadRow):
                self._bad.append(str(row))
                continue
            try:
                self._read(row)
            except BadRow as error:
                self._bad.append(f"{self._dataset.locate(row.index)}: {error}")

    def describe(self) -> str:
        checked, total, sampling = len(self._indexes), len(self._dataset), self._settings.sampling
        hint = " (data.check_rows=-1 checks them all)" if checked < total else ""
        lines = [f"{self._dataset.key}: checked {checked:,} of {total:,} rows{hint}; {len(self._bad):,} bad"]
        if lengths := list(filter(None, self._prompt_lengths.values())):  # an agent's prompts are not known yet
            lines.append(f"  prompt tokens: {_spread(lengths)}; limit {self._check.max_prompt_tokens:,}")
        if lengths := [length for answers in self._answers.values() for length in answers.lengths]:
            lines.append(f"  true answer tokens: {_spread(lengths)}; limit {sampling.max_new_tokens:,}")
            if too_long := sum(length > sampling.max_new_tokens for length in lengths):
                fix = f"set sampling.max_new_tokens={max(lengths)} or more"
                lines.append(f"  Warning: {too_long:,} true answers exceed sampling.max_new_tokens: {fix}")
        lines += [f"  true answers in {env}: {answers.describe()}" for env, answers in self._answers.items()]
        if self._rejected:
            lines.append(f"  Warning: the reward rejects these rows' own labels:\n{_listing(self._rejected)}")
        if self._bad and not self._stops_training:
            lines.append(f"  {len(self._bad):,} would be skipped:\n{_listing(self._bad)}")
        return printable("\n".join([*lines, self._example]).rstrip())

    def longest_rows(self, count: int) -> list[tuple[int, str]]:
        """Return the index and the env of the rows with the longest prompts."""
        indexes = heapq.nlargest(count, self._prompt_lengths, self._prompt_lengths.__getitem__)
        return [(index, self._router.env_of(index)) for index in indexes]

    def longest_tasks(self) -> list[Task]:
        """Return the task with the longest prompt in each env."""
        indexes = {env: index for index, env in reversed(self.longest_rows(len(self._prompt_lengths)))}
        return [Task(self._dataset.row(index), env, evaluation=not self._training) for env, index in indexes.items()]

    def faults(self) -> list[str]:
        key, faults = self._dataset.key, []
        if self._stops_training:
            fix = "\nFix them, or set data.on_bad_row=skip." if len(self._bad) < len(self._indexes) else ""
            count = f"{len(self._bad):,} of the {len(self._indexes):,} rows checked are bad"
            faults.append(printable(f"{key}: {count}:\n{_listing(self._bad)}{fix}"))
        for env, answers in self._answers.items():
            if 0 < answers.rejected == len(answers.rewards):
                faults.append(
                    f"{key}: the reward of {env} accepts none of the {answers.rejected:,} true answers scored: check "
                    "the labels and the reward. If it wants a format of its own, give the env a `demonstrate` method."
                )
        return faults

    @property
    def _stops_training(self) -> bool:
        return bool(self._bad) and (self._settings.data.on_bad_row == "error" or len(self._bad) == len(self._indexes))

    def _read(self, row: Row) -> None:
        task = Task(row, self._router.env_of(row.index), seed=self._settings.seed, evaluation=not self._training)
        self._prompt_lengths[row.index] = self._check.prompt_length(task)
        if self._training and not self._example:
            self._example = self._rendered(task)
        rewards = self._envs[task.env].rewards
        if NO_REWARD in rewards or rewards.compares_replies(task.evaluation):  # one answer alone shows nothing
            return
        answers = self._answers.setdefault(task.env, TrueAnswers(self._envs[task.env], self._family))
        if complaint := answers.score(task):
            self._rejected.append(f"{self._dataset.locate(row.index)}: {complaint}")

    def _rendered(self, task: Task) -> str:
        if stages := self._settings.curriculum.stages:
            task = replace(task, stage=Stage(0, stages[0].name, stages[0].params))
        return describe_prompt(self._envs[task.env], task, self._family)


def _spread(lengths: Sequence[int]) -> str:
    percentiles = np.percentile(lengths, [0, 50, 95, 100], method="nearest")
    return "min {:,}, median {:,}, 95th percentile {:,}, max {:,}".format(*percentiles)


def _listing(lines: list[str]) -> str:
    """Format the lines as a list. A long list is summarised by kind, and written in full to a file."""
    if len(lines) > _LISTED_IN_FULL:
        kinds = defaultdict(list)
        for line in lines:
            kinds[_PARTICULARS.sub("", line)].append(line)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="rows_", suffix=".txt", delete=False) as file:
            file.writelines(f"{printable(line)}\n" for line in lines)
        lines = []
        for alike in sorted(kinds.values(), key=len, reverse=True)[: _LISTED_IN_FULL // _LISTED_OF_A_KIND]:
            lines += alike[:_LISTED_OF_A_KIND]
            if len(alike) > _LISTED_OF_A_KIND:
                lines.append(f"  and {len(alike) - _LISTED_OF_A_KIND:,} more of this kind")
        lines.append(f"The whole list is in {file.name}")
    return "\n".join(f"    {line}" for line in lines)
