from dataclasses import replace

import pytest
import torch

from tests.algorithms.batches import algorithm, episode, flat_scores, group, make_batch, mini_batches, pack_loss, scores
from vlm_rl.algorithms.batch import Batch, Targets
from vlm_rl.models.scores import Scores
from vlm_rl.settings.built_in import ALGORITHMS
from vlm_rl.types import Episode, Prompt, Reply, Turn


def prepared(name, groups, **overrides):
    subject = algorithm(name, **overrides, **({"teacher": "unread"} if name == "distill" else {}))
    return subject, make_batch(subject, groups, flat_scores(groups), flat_scores(groups))


def slots(subject, batch, seed=0):
    return [own for own, _ in mini_batches(subject, batch, seed)]


def test_each_epoch_visits_every_group_once_in_an_order_set_by_the_seed():
    groups = [group(episode(1.0, length=index + 1), 0.0, index=index) for index in range(7)]
    both = prepared("grpo", groups, ppo_epochs=2, mini_batches=3)
    steps = slots(*both, seed=1)
    assert [len(step) for step in steps] == [3, 2, 2] * 2
    for epoch in steps[:3], steps[3:]:
        assert sorted(index for step in epoch for index in step) == list(range(7))
    assert steps[:3] != steps[3:]
    assert steps == slots(*both, seed=1) != slots(*both, seed=2)
    for _, batch in mini_batches(*both, seed=1):
        assert batch.targets.weights.sum() == pytest.approx(1)


@pytest.mark.parametrize(("normalizer", "weight"), [("token", 1 / 10), ("sequence", 1 / 8), ("constant", 1 / 40)])
def test_tied_groups_are_skipped_but_count_in_the_normalizer(normalizer, weight):
    groups = [group(episode(1.0, length=3), episode(1.0, length=3)), group(1.0, 0.0, None), group(None, None)]
    subject, batch = prepared("dr_grpo", groups, normalizer=normalizer)
    [(own, step)] = mini_batches(subject, batch)
    assert own == [1]
    assert step.targets.weights.tolist() == pytest.approx([weight] * 4)
    _, metrics = pack_loss(subject, [scores([-1.0, -1.0], entropy=[0.5, 1.5])] * 2, step)
    assert metrics["policy/entropy"] == 1.0


@pytest.mark.parametrize(("name", "overrides"), [("grpo", {}), ("dr_grpo", {"entropy_coef": 0.01}), ("ppo", {})])
def test_tied_groups_stay_when_another_term_needs_them(name, overrides):
    groups = [group(1.0, 1.0), group(1.0, 0.0)]
    assert slots(*prepared(name, groups, **overrides))[0] == [0, 1]


def test_a_batch_of_ties_keeps_no_group():
    groups = [group(None, None), *(group(1.0, 1.0) for _ in range(5))]
    assert slots(*prepared("dr_grpo", groups, ppo_epochs=3)) == [[]] * 3


@pytest.mark.parametrize("name", ["ppo", "gspo"])
def test_no_step_is_taken_on_nothing(name):
    groups = [group(None, None), group(1.0, 0.0)]
    assert slots(*prepared(name, groups, ppo_epochs=1, mini_batches=2)) == [[1]]
    subject, batch = prepared(name, groups[:1], ppo_epochs=1, mini_batches=2)
    assert batch.metrics == {"advantage/left_out": 1.0}
    assert slots(subject, batch) == []


@pytest.mark.parametrize(
    ("name", "overrides", "needed"),
    [
        ("ppo", {}, "values entropy old_logprobs"),
        ("grpo", {}, "reference"),
        ("grpo", {"kl_coef": 0.0, "ppo_epochs": 2}, ""),
        ("grpo", {"kl_in": "reward"}, "reference old_logprobs"),
        ("gspo", {}, ""),
        ("sft", {"mini_batches": 2}, "demonstrations"),
    ],
)
def test_needs_name_only_what_the_loss_reads(name, overrides, needed):
    needs = algorithm(name, **overrides).needs
    assert {key for key in needs.__slots__ if getattr(needs, key)} == set(needed.split())


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_loss_never_reads_a_tensor_back_to_the_host(name):
    subject, _ = prepared(name, [group(1.0, 0.0)], **({} if name == "sft" else {"importance_cap": 2.0}))
    blank = torch.empty(2, device="meta")  # holds no data, so any read raises
    views = {"masked": blank, "teacher": blank}
    targets = Targets(**dict.fromkeys(Targets.__slots__, blank) | {"views": views})
    loss, metrics = subject.loss(Scores(blank, blank, blank), targets, blank.long(), 1)
    assert {each.device.type for each in (loss, *metrics.values())} == {"meta"}


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name not in ("papo", "distill")])  # they need views
def test_a_table_of_logits_learns_the_rewarded_reply_given_only_what_is_needed(name):
    torch.manual_seed(0)
    subject = algorithm(name)
    needs, wanted = subject.needs, (2, 0)
    logits, values = torch.zeros(2, 3, requires_grad=True), torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([logits, values], lr=2.0 if subject.settings.parts.normalizer == "constant" else 0.4)

    def score(episode, logits):
        policy = torch.distributions.Categorical(logits=logits, validate_args=False)
        return Scores(policy.log_prob(torch.tensor(episode.reply_token_ids)), policy.entropy(), values.clone())

    def play():
        tokens = wanted if needs.demonstrations else tuple(logits.softmax(1).multinomial(1).flatten().tolist())
        reward = (tokens[0] == wanted[0]) + (tokens[1] == wanted[1])
        return Episode([Turn(Prompt(), Reply("", tokens), (), float(reward))])

    def score_all(groups, logits):
        return {each: [score(episode, logits) for episode in each.episodes] for each in groups}

    for step in range(25):
        with torch.no_grad():
            groups = [group(*(play() for _ in range(subject.settings.group_size))) for _ in range(2)]
            old = score_all(groups, logits) if needs.old_logprobs or subject.settings.mini_batches > 1 else None
            made = make_batch(subject, groups, old, score_all(groups, torch.zeros(2, 3)) if needs.reference else None)
        first_pass = None
        for _, batch in mini_batches(subject, made, seed=step):
            if not (scored := [score(episode, logits) for episode in batch.episodes]):
                continue  # every group is tied
            if batch.targets.old_logprobs is None:
                first_pass = torch.cat([own.logprobs.detach() for own in scored]) if first_pass is None else first_pass
                batch = Batch(batch.bundles, replace(batch.targets, old_logprobs=first_pass))
            optimizer.zero_grad()
            pack_loss(subject, scored, batch)[0].backward()
            optimizer.step()
    assert logits.softmax(1)[(0, 1), wanted].min() > 0.6  # from a third
