"""Envs that are an object for each episode."""

import asyncio
import random
import threading
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.envs.episodes import rollout_of, tasks
from tests.helpers import branch, load_policy, noise, sampled_offsets, train_colours
from tests.reference import Reference
from vlm_rl.algorithms.views import View
from vlm_rl.envs import EpisodeEnv
from vlm_rl.envs.per_episode import for_episode
from vlm_rl.errors import UserError
from vlm_rl.job.tasks import build_envs
from vlm_rl.models.policy import Bundle
from vlm_rl.testing import try_env
from vlm_rl.types import Reply, Row, Task, images_in

HERE = "tests.envs.test_episode_env"
MOST_LETTERS_END_A_TURN = f"sampling.stop=[{','.join('abcdefghijklmopqrstuvwxzABCDEFGHIJKLMOPQRSTUVWXZ')}]"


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
        return rollout_of(load_policy(tiny(name)), Counting, **options).run(tasks(3), 3)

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
    groups = rollout_of(load_policy(tiny(name)), Waits, call_timeout=30).run(tasks(2), 1)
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
    [group] = rollout_of(policy, Unalike).run(tasks(1), 3)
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


def test_a_trial_takes_its_class():
    assert max(len(one.turns) for group in try_env(Counting).groups for one in group.episodes) == 3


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
