"""Figures at the size of a paper's page, with embedded fonts, and readable in grey and by colour-blind readers."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from vlm_rl.errors import UserError
from vlm_rl.report.pooled_results import Point, Seeds

WIDTH = 5.5  # inches: the text of a NeurIPS or ICLR page

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
_MARKERS, _DASHES = "osD^v", ("-", "--", "-.", ":")
_FEW_POINTS, _BAND_POINTS = 12, 3  # up to the first, points have markers. Below the second, intervals are bars
_STAGES: dict[str, tuple[str, dict[str, Any]]] = {
    "baseline": ("Before training", {"color": "0.45", "marker": "o", "markerfacecolor": "white"}),
    "warm_start": ("After the warm start", {"color": _COLOURS[4], "marker": "s"}),
    "model": ("After training", {"color": _COLOURS[0], "marker": "o"}),
}
_STYLE: Any = {
    "font.size": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # conferences refuse Type 3 fonts
    "text.parse_math": False,  # a setting's label is the user's text
    "text.usetex": False,
}


@matplotlib.rc_context(_STYLE)
def of_curves(settings: Sequence[Seeds], panels: Mapping[str, Sequence[Sequence[Point]]]) -> Figure:
    """Each panel has a curve for each setting."""
    if not (panels := {title: curves for title, curves in panels.items() if any(curves)}):
        raise UserError("the seeds of a setting have no step in common with these metrics: choose others with --metric")
    styles: list[dict[str, Any]] = [
        {"color": colour, "marker": marker, "linestyle": dashes}
        for _, colour, marker, dashes in zip(settings, cycle(_COLOURS), cycle(_MARKERS), cycle(_DASHES))
    ]
    handles = [Line2D([], [], label=_with_seeds(one), **style) for one, style in zip(settings, styles, strict=True)]
    boundaries = [{run.boundary for run in one.runs} - {None} for one in settings]
    if any(boundaries):
        handles.append(Line2D([], [], color="0.45", linestyle=":", linewidth=0.8, label="end of the warm start"))
    figure, axes = _grid(len(panels), 1.9, handles)
    last = max(point.step for curves in panels.values() for curve in curves for point in curve)
    for axis, (title, curves) in zip(axes, panels.items(), strict=True):
        for curve, style in zip(curves, styles, strict=True):
            steps, means = [point.step for point in curve], [point.score.value for point in curve]
            axis.plot(steps, means, **style | ({"marker": ""} if len(curve) > _FEW_POINTS else {}))
            lows, highs = ([(point.score.interval or [math.nan] * 2)[end] for point in curve] for end in (0, 1))
            if len(curve) < _BAND_POINTS:
                axis.vlines(steps, lows, highs, color=style["color"], linewidth=0.9)
            else:
                axis.fill_between(steps, lows, highs, color=style["color"], alpha=0.15, linewidth=0)
        if max(map(len, curves)) > _FEW_POINTS:
            _keep_means_readable(axis, [point.score.value or 0.0 for curve in curves for point in curve])
        for step in set().union(*boundaries):
            axis.axvline(step, color="0.45", linestyle=":", linewidth=0.8)
        axis.set(xlabel="Step", ylabel=title, xlim=(-0.03 * last, 1.03 * last or 1))
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axis.grid(axis="y")
    return figure


@matplotlib.rc_context(_STYLE)
def of_results(settings: Sequence[Seeds], metrics: Sequence[str]) -> Figure:
    """A panel for each validation set and metric, with a line of dots for each setting."""
    sets = dict.fromkeys(name for one in settings for name in one.val_sets)
    panels = {
        f"{metric} on {name}" if name else f"Validation {metric}": {
            stage: [one.result(stage, metric, name) for one in settings] for stage in _STAGES
        }
        for name in sets
        for metric in metrics
    }
    panels = {title: own for title, own in panels.items() if any(one.value is not None for one in own["model"])}
    stages = [name for name in _STAGES if any(one.value is not None for own in panels.values() for one in own[name])]
    handles = [Line2D([], [], linestyle="", label=_STAGES[name][0], **_STAGES[name][1]) for name in stages]
    figure, axes = _grid(len(panels), 0.5 + 0.13 * len(settings) * (len(stages) + 1), handles, most_columns=2)
    for axis, (title, scores) in zip(axes, panels.items(), strict=True):
        for number, name in enumerate(stages):
            style, offset = _STAGES[name][1], (number - (len(stages) - 1) / 2) / (len(stages) + 1)
            for place, (value, interval) in enumerate(scores[name]):
                axis.plot(interval or [], [place + offset] * len(interval or []), color=style["color"], linewidth=0.9)
                axis.plot([value], [place + offset], **style)
        labels = [_with_seeds(one) * axis.get_subplotspec().is_first_col() for one in settings]
        axis.set_yticks(range(len(settings)), [label.replace(", ", ",\n") for label in labels])
        axis.set(xlabel=title, ylim=(len(settings) - 0.5, -0.5))
        axis.tick_params(axis="y", length=0)
        axis.grid(axis="x")
    return figure


@matplotlib.rc_context(_STYLE)
def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, format="pdf", metadata={"CreationDate": None})


def _grid(count: int, height: float, handles: Sequence[Line2D], most_columns: int = 3) -> tuple[Figure, list[Any]]:
    """`height` is a panel's, in inches. The legend lies below them."""
    columns = 2 if count == 4 else min(count, most_columns)
    rows = math.ceil(count / columns)
    in_a_line = max(1, min(len(handles), 90 // (8 + max(len(str(one.get_label())) for one in handles))))
    figure = Figure((WIDTH, rows * height + 0.1 + 0.15 * math.ceil(len(handles) / in_a_line)), layout="constrained")
    figure.legend(handles, [str(one.get_label()) for one in handles], loc="outside lower center", ncols=in_a_line)
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _keep_means_readable(axis: Any, means: Sequence[float]) -> None:
    """With two seeds, a noisy step's interval is many times the curve's range. Such a band runs off the panel."""
    if margin := (max(means) - min(means)) / 2:
        low, high = axis.get_ylim()
        axis.set_ylim(max(low, min(means) - margin), min(high, max(means) + margin))


def _with_seeds(setting: Seeds) -> str:
    count = len(setting.runs)
    return setting.label if setting.runs[0].is_evaluation else f"{setting.label} ({count} seed{'s' * (count > 1)})"
