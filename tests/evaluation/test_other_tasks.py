"""A validation set that another env scores."""

import json

import pyarrow.parquet as pq
import pytest

import vlm_rl
from tests.helpers import colour_overrides, train_colours, write_colours
from vlm_rl.config import compose
from vlm_rl.errors import UserError


def test_training_and_evaluation_score_each_set_with_its_own_env(tiny, tmp_path):
    val, run = write_colours(tmp_path / "val.parquet", height=57), tmp_path / "run"
    sets = [f"+data.val_sets.same={val}", f"+data.val_sets.other={val}", "+eval.envs.other=classify"]
    overrides = [*sets, f"data.val={val}", "eval.num_episodes=-1"]
    train_colours(tiny("idefics3"), run, *overrides, "trainer.sft_steps=1")
    results = json.loads((run / "eval.json").read_text())
    for own in results.values():
        assert "reward/colour" in own["val_sets"]["same"] and "accuracy" not in own["val_sets"]["same"]
        assert "accuracy" in own["val_sets"]["other"] and "reward/colour" not in own["val_sets"]["other"]
    other = results["model"]["val_sets"]["other"]
    assert other["differences"].keys() >= {"baseline", "warm_start"}
    assert any(one["text"].startswith("On other, reward") for one in results["model"]["verdict"])
    [episodes] = (run / "evaluations").glob("*model_set_other.parquet")
    assert "Answer with its name alone" in pq.read_table(episodes)["prompt"][0].as_py()

    again = vlm_rl.evaluate(colour_overrides(run, tmp_path / "eval", *overrides))
    assert again["model"]["val_sets"]["other"]["reward"] == other["reward"]


def test_the_env_takes_options_as_a_group_does():
    own = ["+data.val_sets.a=x.parquet", "+env@eval.envs.a=vqa", "eval.envs.a.instruction=Briefly"]
    named = compose(["+data.val_sets.a=x.parquet", "+eval.envs.a=vqa"]).eval.envs["a"]
    assert named == compose(["env=vqa"]).env and compose(own).eval.envs["a"] == named | {"instruction": "Briefly"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+eval.envs.b=vqa", r"add \+data\.val_sets\.b"),
        ("+eval.envs.a=vq", "eval.envs.a=vq is not an env: choose one of .*vqa"),
        ("+eval.envs.a=mix", "must be one env"),
    ],
)
def test_mistakes_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        compose(["+data.val_sets.a=x.parquet", override])
