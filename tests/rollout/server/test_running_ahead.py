"""Replies that a weight update interrupts go on, and each token has the log-prob of the weights that sampled it."""

from concurrent.futures import wait

import pyarrow.parquet as pq
import torch

from tests.helpers import load_policy, mixed_rows
from tests.rollout.server.servers import ban_stopping, largest_gap, train_mixed, trainers_logprobs
from vlm_rl.models.weights import OwnWeights
from vlm_rl.rollout.engine import Fork, Request
from vlm_rl.rollout.server.generation import ServerGeneration
from vlm_rl.settings import SamplingSettings
from vlm_rl.utils.background import in_background

TOKENS = 300


def test_a_reply_is_carried_across_updates(sampler, tiny, monkeypatch):
    old, engine = sampler
    new = load_policy(tiny("qwen2_5_vl"), min_pixels=30000)
    with torch.no_grad():
        for weight in new.parameters():
            weight.add_(torch.randn_like(weight) * weight.std() * 0.3 * weight.requires_grad)
    for policy in (old, new):
        ban_stopping(policy)
    engine.sync_weights()
    extend, pieces, rows = ServerGeneration.extend, [], mixed_rows()[:2]

    def recording(generation, client, request, *rest):
        pieces.append((request.prompt, generation._version, replies := extend(generation, client, request, *rest)))
        return replies

    def has_begun(request):
        return any(prompt is request.prompt and replies[0].token_ids for prompt, _, replies in pieces)

    monkeypatch.setattr(ServerGeneration, "extend", recording)
    requests = [Request(old.family.render(row), [Fork(seed, TOKENS) for seed in range(2)]) for row in rows]
    results, policy_of = in_background(lambda: engine.generate(requests, SamplingSettings())), {}
    while not all(map(has_begun, requests)):  # each sync interrupts them, and shows how far they are
        policy_of[engine._generation._version] = old
        assert not wait([results], 0.3).done
        engine.sync_weights()
    policy_of[engine._generation._version] = old
    engine.sync_weights(OwnWeights(new))
    policy_of[engine._generation._version] = new

    for row, request, completions in zip(rows, requests, results.result(), strict=True):
        own = [(policy_of[version], replies) for prompt, version, replies in pieces if prompt is request.prompt]
        for place, completion in enumerate(completions):
            sampled = torch.tensor(completion.logprobs)
            early = max(len(replies[place].token_ids) for policy, replies in own if policy is old)
            before, after = (trainers_logprobs(policy, row, [completion.token_ids]) for policy in (old, new))
            assert len(sampled) == TOKENS > early >= (place == 0) and (before - after).abs().mean() > 0.1
            torch.testing.assert_close(sampled, torch.cat([before[:early], after[early:]]), atol=1e-3, rtol=0)


def test_two_ranks_share_a_server_that_runs_ahead(tiny, served, tmp_path):
    ahead = "nproc=2 rollout.max_staleness=2 rollout.retries=0 trainer.total_steps=5 sampling.max_new_tokens=40"
    metrics = train_mixed(tiny("qwen3_vl"), tmp_path, *served("qwen3_vl"), *ahead.split(), "optim.lr=1e-5")
    assert largest_gap(metrics) < 1e-3 and all(step["episodes/count"] == 9 for step in metrics)
    assert all(step["time/sampler_idle"] >= 0 for step in metrics)
    episodes = pq.read_table(tmp_path / "episodes").to_pylist()
    assert max(episode["step"] - 1 - episode["policy_version"] for episode in episodes) == 2
