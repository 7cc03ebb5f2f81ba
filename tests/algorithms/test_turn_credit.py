import pytest
import torch

from vlm_rl.algorithms.estimators import group_norm, turn_norm
from vlm_rl.types import Episode, Group, Prompt, Reply, Row, Task, Turn


def group_of(*episodes):
    """Turn n has n + 1 tokens."""
    turns = [[Turn(Prompt(), Reply("", (0,) * (n + 1)), (), one) for n, one in enumerate(own)] for own in episodes]
    return Group(Task(Row(0, ()), "test"), Prompt(), list(map(Episode, turns)))


def credit(*episodes, penalties=0.0, **options):
    totals = torch.tensor(list(map(sum, episodes)), dtype=torch.float64) - torch.tensor(penalties)
    return [own.tolist() for own in turn_norm(totals, group_of(*episodes), **options)]


def test_a_turn_is_credited_with_what_follows_it_alone():
    half = 0.5**0.5
    better_start, better_end = credit([3.0, 0.0], [0.0, 1.0])
    assert better_start == pytest.approx([half, -half, -half], abs=1e-5)
    assert better_end == pytest.approx([-half, half, half], abs=1e-5)
    assert credit([1.0, 0.0], [0.0, 1.5], turn_gamma=0.5)[0][0] > 0 > credit([1.0, 0.0], [0.0, 1.5])[0][0]
    assert credit([0.0, 1.0], [0.0, 1.0], penalties=[0.5, 0.0])[0] == pytest.approx([-half] * 3, abs=1e-5)
    assert credit([1.0], [0.0, 1.0])[1] == pytest.approx([0, half, half], abs=1e-5)


def test_with_a_reward_at_the_end_alone_it_is_grpo():
    episodes = [0.0, 1.0], [0.0, 0.25], [0.0, 0.0]
    expected = group_norm(torch.tensor([1.0, 0.25, 0.0]), group_of(*episodes)).tolist()
    assert credit(*episodes) == [pytest.approx([one] * 3, abs=1e-5) for one in expected]
