"""Replies are admitted by the pages in use. Those that then find no room wait, and are computed again."""

from itertools import chain

import pytest

from tests.helpers import load_policy, mixed_rows
from tests.rollout.embedded.test_embedded import play
from vlm_rl.rollout.embedded import admission
from vlm_rl.rollout.embedded import engine as embedded
from vlm_rl.rollout.embedded.engine import EmbeddedEngine
from vlm_rl.rollout.embedded.kv_cache import pages_for
from vlm_rl.rollout.embedded.sampling import Replies
from vlm_rl.rollout.engine import Request, SampleRequest
from vlm_rl.rollout.stops import StopStrings
from vlm_rl.settings import RolloutSettings, SamplingSettings
from vlm_rl.types import Prompt


@pytest.fixture
def preempted(monkeypatch):
    """The numbers of the replies that have been. With no room set aside, short ones are too."""
    found, so_far = [], Replies.so_far
    monkeypatch.setattr(admission, "_FIRST_TOKENS", 0)
    monkeypatch.setattr(admission, "_NEXT_TOKENS", -admission.STRETCH)
    monkeypatch.setattr(Replies, "so_far", lambda replies, rows: found.extend(rows) or so_far(replies, rows))
    return found


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
def test_a_preempted_reply_has_the_same_tokens(tiny, device, graphs_anywhere, preempted, family):
    policy = load_policy(tiny(family), device=device)
    policy.family.stop_ids = frozenset()
    limits = [[50, 5], [40], [60, 36, 20], [3, 45]]
    requests = [
        Request(policy.family.render(row), [SampleRequest(limit, limit) for limit in own])
        for row, own in zip(mixed_rows(), limits, strict=True)
    ]
    roomy = EmbeddedEngine(policy, RolloutSettings(cuda_graphs=False)).generate(requests, SamplingSettings())
    assert not preempted
    engine = graphs_anywhere(EmbeddedEngine(policy, RolloutSettings()))
    cache = engine._cache
    at_first = sum(pages_for(len(one.prompt)) + len(one.samples) for one in requests)
    cache.budget, cache.state_pages = (2 * at_first, 1) if cache.state_pages else (at_first, 0)
    tight = engine.generate(requests, SamplingSettings())
    assert preempted and engine._graphs.work and cache.pools[-1].shape[2] <= cache.most_pages + 1
    for ours, expected in zip(chain(*tight), chain(*roomy), strict=True):
        assert ours.token_ids == expected.token_ids and ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    cache.keep_only([])
    assert sum(cache._users) == 1 and not engine._states.rows, "every page and every state has come back"


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_later_turns_equal_the_trainer_after_preemption(tiny, device, graphs_anywhere, preempted, monkeypatch, family):
    policy = load_policy(tiny(family), device=device)
    policy.family.stop_ids = frozenset()
    engine = graphs_anywhere(EmbeddedEngine(policy, RolloutSettings()))
    decode, roomy = embedded._Batch._decode, engine._cache.budget

    def decode_and_shrink(*arguments):
        decode(*arguments)
        engine._cache.budget = 0

    monkeypatch.setattr(embedded._Batch, "_decode", decode_and_shrink)
    play(policy, engine, turns=3, between_turns=lambda: setattr(engine._cache, "budget", roomy))
    assert len(preempted) == 3 * 3, "the second group, in each turn"


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_preempted_reply_ends_at_its_own_stop_string(tiny, device, graphs_anywhere, preempted, monkeypatch, family):
    policy = load_policy(tiny(family), device=device)
    policy.family.stop_ids = frozenset()
    prompts = [policy.family.render(row) for row in mixed_rows()[:2]]
    engine, decode = graphs_anywhere(EmbeddedEngine(policy, RolloutSettings())), embedded._Batch._decode

    def replies(*stops):
        samples = [SampleRequest(0, 40, stop=stop) for stop in stops]
        completions = engine.generate([Request(prompt, samples) for prompt in prompts], SamplingSettings())
        return [one.token_ids for one in completions[1]]

    [whole] = replies(())
    stop = (policy.family.chat.tokenizer.decode(whole[12:18]),)  # the reply is preempted after 17 tokens
    assert StopStrings(stop, policy.family).end_in(whole) == 18
    monkeypatch.setattr(embedded._Batch, "_decode", lambda *all_: decode(*all_) or setattr(engine._cache, "budget", 0))
    assert replies(stop, ()) == [whole[:18], whole] and len(preempted) == 2


@pytest.mark.parametrize(("most", "at_once"), [(1024, 12), (8, 8)])
def test_a_limit_that_replies_do_not_reach_takes_no_room(tiny, monkeypatch, most, at_once):
    policy = load_policy(tiny("qwen2_vl"))
    policy.family.stop_ids = frozenset(range(200))
    engine, sample, batches = EmbeddedEngine(policy, RolloutSettings()), Replies.sample, []
    engine._cache.budget = 120  # less than two replies at their limit
    monkeypatch.setattr(embedded, "MOST_REPLIES", most)
    monkeypatch.setattr(Replies, "sample", lambda *all_: batches.append(len(all_[1])) or sample(*all_))
    samples = [SampleRequest(seed, 2048) for seed in range(4)]
    engine.generate([Request(Prompt((token,) * 5), samples) for token in range(3)], SamplingSettings())
    assert max(batches) == at_once
