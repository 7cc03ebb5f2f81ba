"""Users' functions, views and callbacks take the same steps under every layout."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.helpers import Jobs, colour_overrides, read_metrics, without_times
from tests.processes import require
from vlm_rl.config import compose
from vlm_rl.job.launch import launch
from vlm_rl.testing.random_models import write_tiny_model

MINE = Path(__file__).with_name("users_grpo.py")
COMMON = "trainer.groups_per_batch=3 algorithm.ppo_epochs=2 optim.eps=1e-3 optim.lr=3e-3 model.max_pixels=3136"
CASES = {
    "built_in": "algorithm=grpo",
    "users": f"algorithm=grpo algorithm.policy_loss={MINE}:loss +algorithm.loss_options.epsilon=0.2 "
    f"algorithm.advantage={MINE}:advantage +trainer.callbacks.counts._target_={MINE}:Counts",
    "papo": "algorithm=papo +algorithm.views.masked.gradient=true model.freeze_vision=false "
    "+algorithm.loss_options.perception_coef=0.5 backend.max_tokens_per_pack=100",
    "distill": "algorithm=gdpo algorithm.teacher={teacher} eval.num_episodes=3 model.lora.rank=2 "
    "+algorithm.views.start.model=reference +algorithm.views.start.images=vlm_rl.algorithms.papo.mask_patches",
    "warm_start": "algorithm=grpo trainer.sft_steps=1 trainer.total_steps=3 model.freeze_vision=false",
    "warm_start_lora": "algorithm=grpo trainer.sft_steps=1 trainer.total_steps=3 model.lora.rank=2",
}
LAYOUTS = {
    "one": (1, ""),
    "fsdp": (2, ""),
    "megatron": (4, "backend=megatron backend.tensor_parallel=2 backend.pipeline_parallel=2"),
}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    root, done = tmp_path_factory.mktemp("hooks"), set()
    model, teacher = tiny("qwen3_vl", num_hidden_layers=2), write_tiny_model("qwen3_vl", root / "teacher", seed=1)

    def settings(case, layout, *more):
        overrides = f"{CASES[case].format(teacher=teacher)} {COMMON} {LAYOUTS[layout][1]}".split()
        return compose(colour_overrides(model, root / f"{case}_{layout}", *overrides, *more))

    def metrics(case, layout):
        require(layout != "megatron" or find_spec("megatron"), "install the megatron extra")
        if layout not in done:
            stopped = [settings("users", layout, "trainer.total_steps=1")]
            stopped += [settings("warm_start", layout, "trainer.total_steps=2")] * (layout != "one")
            jobs = Jobs(stopped + [settings(one, layout) for one in CASES])
            launch(jobs, replace(jobs[0], nproc=LAYOUTS[layout][0]))
            done.add(layout)
        return without_times(read_metrics(root / f"{case}_{layout}"))

    return metrics


@pytest.mark.parametrize("layout", LAYOUTS)
def test_grpo_written_by_a_user_takes_the_built_in_ones_steps(runs, layout):
    expected, actual = runs("built_in", "one"), runs("users", layout)
    assert all(step["grad_norm"] > 0.1 for step in expected) and any(step["policy/clip_fraction"] for step in expected)
    for key in ("grad_norm", "loss/total", "loss/kl", "reward/mean"):
        assert [step[key] for step in actual] == pytest.approx([step[key] for step in expected], rel=1e-3, abs=1e-5)
    assert actual[0]["ratio"] != 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_callbacks_numbers_are_averaged_and_each_rank_resumes_its_own_state(runs, layout):
    ranks = LAYOUTS[layout][0]
    assert [step["rows_here"] for step in runs("users", layout)] == [3 / ranks, 6 / ranks]


@pytest.mark.parametrize("layout", ["fsdp", "megatron"])
@pytest.mark.parametrize("case", ["papo", "distill"])
def test_views_do_not_depend_on_the_layout(runs, case, layout):
    for expected, actual in zip(runs(case, "one"), runs(case, layout), strict=True):
        assert expected[f"{case}/kl"] > 0.01
        assert actual == pytest.approx(expected, rel=2e-3, abs=5e-5)


@pytest.mark.parametrize("layout", ["fsdp", "megatron"])
@pytest.mark.parametrize("case", ["warm_start", "warm_start_lora"])
def test_the_reference_after_a_warm_start_does_not_depend_on_the_layout(runs, case, layout):
    expected, actual = ([step["loss/kl"] for step in runs(case, one)[1:]] for one in ("one", layout))
    assert min(expected) > 1e-7 and actual == pytest.approx(expected, rel=1e-2)
