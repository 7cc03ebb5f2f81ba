"""Groups that move to another rank, and packs that are evened out."""

import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import FAST_FAMILIES, ask, group_of, load_policy, mixed_rows, noise, random_groups
from vlm_rl.algorithms.batch import Batch, Targets
from vlm_rl.backends import balancing
from vlm_rl.backends.balancing import Load, assign
from vlm_rl.backends.fsdp import FsdpBackend
from vlm_rl.backends.micro_batches import evened, micro_batches, tokens_in
from vlm_rl.job.launch import launch
from vlm_rl.models.policy import Bundle
from vlm_rl.settings import BackendSettings, ModelSettings, Settings
from vlm_rl.types import Episode, Prompt, Reply, Turn
from vlm_rl.utils.collectives import all_gather, rank


def test_a_group_moves_only_where_that_pays():
    assert assign([Load(0, 100, 0), Load(0, 100, 0)], 2, 50) == [1, 0]
    assert assign([Load(0, 100, 0), Load(0, 100, 0)], 2, 150) == [0, 0], "too few tokens are saved"
    assert assign([Load(0, 100, 95), Load(0, 100, 95)], 2, 0) == [0, 0], "encoding the image again costs as much"
    assert assign([Load(0, 100, 0), Load(0, 5, 0), Load(1, 90, 0)], 2, 0) == [0, 0, 1], "they are nearly even"


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.builds(Load, st.integers(0, 3), st.integers(1, 1000), st.integers(0, 50))))
def test_moves_never_add_to_the_busiest_replica(loads):
    def peak(places):
        costs = [
            load.tokens + load.image_tokens * (place != load.replica) for load, place in zip(loads, places, strict=True)
        ]
        return max(sum(cost for cost, place in zip(costs, places, strict=True) if place == one) for one in range(4))

    homes, places = [load.replica for load in loads], assign(loads, 4, 0)
    assert places == homes or peak(places) <= 0.9 * peak(homes)


def test_packs_are_evened_out_to_the_count_of_the_busiest_rank():
    def sizes(lengths, count):
        bundles = [Bundle(Prompt((1,) * (n - 1)), [Episode([Turn(Prompt(), Reply("", (1,)), (), 0)])]) for n in lengths]
        return [sum(map(tokens_in, pack)) for pack in evened(list(micro_batches(bundles, 100)), count, 100)]

    assert sizes([25] * 5, 2) == [75, 50]
    assert sizes([25] * 6, 3) == [50, 50, 50]
    assert sizes([10, 150], 4) == [150, 10]
    assert sizes([50, 50, 34, 33, 33], 2) == [100, 100], "never over the budget"


@pytest.mark.parametrize("name", FAST_FAMILIES)
@pytest.mark.parametrize("max_pixels", [5000, 300_000])
def test_a_shrunk_image_gives_exactly_the_same_pixels(tiny, name, max_pixels):
    policy = load_policy(tiny(name), max_pixels=max_pixels)
    for size in [(1500, 1000), (333, 2100)]:
        [image] = policy.family.render(ask(noise(*size).rotate(17))).images
        small = pickle.loads(pickle.dumps(policy.family.shrunk(image)))
        assert small.image.width * small.image.height < 0.5 * size[0] * size[1] and small.digest == image.digest
        assert torch.equal(policy.family.preprocess(image), policy.family.preprocess(small))


def score_and_step(folder, config):
    """The first rank has every group. Also returns the bytes that each rank got from the others."""
    policy = load_policy(folder, freeze_vision=False, max_pixels=12544)
    backend, received = FsdpBackend(policy, config, with_reference=False), [0]
    groups = random_groups(policy.family, mixed_rows())
    groups += [group_of(policy.family, ask(noise(2000, 2000, seed)), [[5, 6], [7]]) for seed in range(4)]
    direct = policy([Bundle(group.prompt, group.episodes) for group in groups], 1.0).logprobs.tolist()
    groups = [] if rank() else groups
    exchange = balancing.all_to_all

    def measured(outgoing):
        found = exchange(outgoing)
        received[0] += len(pickle.dumps([theirs for sender, theirs in found.items() if sender != rank()]))
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(balancing, "all_to_all", measured)
        scores = backend.score(groups).logprobs.tolist()
        assert rank() or scores == pytest.approx(direct, abs=1e-4)
        bundles = [Bundle(group.prompt, group.episodes) for group in groups]
        batch = Batch(bundles, Targets(advantages=torch.linspace(-3, 9, len(scores))))
        step = backend.train_step(
            batch, lambda scores, targets, *_: ((scores.logprobs * targets.advantages).sum(), {}), 1
        )
    return scores, step.old_logprobs.tolist(), step.metrics, all_gather(received[0])


def test_groups_that_move_give_what_one_process_does(tiny):
    config = Settings(model=ModelSettings(device="cpu"), backend=BackendSettings(max_tokens_per_pack=128), nproc=3)
    scores, _, metrics, _ = score_and_step(tiny("qwen2_vl"), config)
    moved_scores, moved_old, moved_metrics, received = launch(partial(score_and_step, tiny("qwen2_vl")), config)
    assert moved_scores == pytest.approx(scores, abs=1e-4) == moved_old
    assert moved_metrics == pytest.approx(metrics, rel=1e-4)
    assert all(10_000 < count < 1_000_000 for count in received[1:]), "one large image is 12 MB"
