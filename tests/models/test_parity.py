"""Sampler and trainer against plain transformers, row by row."""

import pytest
import torch

from tests.helpers import (
    FAST_FAMILIES,
    PLAIN_FAMILIES,
    ask,
    group_of,
    load_policy,
    mixed_rows,
    noise,
    random_groups,
    relative_error,
)
from tests.reference import Reference
from vlm_rl.backends.micro_batches import micro_batches
from vlm_rl.job.build import build_engine
from vlm_rl.models.ops.kernels import recompute_layers
from vlm_rl.models.policy import Bundle
from vlm_rl.rollout.engine import Request, SampleRequest
from vlm_rl.settings import SamplingSettings, Settings
from vlm_rl.types import Message

TEMPERATURE = 0.8


def reference_for(policy, folder, device):
    """The same weights in a model of transformers' own; with LoRA, in peft's own wrapper."""
    reference = Reference(folder, device=device)
    if config := getattr(policy.model, "peft_config", None):
        from peft import get_peft_model

        get_peft_model(reference.model, config["default"])
        reference.model.load_state_dict(policy.model.state_dict())
    reference.model.requires_grad_(True)
    return reference


def objective(logprobs, entropy):
    """Every token weighs differently, so that a swap of two shows in the gradient."""
    weights = torch.linspace(-1, 2, len(logprobs), device=logprobs.device)
    return (weights * logprobs).sum() + 0.3 * (weights * entropy).sum()


def reference_scores(reference, groups):
    rows = [
        reference.scores(group.task.row.messages, episode.reply_token_ids, TEMPERATURE)
        for group in groups
        for episode in group.episodes
    ]
    return tuple(torch.cat(column) for column in zip(*rows, strict=True))


def bundles_of(groups):
    return [Bundle(group.prompt, group.episodes) for group in groups]


def assert_trainer_matches(policy, reference, rows, tolerance=1e-4):
    groups = random_groups(policy.family, rows)
    scores = policy(bundles_of(groups), TEMPERATURE)
    logprobs, entropy = reference_scores(reference, groups)
    torch.testing.assert_close(scores.logprobs, logprobs, atol=tolerance, rtol=0)
    torch.testing.assert_close(scores.entropy, entropy, atol=tolerance, rtol=0)

    objective(scores.logprobs, scores.entropy).backward()
    objective(logprobs, entropy).backward()
    assert_gradients_match(gradients_of(policy), reference, tolerance)


def gradients_of(policy):
    return {name: ours.grad for name, ours in policy.model.named_parameters() if ours.requires_grad}


def assert_gradients_match(gradients, reference, tolerance=1e-4):
    theirs = dict(reference.model.named_parameters())
    pairs = {name: (ours, theirs[name].grad) for name, ours in gradients.items()}
    largest = max(float(expected.norm()) for _, expected in pairs.values() if expected is not None)
    for name, (actual, expected) in pairs.items():
        # A key's bias has no gradient but rounding noise, since softmax ignores a shift.
        if expected is not None and expected.norm() > 1e-5 * largest:
            assert relative_error(actual, expected) < tolerance, name


def assert_sampler_matches(policy, reference, rows, tolerance=1e-4):
    requests = [
        Request(policy.family.render(row), [SampleRequest(seed, 3 + 2 * seed) for seed in range(2)]) for row in rows
    ]
    completions = build_engine(policy, Settings()).generate(requests, SamplingSettings(TEMPERATURE))
    for row, group in zip(rows, completions, strict=True):
        for completion in group:
            with torch.no_grad():
                expected, _ = reference.scores(row, completion.token_ids, TEMPERATURE)
            torch.testing.assert_close(torch.tensor(completion.logprobs), expected.cpu(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("rank", [0, 2], ids=["full", "lora"])
@pytest.mark.parametrize("freeze_vision", [True, False], ids=["frozen_vision", "trained_vision"])
@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_logprobs_and_gradients_equal_plain_transformers(tiny, device, family, freeze_vision, rank):
    policy = load_policy(tiny(family), rank=rank, freeze_vision=freeze_vision, device=device)
    reference = reference_for(policy, tiny(family), device)
    assert policy.trains_vision != freeze_vision
    assert_sampler_matches(policy, reference, mixed_rows())
    assert_trainer_matches(policy, reference, mixed_rows())


def rows_with_system_prompts():
    """Two kinds, one row with none, and one whose whole text is the beginning of another's."""
    first, second = (Message("system", (text * 12,)) for text in ("Look with care. ", "Say where it is! "))
    two, none, one, three = mixed_rows()
    return [
        (first, *two),
        (second, *one),
        none,
        (first, *three),
        (second, *two),
        (first, *none[1:]),
        (first, *none[1:]),
    ]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "idefics3", "gemma3"])
