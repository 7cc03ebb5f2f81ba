"""The episode loop. Single-turn is its first pass."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, groupby
from typing import Any

from vlm_rl.envs.base import BaseEnv
from vlm_rl.envs.stepping import FailedReset, ideal_replies, reset_env, score_group, step_env
from vlm_rl.errors import BadRow, UserError
from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.weights import WeightSource
from vlm_rl.rollout.engine import Completion, Engine, EngineDown, Fork, Request
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Episode, Group, Observation, Prompt, Reply, Task, Transition, Turn, text_of
from vlm_rl.utils.background import in_background
from vlm_rl.utils.collectives import shared_errors
from vlm_rl.utils.seeds import derive_seed
from vlm_rl.utils.timing import timed

_PROBE_TOKENS = 16


@dataclass(slots=True)
class _Playing:
    """An episode that waits for a reply."""

    group: Group
    episode: Episode
    seed: int
    state: Any
    observation: Prompt
    messages: Observation = ()

    @property
    def history(self) -> Prompt:
        return self.episode.branch + self.observation


_Respond = Callable[[list[_Playing]], list[Completion]]


class Rollout:
    def __init__(self, envs: Mapping[str, BaseEnv], family: ModelFamily, engine: Engine, sampling: SamplingSettings):
        self._envs, self._family, self.engine, self._sampling = envs, family, engine, sampling
        self._max_tokens = sampling.max_episode_tokens or family.context_length
        self.policy_version = 0

    @timed("sync")
    def sync_weights(self, policy_version: int, source: WeightSource | None = None) -> None:
        self.engine.sync_weights(source)
        self.policy_version = policy_version

    def play(self, tasks: Sequence[Task], group_size: int, started: Future[list[Group]] | None = None) -> list[Group]:
        """Every rank calls it, with its own tasks. `started` is what `start` returned for the same."""
        again = partial(self._run, tasks, group_size, self._sample)
        return self._until_served(started.result if started else again, again)

    def start(self, tasks: Sequence[Task], group_size: int) -> Future[list[Group]]:
        """Play on another thread. Ranks talk only on the main one, in `play`."""
        return in_background(partial(self._run, tasks, group_size, self._sample))

    def demonstrate(self, tasks: Sequence[Task]) -> list[Group]:
        """One episode for each task, whose replies are the env's own ideal ones."""
        with shared_errors():
            scripts = {id(task): ideal_replies(self._envs[task.env], task) for task in tasks}
            return self._run(tasks, 1, lambda waiting: [self._recite(p, scripts[id(p.group.task)]) for p in waiting])

    def probe(self, groups: Sequence[Group]) -> list[Group]:
        """A few tokens from the present weights after each group's prompt, which no env sees."""

        def probe(group: Group) -> Group:
            length = min(_PROBE_TOKENS, self._sampling.max_new_tokens, self._max_tokens - len(group.prompt))
            request = Request(group.prompt, [Fork(derive_seed(group.task.seed, "probe"), length)])
            [[completion]] = self.engine.generate([request], self._sampling)
            turn = Turn(Prompt(), Reply("", completion.token_ids), completion.logprobs, 0.0)
            return replace(group, episodes=[Episode([turn], policy_version=self.policy_version)])

        def attempt() -> list[Group]:
            return list(map(probe, groups))

        return self._until_served(attempt, attempt)

    def _until_served(self, attempt: Callable[[], list[Group]], again: Callable[[], list[Group]]) -> list[Group]:
        while True:
            try:
                with shared_errors():
                    return attempt()
            except EngineDown as error:
                self.engine.recover(error)
                attempt = again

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
            replies = list(map(self._with_sizes, map(self._reply, completions), waiting))
            transitions = self._step_envs(waiting, replies)
            continues = list(map(self._record, waiting, replies, completions, transitions))
            waiting = list(compress(waiting, continues))
        for name, env in self._envs.items():
            with ThreadPoolExecutor(env.concurrency) as pool:
                own = [group for group in groups if group.task.env == name]
                list((pool.map if env.concurrency > 1 else map)(partial(score_group, env), own))
        return groups

    def _open(self, task: Task, group_size: int) -> list[_Playing]:
        state, messages = reset_env(self._envs[task.env], task, in_group=True)
        try:
            prompt = self._family.render(messages)
            if len(prompt) >= self._max_tokens:
                raise BadRow(f"the prompt's {len(prompt)} tokens leave no room for a reply")
        except BadRow as error:  # this reset need not give what the checked one gave
            state, messages = FailedReset(str(error)).opening
            prompt = self._family.render(messages)
        episodes = [Episode(policy_version=self.policy_version) for _ in range(group_size)]
        group = Group(task, prompt, episodes, text_of(messages), messages, self._envs[task.env].rewards.weights)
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
        return Reply(self._family.chat.reply_text(said), completion.token_ids, truncated)

    def _with_sizes(self, reply: Reply, playing: _Playing) -> Reply:
        images = playing.group.prompt.images + playing.history.images
        return replace(reply, image_sizes=tuple(map(self._family.seen_size, images)))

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
            text_of(playing.messages),
            playing.messages,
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
        playing.messages = messages
        # An observation enters whole or not at all, so no image is ever parted from its tokens.
        if self._room(playing) < 1:
            episode.stop_reason = "context"
            return False
        return True
