"""Envs that are an object for each episode, and the states that a `BaseEnv` must not change."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import ask, branch, colour_overrides, load_policy, noise, sampled_offsets, train_colours
from tests.processes import ended, start_command, wait_until
from tests.reference import Reference
from vlm_rl.algorithms.views import View
from vlm_rl.envs import BaseEnv, EpisodeEnv
from vlm_rl.envs.hosting import HostedEnv
from vlm_rl.envs.mutation import refuse_changed_state
from vlm_rl.envs.per_episode import for_episode
from vlm_rl.errors import UserError
from vlm_rl.job.build import build_engine
from vlm_rl.job.tasks import build_envs
from vlm_rl.models.policy import Bundle
from vlm_rl.rollout.groups import Rollout
from vlm_rl.settings import SamplingSettings, Settings
from vlm_rl.testing import try_env
from vlm_rl.types import Reply, Row, Task, images_in
from vlm_rl.utils import event_loop
from vlm_rl.utils.background import in_background
from vlm_rl.utils.user_calls import CallThread

HERE = "tests.envs.test_episode_env"
MOST_LETTERS_END_A_TURN = f"sampling.stop=[{','.join('abcdefghijklmopqrstuvwxzABCDEFGHIJKLMOPQRSTUVWXZ')}]"


def rollout_of(policy, name, **options):
    envs, _ = build_envs({"mix": {"test": {"_target_": f"{HERE}.{name}", **options}}})
    engine = build_engine(policy, Settings())
    policy.family.stop_ids = frozenset(range(policy.family.chat.vocab_size))  # a reply at its limit ends its turn
    return Rollout(envs, policy.family, engine, SamplingSettings(max_new_tokens=2))


def tasks(count):
    return [Task(Row(index, ask("Go.")), "test", seed=index) for index in range(count)]


class Holder(EpisodeEnv):
    """Holds a process and a file. Its row says how it goes wrong."""

    living: ClassVar = set()
    most = 0

    def __init__(self, folder, interrupt_at=-1):
        self.interrupt_at, self.turns = interrupt_at, 0
        self.process = subprocess.Popen(["sleep", "600"])
        self.file = open(Path(folder, "held"), "a")  # noqa: SIM115
        self.living.add(self)
        Holder.most = max(Holder.most, len(self.living))

    def reset(self, task):
        self.fault = task.row.index % 25
        if task.row.index == self.interrupt_at and Holder.interrupts.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        if self.fault == 1:
            raise ConnectionError("no simulator")
        if self.fault == 2:
            self.process.wait()
        return "Go."

    def step(self, reply):
        self.turns += 1
        if self.fault == 3:
            raise ZeroDivisionError
        if self.fault == 4:
            self.process.wait()
        while self.fault == 5:
            time.sleep(0.01)
        return "On.", 1.0, self.turns == 2 and self.fault != 6, {}

    def close(self):
        self.process.kill()
        self.process.wait()
        self.file.close()
        self.living.remove(self)
        if getattr(self, "fault", 0) == 7:
            raise OSError("it is closed already")


def held(folder):
    me = psutil.Process()
    sleepers = [child for child in me.children() if child.name() == "sleep"]
    return sleepers + [file for file in me.open_files() if file.path.startswith(str(folder))]


def test_a_thousand_episodes_that_raise_or_hang_leave_nothing_open(tiny, tmp_path):
    rollout = rollout_of(load_policy(tiny("qwen2_vl")), "Holder", folder=tmp_path, call_timeout=5, concurrency=100)
    groups = rollout.run(tasks(250), 4)
    reasons = Counter(episode.stop_reason for group in groups for episode in group.episodes)
    assert reasons == {"done": 760, "error": 200, "turns": 40}
    assert "Holder.step: TimeoutError: no answer within 5 s" in groups[4].episodes[0].info["error"]
    assert not held(tmp_path) and not Holder.living and 4 < Holder.most <= 100
    for thread in (thread for thread in threading.enumerate() if thread.name == "episode"):
        thread.join(10)
        assert not thread.is_alive()


def test_an_interrupted_rollout_leaves_nothing_open(tiny, tmp_path):
    rollout = rollout_of(load_policy(tiny("qwen2_vl")), "Holder", folder=tmp_path, interrupt_at=9)
    previous, Holder.interrupts = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Lock()
    try:
        with pytest.raises(KeyboardInterrupt):
            rollout.run(tasks(30), 4)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not held(tmp_path)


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


def test_closing_does_not_wait_for_a_call_that_is_stuck_starting_its_thread(tmp_path, monkeypatch):
    is_starting, may_start = threading.Event(), threading.Event()

    def stuck(name):
        is_starting.set()
        may_start.wait()
        return CallThread(name)

    monkeypatch.setattr("vlm_rl.envs.hosting.CallThread", stuck)
    env = HostedEnv(Holder, {"folder": tmp_path}, None, None, {})
    call = in_background(lambda: env.call(None))
    is_starting.wait()
    try:
        in_background(env.close).result(20)
    finally:
        may_start.set()
    assert "closed" in str(call.exception()) and not held(tmp_path)


class Counting(EpisodeEnv):
    """Three turns, after waits that differ from run to run."""

    def __init__(self, jitter=0.0):
        self.jitter, self.thread, self.turns = jitter, threading.get_ident(), 0

    async def reset(self, task):
        return task.row.messages

    def step(self, reply):
        assert threading.get_ident() == self.thread
        time.sleep(random.SystemRandom().uniform(0, self.jitter))
        self.turns += 1
        return [noise(56, 56, self.turns), "Again."], reply.token_ids[0] % 2, self.turns == 3, {}


def summary(groups):
    return [(one.reply_token_ids, one.reward) for group in groups for one in group.episodes]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5"])
def test_tokens_and_rewards_do_not_depend_on_timing(tiny, name):
    def played(**options):
        return rollout_of(load_policy(tiny(name)), "Counting", **options).run(tasks(3), 3)

    in_order, at_random = played(concurrency=1), played(jitter=0.2)
    assert summary(at_random) == summary(in_order) and len(set(map(str, summary(in_order)))) == 9
    for ours, theirs in zip(at_random, in_order, strict=True):
        assert ours.episodes[0].logprobs == pytest.approx(theirs.episodes[0].logprobs, abs=1e-4)
        assert all(len(one.turns) == 3 and not one.turns[0].observation for one in ours.episodes)


class Waits(EpisodeEnv):
    """Row 0's first step ends only when row 1 has played all its turns."""

    others_ended = threading.Event()

    async def reset(self, task):
        self.row, self.turns = task.row.index, 0
        return "Go."

    async def step(self, reply):
        self.turns += 1
        while self.row == 0 and not self.others_ended.is_set():
            await asyncio.sleep(0.01)
        if self.turns == 4:
            self.others_ended.set()
        return "On.", 1.0, self.turns == 4, {}


