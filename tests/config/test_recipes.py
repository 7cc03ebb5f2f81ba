"""Every recipe runs, with a tiny model in place of its own."""

import json
import re
from functools import cache

import pyarrow.parquet as pq
import pytest

from tests.helpers import read_metrics
from tests.processes import require_miniwob
from vlm_rl.config import compose
from vlm_rl.config.catalog import recipes_in
from vlm_rl.errors import UserError
from vlm_rl.main import train
from vlm_rl.utils.paths import shipped_folder

RECIPES = recipes_in(shipped_folder("recipes"))
STAND_INS = {
    "Qwen3.5-35B": "qwen3_5_moe",
    "Qwen3.5": "qwen3_5",
    "InternVL": "internvl",
    "gemma-3": "gemma3",
    "SmolVLM2": "smolvlm",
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


@cache
def settings_of(recipe):
    return compose([f"+recipe={recipe}"])


def run(model, folder, *overrides):
    small = "trainer.total_steps=2 trainer.groups_per_batch=2 eval.num_episodes=2 sampling.max_new_tokens=4"
    where = [f"model.path={model}", "model.max_pixels=16384", "model.min_pixels=null", f"output_dir={folder}"]
    train(compose([*small.split(), *ONE_PROCESS.split(), *where, *overrides]))
    return read_metrics(folder)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_and_evaluates(tiny, tmp_path, monkeypatch, recipe):
    monkeypatch.setattr("vlm_rl.backends.learner.PARITY_INTERVAL", 1)  # a random model's groups often tie
    settings, env = settings_of(recipe), recipe.partition("_")[0]
    if settings.backend.name == "megatron":
        pytest.importorskip("megatron", reason="install the megatron extra")
    family = next(family for name, family in STAND_INS.items() if name in settings.model.path)
    data = [f"data.{split}='drawn://{env}/{split}?rows=4'" for split in ("train", "val")]
    if env == "miniwob":
        require_miniwob()
        env, data = "gym", ["env.browsers=1", "env.max_steps=2", "algorithm.group_size=2"]
    warm_start = f"trainer.sft_steps={min(settings.trainer.sft_steps, 1)}"
    mini_batches = f"algorithm.mini_batches={min(settings.algorithm.mini_batches, 2)}"
    if recipe == "classify_grpo_zero":
        with pytest.raises(UserError, match=r"needs \d+ tokens.*set sampling.max_new_tokens=\d+"):
            run(tiny(family), tmp_path / "short", f"+recipe={recipe}", *data)
        data.append("sampling.max_new_tokens=16")
    last = run(tiny(family), tmp_path, f"+recipe={recipe}", warm_start, mini_batches, *data)[-1]
    assert last["step"] == 2 and last["reward/failed"] == 0
    assert last["parity/logprob_mean_abs"] < 0.05  # bfloat16 where there is a GPU
    assert json.loads((tmp_path / "eval.json").read_text())["model"]["episodes"] == 2
    if settings.data.train and env != "gym":
        assert re.search(r"full-size recipe is (\w+)", settings.about)[1] in RECIPES


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_for_many_gpus_samples_on_a_server(recipe):
    settings = settings_of(recipe)
    assert (settings.rollout.name != "embedded") == (settings.nproc > 2 or settings.backend.name == "megatron")


@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if recipe.startswith("geo3k_grpo_")])
def test_a_full_size_geo3k_recipe_has_easyr1s_settings_and_names_its_result(recipe):
    settings = settings_of(recipe)
    algorithm, trainer = settings.algorithm, settings.trainer
    assert (trainer.total_steps * algorithm.mini_batches, trainer.groups_per_batch, algorithm.group_size) == (
        240,
        512,
        5,
    )
    assert (algorithm.clip_epsilon, algorithm.clip_epsilon_high, algorithm.dual_clip) == (0.2, 0.3, 3)
    assert (algorithm.normalizer, algorithm.kl_coef, settings.optim.weight_decay) == ("token", 0.01, 0.01)
    assert (settings.model.freeze_vision, settings.model.min_pixels, settings.eval.temperature) == (False, 262144, 0.6)
    assert settings.rollout.memory_fraction == (0.35 if "megatron" in recipe else 0.6)  # or they would not fit
    assert re.search(r"from 0\.\d\d to 0\.\d\d", settings.about)


@pytest.mark.parametrize(
    ("override", "expected"),
    [("rollout=embedded", (None, 3)), ("rollout.url=http://127.0.0.1:1", (None, 3)), ("algorithm=sapo", (0.6, None))],
)
def test_a_geo3k_recipes_settings_give_way_to_another_engine_or_algorithm(override, expected):
    settings = compose(["+recipe=geo3k_grpo_qwen25vl_7b", override])
    assert (settings.rollout.memory_fraction, settings.algorithm.dual_clip) == expected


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


def test_a_recipe_of_an_earlier_config_dir_is_not_found_in_a_later_one(tmp_path):
    for folder in ("earlier", "later"):
        (tmp_path / folder).mkdir()
    (tmp_path / "earlier/mine.yaml").write_text("seed: 3\n")
    for _ in range(2):
        assert compose(["+recipe=mine"], config_dir=str(tmp_path / "earlier")).seed == 3
        with pytest.raises(UserError, match="recipe/mine"):
            compose(["+recipe=mine"], config_dir=str(tmp_path / "later"))


def test_stored_values_of_an_earlier_call_are_not_a_recipe_in_a_later_one(tmp_path):
    (tmp_path / "stored.yaml").write_text("seed: 3\n")
    for _ in range(2):
        assert compose(["+recipe=stored"], config_dir=str(tmp_path)).seed == 3
        assert compose([], config_dir=str(tmp_path), base={"seed": 4}).seed == 4
    compose([], base={"seed": 4})
    with pytest.raises(UserError, match="recipe/stored"):
        compose(["+recipe=stored"])
