"""The supervised steps before RL. The weights at their end are kept, and become the KL reference."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_rl.algorithms.algorithm import Algorithm
from vlm_rl.backends.backend import Backend
from vlm_rl.checkpoint.saving import Checkpoints
from vlm_rl.errors import UserError


@dataclass
class WarmStart:
    """Every rank makes every call. A `step` counts the finished steps."""

    algorithm: Algorithm
    steps: int  # the run's first steps use `algorithm`
    backend: Backend
    checkpoints: Checkpoints
    needs_reference: bool  # whether the RL algorithm has a KL term
    last_step: int = 0  # the latest supervised step that has finished
    _is_reference: bool = True  # a run that began before checkpoint format 4 keeps its first model as the reference
    _weights: Path | None = None  # at `last_step`, for a run that resumes after it

    def ends_at(self, step: int) -> bool:
        """Whether the step that has just finished was supervised, and the next one is not."""
        return 0 < self.last_step == step >= self.steps

    def end(self, weights: Path) -> None:
        """Keep those weights. If they become the reference, the backend must hold them."""
        self.checkpoints.keep_warm_start(weights, self._sets_reference)
        if self._sets_reference:
            self.backend.reset_reference()

    def end_again(self, lacks_evaluation: bool) -> bool:
        """For a run that resumes after its warm start. Returns whether to evaluate the backend's weights now."""
        if not (weights := self._weights):
            return False
        if lacks_evaluation or self._sets_reference:
            self.backend.load(weights, with_optimizer=False)
        self.end(weights)
        return lacks_evaluation

    def state_dict(self) -> dict[str, Any]:
        return {"warm_start": {"last_step": self.last_step, "is_reference": self._is_reference}}

    def restore(self, folder: Path, state: dict[str, Any]) -> None:
        own = state.get("warm_start", {"last_step": min(state["step"], self.steps), "is_reference": False})
        self.last_step, self._is_reference = own["last_step"], own["is_reference"]
        if 0 < self.last_step < state["step"]:
            self._weights = self.checkpoints.find_warm_start(folder, self.last_step)
            if self._sets_reference and not self._weights:
                raise UserError(
                    f"cannot resume {folder}: its KL reference is the model after the warm start, and those weights "
                    "are gone. Restore the run's warm_start_weights folder, or set algorithm.kl_coef=0."
                )

    @property
    def _sets_reference(self) -> bool:
        return self._is_reference and self.needs_reference
