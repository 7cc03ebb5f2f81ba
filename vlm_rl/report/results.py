"""Builds the verdict and the tables from the evaluation results."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from vlm_rl.evaluation.verdict import NO_RL_STEP
from vlm_rl.report.runs import MODELS, Run
from vlm_rl.tracking.files import Record

MAX_ROWS = 50
MAX_TABLES = 12
_STEP_COUNTS = ("supervised_steps", "rl_steps")


class Score(NamedTuple):
    value: float | None = None
    interval: list[float] | None = None


class Side(NamedTuple):
    """The results of a model or of a control."""

    role: str
    title: str
    results: Record


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[tuple[str, list[Score]]]
    note: str = ""


def score(results: Record | None, key: str = "reward") -> Score:
    results = results or {}
    return Score(results.get(key), (results.get("intervals") or {}).get(key))


def on_set(results: Record, val_set: str) -> Record:
    """Return every evaluation's results on one of `data.val_sets`, or on `data.val` if there is no name."""
    return {name: own.get("val_sets", {}).get(val_set, {}) if val_set else own for name, own in results.items()}


def paired_test(results: Record, key: str, over: str) -> Record:
    return results.get("model", {}).get("differences", {}).get(over, {}).get(key, {}) if over in results else {}


def gain(results: Record, key: str = "reward", over: str = "baseline") -> Score:
    """Return the model's gain: the paired difference if it was stored, or else the difference of means."""
    if paired := paired_test(results, key, over):
        return Score(paired["mean"], paired.get("interval"))
    before, after = (score(results.get(name), key).value for name in (over, "model"))
    return Score(None if before is None or after is None else after - before)


def sides_of(run: Run) -> list[Side]:
    baseline, model, titles = run.results.get("baseline", {}), run.results.get("model", {}), run.titles
    sides = [
        *(Side(name, titles[name], run.results.get(name, {})) for name in MODELS),
        Side("shuffled", f"{titles['model']}, images shuffled", model.get("shuffled_images", {})),
        Side("shuffled", f"{titles['model']}, frames shuffled", model.get("shuffled_frames", {})),
        Side("constant", "Best constant answer", model.get("constant_answer") or baseline.get("constant_answer", {})),
        Side("relabelled", f"{titles['baseline']}, relabelled", model.get("relabelled_baseline", {})),
    ]
    return [side for side in sides if side.results]


def rl_gain_of(run: Run) -> dict[str, Record]:
    """Return the paired tests of the model against its warm start, by metric."""
    keys = ["accuracy"] if "judged_by" in run.results.get("model", {}) else ["reward", "accuracy"]
    return {key: test for key in keys if (test := paired_test(run.results, key, "warm_start"))}


def verdict_of(run: Run) -> list[Record]:
    return [*_credit(run), *_stored_verdict(run)]


def flags_of(run: Run) -> list[Record]:
    return [sentence for sentence in verdict_of(run) if sentence["level"] in ("warning", "bad")]


def _credit(run: Run) -> list[Record]:
    """Say so if the results cannot be credited to RL, unless the stored verdict does."""
    stored = run.results.get(run.latest, {}).get("verdict", [])
    step, supervised = run.evaluated_step(run.latest), run.supervised_steps
    if not (step and supervised) or any(sentence.get("check") == "rl_gain" for sentence in stored):
        return []
    if step <= supervised:
        return [{"check": "rl_gain", "level": "info", "text": NO_RL_STEP}]
    if "warm_start" in run.results:
        return []
    text = f"The run took {supervised:,} supervised steps and then {step - supervised:,} RL steps."
    text += " The two were not measured apart, so any gain may come from either."
    return [{"check": "rl_gain", "level": "warning", "text": text}]


