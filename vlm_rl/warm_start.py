"""The supervised steps before RL, and where they ended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_rl.algorithms.algorithm import Algorithm


@dataclass
class WarmStart:
    algorithm: Algorithm
    steps: int  # the run's first steps use `algorithm`
    last_step: int = 0  # the latest supervised step that has finished
    is_reference: bool = True  # for the KL term. A run that began before checkpoint format 4 keeps its first model
    weights: Path | None = None  # at `last_step`, for a run that resumes after it

    def ends_at(self, step: int) -> bool:
        """Whether the step that has just finished was supervised, and the next one is not."""
        return 0 < self.last_step == step >= self.steps

    def state_dict(self) -> dict[str, Any]:
        return {"warm_start": {"last_step": self.last_step, "is_reference": self.is_reference}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = state.get("warm_start", {"last_step": min(state["step"], self.steps), "is_reference": False})
        self.last_step, self.is_reference = own["last_step"], own["is_reference"]
