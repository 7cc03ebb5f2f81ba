"""The numbers of a paper: each setting's results and curves, as means over its seeds with 95% intervals."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from vlm_rl.evaluation.rows import ROW_COLUMNS, mean_rewards
from vlm_rl.report.costs import mean_seconds
from vlm_rl.report.curves import thinned
from vlm_rl.report.pooling import Pool, over_seeds
from vlm_rl.report.results import Score, gain, on_set, score
from vlm_rl.report.runs import Run, reading
from vlm_rl.tracking.episodes import read_step, step_file
from vlm_rl.tracking.files import Record

MAIN_SET = ""  # `data.val`, beside the names of `data.val_sets`
# The prefix of a column, for each evaluation and for the gain over each earlier one.
STAGES = {"model": "", "baseline": "baseline_", "warm_start": "warm_start_"}
GAINS = {"baseline": "gain_", "warm_start": "rl_gain_"}


class Point(NamedTuple):
    step: float
    score: Score


@dataclass(frozen=True)
class Seeds:
    """The runs of one setting. A number is given only if every one of them has it."""

    label: str
    values: Record  # of the keys in which the settings differ
    runs: Sequence[Run]

    @property
    def val_sets(self) -> list[str]:
        return [MAIN_SET, *self.runs[0].results.get("model", {}).get("val_sets", {})]

    @property
    def minutes(self) -> float | None:
        return (seconds := mean_seconds(self.runs)) and seconds / 60

    def results(self, name: str, val_set: str = MAIN_SET) -> list[Record]:
        return [on_set(run.results, val_set).get(name, {}) for run in self.runs]

    def result(self, name: str, metric: str, val_set: str = MAIN_SET) -> Score:
        """Of the latest evaluation of that name."""
        files = [
            step_file(run.folder / "evaluations", run.evaluated_step(name), name, "set", val_set)
            if val_set
            else run.evaluation_file(name)
            for run in self.runs
        ]
        return _pooled([score(own, metric) for own in self.results(name, val_set)], files, metric)

    def gain(self, over: str, metric: str, val_set: str = MAIN_SET) -> Score:
        return _pooled([gain(on_set(run.results, val_set), metric, over) for run in self.runs], (), metric)

    def validation_curve(self, metric: str) -> list[Point]:
        """If a time limit ended the seeds at different steps, their last evaluations lie at the mean of those."""
        entries = [{entry["step"]: entry for entry in run.history} for run in self.runs]
        shared = [[step] * len(entries) for step in sorted(entries[0]) if all(step in own for own in entries)]
        last = [max(own, default=0) for own in entries]
        have_ended = all(entries) and not any(run.is_unfinished for run in self.runs)
        points = []
        for steps in shared + [last] * (have_ended and last not in shared):
            chosen = [own[step] for own, step in zip(entries, steps, strict=True)]
            pairs = zip(self.runs, chosen, strict=True)
            files = [step_file(run.folder / "evaluations", one["step"], one["name"]) for run, one in pairs]
            points.append(
                Point(fmean(steps), _pooled([score(one["results"], metric) for one in chosen], files, metric))
            )
        return [point for point in points if point.score.value is not None]

    def training_curve(self, metric: str, span: int = 1) -> list[Point]:
        """Each point is the mean of `span` steps."""
        curves = [dict(zip(*thinned(run.metrics, metric, span).values(), strict=True)) for run in self.runs]
        steps = [step for step in curves[0] if all(step in own for own in curves)]
        return [Point(step, over_seeds([own[step] for own in curves])) for step in steps]


def _pooled(scores: Sequence[Score], files: Sequence[Path], metric: str) -> Score:
    """One seed keeps its own interval. There is none where the noise of the validation rows is not known."""
    if not all(isinstance(one.value, int | float) for one in scores):
        return Score()
    if len(scores) == 1:
        return scores[0]
    evaluations = [_episodes(path, metric, one) for path, one in zip(files, scores, strict=False)] or [[]]
    pooled = Pool.of_scores(scores, evaluations).score()
    return pooled if all(evaluations) or all(one.interval for one in scores) else Score(pooled.value)


def _episodes(path: Path, metric: str, stored: Score) -> list[Record]:
    """With the metric in the place of `reward`. Empty unless the metric is their mean, which a median is not."""
    with reading(path):
        episodes = read_step(path, [*ROW_COLUMNS, "info"])
    for episode in episodes if metric != "reward" else ():
        value = json.loads(episode["info"]).get(metric) if episode["reward"] is not None else None
        episode["reward"] = value if isinstance(value, int | float) else None
    means = [value for value in mean_rewards(episodes).values() if value is not None]
    return episodes if means and math.isclose(fmean(means), stored.value or 0, abs_tol=1e-6) else []
