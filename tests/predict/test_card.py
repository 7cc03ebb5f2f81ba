"""An export's model card, and its command that repeats the run."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.helpers import read_metrics, without_times
from tests.predict.files import SECRET
from vlm_rl import main
from vlm_rl.config import compose
from vlm_rl.errors import UserError
from vlm_rl.export import export
from vlm_rl.models.trained import ModelSource
from vlm_rl.report.card import model_card


def test_the_card_has_its_own_steps_results_and_no_secret(home, tmp_path):
    card = (home / "exported/README.md").read_text()
    history = map(json.loads, (home / "run/evaluations.jsonl").read_text().splitlines())
    rewards = {one["step"]: f"{one['results']['reward']:.3f}" for one in history}
    rows = dict(re.findall(r"^\| (untrained|warm start|this model).*? \| ([\d.]+)", card, re.MULTILINE))
    assert rows == {"untrained": rewards[0], "warm start": rewards[1], "this model": rewards[2]}
    assert rewards[2] != rewards[3] and "1 supervised step, and then 1 RL step with `grpo`" in card
    assert not [path for path in (home / "exported").iterdir() if SECRET.encode() in path.read_bytes()]

    shutil.copytree(home / "run", run := tmp_path / "run", symlinks=True)
    lines = (run / "evaluations.jsonl").read_text().splitlines(keepends=True)
    (run / "evaluations.jsonl").write_text("".join(line for line in lines if json.loads(line)["step"] != 2))
    export(run / "checkpoints/step_2", tmp_path / "unevaluated", adapter=True)
    card = (tmp_path / "unevaluated/README.md").read_text()
    assert "was not evaluated" in card and rewards[3] not in card and "library_name: peft" in card
    assert "4 bits" not in card and "vlm_rl.predict" in card

    quantized = ModelSource("org/base", quantization="nf4")
    assert "Load the base in the same way" in model_card(tmp_path, quantized, True, True, False)
    card = model_card(tmp_path, quantized, False, True, is_game=True)
    assert "Do not quantize them again" in card and "vlm_rl.predict" not in card


def test_the_cards_command_repeats_the_run_from_its_moved_folder(home, monkeypatch):
    monkeypatch.chdir(home)
    [command] = re.findall(r"^python -m vlm_rl\.main (.*)", Path("exported/README.md").read_text(), re.MULTILINE)
    flag, folder, *overrides = shlex.split(command)
    monkeypatch.setenv(re.search(r"oc\.env:(\w+)", command)[1], SECRET)
    assert (flag, folder) == ("--config-dir", "run")
    main.train(compose([*overrides, "eval.num_episodes=0", "trainer.eval_interval=0"], folder))
    assert without_times(read_metrics("run_repeated")) == without_times(read_metrics("run"))
    other = compose([*overrides, "algorithm=rloo", "seed=1"], folder)
    assert (other.algorithm.name, other.seed, other.data.system_prompt) == ("rloo", 1, "Pay ${5}.")
    with pytest.raises(UserError, match="recipe/repeat"):
        compose(overrides)