def _stored_verdict(run: Run) -> list[Record]:
    """If the evaluation stored no verdict, say what is not known."""
    if run.latest != "baseline" and (sentences := run.results.get(run.latest, {}).get("verdict")):
        return sentences
    if not run.results:
        text = "Nothing has been evaluated. Training reward alone does not show that the model learned to look."
    elif "model" not in run.results:
        evaluated = "baseline has" if run.latest == "baseline" else "baseline and the warm start have"
        text = f"Only the {evaluated} been evaluated so far."
    else:
        before, after = (score(run.results.get(name)).value for name in ("baseline", "model"))
        text = "No held-out episode was scored." if after is None else f"Held-out reward is {after:.3f}."
        if before is not None:
            text += f" The baseline's is {before:.3f}."
        text += " This folder holds no test of whether a difference is noise: python -m vlm_rl.eval makes one."
    return [{"level": "info", "text": text}]


def warnings_of(run: Run) -> list[Record]:
    """Return the latest training warning of each kind."""
    kinds = defaultdict(list)
    for event in run.events:
        if event["kind"] != "stage":
            kinds[event["kind"]].append(event)
    return [{**events[-1], "times": len(events), "first_step": events[0]["step"]} for events in kinds.values()]


def metrics_table(run: Run) -> Table:
    sides = sides_of(run)
    keys = {key: None for side in sides for key, value in side.results.items() if isinstance(value, int | float)}
    rows = [(key, [score(side.results, key) for side in sides]) for key in keys if key not in _STEP_COUNTS]
    headings = [side.title for side in sides]
    for over, heading in {"baseline": "Change", "warm_start": "Change by RL"}.items():
        if {over, "model"} <= run.results.keys():
            headings.append(heading)
            rows = [(key, [*scores, gain(run.results, key, over)]) for key, scores in rows]
    return Table("All metrics", headings, rows)


def label_tables(run: Run) -> list[Table]:
    """If the answers are class labels, return one table with the least accurate label first."""
    sides = {side.title: side.results["by_label"] for side in sides_of(run) if "by_label" in side.results}
    if not sides:
        return []
    main = sides.get(run.titles[run.latest]) or next(iter(sides.values()))
    models = [title for title in run.titles.values() if title in sides]
    largest = sorted(main, key=lambda label: -main[label]["episodes"])[:MAX_ROWS]
    rows = []
    for label in sorted(largest, key=lambda label: main[label]["accuracy"]):
        scores = [score(parts.get(label), "accuracy") for parts in sides.values()]
        scores += [score(sides[title].get(label), "answers") for title in models]
        rows.append((label, [Score(main[label]["episodes"]), *scores]))
    headings = ["Episodes", *sides, *(f"Times said: {title}" for title in models)]
    return [Table("Accuracy by label", headings, rows, _largest_note(len(rows), len(main)))]


def breakdown_tables(run: Run) -> list[Table]:
    fields: dict[str, dict[str, Record]] = defaultdict(dict)  # field, then side, then the field's value
    for side in sides_of(run):
        keys = {"validation set": "val_sets", "env": "by_env", "category": "by_category"}
        own = {title: side.results.get(key) for title, key in keys.items()}
        for name, parts in (own | side.results.get("breakdowns", {})).items():
            if parts:
                fields[name][side.title] = parts
    return [_breakdown(name, sides) for name, sides in fields.items()][:MAX_TABLES]


def _breakdown(name: str, sides: Mapping[str, Record]) -> Table:
    counts = {value: metrics.get("episodes", 0) for parts in sides.values() for value, metrics in parts.items()}
    shown = sorted(counts, key=lambda value: -counts[value])[:MAX_ROWS]
    rows = [(value, [Score(counts[value]), *(score(parts.get(value)) for parts in sides.values())]) for value in shown]
    return Table(f"Reward by {name}", ["Episodes", *sides], rows, _largest_note(len(shown), len(counts)))


def _largest_note(shown: int, total: int) -> str:
    return f"The {shown} largest of {total:,}. eval.json has them all." if shown < total else ""
