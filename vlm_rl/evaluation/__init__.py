"""Held-out evaluation."""

from vlm_rl.evaluation.evaluator import Evaluator
from vlm_rl.evaluation.result import Evaluation

__all__ = ["Evaluation", "Evaluator"]