@pytest.mark.parametrize("name", ["qwen2_vl", "llava"])
def test_no_episode_waits_for_another(tiny, name):
    Waits.others_ended.clear()
    groups = rollout_of(load_policy(tiny(name)), "Waits", call_timeout=30).run(tasks(2), 1)
    assert [group.episodes[0].reward for group in groups] == [4, 4]


class Unalike(EpisodeEnv):
    numbers = iter(range(10**6))

    def reset(self, task):
        return [noise(56, 56), "Compare it with", noise(84, 56, 1 + next(self.numbers)), "Alike?"]

    def step(self, reply):
        return None, 1.0, True, {}


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3", "gemma3"])
def test_episodes_that_open_unalike_share_what_they_can(tiny, name):
    policy, reference = load_policy(tiny(name)), Reference(tiny(name))
    [group] = rollout_of(policy, "Unalike").run(tasks(1), 3)
    assert len(group.prompt.images) == 1 and len({branch(one).images[0].digest for one in group.episodes}) == 3
    with torch.no_grad():
        expected = [reference.scores(one.turns[0].messages, one.reply_token_ids)[0] for one in group.episodes]
        expected, trainer = torch.cat(expected).tolist(), policy([Bundle(group.prompt, group.episodes)], 1.0).logprobs
    assert trainer.tolist() == pytest.approx(expected, abs=1e-4) and sampled_offsets(group.episodes[0])[0] > 0
    assert [value for one in group.episodes for value in one.logprobs] == pytest.approx(expected, abs=1e-4)
    viewed = View._rendered(type("Same", (), {"change": None})(), group, policy.family)
    assert (viewed.prompt, [branch(one) for one in viewed.episodes]) == (
        group.prompt,
        [branch(e) for e in group.episodes],
    )


def test_resuming_gives_the_same_weights_whatever_the_timing(tiny, tmp_path):
    own = ["algorithm=grpo", "algorithm.advantage=turn_norm", f"env._target_={HERE}.Counting", "+env.jitter=0.05"]
    own += [MOST_LETTERS_END_A_TURN, "sampling.max_new_tokens=40", "algorithm.group_size=3", "optim.eps=1e-3"]
    whole = train_colours(tiny("qwen2_vl"), tmp_path / "whole", *own)
    train_colours(tiny("qwen2_vl"), tmp_path / "parts", *own, "trainer.total_steps=1")
    parts = train_colours(tiny("qwen2_vl"), tmp_path / "parts", *own)
    for key in ("reward/mean", "reward/colour", "grad_norm"):
        assert [step[key] for step in parts] == [step[key] for step in whole]
    ours, theirs = (sorted((tmp_path / run).glob("checkpoints/*2/**/*.safetensors")) for run in ("whole", "parts"))
    torch.testing.assert_close(list(map(load_file, ours)), list(map(load_file, theirs)), rtol=0, atol=0)
    assert ours and whole[0]["grad_norm"] > 0 and whole[0]["reply/turns"] > 2


