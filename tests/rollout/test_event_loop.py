"""The episodes' loop leaves its caller alone, and a debugger can follow it."""

import asyncio
import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import load_policy
from tests.processes import ROOT
from vlm_rl.envs import BaseEnv
from vlm_rl.rollout.engine import Completion, Engine
from vlm_rl.rollout.groups import Rollout
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Row, Task
from vlm_rl.utils import event_loop


class Notes(Engine):
    """Notes the seeds of each batch."""

    def __init__(self, family):
        self.batches, self.stop = [], family.end_of_turn_id

    def generate(self, requests, sampling):
        self.batches.append([fork.seed for request in requests for fork in request.samples])
        return [[Completion((self.stop,), (0.0,)) for _ in request.samples] for request in requests]

    def sync_weights(self, source=None): ...


class TwoTurns(BaseEnv):
    def __init__(self, work, call_timeout=600):
        self.work, self.call_timeout = work, call_timeout

    def reset(self, task):
        return (task.seed, 1), "Go."

    def step(self, state, reply):
        return (state[0], 2), "On.", self.work(state[0]), state[1] == 2, {}


@pytest.fixture(scope="module")
def play(tiny):
    family = load_policy(tiny("qwen2_vl")).family

    def play(env):
        rollout = Rollout({"test": env}, family, Notes(family), SamplingSettings())
        groups = rollout.run([Task(Row(index, ()), "test", seed=index) for index in range(3)], 2)
        return [episode.reward for group in groups for episode in group.episodes], rollout.engine.batches

    return play


def test_with_a_concurrency_of_one_each_turn_is_one_batch_whatever_the_timing(play):
    _, batches = play(TwoTurns(lambda slot: 0))
    assert list(map(len, batches)) == [6, 6] and play(TwoTurns(lambda slot: time.sleep(0.02 * slot) or 0))[1] == batches


@pytest.mark.parametrize("call_timeout", [600, None])
def test_it_runs_inside_a_notebooks_loop_and_an_env_may_run_its_own(play, call_timeout):
    async def notebook():
        loop, handler = asyncio.get_running_loop(), signal.getsignal(signal.SIGINT)

        def work(slot):
            return asyncio.run(asyncio.sleep(0, slot)) if signal.getsignal(signal.SIGINT) is handler else None

        rewards, _ = play(TwoTurns(work, call_timeout))
        await asyncio.sleep(0)
        return rewards, asyncio.get_running_loop() is loop

    assert asyncio.run(notebook()) == ([0, 0, 2, 2, 4, 4], True)


@pytest.mark.parametrize(("call_timeout", "concurrency"), [(600, 1), (None, 1), (600, 4)])
def test_an_env_that_is_cancelled_costs_its_episode(play, call_timeout, concurrency):
    def work(slot):
        if slot == 1:
            raise asyncio.CancelledError
        return 1

    (env := TwoTurns(work, call_timeout)).concurrency = concurrency
    assert play(env)[0] == [2, 2, None, None, 2, 2]


STOPS = """
from vlm_rl.envs import BaseEnv

def reward(reply, task):
    where = "the reward"
    breakpoint()
    return 1

class Env(BaseEnv):
    def step(self, state, reply):
        where = "the env"
        breakpoint()
        return super().step(state, reply)
"""


def test_a_breakpoint_in_an_env_or_a_reward_stops_there(tmp_path):
    (tmp_path / "mine.py").write_text(STOPS)
    program = f"""if True:
        from tests.envs.helpers import make_task
        from vlm_rl.evaluation.replies import replay
        from vlm_rl.job.tasks import build_envs
        rewards = dict(mine=dict(_target_="{tmp_path}/mine.py:reward"))
        [env] = build_envs(dict(_target_="{tmp_path}/mine.py:Env", rewards=rewards, call_timeout=None))[0].values()
        print("scored", replay(env, make_task(), ["a"]).episodes[0].reward)
    """
    typed = "p where\nwhere\ncontinue\n" * 2
    output = subprocess.check_output([sys.executable, "-c", program], input=typed, text=True, cwd=ROOT)
    assert "'the env'" in output and "'the reward'" in output and "scored 1.0" in output
    assert output.count("run_episode()") == 2


def test_an_interrupt_within_a_group_closes_the_event_loop():
    """Or its finalizer would run at any later moment, and could swallow the next Ctrl-C."""
    loops = []

    async def episode():
        loops.append(asyncio.get_running_loop())
        raise KeyboardInterrupt

    async def group():
        await asyncio.gather(episode(), asyncio.sleep(600))

    with pytest.raises(KeyboardInterrupt):
        event_loop.run(group(), lambda _: False)
    assert loops[0].is_closed()
