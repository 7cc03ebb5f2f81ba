"""AdamW on float32 master weights."""

import math
from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from vlm_rl.backends.fsdp.sharding import placed_like, whole
from vlm_rl.backends.optimizer import Rates, build_adamw, prepare_step
from vlm_rl.settings import OptimSettings

_CRITIC = "value_head."


class MasterAdamW:
    """An update of 5e-7 is lost in bfloat16, so such weights get a float32 master, where gradients add up too."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], settings: OptimSettings, embeddings: Collection[Tensor] = ()
    ) -> None:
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
        tables = [self.masters[name] for name, parameter in parameters.items() if parameter in embeddings]
        self._adam = build_adamw(actor, critic, settings, tables)

    def step(self, rates: Rates, critic_only: bool = False, loss_scale: float = 1.0) -> float:
        """Clip, step and clear the gradients. Returns their norm; if it is not finite, nothing has changed."""
        norm = prepare_step(self._adam.param_groups, self._settings, rates, critic_only, _total_norm, loss_scale)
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
        """bitsandbytes counts steps in an int, and all its weights share one `qmap`, which a file cannot express."""
        state = self._adam.state
        return {
            f"{name}:{key}": value.clone() if key.startswith("qmap") else torch.as_tensor(value)
            for name, master in self.masters.items()
            for key, value in sorted(state.get(master, {}).items())
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for label, value in state.items():
            name, _, key = label.partition(":")
            master, is_count = self.masters[name], value.dtype == torch.int64
            self._adam.state[master][key] = int(value) if is_count else placed_like(value, master)


def _total_norm(gradients: list[Tensor]) -> Tensor:
    return whole(nn.utils.get_total_norm(gradients))


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
