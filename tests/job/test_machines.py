"""Two machines under torchrun: network namespaces, joined by a virtual cable."""

import os
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from tests.helpers import colour_overrides, read_metrics, relative_error, train_colours, without_times
from tests.processes import ROOT, require
from vlm_rl.models.shards import read_shards


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def machines():
    require(shutil.which("ip"), "needs iproute2")
    names = [f"vlm_rl_{os.getpid()}_{number}" for number in (1, 2)]
    try:
        try:
            for name in names:
                ip(f"netns add {name}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make network namespaces: {error.stderr}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            for command in (f"address add 192.0.2.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-netns {name} {command}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_machines_equal_one_process(tiny, tmp_path, machines):
    run, alone = tmp_path / "run", tmp_path / "alone"
    options = ["trainer.groups_per_batch=5", "optim.eps=1e-3", "eval.num_episodes=5", "algorithm.kl_coef=0.1"]
    torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 192.0.2.1 --master-port 29500"
    job = ["-m", "vlm_rl.main", *colour_overrides(tiny("idefics3"), run, *options)]
    agents = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, sys.executable, *torchrun.split(), "--node-rank", str(node), *job],
            cwd=ROOT,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "cable"},
        )
        for node, name in enumerate(machines)
    ]
    try:
        assert [agent.wait(600) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    expected = without_times(train_colours(tiny("idefics3"), alone, *options))
    assert without_times(read_metrics(run)) == [pytest.approx(step, rel=1e-3, abs=2e-5) for step in expected]
    assert (run / "eval.json").read_text() == (alone / "eval.json").read_text()
    assert pq.read_table(run / "episodes")["reply_token_ids"] == pq.read_table(alone / "episodes")["reply_token_ids"]
    theirs, ours = (read_shards(folder / "checkpoints/step_2", "weights.safetensors") for folder in (run, alone))
    assert theirs.keys() == ours.keys() and max(relative_error(theirs[name], ours[name]) for name in ours) < 1e-3
