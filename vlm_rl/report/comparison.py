"""Compares several runs: the settings that differ, and the results."""

import os
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from urllib.parse import quote

from vlm_rl.errors import UserError
from vlm_rl.report.costs import mean_seconds, reply_tokens
from vlm_rl.report.curves import overlaid_curves
from vlm_rl.report.names import described, shortest_endings, with_method
from vlm_rl.report.ranking import settings_of, verdict_on
from vlm_rl.report.results import MAX_TABLES, Score, Table, flags_of, gain, on_set, score
from vlm_rl.report.runs import Run
from vlm_rl.report.sizes import as_text, clip
from vlm_rl.report.sweeps import Plan, plan_of
from vlm_rl.tracking.files import Record

SETTINGS_WIDTH = 60  # characters, so that the results beside them stay visible
VALUE_WIDTH = 24
_NOT_COMPARED = {"output_dir", "resume", "about", "model.vision_cache_dir"}


def comparison_of(folders: Sequence[Path], out: Path, sweeps: Sequence[Path] = ()) -> Record:
    """`sweeps` are the folders of the sweeps whose jobs should all be among `folders`."""
    runs = [read_or_explain(folder) for folder in folders]
    names = list(shortest_endings(folder.as_posix() for folder in folders).values())
    differences = differing_settings(runs)
    chosen = chosen_keys(differences)
    leading = _that_fit(chosen, differences)
    rows: list[Record] = []
    for place, (run, name) in enumerate(zip(runs, names, strict=True)):
        page, values = run.folder / "report.html", described(place, chosen, differences)
        rows.append(
            {
                "name": name,
                "label": f"{name} ({values})" if values else with_method(name, place, differences),
                "link": quote(os.path.relpath(page, out.parent.resolve())) if page.exists() else None,
                "status": run.status,
                "evaluated_step": run.evaluated_step("model") if run.is_unfinished else None,
                "settings": {key: clip(differences[key].get(place, "–")) for key in leading},
                "scores": _scores(run),
                "seconds": mean_seconds([run]),
                "tokens": reply_tokens(run),
                "flags": flags_of(run),
            }
        )
    pooled = settings_of(runs, names, differences, chosen)
    plans = {sweep: plan_of(sweep, runs) for sweep in sweeps}
    missing = _missing_jobs(runs, names, {sweep: plan for sweep, plan in plans.items() if plan})
    verdict = verdict_on(pooled, runs, names, differences, len(missing))
    for sweep in (sweep for sweep, plan in plans.items() if not plan):
        text = f"The jobs of the sweep {sweep.name} cannot be listed in advance, so some may not have started."
        verdict.append({"level": "info", "text": text})
    return {
        "root": Path(os.path.commonpath([folder.parent for folder in folders])),
        "rows": rows,
        "leading": leading,
        "some_left_out": len(leading) < len(chosen),
        "headings": [key for key in rows[0]["scores"] if any(row["scores"][key].value is not None for row in rows)],
        "differences": differences,
        "settings": pooled,
        "missing": missing,
        "verdict": verdict,
        "val_sets": _val_set_tables(runs, [row["label"] for row in rows]),
        "curves": overlaid_curves(runs, [row["label"] for row in rows]),
    }


def differing_settings(runs: Sequence[Run]) -> dict[str, dict[int, str]]:
    """Return each key's value by the run's index. A job that failed before it wrote its config has no values."""
    known = {place: run.settings | {"algorithm.name": run.method} for place, run in enumerate(runs) if run.settings}
    keys = dict.fromkeys(key for settings in known.values() for key in settings if key not in _NOT_COMPARED)
    values = {key: {place: as_text(settings.get(key)) for place, settings in known.items()} for key in keys}
    return {key: own for key, own in values.items() if len(set(own.values())) > 1}


def chosen_keys(differences: dict[str, dict[int, str]]) -> list[str]:
    """Leave out keys that follow from a config group, as the group size follows from algorithm=grpo."""

    def follows(key: str, choice: str) -> bool:
        if key == choice or choice not in differences:
            return False
        chosen = list(differences[choice].values())
        return len(set(zip(chosen, differences[key].values(), strict=True))) == len(set(chosen))

    return [
        key
        for key in differences
        if not any(follows(key, f"{key.partition('.')[0]}.{leaf}") for leaf in ("name", "_target_"))
    ]


def _that_fit(keys: Sequence[str], differences: dict[str, dict[int, str]]) -> list[str]:
    widths = {key: max(len(key), min(max(map(len, differences[key].values())), VALUE_WIDTH)) for key in keys}
    narrowest = sorted(keys, key=lambda key: (key != "algorithm.name", widths[key]))
    count = sum(total <= SETTINGS_WIDTH for total in accumulate(widths[key] for key in narrowest))
    return [key for key in keys if key in narrowest[: max(count, 2)]]


def read_or_explain(folder: Path) -> Run:
    try:
        return Run.read(folder)
    except UserError as error:
        return Run(folder, fault=str(error))


def _scores(run: Run) -> dict[str, Score]:
    model = run.results.get("model", {})
    return {
        "Held-out reward": score(model),
        "Gain over baseline": gain(run.results),
        "Warm start": score(run.results.get("warm_start")),
        "Gain from RL": gain(run.results, over="warm_start"),
        "Images shuffled": score(model.get("shuffled_images")),
        "Constant answer": score(model.get("constant_answer")),
        "Held-out accuracy": score(model, "accuracy"),
        "Final training reward": Score(run.summary.get("final_reward")),
    }


def _missing_jobs(runs: Sequence[Run], names: Sequence[str], plans: Mapping[Path, Plan]) -> list[Record]:
    """Return the runs that have not finished, and the jobs of the sweeps that have not started."""
    overrides = {folder: job.overrides for plan in plans.values() for folder, job in plan.started.items()}
    missing = [
        {"name": name, "overrides": overrides.get(run.folder, ""), "status": run.status}
        for run, name in zip(runs, names, strict=True)
        if run.is_unfinished
    ]
    for sweep, plan in plans.items():
        prefix = f"{sweep.name}/" if len(plans) > 1 else ""
        for job in plan.not_started:
            missing.append({"name": f"{prefix}{job.number}", "overrides": job.overrides, "status": "not started"})
    return missing


def _val_set_tables(runs: Sequence[Run], labels: Sequence[str]) -> list[Table]:
    """Return a table for each of `data.val_sets`, which shows whether a run got worse at another task."""
    tables = []
    for name in dict.fromkeys(name for run in runs for name in run.results.get("model", {}).get("val_sets", {})):
        sets = [on_set(run.results, name) for run in runs]
        columns = {
            "Baseline": [score(own.get("baseline")) for own in sets],
            "Reward": [score(own.get("model")) for own in sets],
            "Gain over baseline": [gain(own) for own in sets],
            "Gain from RL": [gain(own, over="warm_start") for own in sets],
        }
        columns = {heading: own for heading, own in columns.items() if any(one.value is not None for one in own)}
        rows = [(label, [own[place] for own in columns.values()]) for place, label in enumerate(labels)]
        tables.append(Table(f"Validation set {name}", list(columns), rows))
    return tables[:MAX_TABLES]
