import multiprocessing
import re
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import ask, group_of, load_policy, noise
from vlm_rl.bench import limit
from vlm_rl.bench.__main__ import benchmark
from vlm_rl.bench.ablations import ABLATIONS
from vlm_rl.bench.workload import NEW, QUESTION, SEEN, Workload
from vlm_rl.models.policy import Bundle


def test_the_benchmark_gives_both_sides_the_same_tokens(tiny, tmp_path, monkeypatch):
    pytest.importorskip("trl", reason="install the bench extra")
    context = multiprocessing.get_context("forkserver")  # it starts the sides sooner
    context.set_forkserver_preload(["vlm_rl.job.build"])
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: context)
    work = {"model": tiny("idefics3"), "groups": 1, "group_size": 2, "new_tokens": 3, "image_size": 64}
    lines = list(benchmark(tmp_path, ["step", "seen", "ablations", "sampling"], 1, True, False, **work))
    tokens = [line.split()[-3:] for line in lines if re.match(f"(vlm_rl|TRL), ({NEW}|{SEEN})", line)]
    assert len(tokens) == 3 and tokens[0] == tokens[1] == tokens[2] and tokens[0][-1] == "3"
    text = "\n".join(lines)
    assert all(f"without {name}" in text for name in ABLATIONS)
    assert text.count("of the limit") == text.count("as fast as TRL") == text.count("as fast as generate") == 2


def test_the_limit_is_a_little_under_the_arithmetic_that_an_update_really_does(tiny):
    policy, image = load_policy(tiny("qwen2_vl"), freeze_vision=False), noise(56, 56)
    work = Workload("", False, "cpu", "float32", groups=1, group_size=2, new_tokens=4, image_size=56, train_vision=True)
    group = group_of(policy.family, ask(image, QUESTION), [[50, 51, 52, 53], [54, 55, 56, 57]])
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        torch.sum(policy([Bundle(group.prompt, group.episodes)], 1.0).logprobs).backward()
    needed = limit.needed_flops(policy, work, image)[NEW]
    assert 0.85 < needed["update_flops"] / counter.get_total_flops() < 1.05
    frozen = limit.needed_flops(policy, replace(work, train_vision=False), image)
    assert frozen[SEEN]["flops"] < frozen[NEW]["flops"] < needed["flops"]
