"""Episodes boiled down to numbers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev

from vlm_rl.tracking.files import Record, plain
from vlm_rl.types import Episode, Group, Metrics

PART_PREFIX = "reward/"


def reward_of(episode: Episode) -> float | None:
    """None if the episode failed."""
    return None if episode.failed else float(episode.reward or 0)


def rewards_of(episodes: Iterable[Episode]) -> list[float]:
    return [reward for reward in map(reward_of, episodes) if reward is not None]


def is_scripted(episode: Episode) -> bool:
    """Whether the replies were given to the model, not sampled from it."""
    return bool(episode.turns) and not episode.logprobs


def info_numbers(episode: Episode) -> Metrics:
    """Reward parts add up over turns, as the reward does. Any other key keeps its last value."""
    numbers: Metrics = {}
    for turn in episode.turns:
        for key, value in plain(turn.info).items():
            if isinstance(value, int | float) and not key.startswith("_"):
                numbers[key] = value + (numbers.get(key, 0.0) if key.startswith(PART_PREFIX) else 0.0)
    return numbers


def info_means(episodes: Iterable[Episode]) -> Metrics:
    """Each number's mean over the scored episodes that have it."""
    values = defaultdict(list)
    for episode in episodes:
        if reward_of(episode) is not None:
            for key, value in info_numbers(episode).items():
                values[key].append(value)
    return {key: fmean(values[key]) for key in sorted(values)}


def step_metrics(groups: Sequence[Group], mixed_envs: bool) -> Record:
    metrics = _episode_metrics(groups)
    if groups:
        metrics["curriculum/stage"] = max(group.task.stage.index for group in groups)
    envs = sorted({group.task.env for group in groups})
    if mixed_envs or len(envs) > 1:
        for env in envs:
            own = _episode_metrics([group for group in groups if group.task.env == env])
            metrics |= {f"by_env/{env}/{key}": value for key, value in own.items()}
    return metrics


def _episode_metrics(groups: Sequence[Group]) -> Record:
    episodes = [episode for group in groups for episode in group.episodes]
    sampled = [episode for episode in episodes if not is_scripted(episode)]
    rewards = rewards_of(sampled)
    metrics: Record = {
        key if key.startswith(PART_PREFIX) else f"env/{key}": mean for key, mean in info_means(sampled).items()
    }
    metrics |= {
        "reward/mean": fmean(rewards) if rewards else None,
        "reward/failed": len(sampled) - len(rewards),
        "episodes/count": len(episodes),
        "episodes/scripted": len(episodes) - len(sampled),
    }
    if rewards:
        metrics |= {"reward/std": pstdev(rewards), "reward/min": min(rewards), "reward/max": max(rewards)}
    if sampled:
        lengths = [len(episode.reply_token_ids) for episode in sampled]
        metrics |= {
            "reply/tokens_mean": fmean(lengths),
            "reply/tokens_max": max(lengths),
            "reply/truncated": fmean(episode.truncated for episode in sampled),
            "reply/turns": fmean(len(episode.turns) for episode in sampled),
        }
    return metrics
