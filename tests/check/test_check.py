import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.data.samples import encoded, half_a_jpeg, noise
from vlm_rl.check import check
from vlm_rl.config import compose
from vlm_rl.data.writer import write_parquet
from vlm_rl.envs import BaseEnv
from vlm_rl.errors import BadRow, UserError
from vlm_rl.models.loading import ModelLoader
from vlm_rl.settings.rollout import RolloutSettings

GOOD = encoded(Image.new("RGB", (64, 64), "red"))
HERE = "tests.check.test_check"


def row(image=GOOD, text="<image>Which?", label="red"):
    return {
        "data_source": "x",
        "prompt": [{"role": "user", "content": text}],
        "images": [image],
        "ability": "",
        "reward_model": {"style": "rule", "ground_truth": label},
        "extra_info": {"category": "any"},
    }


@pytest.fixture
def run(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ModelLoader, "load_model", lambda *_: pytest.fail("the weights were loaded"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def run(train, *overrides, val=None, env="vqa"):
        write_parquet(train, tmp_path / "train.parquet")
        write_parquet(val or train[:1], tmp_path / "val.parquet")
        data = [f"data.{split}={tmp_path}/{split}.parquet" for split in ("train", "val")]
        check(compose([f"env={env}", f"model.path={tiny('qwen3_vl')}", "model.device=cpu", *data, *overrides]))
        return capsys.readouterr().out

    return run


def rows_named(text, split):
    return {int(number): reason for number, reason in re.findall(rf"{split}\.parquet row (\d+): (.*)", str(text))}


def test_good_data_gets_its_lengths_a_prompt_and_its_answers_scored(run):
    shown = run(
        [row(), row(), row(encoded(Image.new("RGB", (128, 128))), label="dark " * 9)], "sampling.max_new_tokens=8"
    )
    length = int(re.search(r"row 0 as the model reads it \((\d+) tokens; a 64 x 64 image is 4\)", shown)[1])
    assert f"prompt tokens: min {length}, median {length}, 95th percentile {length + 12}, max {length + 12}" in shown
    assert "<|vision_start|>[4 x <|image_pad|>]<|vision_end|>Which?" in shown and "| Answer with a single" in shown
    assert "3 of 3 scored are accepted; they earn 1 on average, and a meaningless reply 0\n" in shown
    [warning] = re.findall("Warning: (.*)", shown)
    assert re.fullmatch(r"1 true answers exceed sampling.max_new_tokens: set \S+=\d+ or more", warning)


def test_every_bad_row_of_both_sets_is_named_at_once(run):
    whole = encoded(noise())
    bad = {
        "damaged": row(half_a_jpeg()),
        "is damaged": row(whole[:100] + bytes(100) + whole[200:]),  # only decoding finds this one
        "empty": row(b""),
        "not found": row("gone.jpg"),
        "2 <image> marker(s) for 1": row(text="<image><image>"),
        "tokens, images included": row(text="<image>" + "why " * 200),
        "characters, and the limit is 100": row(text="<image>" + "why " * 10_000),
        "ground_truth is empty": row(label=""),
    }
    with pytest.raises(BadRow, match="8 of the 308 rows") as error:
        run([row()] * 300 + [*bad.values()], "data.max_prompt_tokens=100", val=[row(), row("gone.jpg")])
    named = rows_named(error.value, "train")
    assert list(named) == list(range(300, 308)) and list(rows_named(error.value, "val")) == [1]
    assert all(reason in line for reason, line in zip(bad, named.values(), strict=True))


def test_a_long_list_is_grouped_and_written_whole(run):
    with pytest.raises(BadRow, match="and 97 more of this kind") as error:
        run([*(row(f"{n}.jpg") for n in range(100)), row(label=""), row()])
    assert list(rows_named(error.value, "train")) == [0, 1, 2, 100]
    whole_list = Path(re.search("The whole list is in (.*)", str(error.value))[1]).read_text()
    assert list(rows_named(whole_list, "train")) == list(range(101))


def test_rows_to_skip_are_named_and_fail_only_if_nothing_is_left(run):
    assert list(rows_named(run([row(), row(b"")], "data.on_bad_row=skip"), "train")) == [1]
    with pytest.raises(BadRow, match="1 of the 1 rows"):
        run([row(b"")], "data.on_bad_row=skip")


def test_a_sample_can_be_asked_for(run):
    assert "checked 2 of 3 rows (data.check_rows=-1" in run([row(), row(b""), row()], "data.check_rows=2")


def boxed_number(solution_str, ground_truth):
    return float(solution_str == f"\\boxed{{{int(ground_truth)}}}")


def test_the_reward_must_accept_the_true_answers(run):
    options = {"env": "custom"}
    reward = f"+env.rewards.mine._target_={HERE}.boxed_number"
    shown = run([row(label="7"), row(label="07")], reward, **options)
    assert rows_named(shown, "train") == {1: "its true answer '07' is marked wrong, and earns 0"}
    with pytest.raises(BadRow, match="accepts none of the 1 true answers"):
        run([row(label="07")], reward, **options)
    with pytest.raises(BadRow, match=r"row 1: scoring it fails: env\.rewards\.mine: ValueError"):
        run([row(label="7"), row(label="seven")], reward, **options)


def test_a_format_term_does_not_hide_a_label_that_cannot_be_matched(run):
    assert list(rows_named(run([row(label="5"), row(label="cm}")], env="geo3k"), "train")) == [1]


class NeedsALevel(BaseEnv):
    def reset(self, task):
        return task, f"Level {task.stage.params['level'] if task.stage.params else 0}"

    def step(self, task, reply):
        return task, None, 1.0, True, {}


def test_a_mistake_in_a_late_stage_is_found(run):
    stages = "[{name:a,start:0,params:{level:1}},{name:b,start:50,params:{levl:2}}]"
    with pytest.raises(UserError, match=r"curriculum\.stages\.1 \(b\) fails.*KeyError: 'level'"):
        run(
            [row()],
            f"env._target_={HERE}.NeedsALevel",
            "curriculum=geospot",
            f"curriculum.stages={stages}",
            env="custom",
        )


def test_too_little_memory_says_what_to_change(run, monkeypatch):
    monkeypatch.setattr("vlm_rl.check.hardware.host_memory", lambda: 2**20)
    shown = run([row()], "nproc=2", "backend.gradient_checkpointing=true")
    assert "the host has 0.5 MiB for each rank" in shown and "does not fit" in shown
    assert "model.lora.rank=16" in shown and "gradient_checkpointing" not in shown


def test_a_machine_without_sglang_is_told_so(run, monkeypatch, caplog):
    monkeypatch.setattr(RolloutSettings, "interpreter", shutil.which("false"))
    assert "ready to train" in run([row()], "rollout=sglang")
    assert "has no SGLang" in caplog.text
