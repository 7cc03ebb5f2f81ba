"""Held-out evaluation: of a model, of the same model shown the wrong images, or of stored replies."""

import random
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import TypeVar

from vlm_rl.data.bad_rows import OutageWatch, refusal, task_or_fault
from vlm_rl.data.dataset import Dataset
from vlm_rl.data.router import Router
from vlm_rl.envs.base import BaseEnv
from vlm_rl.errors import BadRow, UserError
from vlm_rl.evaluation.constant import ConstantAnswers, last_replies
from vlm_rl.evaluation.differences import RowScores, differences, minus, row_scores
from vlm_rl.evaluation.metrics import breakdowns, episodes_of, metrics_by, metrics_of, without_images_and_tokens
from vlm_rl.evaluation.replies import Line, read_replies, replay
from vlm_rl.evaluation.result import Evaluation
from vlm_rl.evaluation.rows import clusters_of
from vlm_rl.evaluation.shuffled import (
    Shown,
    choose_image_sources,
    image_digest,
    visual_digests,
    with_frames_shuffled,
    with_images,
)
from vlm_rl.evaluation.verdict import verdict
from vlm_rl.settings import EvalSettings
from vlm_rl.tracking.console import Progress, notify
from vlm_rl.tracking.episodes import Thumbnails, category_of, episode_rows, thumbnails_of
from vlm_rl.tracking.files import Record, plain
from vlm_rl.tracking.metrics import images_seen, reward_of, rewards_of
from vlm_rl.types import Episode, Group, Prompt, Reply, Row, Task, Turn
from vlm_rl.utils.collectives import (
    all_gather,
    all_gather_list,
    gather,
    map_across_ranks,
    own_share,
    rank,
    shared_errors,
    world_size,
)
from vlm_rl.utils.seeds import derive_seed

Item = TypeVar("Item")
RollOut = Callable[..., list[Group]]

CHUNK_ROWS = 32  # the fewest that a rank rolls out at once


