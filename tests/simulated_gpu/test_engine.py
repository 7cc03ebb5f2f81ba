"""The embedded engine's CUDA branches, against plain transformers."""

from unittest.mock import patch

import pytest
import torch

from tests.helpers import load_policy, mixed_rows
from tests.models.test_parity import assert_sampler_matches, reference_for
from tests.simulated_gpu import state
from vlm_rl.rollout.embedded.engine import EmbeddedEngine
from vlm_rl.rollout.embedded.kv_cache import Cached
from vlm_rl.settings import RolloutSettings


def sample_and_compare(model):
    policy = load_policy(model, rank=2, device="cuda")
    assert_sampler_matches(policy, reference_for(policy, model, "cuda"), mixed_rows()[1:3])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_graphs_of_recurrent_layers_and_experts_equal_plain_transformers(on_gpu, tiny, family):
    """In float32, as on any GPU before the H100, torch's own product for experts cannot be captured."""
    outcome = on_gpu(sample_and_compare, tiny(family))
    assert not outcome.faults, "\n".join(outcome.faults)
    assert outcome.counts["replay"] > 2


def size_the_cache(model):
    policy = load_policy(model, device="cuda", vision_cache_mb=8)
    with patch.object(state.options, "total_memory", state.memory.now + ((2048 + 4000 + 8) << 20)):
        engine = EmbeddedEngine(policy, RolloutSettings())
        before = engine._cache.budget * engine._cache._page_bytes
        optimiser = torch.empty(40 << 20, dtype=torch.uint8, device="cuda")
        engine.sync_weights()
        after = engine._cache.budget * engine._cache._page_bytes
    assert (before, after) == pytest.approx((2000 << 20, (2000 << 20) - optimiser.nbytes / 2), abs=1 << 20)


def sleep_on_a_full_gpu(model):
    policy = load_policy(model, device="cuda", vision_cache_mb=0)
    for free_pages, is_kept in ((1000, True), (200, False)):
        engine = EmbeddedEngine(policy, RolloutSettings())
        cache, weights = engine._cache, torch.empty(1000 * engine._cache.bytes, dtype=torch.uint8, device="cuda")
        with patch.object(state.options, "total_memory", state.memory.now + free_pages * cache.bytes):
            engine.sync_weights()
        cache.reserve(Cached(), 1)
        assert cache.bytes < weights.nbytes / 10
        engine.sleep()
        assert (len(cache._users) > 1) == is_kept


@pytest.mark.parametrize("check", [size_the_cache, sleep_on_a_full_gpu])
def test_the_cache_follows_what_the_job_leaves_free(on_gpu, tiny, check):
    outcome = on_gpu(check, tiny("qwen2_vl"))
    assert not outcome.faults, "\n".join(outcome.faults)


def encode(model):
    policy = load_policy(model, device="cuda", dtype="bfloat16")
    images = policy.family.render(mixed_rows()[0]).images
    policy.model.model.visual.register_forward_pre_hook(lambda *_: state.waits.clear())
    policy.image_features(images)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_the_host_never_waits_inside_a_pass_of_the_tower(on_gpu, tiny, family):
    outcome = on_gpu(encode, tiny(family))
    assert not outcome.faults and not outcome.waits and outcome.launches["_varlen_attn"], outcome
