"""Held-out evaluation: of a model, of the same model shown the wrong images, or of stored replies."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING

from vlm_rl.envs.base import BaseEnv
from vlm_rl.errors import BadRow, UserError
from vlm_rl.evaluation.constant import ConstantAnswers, last_replies
from vlm_rl.evaluation.differences import differences, minus, row_scores
from vlm_rl.evaluation.figures import breakdowns, episodes_of, figures, figures_by, without_images_and_tokens
from vlm_rl.evaluation.replies import Line, read_replies, replay
from vlm_rl.evaluation.result import Evaluation
from vlm_rl.evaluation.shuffled import Shown, choose_donors, image_digest, with_images
from vlm_rl.evaluation.verdict import verdict
from vlm_rl.tracking.console import Progress, notify
from vlm_rl.tracking.episodes import category_of, episode_rows, thumbnails_of
from vlm_rl.tracking.files import plain
from vlm_rl.tracking.metrics import reward_of, rewards_of
from vlm_rl.types import Episode, Group, Prompt, Reply, Row, Task, Turn
from vlm_rl.utils.seeds import derive_seed

if TYPE_CHECKING:
    from vlm_rl.data.dataset import Dataset
    from vlm_rl.data.router import Router
    from vlm_rl.settings import EvalSettings

Play = Callable[..., list[Group]]
Gather = Callable[[BadRow | None], list[BadRow | None]]

CHUNK_ROWS = 32  # rows whose images are in memory at once
THUMBNAIL_ROWS = 64


class Evaluator:
    """Across ranks, every one makes the same calls, and `gather` gives each the values of all."""

    def __init__(
        self,
        dataset: Dataset,
        router: Router,
        envs: Mapping[str, BaseEnv],
        settings: EvalSettings,
        on_bad_row: str,
        seed: int,
        check: Callable[[Task], None],
        gather: Gather | None = None,
    ) -> None:
        self._dataset, self._router, self._envs, self._check = dataset, router, envs, check
        self._settings, self._on_bad_row, self._seed = settings, on_bad_row, seed
        self._gather = gather or (lambda own: [own])
        self._constants = ConstantAnswers(envs, self._played_tasks, settings.constant_answers)
        _check_fields(dataset, settings.breakdowns or [])
        self._reported: set[int] = set()
        self._indices: Sequence[int] = range(len(dataset))
        if 0 <= (count := settings.num_episodes) < len(dataset):
            self._indices = sorted(random.Random(derive_seed(seed, "eval")).sample(self._indices, count))
        elif count > len(dataset) and not settings.replies:
            notify(f"eval.num_episodes={count}, but data.val has {len(dataset)} rows: each is played once")

    def run(self, play: Play, shuffled_images: bool = False) -> Evaluation:
        """`play` gives a group for each task, in order: of one episode, unless it is given a `group_size`."""
        shuffled_images = shuffled_images or self._settings.always_shuffle
        if self._settings.samples_per_row > 1:
            play = partial(play, group_size=self._settings.samples_per_row)
        shown: dict[int, Shown] = {}

        def tasks() -> Iterator[Task]:
            for task in filter(None, self._tasks(self._indices)):
                if shuffled_images:
                    shown[task.row.index] = Shown(task.env, tuple(map(image_digest, task.row.images)))
                yield task

        evaluation, groups = self._collect("evaluating", _in_chunks(play, tasks()), len(self._indices))
        evaluation.results["skipped_rows"] = len(self._indices) - len(groups)
        if self._indices and not groups:
            raise UserError("every row chosen from data.val is bad: mend the rows named above")
        if shuffled_images and (control := self._play_control(play, shown)):
            evaluation.control, evaluation.results["shuffled_images"] = control, control.results
        return self._judged(evaluation, groups)

    def score_replies(self, path: str | Path) -> Evaluation:
        """One episode for each line of `eval.replies`, in order. No model is involved."""
        lines = read_replies(Path(path).expanduser(), len(self._dataset))
        if self._settings.num_episodes != -1:
            notify(f"eval.num_episodes does not apply to eval.replies: all {len(lines)} replies are scored")
        evaluation, groups = self._collect("scoring", self._replay_all(lines), len(lines))
        if unfinished := evaluation.results["truncated"]:
            notify(
                f"{unfinished} of the episodes wanted another turn, so they keep their reward so far and count as "
                'truncated. To play them out, make "reply" a list with one text a turn.'
            )
        return self._judged(evaluation, groups)

    def _judged(self, evaluation: Evaluation, groups: Sequence[Group]) -> Evaluation:
        """With what a control does not need: the breakdowns, the comparisons with the controls, and the verdict."""
        results, own, compared = evaluation.results, evaluation.row_scores(), {}
        if by_field := breakdowns(self._envs, groups, self._settings.breakdowns):
            results["breakdowns"] = by_field
        for reply, times in last_replies(groups).most_common(1):
            results["commonest_reply"] = {"reply": plain(reply), "share": times / results["episodes"]}
        if evaluation.control:
            compared["shuffled_images"] = minus(own, evaluation.control.row_scores())
        if best := self._constants.best([group for group in groups if rewards_of(group.episodes)]):
            results["constant_answer"] = figures(self._envs, best.groups) | {"reply": best.reply, "tried": best.tried}
            scores = row_scores(row for group in best.groups for row in episode_rows(group, 0))
            compared["constant_answer"] = minus(own, scores)
        results["differences"] = differences(**compared)
        results["verdict"] = verdict(results)
        return evaluation

    def _tasks(self, indices: Sequence[int]) -> Iterator[Task | None]:
        """None stands for a bad row that is skipped. A download may fail on one rank alone: the row is bad on all."""
        for index, task in zip(indices, map(self._checked, self._dataset.rows(indices)), strict=True):
            fault = next(filter(None, self._gather(task if isinstance(task, BadRow) else None)), None)
            if fault and self._on_bad_row != "skip":
                raise BadRow(f"{fault}\nMend the row, or set data.on_bad_row=skip.")
            if fault and index not in self._reported:
                self._reported.add(index)
                notify(f"Evaluation skips {fault}")
            yield task if isinstance(task, Task) and not fault else None

    def _played_tasks(self, indices: Sequence[int]) -> Iterator[Task]:
        """Rows that have loaded before. Each rank scores constant answers alone, so a fault must not stop one."""
        for task in map(self._checked, self._dataset.rows(indices)):
            if isinstance(task, BadRow):
                notify(f"The constant answers skip {task}")
            else:
                yield task

    def _checked(self, row: Row | BadRow) -> Task | BadRow:
        if isinstance(row, BadRow):
            return row
        seed = derive_seed(self._seed, "eval", row.index)
        task = Task(row, self._router.env_of(row.index), seed=seed, evaluation=True)
        try:
            self._check(task)
        except BadRow as error:
            return BadRow(f"{self._dataset.locate(row.index)}: {error}")
        return task

    def _collect(
        self, label: str, chunks: Iterable[list[Group]], total: int, donors: Mapping[int, int] | None = None
    ) -> tuple[Evaluation, list[Group]]:
        evaluation, kept, times_seen = Evaluation({}), list[Group](), Counter[int]()
        reward_sum, scored = 0.0, 0
        with closing(Progress(label, total)) as progress:
            for groups in chunks:
                rows = []
                for group in groups:
                    slot, index = len(kept), group.task.row.index
                    for row in episode_rows(group, slot):
                        rows.append(row | {"sample": times_seen[index], "images_from": (donors or {}).get(index)})
                        times_seen[index] += 1
                    if slot % math.ceil(total / THUMBNAIL_ROWS) == 0:
                        evaluation.thumbnails |= thumbnails_of([group])
                    kept.append(without_images_and_tokens(group))
                evaluation.episodes.add(rows)
                rewards = rewards_of(episodes_of(groups))
                reward_sum, scored = reward_sum + sum(rewards), scored + len(rewards)
                progress.advance(len(kept), reward_sum / scored if scored else None)
        if failed := [episode for episode in episodes_of(kept) if reward_of(episode) is None]:
            reason, played = failed[0].info.get("error", "no reason given"), times_seen.total()
            notify(f"{len(failed)} of {played} episodes failed and are left out of the figures. The first: {reason}")
        evaluation.results = figures(self._envs, kept) | {"by_category": figures_by(category_of, self._envs, kept)}
        if len(self._envs) > 1:
            evaluation.results["by_env"] = figures_by(lambda group: group.task.env, self._envs, kept)
        return evaluation, kept

    def _play_control(self, play: Play, shown: Mapping[int, Shown]) -> Evaluation | None:
        donors = choose_donors(shown, derive_seed(self._seed, "shuffled images"))
        if not donors:
            notify("no control with shuffled images: no two evaluated rows have different images")
            return None

        def tasks() -> Iterator[Task]:
            lenders = self._tasks([donors.get(index, index) for index in shown])
            for task, lender in zip(self._tasks(list(shown)), lenders, strict=True):
                if task and lender:
                    yield self._with_images_of(lender.row, task)

        control, _ = self._collect("with images shuffled", _in_chunks(play, tasks()), len(shown), donors)
        control.results["unchanged_rows"] = len(shown) - len(donors)
        return control

    def _with_images_of(self, donor: Row, task: Task) -> Task:
        own = task.row.images
        lent = list(islice(cycle(donor.images), len(own)))
        swapped = replace(task, row=with_images(task.row, lent))
        try:
            self._check(swapped)
        except BadRow:  # larger images can push the prompt over its limit; the row's own sizes are known to fit
            resized = [image.resize(old.size) for image, old in zip(lent, own, strict=True)]
            return replace(task, row=with_images(task.row, resized))
        return swapped

    def _replay_all(self, lines: Sequence[Line]) -> Iterator[list[Group]]:
        workers = min(env.concurrency for env in self._envs.values())
        size = max(CHUNK_ROWS, workers)
        with ThreadPoolExecutor(workers) as pool:
            for chunk in (lines[start : start + size] for start in range(0, len(lines), size)):
                tasks = list(self._tasks([line.row for line in chunk]))
                yield list((pool.map if workers > 1 else map)(self._replay, tasks, chunk))

    def _replay(self, task: Task | None, line: Line) -> Group:
        if task is None:  # a failed episode keeps `episodes/` in step with the file
            turn = Turn(Prompt(), Reply("\n".join(line.replies)), (), None, {"error": f"row {line.row} is bad"})
            task = Task(Row(line.row, ()), self._router.env_of(line.row), evaluation=True)
            return Group(task, Prompt(), [Episode([turn], "error")])
        group = replay(self._envs[task.env], task, line.replies)
        [episode] = group.episodes
        if episode.stop_reason == "done" and (unused := len(line.replies) - len(episode.turns)):
            notify(f"eval.replies, line {line.number}: the episode ended with {unused} of its replies unused")
        return group


def _in_chunks(play: Play, tasks: Iterator[Task]) -> Iterator[list[Group]]:
    while chunk := list(islice(tasks, CHUNK_ROWS)):
        yield play(chunk)


def _check_fields(dataset: Dataset, fields: Sequence[str]) -> None:
    rows = dataset.rows(dataset.spread(CHUNK_ROWS if fields else 0), pixels=False)
    known = {field for row in rows if isinstance(row, Row) for field in row.extra_info}
    if missing := [field for field in fields if field not in known]:
        raise UserError(
            f"eval.breakdowns: the extra_info of {dataset.name} has no {missing[0]!r}. "
            f"Choose from: {', '.join(sorted(known)) or 'nothing'}. The table converter's --extra adds columns to it."
        )