class Evaluator:
    """Every rank makes the same calls, and loads and rolls out its own rows, `batch_rows` or more at a time.

    All get the results, and the first alone the episodes.
    """

    def __init__(
        self,
        dataset: Dataset,
        router: Router,
        envs: Mapping[str, BaseEnv],
        settings: EvalSettings,
        on_bad_row: str,
        seed: int,
        check: Callable[[Task], None],
        batch_rows: int = 0,
        max_turns: int = 1,
        training_rows: Collection[int] = (),
    ) -> None:
        self._dataset, self._router, self._envs, self._check = dataset, router, envs, check
        self._settings, self._on_bad_row = settings, on_bad_row
        self._seed = seed if settings.seed is None else settings.seed
        self._sampling_seed = seed if settings.temperature else self._seed  # samples still follow the job's own seed
        self._batch_rows = batch_rows
        self._max_turns, group_size = max_turns, 1 if settings.replies else settings.samples_per_row
        self._constants = ConstantAnswers(envs, self._evaluated_tasks, settings.constant_answers, max_turns, group_size)
        _check_fields(dataset, settings.breakdowns or [])
        self.others: Mapping[str, Evaluator] = {}  # of further sets, whose results go under their names
        self._thumbnails = Thumbnails()  # of the evaluation under way, and its controls
        self._reported: set[int] = set()
        self._outage = OutageWatch()
        chosen, repeated = chosen_rows(len(dataset), settings.num_episodes, self._seed), set(training_rows)
        held_out = [index for index in chosen if index not in repeated]
        self._indices = held_out or chosen
        self._overlap = {"skipped_training_rows" if held_out else "training_rows": len(repeated)} if repeated else {}
        if (count := settings.num_episodes) > len(dataset) and not settings.replies:
            notify(f"eval.num_episodes={count}, but {dataset.key} has {len(dataset)} rows: each is evaluated once")

    def run(self, roll_out: RollOut, shuffled_images: bool = False) -> Evaluation:
        """`roll_out` gives a group for each task, in order: of one episode, unless it is given a `group_size`."""
        evaluation = self._run(roll_out, shuffled_images)
        for name, other in self.others.items():
            evaluation.others[name] = (
                replace(evaluation, results=dict(evaluation.results), others={})
                if other is self
                else other._run(roll_out, shuffled_images)
            )
        if self.others:
            evaluation.results["val_sets"] = {name: own.results for name, own in evaluation.others.items()}
        return evaluation

    def _run(self, roll_out: RollOut, shuffled_images: bool) -> Evaluation:
        shuffled_images, self._thumbnails = shuffled_images or self._settings.always_shuffle, Thumbnails()
        if self._settings.samples_per_row > 1:
            roll_out = partial(roll_out, group_size=self._settings.samples_per_row)
        shown: dict[int, Shown] = {}
        with_clips: list[int] = []

        def run_batch(indices: Sequence[int]) -> list[Group]:
            tasks = list(filter(None, self._own_tasks(indices)))
            groups = self._roll_out(roll_out, tasks)
            if shuffled_images:
                shown.update(all_gather_list((one.task.row.index, self._shown(one)) for one in groups))
                clips = (task.row.index for task in tasks if any(len(one.frames) > 1 for one in task.row.videos))
                with_clips.extend(all_gather_list(clips))
            return groups

        evaluation, groups = self._collect("evaluating", run_batch, self._indices)
        evaluation.results |= {"skipped_rows": len(self._indices) - len(groups), **self._overlap}
        with shared_errors():
            if self._indices and not groups:
                raise UserError(f"every row chosen from {self._dataset.key} is bad: fix the rows named above")
        if shuffled_images and (control := self._run_image_control(roll_out, shown)):
            evaluation.control, evaluation.results["shuffled_images"] = control, control.results
        if with_clips:
            evaluation.frames_control = self._run_frames_control(roll_out, with_clips)
            evaluation.results["shuffled_frames"] = evaluation.frames_control.results
        return self._judged(evaluation, groups)

    def score_replies(self, path: str | Path) -> Evaluation:
        """One episode for each line of `eval.replies`, in order. No model is involved."""
        lines = read_replies(Path(path).expanduser(), len(self._dataset))
        if self._settings.num_episodes != -1:
            notify(f"eval.num_episodes does not apply to eval.replies: all {len(lines)} replies are scored")
        evaluation, groups = self._collect("scoring", self._replay_all, lines)
        if unfinished := evaluation.results["truncated"]:
            notify(
                f"{unfinished} of the episodes wanted another turn, so they are scored as cut off there and count as "
                'truncated. To finish them, make "reply" a list with one text per turn.'
            )
        return self._judged(evaluation, groups)

    def _judged(self, evaluation: Evaluation, groups: Sequence[Group]) -> Evaluation:
        """With what a control does not need: the breakdowns, the comparisons with the controls, and the verdict."""
        results, own, compared = evaluation.results, evaluation.row_scores(), dict[str, RowScores]()
        clusters = evaluation.clusters
        if results["reward"] == 0 and not any(_has_paid(env, results) for env in self._envs.values()):
            results["judged_by"] = "accuracy"
        if by_label := all_gather(evaluation.label_metrics())[0]:  # it needs the episodes
            results |= by_label | {"intervals": results["intervals"] | by_label["intervals"]}
        if by_field := breakdowns(self._envs, groups, self._settings.breakdowns, clusters):
            results["breakdowns"] = by_field
        for reply, times in last_replies(groups).most_common(1):
            results["commonest_reply"] = {"reply": plain(reply), "share": times / results["episodes"]}
        compared |= {name: minus(own, control.row_scores()) for name, control in evaluation.controls.items()}
        if best := self._constants.best([group for group in groups if rewards_of(group.episodes)]):
            constant = metrics_of(self._envs, best.groups, clusters)
            results["constant_answer"] = constant | {"reply": best.reply, "tried": best.tried}
            scores = row_scores(row for group in best.groups for row in episode_rows(group, 0))
            compared["constant_answer"] = minus(own, scores)
        results["differences"] = all_gather(differences(clusters, **compared))[0]
        results["verdict"] = verdict(results)
        return evaluation

    def _own_tasks(self, indices: Sequence[int]) -> list[Task | None]:
        """This rank's share. None stands for a bad row that is skipped."""
        own = [indices[place] for place in own_share(len(indices))]
        with shared_errors():
            found = list(map(self._task, self._dataset.rows(own)))
        faults = all_gather_list(task if isinstance(task, BadRow) else None for task in found)
        with shared_errors():
            for fault in faults:
                if fault and self._on_bad_row != "skip":
                    raise refusal(fault)
                self._outage.note(fault)
        for index, fault in zip(indices, faults, strict=True):
            if fault and index not in self._reported:
                self._reported.add(index)
                notify(f"Evaluation skips {fault}")
        return [task if isinstance(task, Task) else None for task in found]

    def _roll_out(self, roll_out: RollOut, tasks: list[Task]) -> list[Group]:
        """A rank with no task still takes part, if another has one."""
        return roll_out(tasks) if any(all_gather(bool(tasks))) else []

    def _evaluated_tasks(self, indices: Sequence[int]) -> Iterator[Task]:
        """Rows that have loaded before. A fault now costs only the control that row."""
        for task in map(self._task, self._dataset.rows(indices)):
            if isinstance(task, BadRow):
                notify(f"The constant answers skip {task}", own_rank=True)
            else:
                yield task

    def _task(self, row: Row | BadRow) -> Task | BadRow:
        if isinstance(row, BadRow):
            return row
        seed = derive_seed(self._sampling_seed, "eval", row.index)
        task = Task(row, self._router.env_of(row.index), seed=seed, evaluation=True)
        return task_or_fault(task, self._check, self._dataset.locate(row.index))

    def _collect(
        self,
        label: str,
        run_batch: Callable[[Sequence[Item]], list[Group]],
        items: Sequence[Item],
        images_from: Mapping[int, int] | None = None,
    ) -> tuple[Evaluation, list[Group]]:
        """`run_batch` gives this rank's groups for some of the `items`."""
        thumbnails, images = self._thumbnails, dict[int, Sequence[Hashable]]()
        evaluation, kept, times_seen = Evaluation({}, thumbnails=thumbnails), list[Group](), Counter[int]()
        reward_sum, scored = 0.0, 0
        size = world_size() * max(CHUNK_ROWS, self._batch_rows, min(env.concurrency for env in self._envs.values()))
        with closing(Progress(label, len(items))) as progress:
            for start in range(0, len(items), size):
                own = run_batch(items[start : start + size])
                first = len(kept) + sum(all_gather(len(own))[: rank()])
                rows, jpegs = self._records(dict(enumerate(own, first)))
                for row in rows:
                    row |= {"sample": times_seen[row["index"]], "images_from": (images_from or {}).get(row["index"])}
                    times_seen[row["index"]] += 1
                evaluation.episodes.add(rows)
                thumbnails.add(jpegs)
                images.update(all_gather_list((group.task.row.index, _digests_of(group)) for group in own))
                kept += (groups := all_gather_list(map(without_images_and_tokens, own)))
                del own  # with its images, before the next ones load
                rewards = rewards_of(episodes_of(groups))
                reward_sum, scored = reward_sum + sum(rewards), scored + len(rewards)
                progress.advance(len(kept), reward_sum / scored if scored else None)
        if failed := [episode for episode in episodes_of(kept) if reward_of(episode) is None]:
            reason, total = failed[0].info.get("error", "no reason given"), len(episodes_of(kept))
            notify(f"{len(failed)} of {total} episodes failed and are left out of the metrics. The first: {reason}")
        evaluation.clusters = clusters = clusters_of(images)
        evaluation.results = metrics_of(self._envs, kept, clusters)
        evaluation.results["by_category"] = metrics_by(category_of, self._envs, kept, clusters)
        if len(self._envs) > 1:
            evaluation.results["by_env"] = metrics_by(lambda group: group.task.env, self._envs, kept, clusters)
        return evaluation, kept

    def _records(self, own: Mapping[int, Group]) -> tuple[list[Record], dict[str, bytes]]:
        """Every rank's rows and new thumbnails, on the first."""
        with shared_errors():
            rows = [row for slot, group in own.items() for row in episode_rows(group, slot)]
            known = self._thumbnails
            thumbnails = thumbnails_of(g for g in own.values() if any(i.digest not in known for i in images_seen(g)))
        parts = gather((rows, thumbnails))
        return [row for rows, _ in parts for row in rows], dict(ChainMap(*(thumbnails for _, thumbnails in parts)))

    def _run_image_control(self, roll_out: RollOut, shown: Mapping[int, Shown]) -> Evaluation | None:
        images_from = choose_image_sources(shown, derive_seed(self._seed, "shuffled images"))
        if not images_from:
            notify("no control with shuffled images: no two evaluated rows have different images")
            return None

        def run_batch(indices: Sequence[int]) -> list[Group]:
            tasks = self._own_tasks(indices)
            sources = self._own_tasks([images_from.get(index, index) for index in indices])
            with shared_errors():
                pairs = zip(tasks, sources, strict=True)
                swapped = [self._with_images_of(source, task) for task, source in pairs if task and source]
            return self._roll_out(roll_out, swapped)

        control, _ = self._collect("with images shuffled", run_batch, list(shown), images_from)
        control.results["unchanged_rows"] = len(shown) - len(images_from)
        return control

    def _run_frames_control(self, roll_out: RollOut, indices: Sequence[int]) -> Evaluation:
        def shuffled(task: Task) -> Task:
            seed = derive_seed(self._seed, "shuffled frames", task.row.index)
            return replace(task, row=with_frames_shuffled(task.row, seed))

        def run_batch(batch: Sequence[int]) -> list[Group]:
            return self._roll_out(roll_out, [shuffled(task) for task in self._own_tasks(batch) if task])

        return self._collect("with frames shuffled", run_batch, indices)[0]

    def _makes_its_images(self, task: Task) -> bool:
        env = self._envs[task.env]
        return env.is_per_episode and not (task.row.images and env.shows_row)

    def _shown(self, group: Group) -> Shown:
        task = group.task
        if not self._makes_its_images(task):
            return Shown(task.env, tuple(map(image_digest, task.row.images)))
        seen = (group.prompt.images + turn.observation.images for one in group.episodes for turn in one.turns)
        return Shown(task.env, tuple(image.digest.encode() for image in next(filter(None, seen), ())))

    def _with_images_of(self, source: Task, task: Task) -> Task:
        if self._makes_its_images(task) or not source.row.images:
            return replace(task, images_from=source if source.env == task.env else None)
        own = task.row.images
        others = list(islice(cycle(source.row.images), len(own)))
        swapped = replace(task, row=with_images(task.row, others))
        try:
            self._check(swapped)
        except BadRow:  # larger images can push the prompt over its limit; the row's own sizes are known to fit
            resized = [image.resize(old.size) for image, old in zip(others, own, strict=True)]
            return replace(task, row=with_images(task.row, resized))
        return swapped

    def _replay_all(self, lines: Sequence[Line]) -> list[Group]:
        workers = min(env.concurrency for env in self._envs.values())
        tasks = self._own_tasks([line.row for line in lines])
        own = [lines[place] for place in own_share(len(lines))]
        with shared_errors(), ThreadPoolExecutor(workers) as pool:
            return list((pool.map if workers > 1 else map)(self._replay, tasks, own))

    def _replay(self, task: Task | None, line: Line) -> Group:
        if task is None:  # a failed episode keeps `episodes/` in step with the file
            turn = Turn(Prompt(), Reply("\n".join(line.replies)), (), None, {"error": f"row {line.row} is bad"})
            task = Task(Row(line.row, ()), self._router.env_of(line.row), evaluation=True)
            return Group(task, Prompt(), [Episode([turn], "error")])
        group = replay(self._envs[task.env], task, line.replies, max_turns=self._max_turns)
        [episode] = group.episodes
        if episode.stop_reason == "done" and (unused := len(line.replies) - len(episode.turns)):
            notify(f"eval.replies, line {line.number}: the episode ended with {unused} of its replies unused")
        return group


