"""Rolling out a batch of tasks: a coroutine for each group and each episode, and the engine whenever they all wait."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from vlm_rl.envs.base import BaseEnv
from vlm_rl.envs.history import RepeatedHistory
from vlm_rl.envs.model_aware import introduce
from vlm_rl.envs.pool import EnvPool, Opened
from vlm_rl.envs.stepping import FailedReset, ideal_replies
from vlm_rl.errors import BadRow
from vlm_rl.models.families.base import ModelFamily, with_digests
from vlm_rl.models.weights import WeightSource
from vlm_rl.rollout.conversation import Conversation
from vlm_rl.rollout.engine import Engine, EngineDown, Request, SampleRequest
from vlm_rl.rollout.episode import Policy, run_episode
from vlm_rl.rollout.policies import Demonstrated, Requests, Sampled
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Episode, Group, Prompt, Reply, Task, Turn, text_of
from vlm_rl.utils import event_loop
from vlm_rl.utils.background import in_background
from vlm_rl.utils.collectives import shared_errors
from vlm_rl.utils.seeds import derive_seed
from vlm_rl.utils.timing import timed

_PROBE_TOKENS = 16

_Script = Sequence[str] | FailedReset  # a demonstration's replies, or why there are none


class Rollout:
    conversation_type = Conversation

    def __init__(self, envs: Mapping[str, BaseEnv], family: ModelFamily, engine: Engine, sampling: SamplingSettings):
        self._envs, self._family, self.engine, self._sampling = envs, family, engine, sampling
        self._max_tokens = sampling.episode_limit(family.context_length)
        self._pool, self.policy_version = EnvPool(envs), 0
        self._histories = defaultdict[str, RepeatedHistory](RepeatedHistory)
        introduce(envs.values(), family)

    @timed("sync")
    def sync_weights(self, policy_version: int, source: WeightSource | None = None) -> None:
        self.engine.sync_weights(source)
        self.policy_version = policy_version

    def run(self, tasks: Sequence[Task], group_size: int, started: Future[list[Group]] | None = None) -> list[Group]:
        """Every rank calls it, with its own tasks. `started` is what `start` returned for the same."""
        again = partial(self._run_groups, tasks, group_size)
        return self._until_served(started.result if started else again, again)

    def start(self, tasks: Sequence[Task], group_size: int) -> Future[list[Group]]:
        """Run on another thread, beside any batches started before. Ranks talk only on the main one, in `run`."""
        return in_background(partial(self._run_groups, tasks, group_size))

    def borrowing_envs(self) -> AbstractContextManager[None]:
        """Around other calls of the envs, while batches are under way."""
        return self._pool.borrowed()

    def demonstrate(self, tasks: Sequence[Task]) -> list[Group]:
        """One episode for each task, whose replies are the env's own ideal ones."""
        with shared_errors():
            return self._run_groups(tasks, 1, [ideal_replies(self._envs[task.env], task) for task in tasks])

    def probe(self, groups: Sequence[Group]) -> list[Group]:
        """A few tokens from the present weights after each group's prompt, which no env sees."""

        def probe(group: Group) -> Group:
            length = min(_PROBE_TOKENS, self._sampling.max_new_tokens, self._max_tokens - len(group.prompt))
            request = Request(group.prompt, [SampleRequest(derive_seed(group.task.seed, "probe"), length)])
            [[completion]] = self.engine.generate([request], self._sampling)
            turn = Turn(Prompt(), Reply("", completion.token_ids), completion.logprobs, 0.0)
            return replace(group, episodes=[Episode([turn], policy_version=self.policy_version)])

        def attempt() -> list[Group]:
            return list(map(probe, groups))

        return self._until_served(attempt, attempt)

    def close(self) -> None:
        """Closes the envs of episodes that another thread still runs, and the engine."""
        self._pool.close()
        self.engine.close()

    def _until_served(self, attempt: Callable[[], list[Group]], again: Callable[[], list[Group]]) -> list[Group]:
        while True:
            try:
                with shared_errors():
                    return attempt()
            except EngineDown as error:
                self.engine.recover(error)
                attempt = again

    def _run_groups(self, tasks: Sequence[Task], group_size: int, scripts: Sequence[_Script] = ()) -> list[Group]:
        # Envs that block the loop keep no episode waiting, and whole batches of turns are cheaper to sample.
        overlap = not scripts and any(env.concurrency > 1 for env in self._envs.values())
        stream = self.engine.stream(self._sampling) if overlap else Engine.stream(self.engine, self._sampling)
        requests = Requests(stream)

        async def run_group(slot: int, task: Task) -> Group:
            group, members = self._group(task, await self._pool.open(task, group_size, requests))
            await asyncio.gather(*(run_member(slot, number, *member) for number, member in enumerate(members)))
            stream.forget(group.prompt)
            await self._pool.runner(task.env).score_group(group)
            return group

        async def run_member(slot: int, number: int, opened: Opened, conversation: Conversation) -> None:
            state, row = opened.state, tasks[slot].row.index
            if not scripts:
                policy: Policy = Sampled(conversation, requests, (slot, number))
            elif isinstance(script := scripts[slot], FailedReset):
                state, policy = script, Demonstrated(conversation, [""], row)
            else:
                policy = Demonstrated(conversation, script, row)
            await run_episode(opened.runner, state, policy, self._sampling.max_turns, self._histories[tasks[slot].env])
            await self._pool.close_episode(opened.runner)

        async def run_groups() -> list[Group]:
            return await asyncio.gather(*(run_group(slot, task) for slot, task in enumerate(tasks)))

        def sample(is_wanted: Callable[[], bool]) -> bool:
            if self._pool.is_closed:
                raise RuntimeError("the rollout was closed")
            return requests.work(is_wanted)

        try:
            return event_loop.run(run_groups(), when_idle=sample)
        except Exception:
            stream.abort()
            raise
        finally:
            self._pool.close_batch(requests)

    def _group(self, task: Task, opened: Sequence[Opened]) -> tuple[Group, list[tuple[Opened, Conversation]]]:
        """What the episodes' openings do not share becomes each one's first observation."""
        rendered: dict[int, tuple[Opened, Prompt]] = {}
        for one in opened:
            if id(one) not in rendered:
                rendered[id(one)] = self._rendered(one)
        opened, prompts = zip(*(rendered[id(one)] for one in opened), strict=True)
        openings = [(one.messages, prompt) for one, prompt in zip(opened, prompts, strict=True)]
        conversations = self.conversation_type.of_group(self._family, self._sampling, openings, task.seed)
        episodes, messages = [one.episode for one in conversations], opened[0].messages
        for episode in episodes:
            episode.policy_version = self.policy_version
        weights, are_alike = self._envs[task.env].rewards.weights, prompts.count(prompts[0]) == len(prompts)
        group = Group(task, conversations[0].prompt, episodes, text_of(messages), messages * are_alike, weights)
        group.keep_images = self._family.image_window(self._sampling.keep_images)
        return group, list(zip(opened, conversations, strict=True))

    def _rendered(self, opened: Opened) -> tuple[Opened, Prompt]:
        try:
            prompt = with_digests(opened.tokens) if opened.tokens else self._family.render(opened.messages)
            if len(prompt) >= self._max_tokens:
                raise BadRow(f"the prompt's {len(prompt)} tokens leave no room for a reply")
        except BadRow as error:  # this reset need not give what the checked one gave
            opened = Opened(opened.runner, *FailedReset(str(error)).opening)
            prompt = self._family.render(opened.messages)
        return opened, prompt
