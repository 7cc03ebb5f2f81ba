"""A `BaseEnv` must not change the state that it is given."""

import random
import threading
from functools import cached_property

import numpy as np
import pytest

from tests.envs.episodes import tasks
from tests.helpers import noise, train_colours
from vlm_rl.envs import BaseEnv
from vlm_rl.envs.mutation import refuse_changed_state
from vlm_rl.errors import UserError
from vlm_rl.testing import try_env

HERE = "tests.envs.test_mutation"


class Board:
    def __init__(self):
        self.cells, self.lock, self.dice, self.moves = np.zeros(3), threading.Lock(), random.Random(0), []

    @cached_property
    def size(self):
        return len(self.cells)


class Stepping(BaseEnv):
    def __init__(self, change=lambda state: state["board"].moves.append(1)):
        self.change, self.calls = change, 0

    def reset(self, task):
        return {"board": Board(), "task": task, "env": self, "image": noise(8, 8), "rule": lambda: 0}, "Go."

    def step(self, state, reply):
        self.calls += 1
        self.change(state)
        return state, "On.", 0.0, False, {}


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.update(done=True),
        lambda state: state["board"].cells.fill(1),
        lambda state: state["board"].dice.random(),
        lambda state: state["image"].putpixel((0, 0), (1, 2, 3)),
        lambda state: state["task"].row.extra_info.update(tries=1),
    ],
)
def test_a_step_that_changes_its_state_is_caught(change):
    with pytest.raises(UserError, match=r"Stepping.step changed the state it was given, on row 0.*EpisodeEnv"):
        refuse_changed_state(Stepping(change), tasks(1)[0])


def test_a_step_that_only_reads_its_state_passes():
    refuse_changed_state(env := Stepping(lambda state: (state["board"].size, state["image"].tobytes())), tasks(1)[0])
    assert env.calls == 1


def test_the_check_comes_before_training_and_spares_groups_of_one(tiny, tmp_path):
    own = [f"env._target_={HERE}.Stepping", "~env.rewards", "trainer.total_steps=1"]
    with pytest.raises(UserError, match="changed the state"):
        train_colours(tiny("qwen2_vl"), tmp_path / "groups", *own, "algorithm=grpo")
    assert not (tmp_path / "groups" / "metrics.jsonl").exists()
    assert len(train_colours(tiny("qwen2_vl"), tmp_path / "alone", *own, "algorithm.group_size=1")) == 1


def test_a_trial_makes_the_same_check():
    with pytest.raises(UserError, match="changed the state"):
        try_env(Stepping)
