"""Episodes boiled down to numbers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, pstdev
from sys import intern
from zlib import crc32

from vlm_rl.envs.answers import comparable_answer
from vlm_rl.tracking.files import Record, plain, to_json
from vlm_rl.types import Episode, EpisodeSummary, Group, GroupSummary, Metrics, PromptImage, Row, Task
from vlm_rl.utils.secrets import without_known_secrets

PART_PREFIX = "reward/"

_LARGEST_AVERAGED = 1e150  # its square is still a float
_ANSWER_LENGTH = 128
_ERROR_LENGTH = 1000


def reward_of(episode: Episode | EpisodeSummary) -> float | None:
    """None if the episode failed."""
    return None if episode.failed else float(episode.reward or 0)


def rewards_of(episodes: Iterable[Episode | EpisodeSummary]) -> list[float]:
    return [reward for reward in map(reward_of, episodes) if reward is not None]


def is_scripted(episode: Episode) -> bool:
    """Whether the replies were given to the model, not sampled from it."""
    return bool(episode.turns) and not episode.logprobs


def info_numbers(episode: Episode) -> Metrics:
    """Reward parts add up over turns, as the reward does. Any other key keeps its last value."""
    numbers: Metrics = {}
    for turn in episode.turns:
        for key, value in plain(turn.info).items():
            if isinstance(value, int | float) and abs(value) < _LARGEST_AVERAGED and not key.startswith("_"):
                numbers[key] = value + (numbers.get(key, 0.0) if key.startswith(PART_PREFIX) else 0.0)
    return numbers


def info_means(episodes: Iterable[Episode | EpisodeSummary]) -> Metrics:
    """Each number's mean over the scored episodes that have it."""
    values = defaultdict(list)
    for episode in episodes:
        if not episode.failed:
            for key, value in (info_numbers(episode) if isinstance(episode, Episode) else episode.info).items():
                values[key].append(value)
    return {key: fmean(values[key]) for key in sorted(values)}


def summary_of(group: Group) -> GroupSummary:
    row, stage = group.task.row, group.task.stage
    task = Task(
        Row(row.index, (), crc32(to_json(row.ground_truth).encode())), group.task.env, replace(stage, params={})
    )
    digests = dict.fromkeys(image.digest for image in images_seen(group))
    return GroupSummary(task, list(map(_episode_summary, group.episodes)), tuple(digests))


def images_seen(group: Group) -> list[PromptImage]:
    later = (image for episode in group.episodes for turn in episode.turns for image in turn.observation.images)
    return [*group.prompt.images, *later]


def _episode_summary(episode: Episode) -> EpisodeSummary:
    info: Record = {intern(key): value for key, value in info_numbers(episode).items()}  # pickled once
    if episode.failed and "error" in episode.info:
        info["error"] = without_known_secrets(str(plain(episode.info["error"])))[:_ERROR_LENGTH]
    return EpisodeSummary(
        reward=episode.reward,
        failed=episode.failed,
        truncated=episode.truncated,
        stop_reason=episode.stop_reason,
        scripted=is_scripted(episode),
        tokens=len(episode.reply_token_ids),
        turns=len(episode.turns),
        info=info,
        answer=_shortened(_answer(episode)),
    )


def _answer(episode: Episode) -> str:
    """What the env read from the reply, if it says, so that "U.S." and "United States" count as one."""
    guess = episode.info.get("_guess")
    if guess and isinstance(guess, Mapping):
        return ", ".join(map(str, plain(guess).values()))
    return comparable_answer(episode.answer.text if episode.turns else "")


def _shortened(answer: str) -> str:
    """Answers that begin alike stay distinct."""
    rest = answer[_ANSWER_LENGTH:].encode(errors="replace")
    return answer[:_ANSWER_LENGTH] + (f"{crc32(rest):x}" if rest else "")


def step_metrics(summaries: Sequence[GroupSummary], mixed_envs: bool) -> Record:
    metrics = _episode_metrics(summaries)
    if summaries:
        metrics["curriculum/stage"] = max(group.task.stage.index for group in summaries)
    envs = sorted({group.task.env for group in summaries})
    if mixed_envs or len(envs) > 1:
        for env in envs:
            own = _episode_metrics([group for group in summaries if group.task.env == env])
            metrics |= {f"by_env/{env}/{key}": value for key, value in own.items()}
    return metrics


def _episode_metrics(groups: Sequence[GroupSummary]) -> Record:
    episodes = [episode for group in groups for episode in group.episodes]
    sampled = [episode for episode in episodes if not episode.scripted]
    rewards = rewards_of(sampled)
    metrics: Record = {
        key if key.startswith(PART_PREFIX) else f"env/{key}": mean for key, mean in info_means(sampled).items()
    }
    metrics |= {
        "reward/mean": fmean(rewards) if rewards else None,
        "reward/failed": len(sampled) - len(rewards),
        "episodes/count": len(episodes),
        "episodes/tokens": sum(episode.tokens for episode in episodes),
        "episodes/scripted": len(episodes) - len(sampled),
    }
    if rewards:
        metrics |= {"reward/std": pstdev(rewards), "reward/min": min(rewards), "reward/max": max(rewards)}
    if sampled:
        lengths = [episode.tokens for episode in sampled]
        metrics |= {
            "reply/tokens_mean": fmean(lengths),
            "reply/tokens_max": max(lengths),
            "reply/truncated": fmean(episode.truncated for episode in sampled),
            "reply/turns": fmean(episode.turns for episode in sampled),
        }
    return metrics
