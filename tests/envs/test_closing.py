"""An `EpisodeEnv` is closed however its episode or its process ends."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import ClassVar

import psutil
import pytest

from tests.envs.episodes import rollout_of, tasks
from tests.helpers import colour_overrides, load_policy
from tests.processes import ended, start_command, wait_until
from vlm_rl.envs import EpisodeEnv
from vlm_rl.envs.hosting import HostedEnv
from vlm_rl.utils.background import in_background
from vlm_rl.utils.user_calls import CallThread

HERE = "tests.envs.test_closing"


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
    rollout = rollout_of(load_policy(tiny("qwen2_vl")), Holder, folder=tmp_path, call_timeout=5, concurrency=100)
    groups = rollout.run(tasks(250), 4)
    reasons = Counter(episode.stop_reason for group in groups for episode in group.episodes)
    assert reasons == {"done": 760, "error": 200, "turns": 40}
    assert "Holder.step: TimeoutError: no answer within 5 s" in groups[4].episodes[0].info["error"]
    assert not held(tmp_path) and not Holder.living and 4 < Holder.most <= 100
    for thread in (thread for thread in threading.enumerate() if thread.name == "episode"):
        thread.join(10)
        assert not thread.is_alive()


def test_an_interrupted_rollout_leaves_nothing_open(tiny, tmp_path):
    rollout = rollout_of(load_policy(tiny("qwen2_vl")), Holder, folder=tmp_path, interrupt_at=9)
    previous, Holder.interrupts = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Lock()
    try:
        with pytest.raises(KeyboardInterrupt):
            rollout.run(tasks(30), 4)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not held(tmp_path)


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
