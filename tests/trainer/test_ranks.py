"""A rank touches only its own groups, and the run is the same."""

import json
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.helpers import colour_overrides, read_metrics, without_times
from tests.image_server import ImageServer
from vlm_rl.backends.backend import Backend
from vlm_rl.bench.scaling import bytes_sent
from vlm_rl.config import compose
from vlm_rl.envs import BaseEnv
from vlm_rl.job.launch import launch
from vlm_rl.main import run_rank
from vlm_rl.report.episodes import browser_of
from vlm_rl.report.runs import Run
from vlm_rl.types import Transition
from vlm_rl.utils.collectives import all_gather, barrier

CASES = {
    "ppo": "algorithm.advantage=gae_group algorithm.kl_coef=0.1 algorithm.mini_batches=2 algorithm.ppo_epochs=2 "
    "eval.num_episodes=10",
    "dapo": "algorithm=dapo algorithm.group_size=2 curriculum=adaptive trainer.total_steps=6",
}
BAD_ROWS = (3, 4, 17)
calls = Counter()


class Counts(BaseEnv):
    """With `side`, it shows an image of its own, of noise that no compression shrinks."""

    def __init__(self, rewards=None, side=0):
        self.side = side

    def reset(self, task):
        calls["reset"] += 1
        if not self.side:
            return task, task.row.messages
        pixels = np.random.default_rng(task.row.index).integers(0, 256, (self.side, self.side, 3), dtype=np.uint8)
        return task, [Image.fromarray(pixels), "Which?"]

    def step(self, state, reply):
        calls["step"] += 1
        right = sum(reply.token_ids or [0]) % 2 == state.row.index % 2
        return Transition(state, (), float(right), True, {"right": right})


def counted(jobs):
    """For each job, the calls to envs and the bytes sent, by all ranks together."""
    save, found = Backend.save, []

    def measured_save(backend, folder):
        barrier()
        before = bytes_sent(0)
        save(backend, folder)
        calls["saving_bytes"] += bytes_sent(0) - before

    for settings in jobs:
        calls.clear()
        before = bytes_sent(0)
        with mock.patch.object(Backend, "save", measured_save):
            run_rank(settings)
        barrier()
        calls["bytes"] = bytes_sent(0) - before
        found.append(sum(all_gather(calls), Counter()))
    return found


class Counted(list):
    def __call__(self, _):
        return counted(self)


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("counts bytes as Linux does")
    root = tmp_path_factory.mktemp("ranks")
    with ImageServer(missing=BAD_ROWS) as server:
        server.write_rows(root / "colours.parquet", 24)

        def settings(name, overrides):
            common = "env._target_=tests.trainer.test_ranks.Counts data.on_bad_row=skip optim.eps=1e-3 optim.lr=1e-4"
            more = "trainer.total_steps=3 trainer.groups_per_batch=8 model.max_pixels=3136"
            return compose(colour_overrides(tiny("qwen2_vl"), root / name, *f"{common} {more} {overrides}".split()))

        counts = {}
        for ranks in (1, 4):
            server.asked.clear()
            jobs = [settings(f"{case}_{ranks}", overrides) for case, overrides in CASES.items()]
            counts[ranks] = sum(launch(Counted(jobs), replace(jobs[0], nproc=ranks)), Counter())
            counts[ranks]["fetch"] = server.asked.total()
        short = "trainer.total_steps=2 algorithm.ppo_epochs=1"
        sized = [settings(f"side_{side}", f"+env.side={side} {short}") for side in (100, 1000)]
        counts["small"], counts["large"] = launch(Counted(sized), replace(sized[0], nproc=4))
    return root, counts


@pytest.mark.parametrize("what", ["fetch", "reset", "step"])
def test_four_ranks_together_do_what_one_does(runs, what):
    _, counts = runs
    assert 100 < counts[1][what] <= counts[4][what] <= 1.3 * counts[1][what]


@pytest.mark.parametrize("case", CASES)
def test_four_ranks_take_the_same_steps(runs, case):
    alone, shared = (runs[0] / f"{case}_{ranks}" for ranks in (1, 4))
    for expected, actual in zip(*(without_times(read_metrics(run)) for run in (alone, shared)), strict=True):
        assert actual == pytest.approx(expected, rel=1e-3, abs=2e-5)
    assert expected["data/skipped_rows"] == len(BAD_ROWS)
    for name in ("episodes", "evaluations")[: 1 + (case == "ppo")]:
        tables = [pq.read_table(run / name) for run in (alone, shared)]
        rounded = ["logprobs", "advantage", "turn_advantages"]
        assert tables[1].drop(rounded).equals(tables[0].drop(rounded))
        assert tables[1]["advantage"].to_pylist() == pytest.approx(tables[0]["advantage"].to_pylist(), abs=1e-3)
    for name in ("summary.json", "eval.json")[: 1 + (case == "ppo")]:
        assert (shared / name).read_text().replace(str(shared), str(alone)) == (alone / name).read_text()
    assert sorted(map(Path.name.fget, shared.glob("thumbnails/*"))) == sorted(
        map(Path.name.fget, alone.glob("thumbnails/*"))
    )
    rows = [[(card["step"], card["row"]) for card in browser_of(Run.read(run))["cards"]] for run in (alone, shared)]
    assert rows[0] == rows[1] != []


def test_each_rank_writes_its_own_episodes(runs):
    files = sorted((runs[0] / "ppo_4/episodes").glob("step_00000001*"))
    assert [sorted(set(pq.read_table(path)["slot"].to_pylist())) for path in files] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert json.loads((runs[0] / "ppo_4/provenance.json").read_text())["command"] == sys.orig_argv


def test_dynamic_sampling_counts_the_tied_groups_that_it_drops(runs):
    episodes = pq.read_table(runs[0] / "dapo_4/episodes").to_pylist()
    for record in read_metrics(runs[0] / "dapo_4"):
        rewards = [row["reward"] for row in episodes if row["step"] == record["step"]]
        tied = np.equal(rewards[::2], rewards[1::2])
        assert record["advantage/tied_groups"] == pytest.approx(tied.mean())
    assert len(episodes) > 6 * 16


def test_bytes_sent_do_not_grow_with_the_images(runs):
    _, counts = runs
    assert counts["large"]["bytes"] - counts["small"]["bytes"] < 100_000, "one large image is 3 MB"


def test_a_checkpoints_tensors_go_only_to_their_writer(runs):
    root, counts = runs
    size = sum(path.stat().st_size for path in root.glob("side_100/checkpoints/step_2/*.safetensors"))
    assert 0.5 * size < counts["small"]["saving_bytes"] < 1.2 * size, "to every rank, it would be three times the size"
