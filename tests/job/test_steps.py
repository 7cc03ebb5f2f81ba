"""How many steps of each kind a run takes."""

import pytest

from tests.helpers import read_metrics, train_colours
from vlm_rl.config import compose


@pytest.mark.parametrize("recipe", ["classify_grpo", "geospot_grpo", "geo3k_grpo", "zoom_grpo"])
@pytest.mark.parametrize("total", [2, 8])
def test_a_shortened_recipe_keeps_both_kinds_of_step(recipe, total):
    assert 0 < compose([f"+recipe={recipe}", f"trainer.total_steps={total}"]).trainer.sft_steps < total


def test_epochs_follow_the_warm_start_and_the_run_says_so(tiny, tmp_path, caplog):
    caplog.set_level("INFO")
    options = ["trainer.epochs=1", "trainer.sft_steps=3", "trainer.groups_per_batch=4", "algorithm=grpo"]
    train_colours(tiny("qwen2_vl"), tmp_path / "run", *options)
    assert [step["reward/mean"] is None for step in read_metrics(tmp_path / "run")] == [True] * 3 + [False] * 2
    assert "5 steps: 3 supervised steps, and 2 RL steps with grpo" in caplog.text


def test_steps_on_the_command_line_beat_a_recipes_epochs(tmp_path):
    (tmp_path / "mine.yaml").write_text("# @package _global_\ntrainer: {epochs: 15}")
    assert compose(["+recipe=mine"], config_dir=str(tmp_path)).trainer.epochs == 15
    assert compose(["+recipe=mine", "trainer.total_steps=2"], config_dir=str(tmp_path)).trainer.epochs is None
