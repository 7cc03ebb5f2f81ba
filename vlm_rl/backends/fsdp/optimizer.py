"""AdamW on float32 master weights."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from vlm_rl.backends.fsdp.sharding import placed_like, whole
from vlm_rl.backends.optimizer import Rates, build_adamw, prepare_step
from vlm_rl.settings import OptimSettings

_CRITIC = "value_head."


class MasterAdamW:
    """An update of 5e-7 is lost in bfloat16, so such weights get a float32 master, where gradients add up too."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: OptimSettings) -> None:
        self._settings = settings
        self.masters: dict[str, Tensor] = dict(parameters)
        self._rounded: list[tuple[Tensor, Tensor]] = []
        for name, parameter in parameters.items():
            if parameter.dtype != torch.float32:
                self.masters[name] = master = parameter.detach().float()
                self._rounded.append((parameter, master))
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        actor = [master for name, master in self.masters.items() if not name.startswith(_CRITIC)]
        critic = [master for name, master in self.masters.items() if name.startswith(_CRITIC)]
        self._adam = build_adamw(actor, critic, settings)

    def step(self, rates: Rates, critic_only: bool = False) -> float:
        """Clip, step and clear the gradients. Returns their norm; if it is not finite, nothing has changed."""
        norm = prepare_step(self._adam.param_groups, self._settings, rates, critic_only, _total_norm)
        if math.isfinite(norm):
            self._adam.step()
            self.round_masters()
        self._adam.zero_grad()
        return norm

    @torch.no_grad()
    def round_masters(self) -> None:
        for parameter, master in self._rounded:
            parameter.copy_(master)

    def state_dict(self) -> dict[str, Tensor]:
        state = self._adam.state
        return {
            f"{name}:{key}": value
            for name, master in self.masters.items()
            for key, value in sorted(state.get(master, {}).items())
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for label, value in state.items():
            name, _, key = label.partition(":")
            self._adam.state[self.masters[name]][key] = placed_like(value, self.masters[name])


def _total_norm(gradients: list[Tensor]) -> Tensor:
    return whole(nn.utils.get_total_norm(gradients))


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
