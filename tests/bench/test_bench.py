import json
import os
import runpy
import shutil
import sys
from dataclasses import replace
from functools import cache
from multiprocessing.connection import Connection
from statistics import median
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from tests.helpers import ask, group_of, load_policy, noise
from tests.processes import ROOT, forked
from tests.reference import Reference
from vlm_rl.bench import limit, plain_side
from vlm_rl.bench.__main__ import main
from vlm_rl.bench.ablations import ABLATIONS
from vlm_rl.bench.images_once import encode_images_once
from vlm_rl.bench.sides import SideProcess
from vlm_rl.bench.workload import NEW, QUESTION, SEEN, Workload
from vlm_rl.models.policy import Bundle
from vlm_rl.testing.random_models import write_real_shape

SMALL = "--groups 2 --group-size 2 --new-tokens 3 --image-size 64 --steps 1"


def run_side(script, pipe):
    limit.matmul_rate = cache(limit.matmul_rate)  # it takes longer than a tiny step
    sys.argv = [script, str(os.dup(pipe.fileno()))]
    runpy.run_path(script, run_name="__main__")


def fork_side(command, pass_fds, **_):
    with Connection(os.dup(*pass_fds)) as pipe:
        process = forked(run_side, command[-2], pipe)
    return SimpleNamespace(kill=process.kill, wait=lambda: process.join() or process.exitcode)


@pytest.fixture
def fork_sides(monkeypatch):
    """fork_sides(which) has the fork server start those sides, in place of new interpreters."""

    def fork(which):
        def start(side, work, *rest):
            if not which(side, work):
                return SideProcess(side, work, *rest)
            with mock.patch("subprocess.Popen", fork_side):
                return SideProcess(side, work, *rest)

        monkeypatch.setattr("vlm_rl.bench.run.SideProcess", start)

    return fork


def saved(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def bench(folder, model, options):
    main([*SMALL.split(), "--model", model, "--output", str(folder / "out.jsonl"), *options.split()])
    records = saved(folder)
    steps = {(one["part"], one["side"]): one for one in records if one.get("kind") in (NEW, SEEN)}
    return steps, "\n".join(record["line"] for record in records)


def test_the_benchmark_gives_trl_the_same_tokens(tiny, tmp_path, fork_sides):
    pytest.importorskip("trl", reason="install the bench extra")
    fork_sides(lambda side, _: side.module != "trl_side")
    steps, text = bench(tmp_path, tiny("idefics3"), "--parts step seen ablations sampling")
    assert len(steps) == 4 and len({(step["tokens"], step["reply_tokens"]) for step in steps.values()}) == 1
    assert all(f"without {name}" in text for name in ABLATIONS)
    assert (
        text.count("as fast as TRL (images once)") == text.count("as fast as generate") == 2 and "of the limit" in text
    )


def test_uneven_replies_meet_plain_transformers_and_many_turns_meet_another_checkout(tiny, tmp_path, fork_sides):
    fork_sides(lambda _, work: work.length_sigma)  # both sides of `turns` start as they do for a user
    for folder in ("vlm_rl", "conf", "recipes"):
        shutil.copytree(ROOT / folder, tmp_path / "other" / folder)
    steps, text = bench(tmp_path, tiny("qwen2_5_vl"), f"--parts geo3k turns --profile --against {tmp_path}/other")
    assert steps["geo3k", "vlm_rl"]["easyr1_flops"] == steps["geo3k", "transformers (images once)"]["easyr1_flops"]
    assert steps["turns", "vlm_rl"]["reply_tokens"] == steps["turns", "other"]["reply_tokens"] == 8 * 3
    assert "as fast as transformers (images once)" in text and "as fast as other" in text
    assert "aten::" in (tmp_path / "out.geo3k.txt").read_text()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raise MemoryError('too much')", "MemoryError: too much"),
        ("import os; os.kill(os.getpid(), 9)", "probably out of memory"),
    ],
)
def test_a_side_that_fails_leaves_the_others_results(tiny, tmp_path, fork_sides, fault, reason):
    fork_sides(lambda side, _: not side.checkout)
    (tmp_path / "broken/vlm_rl/bench").mkdir(parents=True)
    (tmp_path / "broken/vlm_rl/__init__.py").write_text(fault)
    with pytest.raises(SystemExit):
        bench(tmp_path, tiny("qwen2_vl"), f"--parts system --against {tmp_path}/broken")
    records = saved(tmp_path)
    assert [reason in one["error"] for one in records if "error" in one] == [True]
    assert [one["prompt_tokens"] > 500 for one in records if one.get("kind") == NEW] == [True]


