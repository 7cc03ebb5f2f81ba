"""oneDNN's products, on any CPU that has it, whether or not it is faster there."""

import pytest
import torch

from tests.helpers import load_policy, mixed_rows, random_groups, relative_error
from tests.reference import Reference
from vlm_rl.models.ops import onednn
from vlm_rl.models.policy import Bundle


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_logprobs_and_gradients_equal_plain_transformers(tiny, monkeypatch, family):
    calls, linear = [], onednn._linear
    monkeypatch.setattr(onednn, "is_faster", lambda: True)
    monkeypatch.setattr(onednn, "_linear", lambda *given: calls.append(1) or linear(*given))
    policy, reference = load_policy(tiny(family), freeze_vision=False), Reference(tiny(family))
    groups = random_groups(policy.family, mixed_rows())
    ours = policy([Bundle(group.prompt, group.episodes) for group in groups], 1.0).logprobs
    rows = [(group.task.row.messages, episode.reply_token_ids) for group in groups for episode in group.episodes]
    theirs = torch.cat([reference.scores(*row)[0] for row in rows])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    (ours.sum() + theirs.sum()).backward()
    expected = dict(reference.model.named_parameters())
    pairs = [(weight.grad.flatten(), expected[name].grad.flatten()) for name, weight in policy.model.named_parameters()]
    assert relative_error(*map(torch.cat, zip(*pairs, strict=True))) < 1e-4 and len(calls) > 30
