"""Random trees in packs of random sizes, against plain transformers on one flat row an episode."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ask, load_policy, noise
from tests.properties.seeded import seeded
from tests.reference import Reference
from vlm_rl.backends.micro_batches import micro_batches
from vlm_rl.models.policy import Bundle
from vlm_rl.types import Episode, Prompt, Reply, Turn

# Few distinct images and tokens, so that shared images and equal branches are common.
images = st.builds(noise, st.sampled_from([30, 56, 130]), st.sampled_from([56, 112]), st.integers(0, 1))
messages = st.lists(images | st.sampled_from(["Where?", "Look again. "]), min_size=1, max_size=3).map(lambda c: ask(*c))
replies = st.lists(st.sampled_from([70, 71, 90]), min_size=1, max_size=4).map(tuple)
episodes = st.tuples(replies, st.lists(st.tuples(messages, replies), max_size=2))
trees = st.lists(st.tuples(messages, st.lists(episodes, min_size=1, max_size=3)), min_size=1, max_size=3)


@cache
def models(folder):
    return load_policy(folder), Reference(folder)


def episode_of(family, first, later):
    turns = [Turn(Prompt(), Reply("", first), (), 0.0)]
    for observation, reply in later:
        turns.append(Turn(family.render_next(turns[-1].reply.token_ids[-1], observation), Reply("", reply), (), 0.0))
    return Episode(turns)


def flat_logprobs(reference, prompt, episode):
    places, row = [], prompt
    for turn in episode.turns:
        row += turn.observation
        places += range(len(row) - 1, len(row) - 1 + len(turn.reply.token_ids))
        row += Prompt(turn.reply.token_ids)
    log_p = reference.log_softmax(ask(*(one.image for one in row.images), "?"), row.token_ids)
    return log_p[places, episode.reply_token_ids]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "idefics3"])
@seeded(12)
@given(trees=trees, max_tokens=st.sampled_from([4096, 300, 150, 80, 1]))
def test_packed_logprobs_equal_the_flat_layouts(tiny, name, trees, max_tokens):
    policy, reference = models(tiny(name))
    family = policy.family
    bundles = [Bundle(family.render(row), [episode_of(family, *one) for one in own]) for row, own in trees]
    with torch.no_grad():
        actual = [policy(batch, 1.0).logprobs for batch in micro_batches(bundles, max_tokens)]
        expected = [flat_logprobs(reference, one.prompt, episode) for one in bundles for episode in one.episodes]
    torch.testing.assert_close(torch.cat(actual), torch.cat(expected), atol=1e-4, rtol=0)
