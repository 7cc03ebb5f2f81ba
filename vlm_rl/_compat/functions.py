"""Released functions, in terms of today's."""

from pathlib import Path

from vlm_rl.evaluation import Evaluation
from vlm_rl.tracking.files import Record


def compare_with_baseline(folder: Path, model: Evaluation, baseline: Record) -> None:
    model.compare_with_baseline(folder, baseline)