class Marks(EpisodeEnv):
    """Leaves a file for as long as it is open."""

    def __init__(self, folder):
        self.file = Path(folder, f"{os.getpid()}-{id(self)}")
        self.file.touch()

    def step(self, reply):
        self.file.with_name("stepping").touch()
        time.sleep(600)

    def close(self):
        self.file.unlink()


def test_a_run_that_is_stopped_at_once_closes_its_envs(tiny, tmp_path):
    (folder := tmp_path / "open").mkdir()
    overrides = colour_overrides(
        tiny("qwen2_vl"), tmp_path / "run", f"env._target_={HERE}.Marks", f"+env.folder={folder}"
    )
    command = ["env", "--default-signal=INT", sys.executable, "-m", "vlm_rl.main", *overrides]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        while not (folder / "stepping").exists():
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.1)
        run.send_signal(signal.SIGINT)
        assert any("Ctrl-C again" in line for line in run.stderr)
        run.send_signal(signal.SIGINT)
        run.communicate(timeout=120)
    assert [file.name for file in folder.iterdir()] == ["stepping"]


class MarksInPhase(Marks):
    """Its steps block from one phase of the run on, and each leaves a file with the id of its process."""

    def __init__(self, folder, phase):
        super().__init__(folder)
        self.phase = phase

    def reset(self, task):
        has_trained = Path(self.file.parents[1], "run/checkpoints/step_2").exists()
        self.blocks = self.phase == ("training" if not task.evaluation else "final" if has_trained else "baseline")
        return "Go."

    def step(self, reply):
        if self.blocks:
            (self.file.parents[1] / f"stepping-{os.getpid()}").touch()
            time.sleep(600)
        return None, 1.0, True, {}


@pytest.mark.parametrize(
    ("phase", "ranks", "number"),
    [("baseline", 1, signal.SIGTERM), ("final", 2, signal.SIGTERM), ("training", 2, signal.SIGKILL)],
)
def test_envs_are_closed_on_sigterm_in_an_evaluation_and_when_another_rank_is_killed(
    tiny, tmp_path, phase, ranks, number
):
    (folder := tmp_path / "open").mkdir()
    own = [f"env._target_={HERE}.MarksInPhase", f"+env.folder={folder}", f"+env.phase={phase}", f"nproc={ranks}"]
    own += ["eval.num_episodes=2"]
    run = start_command(colour_overrides(tiny("qwen2_vl"), tmp_path / "run", *own), tmp_path / "output")
    wait_until(lambda: len(list(tmp_path.glob("stepping-*"))) == ranks or run.exitcode is not None)
    assert list(folder.iterdir()), (tmp_path / "output").read_text()
    killed = min(tmp_path.glob("stepping-*")).name.partition("-")[2] if number == signal.SIGKILL else run.pid
    os.kill(int(killed), number)
    assert ended(run) != 0
    assert not [file.name for file in folder.iterdir() if number == signal.SIGTERM or f"{killed}-" not in file.name]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"_target_": f"{HERE}.Counting", "jiter": 1}, "Did you mean jitter"),
        ({"_target_": f"{HERE}.Waits", "size": 1}, "env.size is not an option of Waits"),
        ({"_target_": f"{HERE}.Counting", "concurrency": 0}, "env.concurrency must be a whole number"),
        ({"_target_": "vlm_rl.envs.EpisodeEnv"}, "has no reward"),
    ],
)
def test_a_mistake_in_its_config_is_named(options, message):
    with pytest.raises(UserError, match=message):
        build_envs(options)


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


def test_a_trial_takes_its_class():
    assert max(len(one.turns) for group in try_env(Counting).groups for one in group.episodes) == 3
    with pytest.raises(UserError, match="changed the state"):
        try_env(Stepping)


class ShowsLater(EpisodeEnv):
    """Its image comes at the turn that its seed names."""

    def reset(self, task):
        self.seed, self.turn = task.seed, -1
        return self.step(None)[0]

    def step(self, reply):
        self.turn += 1
        return noise(8, 8, self.seed) if self.turn >= self.seed else "Wait.", 0.0, False, {}


def test_the_image_control_never_shows_an_episode_its_own_image():
    [env], task = build_envs({"_target_": f"{HERE}.ShowsLater"})[0].values(), Task(Row(0, ()), "custom")
    with for_episode(env) as episode:
        state, opening = episode.reset(replace(task, images_from=replace(task, seed=1)))
        later = episode.step(state, Reply("")).observation
    assert images_in(opening)[0].getcolors() == [(64, (128, 128, 128))] and images_in(later) == (noise(8, 8, 1),)
