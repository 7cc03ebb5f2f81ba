"""Which checkpoints a run keeps: the newest few, and the best."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from vlm_rl.models.trained import checkpoints_in
from vlm_rl.tracking.files import read_records

_RECENT_STEPS = 10


def prune(run: Path, keep: int) -> None:
    folders = checkpoints_in(run)
    steps = list(folders)
    if len(steps) <= keep:
        return
    for step in set(steps[:-keep]) - {best_step(run, steps)}:
        doomed = folders[step].with_name(".pruned")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folders[step].rename(doomed))  # renamed first, so that a kill leaves no half of one


def best_step(run: Path, steps: Sequence[int]) -> int | None:
    """By held-out reward, if any of `steps` was evaluated; else by the training reward of the steps just before."""
    scores = {
        entry["step"]: entry["results"]["reward"]
        for entry in read_records(run / "evaluations.jsonl")
        if entry["name"] == "model" and entry["step"] in steps and entry["results"]["reward"] is not None
    }
    if not scores:
        rewards = {record["step"]: record["reward/mean"] for record in read_records(run / "metrics.jsonl")}
        for step in steps:
            recent = [rewards.get(earlier) for earlier in range(step, step - _RECENT_STEPS, -1)]
            if known := [reward for reward in recent if reward is not None]:
                scores[step] = fmean(known)
    return max(scores, key=lambda step: (scores[step], step), default=None)
