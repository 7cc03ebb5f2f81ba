import pytest
import torch

from tests.helpers import ask, load_policy, mixed_rows, noise, random_groups, train_on
from vlm_rl.backends.fsdp import FsdpBackend
from vlm_rl.backends.fsdp.optimizer import MasterAdamW
from vlm_rl.backends.optimizer import Rates, lr_scale
from vlm_rl.job.build import build_engine
from vlm_rl.models.parts import vision_parameters
from vlm_rl.rollout.engine import Request, SampleRequest
from vlm_rl.settings import BackendSettings, OptimSettings, SamplingSettings, Settings


def backend_for(policy, max_tokens=4096, **optim):
    settings = Settings(
        optim=OptimSettings(**{"lr": 0.01, **optim}), backend=BackendSettings(max_tokens_per_pack=max_tokens)
    )
    return FsdpBackend(policy, settings, with_reference=True)


def update(backend, groups, scale=1.0):
    def loss(scores, targets, *_):
        return -(scores.logprobs * targets.advantages).sum(), {}

    return train_on(backend, groups, loss, advantage=scale)


def logprobs(backend, groups, **options):
    return backend.score(groups, **options).logprobs


def snapshot(policy):
    return {name: weight.detach().clone() for name, weight in policy.model.named_parameters()}


def changed(policy, before):
    return {name for name, weight in policy.model.named_parameters() if not torch.equal(weight, before[name])}


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "idefics3", "llava"])
@pytest.mark.parametrize("trained", ["nothing", "projector", "everything"])
def test_the_freeze_flags_decide_what_moves_even_with_weight_decay(tiny, name, trained):
    policy = load_policy(tiny(name), freeze_vision=trained != "everything", train_projector=trained == "projector")
    backend, before = backend_for(policy, weight_decay=0.1), snapshot(policy)
    for _ in range(2):
        update(backend, random_groups(policy.family, mixed_rows()[2:3]))
    vision, moved = set(vision_parameters(policy.model)), changed(policy, before)
    assert moved - vision == before.keys() - vision
    assert any("patch_embed" in name for name in moved) == (trained == "everything")
    projector = {name for name in vision if any(word in name for word in ("merger", "connector", "projector"))}
    if trained != "everything":
        assert moved & vision == (projector if trained == "projector" else set())


@pytest.mark.parametrize("settings", [{"train_projector": True}, {"rank": 2}], ids=["projector", "lora"])
def test_the_sampler_has_the_new_weights_after_an_update(tiny, device, settings):
    def sample(policy):
        request = Request(policy.family.render(ask(noise(56, 112), "?")), [SampleRequest(0, 4)])
        return build_engine(policy, Settings()).generate([request], SamplingSettings())[0][0].logprobs

    policy, fresh = (load_policy(tiny("qwen3_vl"), device=device, **settings) for _ in range(2))
    before = sample(policy)
    update(backend_for(policy), random_groups(policy.family, mixed_rows()))
    fresh.load_state_dict(policy.state_dict())
    assert sample(policy) == pytest.approx(sample(fresh), abs=1e-5)
    assert sample(policy) != pytest.approx(before, abs=1e-2)


@pytest.mark.parametrize("freeze_vision", [True, False])
@pytest.mark.parametrize("rank", [0, 2])
def test_the_reference_stays_the_starting_model(tiny, rank, freeze_vision):
    base = load_policy(tiny("qwen3_vl"))
    policy = load_policy(tiny("qwen3_vl"), rank=rank, freeze_vision=freeze_vision, random_adapters=False)
    backend, groups = backend_for(policy), random_groups(policy.family, mixed_rows())
    expected = logprobs(backend_for(base), groups)
    for _ in range(2):
        assert update(backend, groups)["grad_norm"] > 0
        assert (logprobs(backend, groups) - expected).abs().max() > 0.1
        torch.testing.assert_close(logprobs(backend, groups, reference=True), expected, atol=1e-5, rtol=0)
    assert (backend._reference is None) == (rank > 0 and freeze_vision), "adapters alone need no second model"


def test_the_update_does_not_depend_on_the_pack_size(tiny):
    results = []
    for max_tokens in (1, 4096):
        policy = load_policy(tiny("qwen2_vl"), freeze_vision=False)
        results.append(update(backend_for(policy, max_tokens), random_groups(policy.family, mixed_rows())))
    assert results[0] == pytest.approx(results[1], rel=1e-5)


def test_a_gradient_that_is_not_finite_changes_nothing(tiny):
    policy = load_policy(tiny("qwen2_vl"))
    backend, before, groups = backend_for(policy), snapshot(policy), random_groups(policy.family, mixed_rows()[:1])
    assert update(backend, groups, float("nan"))["optim/skipped"] == 1
    assert not changed(policy, before)
    assert update(backend, groups)["optim/skipped"] == 0


def test_a_loss_that_is_not_finite_changes_nothing_even_if_its_gradient_is(tiny):
    policy = load_policy(tiny("qwen2_vl"))
    backend, groups = backend_for(policy), random_groups(policy.family, mixed_rows()[:1])
    update(backend, groups)
    before = snapshot(policy)
    assert (
        train_on(backend, groups, lambda scores, *_: (scores.logprobs.sum() + torch.inf, {}), 2)["optim/skipped"] == 1
    )
    assert not changed(policy, before)


def test_small_steps_add_up_in_bfloat16(device):
    weight = torch.nn.Parameter(torch.full((4,), 0.0078125, dtype=torch.bfloat16, device=device))
    optimizer = MasterAdamW({"weight": weight}, OptimSettings(lr=5e-7))
    for _ in range(200):  # each is a sixtieth of the gap to the next bfloat16 number
        weight.sum().backward()
        optimizer.step(Rates(5e-7, 0))
    assert optimizer.masters["weight"].tolist() == pytest.approx([0.0078125 - 1e-4] * 4, abs=1e-6)
    assert torch.equal(weight, optimizer.masters["weight"].bfloat16()) and weight[0] < 0.0078125


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.8, 0.6, 0.4]), ("cosine", [1, 0.8828, 0.6, 0.3172])],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(schedule, expected):
    settings = OptimSettings(schedule=schedule, warmup_steps=2, min_lr_ratio=0.2)
    assert [lr_scale(settings, step, 6) for step in range(1, 7)] == pytest.approx([0.5, 1, *expected], abs=1e-4)