def test_a_part_is_stopped_at_its_time_limit_and_the_next_one_starts(tiny, tmp_path):
    with pytest.raises(SystemExit):
        bench(tmp_path, tiny("qwen2_vl"), "--parts long sampling --without-trl --new-tokens 100000 --time-limit 1")
    assert [(one["part"], one["error"]) for one in saved(tmp_path) if "error" in one] == [
        (part, "it reached its time limit") for part in ("long", "sampling")
    ]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_the_plain_baseline_reads_what_transformers_processor_gives(tiny, family):
    reference, image = Reference(tiny(family)), noise(60, 90)
    inputs = plain_side.padded_inputs(reference.model, load_policy(tiny(family)).family, [image], 1)
    expected = reference.inputs(ask(image, QUESTION))
    torch.testing.assert_close(reference.model(**inputs).logits, reference.model(**expected).logits)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_the_baseline_encodes_each_distinct_image_once_with_the_same_results(tiny, family):
    model, images = Reference(tiny(family)).model, [noise(60, 90), noise(60, 90).rotate(180)]
    inputs = plain_side.padded_inputs(model, load_policy(tiny(family)).family, images, 3)
    tower, sizes = model.get_encoder(modality="image"), []
    first = next(module for module in tower.modules() if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d))
    first.register_forward_hook(lambda _, arguments, __: sizes.append(len(arguments[0])))

    def results():
        logits = model.requires_grad_()(**inputs).logits
        return logits, torch.autograd.grad(logits.square().mean(), first.weight)

    expected = results()
    encode_images_once(model)
    torch.testing.assert_close(results(), expected)
    assert sizes[0] == 3 * sizes[1]


def test_easyr1s_count_for_qwen25_vl_3b(tmp_path):
    config = AutoConfig.from_pretrained(write_real_shape("qwen2.5-vl-3b", tmp_path)).get_text_config()
    weights = 36 * (3 * 2048 * 11008 + 2 * 2048 * (2048 + 256)) + 2 * 151936 * 2048
    flops = 6 * weights * 1500 + 12 * (1000**2 + 500**2) * 2048 * 36
    assert limit.easyr1_counts(config, [1000, 500]) == {"tokens": 1500, "easyr1_flops": flops}


def test_uneven_replies_have_their_median_and_a_long_tail():
    lengths = Workload("", False, "cpu", "float32", 2, 8, 200, 64, length_sigma=0.7).reply_lengths()
    assert abs(median(lengths) - 200) < 2 and max(lengths) > 700 and lengths != sorted(lengths)


def test_the_limit_is_a_little_under_the_arithmetic_that_an_update_really_does(tiny, monkeypatch):
    monkeypatch.setattr(
        "vlm_rl.models.ops.onednn.is_faster", lambda: False
    )  # torch's counter does not know its products
    policy, image = load_policy(tiny("qwen2_vl"), freeze_vision=False), noise(56, 56)
    work = Workload("", False, "cpu", "float32", groups=1, group_size=2, new_tokens=4, image_size=56, train_vision=True)
    group = group_of(policy.family, ask(image, QUESTION), [[50, 51, 52, 53], [54, 55, 56, 57]])
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        torch.sum(policy([Bundle(group.prompt, group.episodes)], 1.0).logprobs).backward()
    needed = limit.needed_flops(policy, work, image)[NEW]
    assert 0.85 < needed["update_flops"] / counter.get_total_flops() < 1.05
    frozen = limit.needed_flops(policy, replace(work, train_vision=False), image)
    assert frozen[SEEN]["flops"] < frozen[NEW]["flops"] < needed["flops"]
