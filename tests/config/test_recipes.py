"""Every recipe runs, with a tiny model in place of its own."""

import json
import re

import pyarrow.parquet as pq
import pytest

from tests.helpers import read_metrics
from vlm_rl.config import compose
from vlm_rl.config.catalog import recipes_in
from vlm_rl.main import train
from vlm_rl.utils.paths import shipped_folder

RECIPES = recipes_in(shipped_folder("recipes"))
STAND_INS = {
    "A3B": "qwen3_vl_moe",
    "Qwen2-VL": "qwen2_vl",
    "Qwen2.5-VL": "qwen2_5_vl",
    "Qwen3-VL": "qwen3_vl",
    "SmolVLM": "idefics3",
}
# SGLang and Megatron's layouts have tests of their own.
ONE_PROCESS = (
    "nproc=1 rollout=embedded rollout.tensor_parallel=1 rollout.placement=auto "
    "backend.tensor_parallel=1 backend.pipeline_parallel=1 backend.expert_parallel=1"
)


def run(model, folder, *overrides):
    small = "trainer.total_steps=2 trainer.groups_per_batch=2 eval.num_episodes=2 sampling.max_new_tokens=4"
    where = [f"model.path={model}", "model.max_pixels=16384", f"output_dir={folder}"]
    train(compose([*small.split(), *ONE_PROCESS.split(), *where, *overrides]))
    return read_metrics(folder)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_and_evaluates(tiny, tmp_path, recipe):
    settings, env = compose([f"+recipe={recipe}"]), recipe.partition("_")[0]
    if settings.backend.name == "megatron":
        pytest.importorskip("megatron.core", reason="install the megatron extra")
    family = next(family for name, family in STAND_INS.items() if name in settings.model.path)
    data = [f"data.{split}='drawn://{env}/{split}?rows=4'" for split in ("train", "val")]
    warm_start = f"trainer.sft_steps={min(settings.trainer.sft_steps, 1)}"
    last = run(tiny(family), tmp_path, f"+recipe={recipe}", warm_start, *data)[-1]
    assert last["step"] == 2 and last["reward/failed"] == 0
    assert last["parity/logprob_mean_abs"] < 0.05  # bfloat16 where there is a GPU
    assert json.loads((tmp_path / "eval.json").read_text())["model"]["episodes"] == 2
    if settings.data.train:
        assert re.search(r"sibling is (\w+)", settings.about)[1] in RECIPES


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_for_several_gpus_samples_with_sglang(recipe):
    settings = compose([f"+recipe={recipe}"])
    assert (settings.rollout.name == "sglang") == (settings.nproc > 1 or settings.backend.name == "megatron")


def test_mixed_envs_are_drawn_by_weight_and_reported_apart(tiny, tmp_path):
    sets = {split: f"['drawn://vqa/{split}?rows=4','drawn://nlvr2/{split}?rows=4']" for split in ("train", "val")}
    mix = "env=mix +env@env.mix.vqa=vqa +env@env.mix.nlvr2=nlvr2 +env.mix.vqa.weight=3 curriculum=adaptive"
    data = [f"data.{split}={sources}" for split, sources in sets.items()]
    run(
        tiny("qwen2_vl"),
        tmp_path,
        *mix.split(),
        *data,
        "eval.num_episodes=-1",
        "algorithm.group_size=1",
        "trainer.total_steps=4",
    )
    assert sorted(pq.read_table(tmp_path / "episodes")["env"].to_pylist()) == ["nlvr2"] * 2 + ["vqa"] * 6
    assert "consistency" in json.loads((tmp_path / "eval.json").read_text())["model"]["by_env"]["nlvr2"]
