"""The episode loop. Single-turn is its first pass."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, groupby
from typing import Any

from vlm_rl.envs.base import BaseEnv
from vlm_rl.envs.stepping import FailedReset, ideal_replies, reset_env, step_env
from vlm_rl.errors import BadRow, UserError
from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.weights import WeightSource
from vlm_rl.rollout.engine import Completion, Engine, EngineDown, Fork, Request
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Episode, Group, Observation, Prompt, Reply, Task, Transition, Turn, text_of
from vlm_rl.utils.background import in_background
from vlm_rl.utils.collectives import own_share, shared_map, world_size
from vlm_rl.utils.seeds import derive_seed


@dataclass(slots=True)
class _Playing:
    """An episode that waits for a reply."""

    group: Group
    episode: Episode
    seed: int
    state: Any
    observation: Prompt
    observation_text: str = ""

    @property
    def history(self) -> Prompt:
        return self.episode.branch + self.observation


_Respond = Callable[[list[_Playing]], list[Completion]]


class Rollout:
    def __init__(self, envs: Mapping[str, BaseEnv], family: ModelFamily, engine: Engine, sampling: SamplingSettings):
        self._envs, self._family, self.engine, self._sampling = envs, family, engine, sampling
        self._max_tokens = sampling.max_episode_tokens or family.context_length
        self.policy_version = 0

    def sync_weights(self, policy_version: int, source: WeightSource | None = None) -> None:
        self.engine.sync_weights(source)
        self.policy_version = policy_version

    def play(self, tasks: Sequence[Task], group_size: int, started: Future[list[Group]] | None = None) -> list[Group]:
        """Ranks take whole groups. `started` is what `start` returned for the same tasks."""

        def play_own(own: list[Task]) -> list[Group]:
            return started.result() if started else self._run(own, group_size, self._sample)

        while True:
            try:
                return self._shared(play_own, tasks, group_size)
            except EngineDown as error:
                self.engine.recover(error)
                started = None

    def start(self, tasks: Sequence[Task], group_size: int) -> Future[list[Group]]:
        """Play this rank's share on another thread. Ranks talk only on the main one, in `play`."""
        own = [tasks[index] for index in own_share(self._costs(tasks, group_size))]
        return in_background(partial(self._run, own, group_size, self._sample))

    def demonstrate(self, tasks: Sequence[Task]) -> list[Group]:
        """One episode for each task, whose replies are the env's own ideal ones."""

        def demonstrate_own(own: list[Task]) -> list[Group]:
            scripts = {id(task): ideal_replies(self._envs[task.env], task) for task in own}
            return self._run(own, 1, lambda waiting: [self._recite(p, scripts[id(p.group.task)]) for p in waiting])

        return self._shared(demonstrate_own, tasks, 1)

    def _shared(self, run: Callable[[list[Task]], list[Group]], tasks: Sequence[Task], group_size: int) -> list[Group]:
        """One rank runs each task, so that all get the same episodes even from an env that is not repeatable."""
        known = [part for task in tasks for part in (task, *task.row.images)]
        return shared_map(run, tasks, self._costs(tasks, group_size), known)

    def _costs(self, tasks: Sequence[Task], group_size: int) -> list[int]:
        """In tokens. The replies' lengths are not known yet, so each counts as the longest."""
        costs = [group_size * self._sampling.max_new_tokens] * len(tasks)
        for index, task in enumerate(tasks if world_size() > 1 else ()):
            with suppress(BadRow):  # the env may show the model something other than the row's messages
                costs[index] += self._family.count_tokens(task.row.messages)
        return costs

    def _sample(self, waiting: list[_Playing]) -> list[Completion]:
        by_group = groupby(waiting, lambda playing: playing.group)
        requests = [Request(group.prompt, list(map(self._fork, members))) for group, members in by_group]
        return [completion for forks in self.engine.generate(requests, self._sampling) for completion in forks]

    def _recite(self, playing: _Playing, replies: Sequence[str] | FailedReset) -> Completion:
        if isinstance(replies, FailedReset):
            playing.state, replies = replies, [""]
        if (turn := len(playing.episode.turns)) >= len(replies):
            row = playing.group.task.row.index
            raise UserError(f"row {row}: the env is not done after the replies that `demonstrate` gave")
        # Not cut to `max_new_tokens`: half a demonstration would teach the model never to stop.
        return Completion(self._family.render_reply(replies[turn])[: self._room(playing)], ())

    def _run(self, tasks: Sequence[Task], group_size: int, respond: _Respond) -> list[Group]:
        waiting = [playing for task in tasks for playing in self._open(task, group_size)]
        groups = [playing.group for playing in waiting[::group_size]]
        while waiting:
            completions = respond(waiting)
            replies = [self._reply(completion) for completion in completions]
            transitions = self._step_envs(waiting, replies)
            goes_on = list(map(self._record, waiting, replies, completions, transitions))
            waiting = list(compress(waiting, goes_on))
        return groups

    def _open(self, task: Task, group_size: int) -> list[_Playing]:
        state, messages = reset_env(self._envs[task.env], task)
        try:
            prompt = self._family.render(messages)
            if len(prompt) >= self._max_tokens:
                raise BadRow(f"the prompt's {len(prompt)} tokens leave no room for a reply")
        except BadRow as error:  # this reset need not give what the checked one gave
            state, messages = FailedReset(str(error)).opening
            prompt = self._family.render(messages)
        episodes = [Episode(policy_version=self.policy_version) for _ in range(group_size)]
        group = Group(task, prompt, episodes, text_of(messages))
        return [
            _Playing(group, episode, derive_seed(task.seed, sample), state, Prompt())
            for sample, episode in enumerate(episodes)
        ]

    def _fork(self, playing: _Playing) -> Fork:
        seed = derive_seed(playing.seed, len(playing.episode.turns))
        return Fork(seed, min(self._sampling.max_new_tokens, self._room(playing)), playing.history)

    def _room(self, playing: _Playing) -> int:
        return self._max_tokens - len(playing.group.prompt) - len(playing.history)

    def _reply(self, completion: Completion) -> Reply:
        truncated = completion.token_ids[-1] not in self._family.stop_ids
        said = completion.token_ids if truncated else completion.token_ids[:-1]
        return Reply(self._family.chat.decode(said).strip(), completion.token_ids, truncated)

    def _step_envs(self, waiting: list[_Playing], replies: list[Reply]) -> list[Transition]:
        def step(env: BaseEnv, index: int) -> tuple[int, Transition]:
            return index, step_env(env, waiting[index].state, replies[index])

        transitions: dict[int, Transition] = {}
        for name, env in self._envs.items():
            own = [index for index, playing in enumerate(waiting) if playing.group.task.env == name]
            with ThreadPoolExecutor(env.concurrency) as pool:
                transitions.update((pool.map if env.concurrency > 1 else map)(partial(step, env), own))
        return [transitions[index] for index in range(len(waiting))]

    def _record(self, playing: _Playing, reply: Reply, completion: Completion, transition: Transition) -> bool:
        """Add the turn to its episode, and say whether the episode goes on."""
        episode = playing.episode
        turn = Turn(
            playing.observation,
            reply,
            completion.logprobs,
            transition.reward,
            transition.info,
            playing.observation_text,
        )
        episode.turns.append(turn)
        if transition.reward is None:
            episode.stop_reason = "error"
        elif reply.truncated:
            episode.stop_reason = "length"
        elif transition.done:
            episode.stop_reason = "done"
        elif len(episode.turns) >= self._sampling.max_turns:
            episode.stop_reason = "turns"
        else:
            playing.state = transition.state
            return self._observe(playing, transition.observation)
        return False

    def _observe(self, playing: _Playing, messages: Observation) -> bool:
        episode = playing.episode
        last = episode.turns[-1]
        try:
            playing.observation = self._family.render_next(last.reply.token_ids[-1], messages)
        except BadRow as error:
            episode.turns[-1] = replace(last, reward=None, info={"error": str(error)})
            episode.stop_reason = "error"
            return False
        playing.observation_text = text_of(messages)
        # An observation enters whole or not at all, so no image is ever parted from its tokens.
        if self._room(playing) < 1:
            episode.stop_reason = "context"
            return False
        return True
