"""`+check.gpu_memory_gb`, with published shapes and no weights. `tests/simulated_gpu` tests the peaks' accuracy."""

import re

import pytest

from vlm_rl.check import check
from vlm_rl.config import compose
from vlm_rl.errors import UserError
from vlm_rl.testing.random_models import write_real_shape

FULL = ("+recipe=geospot_ppo_qwen3vl_4b", "nproc=1")
LORA = ("+recipe=vqa_grpo_qwen3vl_4b",)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return {name: write_real_shape(name, tmp_path_factory.mktemp(name)) for name in ("qwen3-vl-4b", "qwen2.5-vl-7b")}


@pytest.fixture
def run(shapes, capsys):
    def run(*overrides, shape="qwen3-vl-4b"):
        capsys.readouterr()
        check(compose([*overrides, f"model.path={shapes[shape]}"]))
        return capsys.readouterr().out

    return run


def gib(shown, label):
    return float(re.search(rf"{label} +([\d.,]+) GiB", shown)[1].replace(",", ""))


def test_a_run_that_fits_gets_every_figure_without_a_gpu_weights_or_data(run):
    shown = run(*LORA, "+check.gpu_memory_gb=24", "model.device=cuda")
    assert gib(shown, "start-up") == pytest.approx(4.44e9 * 2 / 2**30, rel=0.06)
    assert gib(shown, "start-up") < min(gib(shown, "sampling"), gib(shown, "update")) and "It fits" in shown
    assert gib(shown, "the base model") == pytest.approx(8.3, abs=0.1) and gib(shown, "disk") > 8.3
    assert "which is assumed" in shown and "ready to train" not in shown


def test_sampling_counts_the_engines_cache(run):
    small, large = (run(*LORA, "+check.gpu_memory_gb=24", f"rollout.kv_cache_mb={mb}") for mb in (3072, 7168))
    assert gib(large, "sampling") - gib(small, "sampling") == pytest.approx(4, abs=0.15)


def test_the_host_holds_the_optimisers_state_while_a_checkpoint_is_written(run):
    shown = run("+recipe=geo3k_grpo_qwen25vl_7b", "+check.gpu_memory_gb=80", shape="qwen2.5-vl-7b")
    assert gib(shown, "writing a checkpoint") == pytest.approx(62, abs=1)
    assert gib(shown, r"5 checkpoint\(s\)") == pytest.approx(5 * 1.5 * 62, rel=0.02)


@pytest.mark.parametrize(
    ("job", "gb", "expected"),
    [
        (FULL, 24, ["backend.cpu_offload=true", "model.lora.rank=16", "model.quantization=nf4", "nproc="]),
        ((*LORA, "backend.gradient_checkpointing=false"), 24, ["backend.gradient_checkpointing=true"]),
        ((*LORA, "rollout.kv_cache_mb=4096"), 16, ["rollout.kv_cache_mb="]),
        ((*LORA, "rollout=vllm", "nproc=2", "rollout.memory_fraction=0.2"), 24, ["rollout.memory_fraction="]),
    ],
)
def test_a_run_that_does_not_fit_fails_and_every_suggestion_fits(run, job, gb, expected):
    with pytest.raises(UserError, match="does not fit") as error:
        run(*job, f"+check.gpu_memory_gb={gb}")
    suggestions = re.findall(r"^  (.*?)  # peak", str(error.value), re.MULTILINE)
    assert len(suggestions) == len(expected)
    for suggestion, part in zip(suggestions, expected, strict=True):
        assert part in suggestion and "It fits" in run(*job, f"+check.gpu_memory_gb={gb}", *suggestion.split())


def test_it_says_so_when_nothing_fits(run):
    with pytest.raises(UserError, match=r"(?s)No override was found.*Even with .* the peak is "):
        run(*LORA, "+check.gpu_memory_gb=2")


def test_the_plan_is_for_the_longest_episode_of_the_data(run):
    data = [f"data.{split}='drawn://zoom/{split}?rows=2'" for split in ("train", "val")]
    shown = run("+recipe=zoom_grpo_qwen3vl_4b", *data, "+check.gpu_memory_gb=24")
    longest = max(re.findall(r"prompt tokens: .* max ([\d,]+)", shown), key=lambda one: int(one.replace(",", "")))
    assert re.search(
        rf"up to {longest} prompt tokens .* 512 reply tokens and [\d,]+ of observations, in 8 turns", shown
    )


def test_a_gpu_job_is_not_compared_with_a_laptops_memory(run, monkeypatch):
    monkeypatch.setattr("vlm_rl.check.hardware.host_memory", lambda: 16 << 30)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    shown = run(
        *LORA,
        "model.lora.rank=0",
        "nproc=2",
        *(f"data.{split}='drawn://vqa/{split}?rows=2'" for split in ("train", "val")),
    )
    assert "2 GPU(s) of 80.0 GiB" in shown and "+check.gpu_memory_gb=N" in shown and "does not fit" not in shown
