"""One episode, from its first reply to its end. Sampling, demonstrations and stored replies differ only in `policy`."""

from typing import Any, Protocol

from vlm_rl.envs.history import RepeatedHistory
from vlm_rl.envs.stepping import EnvRunner, charge_unplayed_turns
from vlm_rl.types import Episode, Observation, Reply, StopReason, Transition, WholeContext


class Policy(Protocol):
    """The model's side of one episode."""

    episode: Episode

    async def reply(self) -> Reply: ...

    def record(self, reply: Reply, transition: Transition) -> None:
        """Add the turn to `episode`."""

    def observe(self, messages: Observation) -> StopReason | None:
        """Take in the next observation, or say why the episode cannot go on."""


async def run_episode(
    env: EnvRunner, state: Any, policy: Policy, max_turns: int, history: RepeatedHistory | None = None
) -> None:
    """Fills `policy.episode`. `state` is from the env's `reset`, which a group's episodes may share."""
    episode = policy.episode
    stop_reason: StopReason | None = None
    shown: list[Observation] = []
    while not stop_reason:
        reply = await policy.reply()
        state, observation, reward, done, _ = transition = await env.step(state, reply)
        policy.record(reply, transition)
        if reward is None:
            stop_reason = "error"
        elif reply.truncated and not isinstance(observation, WholeContext):  # an agent decides for itself
            stop_reason = "length"
        elif done:
            stop_reason = "done"
        elif len(episode.turns) >= max_turns:
            stop_reason = "turns"
        else:
            if history:
                history.refuse(reply.text, shown := [*shown[-2:], observation])
            stop_reason = policy.observe(observation)
    episode.stop_reason = stop_reason
    if not done:
        charge_unplayed_turns(episode, max_turns)
