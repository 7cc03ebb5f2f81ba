"""The built-in advantages, in float64. Those that take `(rewards, group)` are functions such as a user writes."""

from typing import cast

import torch
from torch import Tensor

from vlm_rl.algorithms.batch import EpisodeWithTargets
from vlm_rl.algorithms.moments import is_tied, standardize
from vlm_rl.types import Group


def group_norm(rewards: Tensor, group: Group) -> Tensor:
    return standardize(rewards)


def group_mean(rewards: Tensor, group: Group) -> Tensor:
    return torch.zeros_like(rewards) if is_tied(rewards) else rewards - rewards.mean()


def maxrl(rewards: Tensor, group: Group) -> Tensor:
    """Tajwar et al. 2026: each reward less the mean, over the mean, so that a rare success counts for more.

    The paper's rewards are 0 or 1. Negative ones are first raised until the lowest is 0, or the sign could flip.
    """
    if is_tied(rewards):
        return torch.zeros_like(rewards)
    raised = rewards - rewards.min().clamp(max=0)
    return raised / raised.mean() - 1


def leave_one_out(rewards: Tensor, group: Group) -> Tensor:
    """Each reward less the mean of the others."""
    return torch.zeros_like(rewards) if is_tied(rewards) else rewards - (rewards.sum() - rewards) / (len(rewards) - 1)


def zero(rewards: Tensor, group: Group) -> Tensor:
    return torch.zeros_like(rewards)


def one(rewards: Tensor, group: Group) -> Tensor:
    return torch.ones_like(rewards)


def reinforce_plus_plus(rewards: Tensor, group: Group, gamma: float = 1.0) -> list[Tensor]:
    """Hu et al. 2025: each token's return, with the KL penalty of the tokens from it on. The batch is then whitened."""
    by_token = [episode.targets.rewards for episode in cast(list[EpisodeWithTargets], group.episodes)]
    return [gae(own, torch.zeros_like(own), gamma, gae_lambda=1.0) for own in cast(list[Tensor], by_token)]


def turn_norm(rewards: Tensor, group: Group, turn_gamma: float = 1.0) -> list[Tensor]:
    """Each turn's return, standardised among the group's at that turn. An episode that has ended has a return of 0."""
    returns = rewards.new_zeros(len(rewards), max((len(episode.turns) for episode in group.episodes), default=0) + 1)
    for own, episode, total in zip(returns, group.episodes, rewards, strict=True):
        own[: len(episode.turns)] = rewards.new_tensor([turn.reward or 0.0 for turn in episode.turns])
        own[len(episode.turns) - 1] += total - own.sum()  # penalties belong to the last turn
    for turn in reversed(range(returns.shape[1] - 1)):
        returns[:, turn] += turn_gamma * returns[:, turn + 1]
    by_turn = torch.stack([standardize(column) for column in returns.T], dim=1)
    lengths = ([len(turn.reply.token_ids) for turn in episode.turns] for episode in group.episodes)
    return [own[: len(each)].repeat_interleave(torch.tensor(each)) for own, each in zip(by_turn, lengths, strict=True)]


def gdpo(rewards: Tensor, group: Group) -> Tensor:
    """Liu et al. 2026: each reward part is standardised over the replies that it scored, and then weighted."""
    total, rest = torch.zeros_like(rewards), rewards
    for name, weight in group.reward_weights.items():
        part = rewards.new_tensor([episode.reward_part(name) for episode in group.episodes])
        scored = torch.tensor([episode.is_scored_by(name) for episode in group.episodes], dtype=torch.bool)
        total[scored] += weight * standardize(part[scored])
        rest = rest - weight * part
    return total + standardize(rest)  # penalties, and whatever the env pays beside its parts


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimates for one episode's tokens. The value after the last is 0."""
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    deltas = rewards + gamma * next_values - values
    advantages, advantage = [], 0.0
    for delta in reversed(deltas.tolist()):
        advantage = delta + gamma * gae_lambda * advantage
        advantages.append(advantage)
    return rewards.new_tensor(advantages[::-1])


def center_groups(estimates: Tensor, lengths: list[int], group_sizes: list[int]) -> Tensor:
    """Per-token estimates less their group's mean, in which each episode counts once. A lone episode keeps its own."""
    means = episode_means(estimates, lengths)
    offsets = [group.mean().expand_as(group) * (len(group) > 1) for group in means.split(group_sizes)]
    return estimates - torch.cat(offsets).repeat_interleave(torch.tensor(lengths))


def episode_means(values: Tensor, lengths: list[int]) -> Tensor:
    return torch.stack([episode.mean() for episode in values.split(lengths)]) if lengths else values
