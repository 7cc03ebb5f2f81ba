"""Ranks the settings of a sweep, and tests whether one is ahead by more than noise."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from vlm_rl.report.costs import as_duration, mean_seconds
from vlm_rl.report.names import Differences, described, with_method
from vlm_rl.report.pooling import Pool, shared_rows
from vlm_rl.report.results import Score, flags_of, score
from vlm_rl.report.runs import SUPERVISED, Run
from vlm_rl.tracking.files import Record

SAME_TIME_RATIO = 1.2  # a time limit ends a run only between steps

SETS_THE_TASK = ("data.val", "data.answer_key", "env.", "eval.num_episodes", "eval.temperature", "eval.seed")


class Setting(NamedTuple):
    label: str
    places: list[int]  # the indexes of its runs
    pool: Pool
    reward: Score
    behind: Score  # minus the setting with the highest mean
    seconds: float | None  # the mean training time of its runs


def settings_of(
    runs: Sequence[Run], names: Sequence[str], differences: Differences, named_by: Sequence[str]
) -> list[Setting]:
    """Group the finished runs that have a validation reward by setting, the highest mean first."""
    ranked = [place for place, run in enumerate(runs) if has_final_reward(run)]
    pools = [(own, Pool.of([runs[place] for place in own])) for own in seed_groups(runs, ranked, differences)]
    pools.sort(key=lambda pair: -pair[1].mean)

    def label(own: Sequence[int]) -> str:
        return label_of(own, names, differences, named_by)

    def seconds(own: Sequence[int]) -> float | None:
        return mean_seconds([runs[place] for place in own])

    return [
        Setting(label(own), own, pool, pool.score(), pool.minus(pools[0][1]) if rank else Score(), seconds(own))
        for rank, (own, pool) in enumerate(pools)
    ]


def has_final_reward(run: Run) -> bool:
    return not run.is_unfinished and score(run.results.get("model")).value is not None


def seed_groups(runs: Sequence[Run], places: Iterable[int], differences: Differences) -> list[list[int]]:
    """Group those of the runs at `places` that differ only in their seed."""
    groups = defaultdict(list)
    for place in places:
        values = tuple(own.get(place) for key, own in differences.items() if key != "seed")
        groups[values if runs[place].settings else place].append(place)
    # The same seed again is the same run again, and no evidence of how seeds vary.
    return [
        sorted({runs[place].settings.get("seed"): place for place in own[::-1]}.values()) for own in groups.values()
    ]


def label_of(own: Sequence[int], names: Sequence[str], differences: Differences, named_by: Sequence[str]) -> str:
    values = described(own[0], [key for key in named_by if key != "seed"], differences)
    name = f"run {names[own[0]]}" + f" and {len(own) - 1} more" * (len(own) > 1)
    return values or with_method(name, own[0], differences)


def task_warning(differences: Differences) -> str | None:
    key = next((key for key in differences if key.startswith(SETS_THE_TASK)), None)
    return key and f"The runs differ in {key}, so their rewards may not compare."


def verdict_on(
    settings: Sequence[Setting], runs: Sequence[Run], names: Sequence[str], differences: Differences, missing: int
) -> list[Record]:
    """`missing` counts the jobs that have not finished, with those that have not started."""
    finished = [run for run in runs if not run.is_unfinished]
    sentences = []
    if missing:
        count = f"{missing} of the {len(finished) + missing} jobs {'has' if missing == 1 else 'have'} not finished"
        sentences.append(("warning", f"No winner yet: {count}. The results so far cover only the finished ones."))
    elif settings:
        sentences.append(_winner(settings, runs, differences))
    if not settings:
        sentences.append(("info", "No run has ended with a held-out reward, so none is ranked."))
    else:
        sentences += [*_doubts(settings, runs, differences), *_flags(settings, runs, names)]
        if unscored := sum(score(run.results.get("model")).value is None for run in finished):
            sentences.append(("warning", f"There is no final held-out reward for {unscored} of the {len(runs)} runs."))
    return [{"level": level, "text": text} for level, text in sentences]


def _winner(settings: Sequence[Setting], runs: Sequence[Run], differences: Differences) -> tuple[str, str]:
    best, *others = settings
    close = [one for one in others if not (one.behind.interval and one.behind.interval[1] < 0)]
    if any(runs[place].results["model"].get("training_rows") for one in settings for place in one.places):
        return "warning", f"No winner: these are training results. The highest reward is {_described(best)}."
    if not others:
        return "info", f"Held-out reward of {best.label} is {_described(best)}. No other setting has one to compare."
    if close:
        names = "; ".join(one.label for one in close[:3]) + f"; and {len(close) - 3} more" * (len(close) > 3)
        return "warning", f"No winner: {best.label} is within noise of {names}."
    if task_warning(differences):
        return "warning", f"No winner: {best.label} scores more, but on another task."
    if any(len(one.places) == 1 and not runs[one.places[0]].is_evaluation for one in settings):
        ahead = f"{best.label} is ahead by more than the choice of rows explains"
        return "warning", f"No winner yet: {ahead}, but one seed does not tell a setting from luck. Add seed=0,1,2."
    return "good", f"{best.label} is ahead of every other setting by more than noise: {_described(best)}."


def _doubts(settings: Sequence[Setting], runs: Sequence[Run], differences: Differences) -> Iterator[tuple[str, str]]:
    """Yield the reasons why the settings may not compare."""
    if warning := task_warning(differences):
        yield "warning", warning
    pools = [one.pool for one in settings]
    shared, most = len(shared_rows(pools)), max(len(rows) for pool in pools for rows in pool.rows)
    if shared < most:
        yield "warning", f"The runs have {shared} of up to {most} scored rows in common, and only those can be paired."
    # The times of the best setting with RL steps, and of the best with none.
    seconds = {runs[one.places[0]].method == SUPERVISED: one.seconds for one in reversed(settings) if one.seconds}
    if len(seconds) == 2 and max(seconds.values()) > SAME_TIME_RATIO * min(seconds.values()):
        text = f"The best setting with RL trained for {as_duration(seconds[False])}, and the best supervised one for "
        yield "warning", f"{text}{as_duration(seconds[True])}. For equal times, give both the same trainer.max_minutes."


def _flags(settings: Sequence[Setting], runs: Sequence[Run], names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the warnings about the highest mean. Each quotes one run's figures, and so it names that run."""
    best, found = settings[0], defaultdict[tuple[str | None, str], dict[int, str]](dict)
    for place in best.places:
        for flag in flags_of(runs[place]):
            found[flag.get("check"), flag["level"]].setdefault(place, flag["text"])
    for (_, level), texts in found.items():
        place, text = next(iter(texts.items()))
        if len(texts) > 1:
            text += f" This check flags {len(texts)} of the {len(best.places)} seeds, each with its own figures."
        yield level, f"In run {names[place]}: {text}"


def _described(setting: Setting) -> str:
    seeds = f"{len(setting.places)} seed{'s' * (len(setting.places) > 1)}"
    interval = " (95% interval {:.3f} to {:.3f})".format(*setting.reward.interval) if setting.reward.interval else ""
    return f"{setting.reward.value:.3f} over {seeds}{interval}"
