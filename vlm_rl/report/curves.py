"""Turns metrics into curves. If there are too many steps to plot, neighbouring steps are averaged."""

import math
from collections.abc import Mapping, Sequence

from vlm_rl.report.results import score
from vlm_rl.report.runs import Run
from vlm_rl.report.sizes import clip, spread
from vlm_rl.tracking.files import Record

CURVE_POINTS = 400
PAGE_POINTS = 50_000

# In a comparison each of these keys is a chart of its own.
COMPARED = {
    "reward/mean": "Training reward",
    "loss/sft": "Supervised loss",
    "env/accuracy": "Training accuracy",
    "loss/kl": "KL to the reference, in the loss",
    "advantage/kl": "KL to the reference, in the reward",
    "policy/approx_kl": "KL within a step",
    "policy/entropy": "Entropy (nats)",
    "reply/tokens_mean": "Reply length (tokens)",
    "grad_norm": "Gradient norm",
    "time/step": "Time per step (s)",
}
BY_TIME = "Held-out reward by time"
_NOT_PARTS = {"reward/mean", "reward/std", "reward/min", "reward/max", "reward/failed"}
_NOT_PLOTTED = {"step", "time/unix", "curriculum/stage"}


def run_curves(run: Run) -> Record:
    """Return the main charts, and one more chart for each other metric."""
    keys = sorted(set[str]().union(*run.metrics) - _NOT_PLOTTED)
    by_env = {key.split("/")[1]: key for key in keys if key.startswith("by_env/") and key.endswith("/reward/mean")}
    keys = [key for key in keys if not key.startswith("by_env/")]
    span = span_of(len(run.metrics), len(keys) + len(by_env))
    points = {key: thinned(run.metrics, key, span) for key in [*keys, *by_env.values()]}
    points = {key: curve for key, curve in points.items() if curve["x"]}

    def under(prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): key for key in points if key.startswith(prefix)}

    layout: dict[str, Mapping[str, str]] = {
        "Reward": {"training": "reward/mean"},
        "Supervised loss": {"negative log-likelihood": "loss/sft"},
        "Reward parts": {name: key for name, key in under("reward/").items() if key not in _NOT_PARTS},
        "Reward by env": by_env,
        "Accuracy in training": {
            name.removesuffix("_accuracy"): key for name, key in under("env/").items() if "accuracy" in name
        },
        "KL": {"to the reference": "loss/kl", "in the reward": "advantage/kl", "within a step": "policy/approx_kl"},
        "Entropy (nats)": {"entropy": "policy/entropy"},
        "Reply length (tokens)": {"mean": "reply/tokens_mean", "longest": "reply/tokens_max"},
        "Time per phase (s)": {name.replace("step", "whole step"): key for name, key in under("time/").items()},
    }
    main = {
        title: [{"name": clip(name), **points[key]} for name, key in lines.items() if key in points]
        for title, lines in layout.items()
    }
    if run.metrics and (curve := held_out(run))["x"]:
        main["Reward"].append({"name": "held out", "sparse": True, **curve})
    plotted = {key for lines in layout.values() for key in lines.values()}
    more = {clip(key): [{"name": clip(key), **curve}] for key, curve in points.items() if key not in plotted}
    marks = {"stages": stages_of(run), "boundaries": _boundaries([run], [""])}
    return {"main": _charts(main), "more": _charts(more), "span": span, **marks}


def overlaid_curves(runs: Sequence[Run], labels: Sequence[str]) -> Record:
    span = span_of(max(len(run.metrics) for run in runs), len(runs) * len(COMPARED))
    curves = {"Held-out reward": [held_out(run) | {"sparse": True} for run in runs]}
    curves[BY_TIME] = [_held_out_by_time(run) | {"sparse": True} for run in runs]
    curves |= {title: [thinned(run.metrics, key, span) for run in runs] for key, title in COMPARED.items()}
    charts = {
        title: [{"name": labels[place], "colour": place, **curve} for place, curve in enumerate(own) if curve["x"]]
        for title, own in curves.items()
    }
    stages = [stages_of(run) for run in runs if run.metrics]
    shared = stages[0] if stages and all(own == stages[0] for own in stages) else []
    marks = {"stages": shared, "boundaries": _boundaries(runs, labels)}
    return {"main": _charts(charts), "more": [], "span": span, **marks}


def span_of(steps: int, curves: int) -> int:
    """Return the number of steps that are averaged into one point."""
    return max(1, math.ceil(steps / CURVE_POINTS), math.ceil(steps * curves / PAGE_POINTS))


def thinned(records: Sequence[Record], key: str, span: int) -> Record:
    """Return the mean of every `span` steps, placed at the last of those steps."""
    x, y = [], []
    for start in range(0, len(records), span):
        chunk = records[start : start + span]
        values = [value for record in chunk if isinstance(value := record.get(key), int | float)]
        if values and math.isfinite(mean := sum(values) / len(values)):
            x.append(chunk[-1]["step"])
            y.append(float(f"{mean:.4g}"))
    return {"x": x, "y": y}


def held_out(run: Run) -> Record:
    rewards = {entry["step"]: value for entry in run.history if (value := score(entry["results"]).value) is not None}
    steps = sorted({*spread(sorted(rewards), CURVE_POINTS), *rewards.keys() & {run.boundary}})
    return {"x": steps, "y": [round(rewards[step], 4) for step in steps]}


def _held_out_by_time(run: Run) -> Record:
    curve, seconds = held_out(run), run.seconds_by_step
    points = [(seconds[step], reward) for step, reward in zip(curve["x"], curve["y"], strict=True) if step in seconds]
    return {"x": [float(f"{own / 60:.4g}") for own, _ in points], "y": [reward for _, reward in points]}


def _boundaries(runs: Sequence[Run], labels: Sequence[str]) -> list[Record]:
    """Return where the warm starts end. Unless all runs share one step, each mark belongs to its run's line."""
    steps = {run.boundary for run in runs if run.metrics}
    if len(steps) == 1:
        return [{"step": step} for step in steps if step]
    marks = [{"step": run.boundary, "colour": place, "name": labels[place]} for place, run in enumerate(runs)]
    return [mark for mark in marks if mark["step"]]


def stages_of(run: Run) -> list[Record]:
    """Return the step at which each curriculum stage began, or nothing if there was only one stage."""
    starts: dict[int, int] = {}
    for record in run.metrics:
        if (stage := record.get("curriculum/stage")) is not None:
            starts.setdefault(int(stage), record["step"])
    names = {index: stage.get("name") for index, stage in enumerate(run.settings.get("curriculum.stages") or [])}
    stages = [{"index": index, "step": step, "name": names.get(index) or "unnamed"} for index, step in starts.items()]
    return stages if len(stages) > 1 else []


def _charts(lines: Mapping[str, list[Record]]) -> list[Record]:
    return [{"title": title, "lines": own, "by_time": title == BY_TIME} for title, own in lines.items() if own]
