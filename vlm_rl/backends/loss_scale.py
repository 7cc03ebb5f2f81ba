"""Dynamic loss scaling, which keeps small gradients from rounding to zero in float16."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from vlm_rl.types import Metrics

PREFIX = "loss_scale:"  # of its tensors in a checkpoint
# torch's GradScaler starts higher and grows every 2,000 steps. An RL run has fewer steps, and each costs a rollout.
_START, _GROWTH_INTERVAL = 2.0**14, 100
_LEAST, _MOST = 1.0, 2.0**24


class LossScale:
    """Every rank has the same scale, since it changes only with values that all ranks share."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._is_on = dtype == torch.float16
        self.value, self._good_steps = _START if self._is_on else 1.0, 0

    def update(self, loss: float, grad_norm: float) -> Metrics:
        """After each optimiser step. A loss that is not finite is a fault that no lower scale mends."""
        if not self._is_on:
            return {}
        used = self.value
        if overflowed := math.isfinite(loss) and not math.isfinite(grad_norm) and used > _LEAST:
            self.value, self._good_steps = used / 2, 0
        elif math.isfinite(grad_norm) and grad_norm > 0:  # a batch with no gradient says nothing about the scale
            self._good_steps += 1
            if self._good_steps == _GROWTH_INTERVAL:
                self.value, self._good_steps = min(2 * used, _MOST), 0
        return {"optim/loss_scale": used, "optim/overflow": float(overflowed)}

    def state_dict(self) -> dict[str, Tensor]:
        state = {"value": self.value, "good_steps": self._good_steps} if self._is_on else {}
        return {PREFIX + key: torch.tensor(value) for key, value in state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """A run may be resumed in another dtype."""
        if self._is_on and f"{PREFIX}value" in state:
            self.value, self._good_steps = float(state[f"{PREFIX}value"]), int(state[f"{PREFIX}good_steps"])
