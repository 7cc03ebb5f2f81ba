import json

import pytest

from vlm_rl.errors import UserError
from vlm_rl.utils.targets import instantiate, load_target

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass

@dataclass
class Game:
    size: int
    rounds: int = 2
"""


@pytest.fixture(autouse=True)
def users_files(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text(SOURCE)
    (tmp_path / "broken.py").write_text("x = 1\nimport not_installed_anywhere\n")
    (tmp_path / "unfinished.py").write_text("def f(:\n")
    monkeypatch.chdir(tmp_path)


def test_a_file_is_imported_once_and_shadows_no_module():
    game = instantiate({"_target_": "json.py:Game", "size": 3}, "env")
    assert (game.size, game.rounds) == (3, 2)
    assert type(game) is load_target("./json.py:Game", "env")
    assert load_target("json.dumps", "env") is json.dumps


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "env._target_ is missing"),
        ({"_target_": "json.py"}, "file.py:name"),
        ({"_target_": "absent.py:Game"}, "there is no file .*absent.py"),
        ({"_target_": "absent.inner.Game"}, "there is no module absent"),
        ({"_target_": "json.py:Gane"}, "Did you mean Game"),
        ({"_target_": "broken.py:x"}, r"not_installed_anywhere.*broken.py, line 2"),
        ({"_target_": "unfinished.py:f"}, r"unfinished.py, line 1"),
        ({"_target_": "json.py:Game"}, r"add \+env.size="),
        ({"_target_": "json.py:Game", "size": 1, "round": 1}, "env.round is not an option.*Did you mean rounds"),
    ],
)
def test_a_mistake_is_named_with_its_fix(config, message):
    with pytest.raises(UserError, match=message):
        instantiate(config, "env")


@pytest.mark.parametrize("sibling", ["own_helper.py", "own_helper/__init__.py"])
def test_files_in_two_folders_each_get_their_own_sibling(tmp_path, sibling):
    for folder in ("first", "second"):
        (tmp_path / folder / sibling).parent.mkdir(parents=True)
        (tmp_path / folder / sibling).write_text(f"def where():\n    return {folder!r}\n")
        (tmp_path / folder / "task.py").write_text("from own_helper import where\n")
    assert [load_target(f"{folder}/task.py:where", "env")() for folder in ("first", "second")] == ["first", "second"]
