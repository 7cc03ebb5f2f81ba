"""Fills the templates in page/, and inlines all that a browser needs."""

import base64
import hashlib
import time
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from vlm_rl.report import results
from vlm_rl.report.comparison import comparison_of
from vlm_rl.report.costs import as_duration
from vlm_rl.report.curves import run_curves
from vlm_rl.report.episodes import browser_of
from vlm_rl.report.geospot import geospot_of
from vlm_rl.report.runs import SWEEP_FILE, Run, is_run, jobs_in
from vlm_rl.report.sizes import as_text, clip, script_json
from vlm_rl.tracking.files import Record
from vlm_rl.version import __version__

QUIET_SECONDS = 120
_PAGE = Path(__file__).with_name("page")


def page_of(folders: Sequence[Path], out: Path) -> str:
    jobs = jobs_in(folders)
    if len(jobs) == 1 and is_run(folders[0]):
        return _run_page(Run.read(jobs[0]))
    within = (parent for job in jobs for parent in job.parents if any(map(parent.is_relative_to, folders)))
    comparison = comparison_of(jobs, out, [one for one in dict.fromkeys(within) if (one / SWEEP_FILE).is_file()])
    return _render("comparison.html", {"curves": comparison["curves"]}, **comparison)


def _run_page(run: Run) -> str:
    geospot = geospot_of(run)
    guesses = [guess for layer in (geospot or {}).get("layers", []) for guess in layer["guesses"] if guess["card"]]
    browser = browser_of(run, {one["card"] for one in guesses}, {one["card"] for one in guesses if one["farthest"]})
    data = {"curves": run_curves(run), "geospot": geospot, "browser": browser, "overdue": _overdue(run)}
    return _render(
        "run.html",
        data,
        **data,
        run=run,
        verdict=results.verdict_of(run),
        warnings=results.warnings_of(run),
        sides=results.sides_of(run),
        rl_gain=results.rl_gain_of(run),
        score=results.score,
        tables=[*results.label_tables(run), *results.breakdown_tables(run), results.metrics_table(run)]
        if run.results
        else [],
    )


def _overdue(run: Run) -> Record | None:
    """Return when a running job should write its page again. A killed job cannot report that it has ended."""
    longest = max((record.get("time/step") or 0 for record in run.metrics[-20:]), default=0)
    return {"written": time.time(), "seconds": QUIET_SECONDS + 3 * longest} if run.is_running else None


def _render(template: str, data: Record, **values: Any) -> str:
    scripts = [(_PAGE / name).read_text("utf-8") for name in ("page.js", "charts.js", "episodes.js", "map.js")]
    environment = _templates()
    return environment.get_template(template).render(
        values,
        data=script_json(data),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
        version=__version__,
        written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
    )


@cache
def _templates() -> jinja2.Environment:
    """The templates are cached, because compiling them is slow and a run writes its page many times."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"number": _format_number, "clip": clip, "as_text": as_text, "duration": as_duration}
    return environment


def _format_number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.3f}"
