"""Works out which jobs of a sweep have not started, from the file that Hydra writes before the first one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from vlm_rl.errors import UserError
from vlm_rl.report.runs import SWEEP_FILE, Run, read_config
from vlm_rl.utils.nested import leaves
from vlm_rl.utils.secrets import without_secrets


class Job(NamedTuple):
    number: int
    overrides: str  # only those that the sweep varies
    values: Mapping[str, Any]


class Plan(NamedTuple):
    """A sweep's jobs, and the folders that they have made so far."""

    started: Mapping[Path, Job]
    not_started: Sequence[Job]


def plan_of(sweep: Path, runs: Sequence[Run]) -> Plan | None:
    """Return None if the jobs cannot be listed, as when a sweeper chooses them while it runs."""
    try:
        config = leaves(read_config(sweep / SWEEP_FILE))
    except UserError:
        return None
    if not str(config.get("hydra.sweeper._target_")).endswith("BasicSweeper") or not (jobs := _jobs_in(config)):
        return None
    runs = [run for run in runs if run.folder.is_relative_to(sweep)]
    if config.get("hydra.sweep.subdir") == "${hydra.job.num}":
        folders = {run.folder for run in runs}
        started = {folder: job for job in jobs if (folder := sweep / str(job.number)) in folders}
    else:
        started = _matched_by_settings(jobs, runs)
    numbers = {job.number for job in started.values()}
    return Plan(started, [job for job in jobs if job.number not in numbers])


def _jobs_in(config: Mapping[str, Any]) -> list[Job]:
    # Imported late, because only the page of a sweep needs Hydra.
    from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    prefix, parser, overrides = "hydra.sweeper.params.", OverridesParser.create(), {}
    grid = [f"{key.removeprefix(prefix)}={value}" for key, value in config.items() if key.startswith(prefix)]
    for text in [*grid, *config.get("hydra.overrides.task", [])]:
        with suppress(HydraException):  # what stands for a hidden secret does not parse
            override = parser.parse_override(text)
            overrides[override.get_key_element()] = override
    try:
        [jobs] = BasicSweeper.split_arguments([one for one in overrides.values() if one.is_sweep_override()], None)
        parsed = {text: parser.parse_override(text) for text in set().union(*jobs)}
    except HydraException:  # glob() needs the config files that the sweep began with
        return []
    return [
        Job(number, " ".join(without_secrets(own)), {parsed[text].key_or_group: parsed[text].value() for text in own})
        for number, own in enumerate(jobs)
    ]


def _matched_by_settings(jobs: Sequence[Job], runs: Sequence[Run]) -> dict[Path, Job]:
    """Give each run the job that it agrees with most. Jobs start in order, so the earlier one wins a tie."""
    left, started = list(jobs), {}
    for run in sorted(runs, key=lambda run: not run.settings)[: len(jobs)]:
        agreement = [
            sum(run.settings.get(key, run.settings.get(f"{key}.name")) == value for key, value in job.values.items())
            for job in left
        ]
        started[run.folder] = left.pop(agreement.index(max(agreement)))
    return started
