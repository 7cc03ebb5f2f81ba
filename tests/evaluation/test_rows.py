"""Which rows are evaluated."""

import pyarrow.parquet as pq
import pytest
import yaml

from tests.helpers import train_colours
from vlm_rl.config import compose, with_rows_of, write_settings
from vlm_rl.errors import UserError


def rows_of(model, folder, *overrides):
    train_colours(model, folder, "eval.num_episodes=3", "trainer.total_steps=1", *overrides)
    return pq.read_table(max((folder / "evaluations").glob("*_model.parquet")))["index"].to_pylist()


def test_every_training_seed_gets_the_same_rows_and_a_resumed_run_keeps_its_own(tiny, tmp_path):
    model = tiny("qwen2_vl")
    usual = rows_of(model, tmp_path / "a")
    assert rows_of(model, tmp_path / "b", "seed=5") == usual
    own = rows_of(model, tmp_path / "c", "seed=5", "eval.seed=5")
    assert own != usual
    assert rows_of(model, tmp_path / "c", "seed=5", "trainer.total_steps=2") == own
    with pytest.raises(UserError, match=r"eval\.seed=5, and keeps its rows"):
        rows_of(model, tmp_path / "c", "seed=5", "eval.seed=6", "trainer.total_steps=3")

    config = yaml.safe_load((tmp_path / "c/config.yaml").read_text())
    del config["eval"]["seed"]  # as an earlier release wrote it, in which `seed` chose the rows
    (tmp_path / "c/config.yaml").write_text(yaml.safe_dump(config))
    assert rows_of(model, tmp_path / "c", "seed=5", "trainer.total_steps=3") == own


def test_a_run_of_a_recipe_that_has_another_drawn_set_now_goes_on_with_its_own(tmp_path):
    released = compose(["+recipe=geospot_ppo", "data=geospot_drawn", "trainer.sft_steps=0"])
    write_settings(released, tmp_path)
    resumed = with_rows_of(tmp_path, compose(["+recipe=geospot_ppo"]))
    assert (resumed.data, resumed.trainer) == (released.data, released.trainer)
