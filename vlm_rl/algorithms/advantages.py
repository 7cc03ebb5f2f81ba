"""From rewards to advantages. Callers pass float64, so that the arithmetic adds no differences of its own."""

import torch
from torch import Tensor

EPSILON = 1e-6


def is_tied(x: Tensor) -> bool:
    """Whether the values differ by no more than float32 rounding. Dividing by so small a spread would amplify noise."""
    return len(x) < 2 or bool(x.max() - x.min() <= EPSILON * x.abs().max().clamp(min=1))


def center(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if is_tied(x) else x - x.mean()


def standardize(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if is_tied(x) else (x - x.mean()) / (x.std() + EPSILON)


def leave_one_out(x: Tensor) -> Tensor:
    """Each value less the mean of the others."""
    return torch.zeros_like(x) if is_tied(x) else x - (x.sum() - x) / (len(x) - 1)


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimates for one episode's tokens. The value after the last is 0."""
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    deltas = rewards + gamma * next_values - values
    advantages, advantage = [], 0.0
    for delta in reversed(deltas.tolist()):
        advantage = delta + gamma * gae_lambda * advantage
        advantages.append(advantage)
    return rewards.new_tensor(advantages[::-1])


def overlong_penalty(length: int, max_length: int, fraction: float) -> float:
    """DAPO's soft penalty: 0 until the last `fraction` of `max_length`, then rising to 1."""
    ramp = fraction * max_length
    return min(1.0, max(0.0, (length - (max_length - ramp)) / ramp)) if ramp else 0.0


def center_groups(estimates: Tensor, lengths: list[int], group_sizes: list[int]) -> Tensor:
    """Per-token estimates less their group's mean, in which each episode counts once. A lone episode keeps its own."""
    means = torch.stack([episode.mean() for episode in estimates.split(lengths)])
    offsets = [group.mean().expand_as(group) * (len(group) > 1) for group in means.split(group_sizes)]
    return estimates - torch.cat(offsets).repeat_interleave(torch.tensor(lengths))
