"""Samples groups on training rows, to show whether RL has anything to learn from."""

from collections.abc import Sequence
from contextlib import closing
from statistics import fmean

from vlm_rl.algorithms.algorithm import Algorithm
from vlm_rl.data.curriculum import Curriculum
from vlm_rl.data.dataset import Dataset
from vlm_rl.envs.hosting import closing_envs_on_sigterm
from vlm_rl.errors import UserError
from vlm_rl.job.build import checked_data_sampler, open_for_sampling, sampling_engine
from vlm_rl.job.tasks import Tasks
from vlm_rl.rollout.groups import Rollout
from vlm_rl.settings import Settings
from vlm_rl.tracking.console import Progress, printable
from vlm_rl.tracking.metrics import rewards_of, summary_of
from vlm_rl.types import EpisodeSummary, GroupSummary

DEFAULT_ROWS = 32
_GROUP_SIZE = 8  # where the algorithm samples one reply
_SUCCESS = 0.5
_ENOUGH_SIGNAL = 0.2  # the share of groups whose rewards differ


def sample_groups(settings: Settings, tasks: Tasks, train: Dataset, algorithm: Algorithm) -> list[GroupSummary]:
    """With the sampling settings and the curriculum stage of the first RL step."""
    loader, summaries = open_for_sampling(settings.model), list[GroupSummary]()
    rows, batch = min(settings.check.signal_rows or DEFAULT_ROWS, len(train)), settings.trainer.groups_per_batch
    size = settings.algorithm.group_size if settings.algorithm.group_size > 1 else _GROUP_SIZE
    stage = Curriculum(settings.curriculum).stage(settings.trainer.sft_steps)
    with (
        closing(checked_data_sampler(settings, tasks, train, loader)) as sampler,
        closing_envs_on_sigterm(),
        sampling_engine(loader, settings) as (_, engine),
        closing(Progress("sampling", rows)) as progress,
    ):
        rollout = Rollout(tasks.envs, loader.family, engine, settings.sampling)
        while (count := min(batch, rows - len(summaries))) > 0:
            groups = rollout.run(list(sampler.sample_tasks(count, stage).values()), size)
            summaries += (summary_of(one)._replace(informative=algorithm.is_informative(one)) for one in groups)
            rewards = rewards_of(episode for group in summaries for episode in group.episodes)
            progress.advance(len(summaries), fmean(rewards) if rewards else None)
    return summaries


def describe_signal(groups: Sequence[GroupSummary], sft_steps: int) -> str:
    episodes = [episode for group in groups for episode in group.episodes]
    scored = [group for group in groups if rewards_of(group.episodes)]
    if not scored:
        raise UserError(printable(f"every sampled episode failed. The first: {episodes[0].info.get('error')}"))
    rates = [fmean(_succeeds(one) for one in group.episodes if not one.failed) for group in scored]
    always, never = fmean(rate == 1 for rate in rates), fmean(rate == 0 for rate in rates)
    tied, truncated = fmean(not group.informative for group in scored), fmean(one.truncated for one in episodes)
    measure = "accuracy" if any("accuracy" in episode.info for episode in episodes) else "reward"
    lines = [
        f"Signal: {len(scored)} training rows, with {len(groups[0].episodes)} samples each. "
        f"A reply succeeds if its {measure} is {_SUCCESS} or more.",
        f"  always succeed:    {always:.0%}",
        f"  sometimes succeed: {fmean(0 < rate < 1 for rate in rates):.0%}",
        f"  never succeed:     {never:.0%}",
        f"  rewards tie:       {tied:.0%}",
        f"The mean reward is {fmean(rewards_of(episodes)):.3f}, and {truncated:.0%} of the replies are cut off.",
        _advice(always, never, tied),
    ]
    if truncated > 0.5:
        lines.append("Most replies are cut off: raise sampling.max_new_tokens, or ask for less.")
    if failed := sum(episode.failed for episode in episodes):
        lines.append(f"{failed} of {len(episodes)} episodes failed, and are left out.")
    if sft_steps:
        lines.append("This is before the warm start. To check after it, add model.path=RUN/warm_start_weights.")
    return "\n".join(lines)


def _succeeds(episode: EpisodeSummary) -> bool:
    return episode.info.get("accuracy", episode.reward or 0) >= _SUCCESS


def _advice(always: float, never: float, tied: float) -> str:
    warm_start = "Add a warm start with trainer.sft_steps, or raise algorithm.group_size."
    if 1 - tied < _ENOUGH_SIGNAL:
        if always > never:
            return "RL has little signal, because these rows are too easy for this model. Use harder rows."
        return f"RL has little signal, because the model rarely succeeds on these rows. {warm_start}"
    found = f"RL has a signal: the rewards differ in {1 - tied:.0%} of the groups."
    if never > 1 - _ENOUGH_SIGNAL:
        return f"{found} But few replies succeed, so it comes from partial credit. {warm_start}"
    return found
