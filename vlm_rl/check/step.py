"""One real step at the worst that the config allows. Nothing is saved."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import torch

from vlm_rl.backends.backend import Backend
from vlm_rl.check.hardware import host_memory, size_of
from vlm_rl.envs.base import BaseEnv
from vlm_rl.envs.per_episode import for_episode
from vlm_rl.errors import BadRow
from vlm_rl.job.allocator import peak_host_bytes
from vlm_rl.job.build import build_trainer, open_model
from vlm_rl.job.launch import launch
from vlm_rl.job.tasks import Tasks
from vlm_rl.rollout.engine import Completion
from vlm_rl.rollout.episodes import Rollout
from vlm_rl.settings import Settings
from vlm_rl.tracking import Log
from vlm_rl.types import Episode, Group, Metrics, Observation, Prompt, Reply, Targets, Task, Transition, Turn
from vlm_rl.utils.collectives import all_gather, shared_errors, world
from vlm_rl.utils.seeds import derive_seed
from vlm_rl.utils.timing import Stopwatch

log = logging.getLogger(__name__)


class _Longest(BaseEnv):
    """Shows what `env` shows an ideal episode. If that has several turns, the last repeats up to the limit."""

    def __init__(self, env: BaseEnv) -> None:
        self._env, self.call_timeout = env, env.call_timeout

    def reset(self, task: Task) -> tuple[list[Observation], Observation]:
        """The state is what follows each reply."""
        try:
            script = self.demonstrate(task)[:-1]  # the last reply would only be scored
        except BadRow:
            script = [""] * (type(self._env).step is not BaseEnv.step)
        with for_episode(self._env) as env:
            (state, opening), later = env.reset(task), []
            for text in script:
                state, observation, _, done, _ = env.step(state, Reply(text))
                if done:
                    break
                later.append(observation)
        return later, opening

    def demonstrate(self, task: Task) -> Sequence[str]:
        return self._env.demonstrate(task)

    def step(self, state: list[Observation], reply: Reply) -> Transition:
        reward = derive_seed(0, *reply.token_ids) % 1000 / 1000  # never tied, so no group is skipped
        return Transition(state[1:] or state, state[0] if state else (), reward, not state, {})


class _Unstopped(Rollout):
    def _reply(self, completion: Completion) -> Reply:
        return replace(super()._reply(completion), truncated=False)


class _Record(Log):
    def log_step(self, step: int, groups: Sequence[Group], metrics: Mapping[str, float]) -> None:
        self.metrics = dict(metrics)
        self.sizes = [
            (len(group.prompt), len(episode.turns), len(episode.reply_token_ids))
            for group in groups
            for episode in group.episodes
        ]
        self.errors = [
            turn.info["error"] for group in groups for turn in group.episodes[0].turns if turn.reward is None
        ]


def try_worst_step(settings: Settings, rows: Sequence[tuple[int, str]]) -> str:
    """`rows` are the indexes of those with the longest prompts, each with its env."""
    log.info("Taking one step with the longest prompts, and every reply as long as it may be")
    with tempfile.TemporaryDirectory() as scratch:
        trial = replace(
            settings,
            output_dir=scratch,
            resume="never",
            trainer=replace(settings.trainer, total_steps=1, sft_steps=0, callbacks={}),
            algorithm=replace(settings.algorithm, critic_warmup_steps=0, dynamic_sampling_rounds=0),
        )
        return launch(partial(_one_rank, list(islice(cycle(rows), settings.trainer.groups_per_batch))), trial)


def _one_rank(rows: Sequence[tuple[int, str]], settings: Settings) -> str:
    tasks, loader = Tasks(settings), open_model(settings.model)
    dataset, loader.family.stop_ids = tasks.open("train"), frozenset()
    trainer = build_trainer(settings, tasks, dataset, None, loader)
    collector, record = trainer.collector, _Record()
    envs = {name: _Longest(env) for name, env in tasks.envs.items()}
    collector.rollout = _Unstopped(envs, loader.family, collector.rollout.engine, settings.sampling)
    collector.total_steps = 1
    with closing(collector):
        with shared_errors():
            own = {
                slot: Task(dataset.row(rows[slot][0]), rows[slot][1], collector.curriculum.stage(0), seed=slot)
                for slot in world().share(len(rows))
            }
        collector.draw = lambda step: own  # type: ignore[method-assign]
        _allocate_optimizer(trainer.backend, Task(dataset.row(rows[0][0]), rows[0][1]))
        collector.rollout.sync_weights(0, trainer.backend)
        with Stopwatch().running():
            trainer.train_step(record)
    on_gpu = loader.device.type == "cuda"
    peak = torch.cuda.max_memory_reserved() if on_gpu else peak_host_bytes()
    room = torch.cuda.get_device_properties(loader.device).total_memory if on_gpu else host_memory() // settings.nproc
    peaks, sizes, errors = zip(*all_gather((peak, record.sizes, record.errors)), strict=True)
    prompts, turns, replies = zip(*(size for theirs in sizes for size in theirs), strict=True)
    beside = "" if settings.rollout.name == "embedded" else ", beside the server's own"
    lines = [
        f"One step at the worst case: {len(prompts):,} episodes, with up to {max(prompts):,} prompt tokens and "
        f"{max(replies):,} reply tokens in {max(turns)} turn(s)",
        f"  peak memory {size_of(max(peaks))} of {size_of(room)} on the fullest rank{beside}",
        *_times(record.metrics),
        *(f"  Warning: some episodes were cut short by: {error}" for theirs in errors for error in theirs[:1]),
    ]
    return "\n".join(lines) + "\n"


def _allocate_optimizer(backend: Backend, task: Task) -> None:
    """Its state appears in the first step, and takes up room in every later one."""
    end = backend.policy.family.end_of_turn_id
    episode = Episode([Turn(Prompt(), Reply("", (end,)), (), 0.0)], targets=Targets(torch.zeros(1)))
    backend.train_step([Group(task, Prompt((end,)), [episode])], lambda scores, *_: (0 * scores.logprobs.sum(), {}), 1)


def _times(metrics: Metrics) -> list[str]:
    whole = metrics["time/step"]
    phases = {name: metrics.get(f"time/{name}", 0.0) for name in ("rollout", "score", "update", "sync")}
    phases["the rest"] = whole - sum(phases.values())
    lines = [f"  {name:<10}{seconds:9.1f} s {seconds / whole:5.0%}" for name, seconds in phases.items()]
    return [*lines, f"  {'in all':<10}{whole:9.1f} s, without loading rows and scoring replies"]
