"""Loads the policy loss and the advantage that the settings name, and checks what a user's functions return."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from vlm_rl.algorithms import estimators
from vlm_rl.algorithms.batch import TokenBatch
from vlm_rl.errors import UserError
from vlm_rl.settings.algorithm import CRITIC_KEYS, LOSS_KEYS, AlgorithmSettings
from vlm_rl.settings.built_in import LOSSES
from vlm_rl.types import Group
from vlm_rl.utils.hooks import Hook, describe_value
from vlm_rl.utils.targets import load_target

log = logging.getLogger(__name__)

ADVANTAGES: dict[str, Callable[..., Any]] = {
    "group_norm": estimators.group_norm,
    "group": estimators.group_mean,
    "maxrl": estimators.maxrl,
    "leave_one_out": estimators.leave_one_out,
    "reinforce_plus_plus": estimators.reinforce_plus_plus,
    "turn_norm": estimators.turn_norm,
    "gdpo": estimators.gdpo,
    "zero": estimators.zero,
    "none": estimators.one,
}
_OUR_METRICS = ("step", "grad_norm", "loss/total", "loss/policy", "loss/kl", "loss/value", "policy/entropy")
_OUR_SECTIONS = ("reward/", "episodes/", "time/", "optim/", "parity/")


class PolicyLoss:
    def __init__(self, settings: AlgorithmSettings) -> None:
        name, self._is_users = settings.parts.policy_loss, settings.has_own_loss
        function = load_target(name if self._is_users else LOSSES[name].target, "algorithm.policy_loss")
        # A user's wrapper may copy the mark from a built-in loss, and add terms of its own.
        self.scales_with_advantage = not self._is_users and hasattr(function, "scales_with_advantage")
        expected = "a tensor with a finite value for each token of batch.logprobs, or that and a dict of such metrics"
        options = _options(function, settings, LOSS_KEYS, "loss_options", self._is_users)
        self._hook = Hook("algorithm.policy_loss", function, expected, options)
        self._hook.check_signature("batch", options_key="algorithm.loss_options")

    def __call__(self, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Only a user's loss is checked. If a built-in loss is not finite, the update is skipped."""
        given = _copy_of(batch) if self._is_users else batch
        scores = given.logprobs, given.entropy, given.top_logprobs, *given.views.values()
        inputs = [one for one in scores if one is not None and one.requires_grad]
        result = self._hook(given)
        has_metrics = isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)
        loss, metrics = result if has_metrics else (result, {})
        if not self._is_users:
            return loss, dict(metrics)
        if not isinstance(loss, Tensor) or loss.shape != batch.logprobs.shape:
            raise self._hook.refusal(f"returned {describe_value(loss)} for {len(batch.logprobs)} tokens")
        if batch.logprobs.isfinite().all():
            self._check_values(loss, inputs)
        return loss + 0 * batch.logprobs, {name: self._metric(name, metrics[name], loss) for name in metrics}

    def _check_values(self, loss: Tensor, inputs: Sequence[Tensor]) -> None:
        if faults := int((~loss.isfinite()).sum()):
            raise self._hook.refusal(f"returned NaN or infinity for {faults} of {len(loss)} tokens")
        if inputs and not loss.requires_grad and loss.any():
            raise self._hook.refusal("returned values that have no gradient, as if batch.logprobs were detached")
        if inputs and loss.requires_grad:
            try:  # now, while a fault can still be traced to it
                gradients = torch.autograd.grad(loss.sum(), inputs, retain_graph=True, allow_unused=True)
            except RuntimeError as error:
                raise self._hook.refusal(f"cannot be differentiated: {str(error).partition('. Hint')[0]}") from error
            if not all(one.isfinite().all() for one in gradients if one is not None):
                raise self._hook.refusal("has a gradient that is NaN or infinite, as that of a root is at 0")

    def _metric(self, name: Any, value: Any, loss: Tensor) -> Tensor:
        if not isinstance(name, str) or name in _OUR_METRICS or name.startswith(_OUR_SECTIONS):
            raise self._hook.refusal(f"returned a metric called {name!r}, which needs a name of its own")
        if not isinstance(value, Tensor | int | float) or getattr(value, "shape", ()) not in ((), loss.shape):
            raise self._hook.refusal(f"returned {describe_value(value)} as the metric {name}, for {len(loss)} tokens")
        return torch.as_tensor(value, device=loss.device).detach().float().expand_as(loss)


class Advantage:
    def __init__(self, settings: AlgorithmSettings) -> None:
        name, self._is_users = settings.parts.advantage, settings.has_own_advantage
        function = ADVANTAGES.get(name) or load_target(name, "algorithm.advantage")
        expected = "a tensor with a finite value for each of `rewards`, or a list with a per-token tensor for each"
        options = _options(function, settings, CRITIC_KEYS, "advantage_options", self._is_users)
        self._hook = Hook("algorithm.advantage", function, expected, options)
        self._hook.check_signature("rewards", "group", options_key="algorithm.advantage_options")

    def __call__(self, rewards: Tensor, group: Group) -> list[Tensor]:
        """For each episode, the advantage of each of its tokens."""
        lengths, is_sound = [len(one.reply_token_ids) for one in group.episodes], rewards.isfinite().all()
        result = self._hook(rewards, group)
        try:
            parts = [torch.as_tensor(part, dtype=torch.float64).detach().cpu() for part in result]
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._hook.refusal(f"returned {describe_value(result)} for {len(lengths)} rewards") from error
        if len(parts) != len(lengths) or (getattr(result, "ndim", 1) != 1 and len(set(lengths)) > 1):
            raise self._hook.refusal(f"returned {describe_value(result)} for {len(lengths)} rewards")
        for part, length in zip(parts, lengths, strict=True):
            if part.shape not in ((), (length,)):
                raise self._hook.refusal(f"returned {describe_value(part)} for an episode of {length} tokens")
            if self._is_users and is_sound and not part.float().isfinite().all():
                raise self._hook.refusal(f"returned NaN or infinity for the rewards {rewards.tolist()}")
        return [part.expand(length).clone() for part, length in zip(parts, lengths, strict=True)]


def _options(
    function: Callable[..., Any], settings: AlgorithmSettings, keys: Sequence[str], options_key: str, is_users: bool
) -> dict[str, Any]:
    parameters, own = inspect.signature(function).parameters, getattr(settings, options_key)
    given = {key: getattr(settings, key) for key in keys if getattr(settings, key) != getattr(AlgorithmSettings(), key)}
    if is_users and (unread := [f"algorithm.{key}" for key in given if key not in parameters]):
        name = getattr(function, "__name__", function)
        log.warning(f"Not used, since {name} has no parameter of that name: {', '.join(unread)}")
    for key, value in own.items():
        if not is_users and key in keys:
            raise UserError(f"algorithm.{options_key}.{key} has a key of its own: set algorithm.{key}")
        if not is_users and key in parameters and not isinstance(value, int | float):
            raise UserError(f"algorithm.{options_key}.{key}={value} is not a number")
    return {key: value for key, value in given.items() if key in parameters} | dict(own)


def _copy_of(batch: TokenBatch) -> TokenBatch:
    """A user's loss gets a copy, so that it may change the tensors in place."""
    values = {field.name: getattr(batch, field.name) for field in fields(batch)}
    copies: dict[str, Any] = {name: value.clone() for name, value in values.items() if isinstance(value, Tensor)}
    return replace(batch, **copies, views={name: view.clone() for name, view in batch.views.items()})
