"""The flat batch: which tokens belong to which episode, and what an advantage function sees of them."""

from copy import deepcopy

import pytest
import torch

from tests.algorithms.batches import algorithm, episode, group, make_batch, scores, turn
from vlm_rl.algorithms.batch import Batch, Scored, Targets
from vlm_rl.models.policy import Bundle
from vlm_rl.testing.trials import named
from vlm_rl.tracking.metrics import summary_of
from vlm_rl.types import Episode, Prompt, Rollouts


def test_a_selection_takes_the_tokens_of_its_episodes_in_its_own_order():
    first, second = (Bundle(Prompt(), [episode(0.0, length) for length in own]) for own in ([1, 2, 3], [2]))
    batch = Batch([first, second], Targets(advantages=torch.arange(8), views={"other": -torch.arange(8)}))
    part = batch.select([second, first.part([2, 0])])
    assert part.targets.advantages.tolist() == (-part.targets.views["other"]).tolist() == [6, 7, 3, 4, 5, 0]
    assert part.per_token(torch.arange(3)).tolist() == [0, 0, 1, 1, 1, 2]
    assert part.select([first.part([2])]).targets.advantages.tolist() == [3, 4, 5]
    assert batch.select([]).targets.advantages.tolist() == [] and part.targets.returns is None


def test_the_batch_indexes_the_sampled_episodes_and_changes_none_of_them():
    groups = [group(None, None), group(episode(3.0, stop_reason="length"), None, episode(1.0, length=3))]
    before = deepcopy([each.episodes for each in groups])
    batch = make_batch(algorithm("dr_grpo", on_truncation="zero"), groups)
    assert [each.episodes for each in groups] == before
    assert batch.slots == [1] and list(map(id, batch.episodes)) == list(map(id, groups[1].episodes[::2]))
    assert batch.targets.advantages.tolist() == [-0.5] * 2 + [0.5] * 3
    assert list(map(batch.mean_advantages, groups)) == [[[None], [None]], [[-0.5], [None], [0.5]]]


def test_an_advantage_function_sees_each_episodes_rewards_and_views():
    groups, seen = [group(1.0), group(None, Episode([turn(0.5, 1), turn(2.0, 2)]), episode(4.0, length=1))], []
    with named(lambda rewards, group: seen.extend(group.episodes) or rewards) as name:
        subject = algorithm("dr_grpo", advantage=name)
    rollouts = Rollouts(dict(enumerate(groups)), list(map(summary_of, groups)))
    subject.make_batch(rollouts, Scored(subject.trained_groups(rollouts), views={"blurred": scores(torch.arange(6.0))}))
    assert [one.targets.rewards.tolist() for one in seen] == [[0, 1], [0.5, 0, 2], [4]]
    assert [one.targets.views["blurred"].tolist() for one in seen] == [[0, 1], [2, 3, 4], [5]]
    assert [one.reward for one in seen] == pytest.approx([1, 2.5, 4]) and isinstance(seen[0], Episode)