def test_text_that_groups_share_is_computed_once_and_changes_nothing(tiny, device, family):
    policy, rows, tokens = load_policy(tiny(family), freeze_vision=False, device=device), rows_with_system_prompts(), []
    reference = reference_for(policy, tiny(family), device)
    assert_sampler_matches(policy, reference, rows)
    assert_trainer_matches(policy, reference, rows)

    groups = [group_of(policy.family, row, [[5]]) for row in rows]
    system = min(len(policy.family.chat.encode(row[0].content[0].strip())) for row in rows[:2])
    budget = sum(len(group.prompt) + 1 for group in groups) - 4 * system
    [bundles] = micro_batches(bundles_of(groups), budget, policy.family.placeholder_ids)
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(len(ids[0])))
    policy(bundles, 1.0)
    build_engine(policy, Settings()).generate(
        [Request(one.prompt, [SampleRequest(0, 1)]) for one in groups], SamplingSettings()
    )
    assert tokens[0] == sum(tokens[1:]) <= budget


@pytest.mark.parametrize("family", PLAIN_FAMILIES)
def test_other_models_take_the_plain_path_and_say_so(tiny, device, family, caplog):
    policy = load_policy(tiny(family), freeze_vision=False, device=device)
    assert "slower plain path" in caplog.text
    reference = reference_for(policy, tiny(family), device)
    assert_sampler_matches(policy, reference, mixed_rows())
    assert_trainer_matches(policy, reference, mixed_rows())


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "idefics3", "gemma3", "llava"])
def test_gradient_checkpointing_recomputes_and_changes_nothing(tiny, device, family):
    policy = load_policy(tiny(family), freeze_vision=False, device=device)
    recompute_layers(policy.model)
    calls = []
    policy.model.get_decoder().layers[0].input_layernorm.register_forward_hook(
        lambda *_: calls.append(torch._C._current_graph_task_id())
    )
    assert_trainer_matches(policy, reference_for(policy, tiny(family), device), mixed_rows())
    assert any(task != -1 for task in calls), "no layer ran again during the backward pass"


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
@pytest.mark.parametrize("max_tokens", [1, 100, 200])
def test_any_order_and_micro_batch_size_gives_each_row_its_own_images(tiny, family, max_tokens):
    policy = load_policy(tiny(family))
    groups = random_groups(policy.family, [mixed_rows()[index] for index in (3, 1, 0, 2)])
    with torch.no_grad():
        batches = list(micro_batches(bundles_of(groups), max_tokens))
        actual = torch.cat([policy(batch, TEMPERATURE).logprobs for batch in batches])
        expected, _ = reference_scores(Reference(tiny(family)), groups)
    assert len(batches) > 1
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rank", [0, 2], ids=["full", "lora"])
@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_a_batch_of_three_or_four_is_not_mistaken_for_rope_axes(tiny, family, count, rank):
    policy = load_policy(tiny(family), rank=rank)
    reference = reference_for(policy, tiny(family), "cpu")
    row = ask(noise(56, 112), "Tall?")
    requests = [Request(policy.family.render(row), [SampleRequest(0, 4)])] * count
    for [completion] in build_engine(policy, Settings()).generate(requests, SamplingSettings()):
        expected, _ = reference.scores(row, completion.token_ids)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("fused_kernels", [False, True], ids=["stock", "fused"])
@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_bfloat16_is_as_close_to_float32_as_transformers_own_bfloat16(tiny, family, fused_kernels):
    if fused_kernels:
        pytest.importorskip("liger_kernel")
    policy = load_policy(
        tiny(family), device="cuda", dtype="bfloat16", freeze_vision=False, fused_kernels=fused_kernels
    )
    exact = reference_for(policy, tiny(family), "cuda")
    rounded = Reference(tiny(family), type(exact.model).from_pretrained(tiny(family), dtype=torch.bfloat16), "cuda")
    groups = random_groups(policy.family, mixed_rows())
    scores = policy(bundles_of(groups), TEMPERATURE)

    def outcome(model, logprobs, entropy):
        objective(logprobs.float(), entropy.float()).backward()
        return logprobs.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    ours = outcome(policy.model, scores.logprobs, scores.entropy)
    truth, theirs = (outcome(one.model, *reference_scores(one, groups)) for one in (exact, rounded))
    for actual, expected, usual in zip(ours, truth, theirs, strict=True):
        assert relative_error(actual, expected) < 2.5 * relative_error(usual, expected)

    requests = [Request(group.prompt, [SampleRequest(0, 150)]) for group in groups]
    for group, [completion] in zip(
        groups, build_engine(policy, Settings()).generate(requests, SamplingSettings()), strict=True
    ):
        expected, usual = (
            one.scores(group.task.row.messages, completion.token_ids)[0].cpu() for one in (exact, rounded)
        )
        error = (torch.tensor(completion.logprobs) - expected).abs().mean()
        assert error < max(0.05, 1.5 * (usual - expected).abs().mean())  # rounding can change a token's experts