def chosen_rows(size: int, count: int, seed: int) -> Sequence[int]:
    """The rows that `eval.num_episodes=count` evaluates."""
    rows = range(size)
    return sorted(random.Random(derive_seed(seed, "eval")).sample(rows, count)) if 0 <= count < size else rows


def _has_paid(env: BaseEnv, results: Record) -> bool:
    """False if every part with a weight stays out of evaluation, as a majority vote does."""
    if env.is_per_episode or type(env).step is not BaseEnv.step:
        return True
    return any(weight and f"reward/{name}" in results for name, weight in env.rewards.weights.items())


def _digests_of(group: Group) -> Sequence[Hashable]:
    """A stored reply has no prompt of a model's, whose images have digests already."""
    return [image.digest for image in group.prompt.images] or visual_digests(group.task.row)


def _check_fields(dataset: Dataset, fields: Sequence[str]) -> None:
    def fields_in(own: list[int]) -> set[str]:
        return {field for row in dataset.rows(own, pixels=False) if isinstance(row, Row) for field in row.extra_info}

    known = set(map_across_ranks(fields_in, dataset.spread(CHUNK_ROWS if fields else 0)))
    if missing := [field for field in fields if field not in known]:
        raise UserError(
            f"eval.breakdowns: the extra_info of {dataset.name} has no {missing[0]!r}. "
            f"Choose from: {', '.join(sorted(known)) or 'nothing'}. The table converter's --extra adds columns to it."
        )
