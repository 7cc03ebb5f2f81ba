"""Results and curves for a paper, as a CSV table or a PDF figure."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from vlm_rl.errors import UserError
from vlm_rl.report.comparison import chosen_keys, differing_settings, read_or_explain
from vlm_rl.report.curves import COMPARED
from vlm_rl.report.names import shortest_endings
from vlm_rl.report.pooled_results import GAINS, STAGES, Seeds
from vlm_rl.report.ranking import has_final_reward, label_of, seed_groups, task_warning
from vlm_rl.report.results import Score, flags_of
from vlm_rl.report.runs import Run, jobs_in
from vlm_rl.tracking.files import Record
from vlm_rl.utils.tables import WRITERS

log = logging.getLogger(__name__)

FIGURE_POINTS = 25  # of a training curve; neighbouring steps are averaged


def file_of(folders: Sequence[Path], out: Path, metrics: Sequence[str]) -> Callable[[Path], object]:
    """What writes the file. Its name chooses between results and curves; else a table has results, a figure curves."""
    name, is_figure = out.stem.lower(), out.suffix.lower() == ".pdf"
    has_curves = "curve" in name or (is_figure and "result" not in name)
    settings = _settings_in(jobs_in(folders), has_curves)
    validation, training = _chosen_metrics(settings, metrics, has_curves)
    if not is_figure:
        rows = _curve_rows(settings, validation, training) if has_curves else _result_rows(settings, validation)
        return partial(_write_table, list(rows))

    from vlm_rl.report import figures

    if not metrics and _reward_is_accuracy(settings):
        validation = [key for key in validation if key != "reward"]
    if not has_curves:
        return partial(figures.save, figures.of_results(settings, validation))
    span = max(1, math.ceil(max(run.steps for one in settings for run in one.runs) / FIGURE_POINTS))
    panels = {f"Validation {key}": [one.validation_curve(key) for one in settings] for key in validation}
    for key in training:
        title = COMPARED.get(key, key) + f"\n(mean of {span} steps)" * (span > 1)
        panels[title] = [one.training_curve(key, span) for one in settings]
    return partial(figures.save, figures.of_curves(settings, panels))


def _settings_in(jobs: Sequence[Path], has_curves: bool) -> list[Seeds]:
    """A run that has not finished is left out. It has curves only if no run of its setting has finished."""
    runs = list(map(read_or_explain, jobs))
    names = list(shortest_endings(job.as_posix() for job in jobs).values())
    differences = differing_settings(runs)
    keys = [key for key in chosen_keys(differences) if key != "seed"]
    usable = [place for place, run in enumerate(runs) if (run.metrics if has_curves else has_final_reward(run))]
    groups = seed_groups(runs, sorted(usable, key=lambda place: runs[place].is_unfinished), differences)
    groups = sorted([place for place in own if not runs[place].is_unfinished] or own for own in groups)
    if not groups:
        lack = (
            "has taken a step" if has_curves else "has finished with a validation result. For training, ask for curves"
        )
        raise UserError(f"there is nothing to write, because no run {lack}")
    for place, run in enumerate(runs):
        if not any(place in own for own in groups):
            reason = "it repeats a seed" if place in usable else "it has no such results"
            log.warning(f"Run {names[place]} is left out: {run.status if run.is_unfinished else reason}.")
        elif run.is_unfinished:
            log.warning(f"Run {names[place]} is {run.status}.")
        elif flags := [flag["text"] for flag in flags_of(run) if flag["level"] == "bad"]:
            log.warning(f"Run {names[place]}: {' '.join(flags)}")
    if warning := task_warning(differences):
        log.warning(warning)
    if any(len(own) == 1 and not runs[own[0]].is_evaluation for own in groups):
        log.warning("With one seed, an interval covers the choice of validation rows, but not the luck of training.")

    def label(own: Sequence[int]) -> str:
        method = runs[own[0]].method if len(groups) == 1 and not runs[own[0]].is_evaluation else None
        return method or label_of(own, names, differences, keys)

    return [
        Seeds(label(own), {key: differences[key].get(own[0]) for key in keys}, [runs[place] for place in own])
        for own in groups
    ]


def _chosen_metrics(settings: Sequence[Seeds], metrics: Sequence[str], has_curves: bool) -> tuple[list[str], list[str]]:
    """Those of validation, and those of training."""
    runs = [run for one in settings for run in one.runs]
    in_results = {key for run in runs for key in _validation_metrics(run)}
    in_steps = {key for run in runs if has_curves for step in run.metrics for key in step if step[key] is not None}
    if unknown := [key for key in metrics if key not in in_results | in_steps]:
        raise UserError(
            f"--metric {unknown[0]} is not in these runs: choose from {', '.join(sorted(in_results | in_steps))}"
        )
    wanted = metrics or ["reward", "accuracy", "reward/mean" if "reward/mean" in in_steps else "loss/sft"]
    return [key for key in wanted if key in in_results], [key for key in wanted if key in in_steps]


def _validation_metrics(run: Run) -> Iterator[str]:
    for results in run.results.values():
        for own in (results, *results.get("val_sets", {}).values()):
            yield from (key for key, value in own.items() if isinstance(value, int | float))


def _reward_is_accuracy(settings: Sequence[Seeds]) -> bool:
    """As for a classifier, whose two panels would be the same."""
    results = [own for one in settings for run in one.runs for own in run.results.values()]
    results += [own for whole in results for own in whole.get("val_sets", {}).values()]
    return all(own.get("reward") == own.get("accuracy") for own in results)


def _result_rows(settings: Sequence[Seeds], metrics: Sequence[str]) -> Iterator[Record]:
    for one in settings:
        for val_set in one.val_sets:
            final = one.results("model", val_set)
            row = {"setting": one.label, **one.values, "val_set": val_set or "val", "seeds": len(one.runs)}
            row |= {"episodes": min(own.get("episodes", 0) for own in final)}
            row |= {"training_rows": max(own.get("training_rows", 0) for own in final) or None}
            row |= {"steps": fmean(run.steps for run in one.runs) or None, "training_minutes": one.minutes}
            for metric in metrics:
                for name, prefix in STAGES.items():
                    row |= _cells(prefix + metric, one.result(name, metric, val_set))
                for over, prefix in GAINS.items():
                    row |= _cells(prefix + metric, one.gain(over, metric, val_set))
            yield row


def _curve_rows(settings: Sequence[Seeds], validation: Sequence[str], training: Sequence[str]) -> Iterator[Record]:
    for one in settings:
        curves = [("validation", key, one.validation_curve(key)) for key in validation]
        for data, key, curve in curves + [("training", key, one.training_curve(key)) for key in training]:
            for step, own in curve:
                low, high = own.interval or ("", "")
                row = {"setting": one.label, **one.values, "seeds": len(one.runs), "data": data, "metric": key}
                yield row | {"step": step, "mean": own.value, "low": low, "high": high}


def _cells(name: str, own: Score) -> Record:
    low, high = own.interval or ("", "")
    return {} if own.value is None else {name: own.value, f"{name}_low": low, f"{name}_high": high}


def _write_table(rows: Sequence[Record], path: Path) -> None:
    """A column that no row has a value for is left out."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    columns = [key for key in columns if any(row.get(key) is not None for row in rows)]
    with WRITERS[".csv"](path, columns) as write:
        for row in rows:
            write([_rounded(row.get(key)) for key in columns])


def _rounded(value: object) -> object:
    if not isinstance(value, float):
        return value
    return int(value) if value.is_integer() else float(f"{value:.6g}")
