import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.envs.helpers import build_env, make_task, play
from vlm_rl.envs import BaseEnv
from vlm_rl.envs.base import as_observation, with_instruction
from vlm_rl.envs.judge import Judge
from vlm_rl.errors import UserError
from vlm_rl.types import Message

ROOT = Path(__file__).parents[2]
IMAGE = Image.new("RGB", (4, 4), "blue")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, []),
        ("hi", [("user", "hi")]),
        (IMAGE, [("user", IMAGE)]),
        ([IMAGE, "hi"], [("user", IMAGE, "hi")]),
        (Message("user", "hi"), [("user", "hi")]),
        ([{"role": "system", "content": "Be brief."}, IMAGE, "hi"], [("system", "Be brief."), ("user", IMAGE, "hi")]),
        (
            {"role": "user", "content": [{"type": "image", "image": IMAGE}, {"type": "text", "text": "hi"}]},
            [("user", IMAGE, "hi")],
        ),
    ],
)
def test_any_usual_observation_becomes_messages(value, expected):
    assert [(message.role, *message.content) for message in as_observation(value)] == expected


@pytest.mark.parametrize("value", [3, [{"type": "image", "image": "cat.png"}]])
def test_other_observations_are_refused(value):
    with pytest.raises(UserError, match="return text, PIL images"):
        as_observation(value)


def test_a_transparent_observation_turns_white():
    assert as_observation(Image.new("RGBA", (2, 2)))[0].content[0].getpixel((0, 0)) == (255, 255, 255)


def test_the_instruction_is_added_once_to_the_users_message():
    messages = with_instruction(as_observation([Message("system", "Hello."), "Why?"]), "Be brief.")
    assert [message.content for message in messages] == [("Hello.",), ("Why?", "\nBe brief.")]
    assert with_instruction(messages, "Be brief.") == messages


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["custom"], "has no reward"),
        (["vqa", "env.rewards.accuracy.weight=0"], "has no reward"),
        (["vqa", "env.instruction=3"], "env.instruction must be text"),
        (["zoom", "env.max_crops=-1"], "env.max_crops must be a whole number of at least 0"),
        (["caption", "env.rewards.judge.weight=1"], "env.rewards.judge: url is None"),
    ],
)
def test_bad_options_are_refused_when_the_env_is_built(arguments, message):
    with pytest.raises(UserError, match=message):
        build_env(*arguments)


def test_envs_are_built_without_torch():
    code = (
        "import sys; from tests.envs.helpers import build_env\n"
        "for name in ('geo3k', 'vqa', 'nlvr2', 'zoom'): build_env(name)\n"
        "build_env('caption', 'env.rewards.scorer.weight=1'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "False"


def test_the_examples_in_the_docs_work(tmp_path, monkeypatch):
    page = (ROOT / "docs/envs.md").read_text(encoding="utf-8")
    (tmp_path / "my_task.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    envs = []
    for command in re.findall(r"^python -m vlm_rl.main (.*)", page.replace("\\\n", ""), re.MULTILINE):
        recipe, *overrides = shlex.split(command)
        name = overrides.pop(0)[4:] if overrides[0].startswith("env=") else re.search(r"=(\w+)_grpo", recipe)[1]
        envs.append(build_env(name, *overrides))
    with_brevity, verl_style, second_chance, judged = envs
    task = make_task("red")

    assert judged.concurrency == 8
    assert play(with_brevity, task, "Red.").reward == 2
    assert play(with_brevity, task, "I think it is blue").info["reward/short"] == 0
    assert [play(verl_style, task, reply).reward for reply in ("It is red.", "Blue.")] == [1, 0]
    assert second_chance.concurrency == 1
    assert as_observation(play(second_chance, task, "blue")[1])[0].content[0].size == (128, 128)
    assert play(second_chance, task, "blue", "Red.")[2:] == (0.5, True, {"accuracy": 1, "attempts": 2})
    assert play(second_chance, task, "blue", "green", "pink")[2:4] == (0, True)


def test_a_subclass_sets_its_own_concurrency_and_is_not_taken_for_a_judge():
    class Own(BaseEnv):
        def __init__(self, judge=None):
            self.concurrency, self.judge = 4, judge

    assert (Own().concurrency, Own().costly) == (4, False)
    assert Own(Judge("http://127.0.0.1:1", "m")).costly
    assert BaseEnv({"judge": {"_target_": "vlm_rl.envs.judge.Judge", "url": "http://127.0.0.1:1", "model": "m"}}).costly
