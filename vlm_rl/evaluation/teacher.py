"""How far a model is from its teacher on held-out rows."""

from collections.abc import Sequence
from dataclasses import replace

from vlm_rl.algorithms.batch import GroupScores
from vlm_rl.types import Group


def with_kl(groups: Sequence[Group], samples: Sequence[Group], teacher: GroupScores) -> list[Group]:
    """`groups`, with each row's KL a token in `info`. It is that of `samples`: greedy replies would bias it."""

    def noted(group: Group, sampled: Group) -> Group:
        own = [logprob for episode in sampled.episodes for logprob in episode.logprobs]
        kl = (sum(own) - sum(float(scores.logprobs.sum()) for scores in teacher[sampled])) / len(own)
        episodes = [
            replace(episode, turns=[*earlier, replace(last, info={**last.info, "distill/kl": kl})])
            for episode in group.episodes
            for *earlier, last in [episode.turns]
        ]
        return replace(group, episodes=episodes)

    return list(map(noted, groups, samples))
