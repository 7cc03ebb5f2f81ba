"""The commands as users type them, in a folder outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.helpers import read_metrics, write_colours
from vlm_rl.config import compose
from vlm_rl.sample import sample

ROOT = Path(__file__).parents[1]


def command(folder, module, *arguments, flags=()):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    line = [sys.executable, *flags, "-m", module, *map(str, arguments)]
    return subprocess.run(line, cwd=folder, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)


def test_help_lists_the_recipes_without_importing_torch(tmp_path):
    (tmp_path / "mine.yaml").write_text("about: My own.\nseed: 3\n")
    result = command(tmp_path, "vlm_rl.main", "--config-dir", ".", "--help", flags=["-X", "importtime"])
    assert result.returncode == 0 and "geospot_ppo " in result.stdout and "My own" in result.stdout
    assert "  backend: fsdp, megatron\n" in result.stdout
    assert " torch" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+recipe=geospot_ppo optim.lrr=1", "Did you mean optim.lr?"),
        ("+recipe=geospot_ppo data.train=missing.parquet", "missing.parquet"),
        ("+recipe=geospot_ppo_qwen3vl_4b", "data.train is not set"),
        ("--multirun +recipe=geospot_ppo algorithm=ppo,grpo algorithm.gamma=0.9", "in the job with"),
    ],
)
def test_a_mistake_ends_in_a_few_lines_before_torch_is_imported(tmp_path, arguments, message):
    result = command(tmp_path, "vlm_rl.main", *arguments.split(), flags=["-X", "importtime"])
    said = [line for line in result.stderr.splitlines() if not line.startswith("import time")]
    assert result.returncode == 2 and message in said[-1] and len(said) < 5
    assert " torch" not in result.stderr


def test_a_sweep_over_a_users_own_recipe_and_reward(tiny, tmp_path):
    write_colours(tmp_path / "colours.parquet")
    (tmp_path / "mine.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info):\n    return 0.25\n"
    )
    recipe = {
        "defaults": [{"override /env": "custom"}, {"override /algorithm": "grpo"}],
        "env": {"rewards": {"mine": {"_target_": "mine.py:compute_score"}}},
        "model": {"path": tiny("qwen2_vl")},
        "data": {"train": "colours.parquet", "val": "colours.parquet"},
        "trainer": {"total_steps": 1, "groups_per_batch": 2},
        "sampling": {"max_new_tokens": 2},
    }
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine.yaml").write_text(yaml.safe_dump(recipe))
    own = ["--config-dir", "recipes", "+recipe=mine"]
    result = command(tmp_path, "vlm_rl.main", *own, "algorithm=ppo,grpo", "output_dir=sweep", "--multirun")
    assert result.returncode == 0, result.stderr
    for job, algorithm in enumerate(["ppo", "grpo"]):
        folder = tmp_path / f"sweep/{job}"
        assert yaml.safe_load((folder / "config.yaml").read_text())["algorithm"]["name"] == algorithm
        assert read_metrics(folder)[0]["reward/mine"] == 0.25
        assert f"+recipe=mine algorithm={algorithm} output_dir={folder}" in result.stderr

    (tmp_path / "replies.jsonl").write_text('{"index": 3, "reply": "b"}\n')
    result = command(
        tmp_path, "vlm_rl.eval", *own, "eval.replies=replies.jsonl", "output_dir=graded", flags=["-X", "importtime"]
    )
    assert " torch" not in result.stderr
    assert json.loads((tmp_path / "graded/eval.json").read_text())["model"]["reward"] == 0.25


def test_a_command_that_writes_no_folder_is_not_given_the_working_one(tmp_path):
    script = "from vlm_rl.config import run_command\nrun_command(lambda s: print(s.output_dir), '', False)\n"
    (tmp_path / "show.py").write_text(script)
    assert command(tmp_path, "show").stdout == "None\n"


def test_sample_shows_replies_with_their_rewards(tiny, capsys):
    overrides = ["data.val='drawn://vqa/val?rows=4'", "trainer.groups_per_batch=2", "algorithm.group_size=3"]
    sample(compose(["+recipe=vqa_grpo", f"model.path={tiny('qwen2_vl')}", *overrides]))
    shown = capsys.readouterr().out
    assert shown.count("truth: ") == 2 and shown.count("(accuracy ") == 6
