import pytest
import torch

from tests.algorithms.batches import algorithm, episode, first_advantages, flat_scores, group, make_batch, scores, turn
from vlm_rl.algorithms.estimators import center_groups
from vlm_rl.types import Episode

GROUP_ALGORITHMS = ["grpo", "dapo", "dr_grpo", "gspo", "rloo", "cispo", "sapo", "maxrl"]


def advantages_of(subject, batch):
    return first_advantages(make_batch(subject, [batch], flat_scores([batch]), flat_scores([batch])), batch)


def monte_carlo_ppo():
    return algorithm("ppo", gamma=1.0, gae_lambda=1.0)


@pytest.mark.parametrize("name", [*GROUP_ALGORITHMS, "ppo"])
@pytest.mark.parametrize(
    "rewards", [[0.9] * 7, [0.1 + 0.2, 0.3], [0.9, 0.9 + 1e-7, 0.9 - 1e-7], [1e6 / 3] * 7, [0.0] * 4, [0.7]]
)
def test_ties_give_exactly_zero(name, rewards):
    subject = monte_carlo_ppo() if name == "ppo" else algorithm(name)
    assert advantages_of(subject, group(*rewards)) == [0.0] * len(rewards)
    assert not subject.is_informative(group(*rewards))


@pytest.mark.parametrize("low", [0.0, -1.0, -30.0])
def test_maxrl_favours_the_better_reply_when_rewards_are_negative(low):
    assert advantages_of(algorithm("maxrl"), group(low + 1, low, low, low)) == pytest.approx([3, -1, -1, -1])


@pytest.mark.parametrize("gap", [2e-6, 1e-5, 1e-3, 1e6])
def test_near_ties_stay_bounded_and_keep_their_order(gap):
    for subject in algorithm("grpo"), monte_carlo_ppo():
        best, *rest = advantages_of(subject, group(0.9 + gap, *[0.9] * 6))
        assert 0 < best < 7**0.5
        assert all(-1 < each < 0 for each in rest)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("grpo", [1.5, -0.5]), ("dr_grpo", [0.75, -0.25]), ("rloo", [1.0, -1 / 3]), ("maxrl", [3.0, -1.0])],
)
def test_one_success_in_four(name, expected):
    assert advantages_of(algorithm(name), group(1.0, 0.0, 0.0, 0.0))[:2] == pytest.approx(expected, abs=1e-5)


def test_groups_with_one_prompt_keep_their_own_baselines():
    groups = [group(1.0, 0.0), group(11.0, 10.0), group(5.0, 5.0)]
    batch = make_batch(algorithm("dr_grpo"), groups)
    assert [first_advantages(batch, each)[0] for each in groups] == [0.5, 0.5, 0.0]
    assert batch.metrics["advantage/tied_groups"] == pytest.approx(1 / 3)


def test_gae_runs_across_turns_with_each_reward_on_its_last_token():
    batch = group(Episode([turn(1.0, length=2), turn(2.0, length=1)]))
    old = {batch: [scores([-1.0] * 3, values=[0.5, 1.0, 1.5])]}
    made = make_batch(algorithm("ppo", advantage="gae", gamma=0.5, gae_lambda=0.5), [batch], old)
    # The deltas are 0 + 0.5 - 0.5 = 0, then 1 + 0.75 - 1 = 0.75, then 2 - 1.5 = 0.5.
    targets = made.targets
    assert targets.advantages.tolist() == [0.21875, 0.875, 0.5]
    assert targets.returns.tolist() == [0.71875, 1.875, 2.0]
    assert targets.advantages.dtype == targets.returns.dtype == torch.float32
    assert made.metrics["critic/value_mean"] == 1.0


def test_ppo_compares_across_groups_of_one():
    groups = [group(1.0), group(0.0)]
    batch = make_batch(algorithm("ppo", group_size=1), groups, flat_scores(groups))
    good, bad = batch.targets.advantages.split(batch.lengths)
    assert (good > 0).all() and (bad < 0).all()


@pytest.mark.parametrize("stop_reason", ["length", "context", "turns"])
@pytest.mark.parametrize(
    ("rule", "expected"), [("score", [1.0, 0.0, -1.0]), ("zero", [-1.0, 1.0, 0.0]), ("drop", [None, 0.5, -0.5])]
)
def test_truncation_rule(rule, expected, stop_reason):
    batch = group(episode(3.0, stop_reason=stop_reason), 2.0, 1.0)
    assert advantages_of(algorithm("dr_grpo", on_truncation=rule), batch) == expected


@pytest.mark.parametrize(
    "failed",
    [episode(None), episode(float("nan")), episode(9.0, stop_reason="error"), episode(9.0, length=0), Episode([])],
)
def test_failed_episodes_stay_out_of_the_loss_and_the_statistics(failed):
    for subject in algorithm("grpo"), algorithm("ppo"):
        assert advantages_of(subject, group(failed, 1.0, 0.0)) == [None, *advantages_of(subject, group(1.0, 0.0))]
        assert not subject.is_informative(group(failed, 1.0, 1.0))
    metrics = make_batch(algorithm("dr_grpo"), [group(failed, 1.0)]).metrics
    assert metrics["advantage/left_out"] == 0.5


def test_overlong_penalty_ramps_over_the_end_of_the_budget():
    subject = algorithm("dapo", max_new_tokens=20, advantage="group")
    batch = group(*(episode(1.0, length) for length in (1, 16, 17, 20)))
    first, *rest = advantages_of(subject, batch)
    assert [each - first for each in rest] == [0.0, -0.25, -1.0]
    assert not subject.is_informative(batch)


def test_overlong_penalty_measures_each_turn_against_its_own_limit():
    batch = group(Episode([turn(0.0, length=8), turn(1.0, length=8)]), 1.0)
    assert advantages_of(algorithm("dapo", max_new_tokens=10), batch) == [0.0, 0.0]


def test_centring_by_group_counts_each_episode_once_and_spares_a_lone_one():
    # A group of episodes with means 1 and 4, an empty group, and a lone episode.
    centred = center_groups(torch.tensor([0.0, 1, 2, 4, 7, 9]), [3, 1, 2], [2, 0, 1])
    assert centred.tolist() == [-2.5, -1.5, -0.5, 1.5, 7, 9]
