"""Released functions, in terms of today's."""

from pathlib import Path

from torch import Tensor

from vlm_rl.algorithms.advantages import is_tied
from vlm_rl.evaluation import Evaluation
from vlm_rl.tracking.files import Record


def compare_with_baseline(folder: Path, model: Evaluation, baseline: Record) -> None:
    model.compare_with_baseline(folder, baseline)


def explained_variance(values: Tensor, returns: Tensor) -> float:
    return 0.0 if is_tied(returns) else float(1 - (returns - values).var() / returns.var())
