"""Small made-up batches, and a backend in miniature that runs an algorithm over them."""

from functools import cache
from pathlib import Path

import torch
from omegaconf import OmegaConf

from vlm_rl.algorithms.algorithm import Algorithm
from vlm_rl.algorithms.batch import Batch, Scored
from vlm_rl.config import compose
from vlm_rl.models.scores import Scores
from vlm_rl.settings.algorithm import REFERENCE, AlgorithmSettings
from vlm_rl.tracking.metrics import summary_of
from vlm_rl.types import Episode, Group, Prompt, Reply, Rollouts, Row, Task, Turn

CONF = Path(__file__).parents[2] / "conf"


@cache
def _values_of(name):
    values = OmegaConf.to_container(OmegaConf.load(CONF / "algorithm" / f"{name}.yaml"))
    return compose([f"algorithm={name}"]).algorithm if "${" in str(values) else values


def shipped(name, /, **overrides):
    config = _values_of(name)
    return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(AlgorithmSettings), config, overrides))


def algorithm(name, max_new_tokens=10, **overrides):
    return Algorithm(shipped(name, **overrides), max_new_tokens)


def turn(reward, length=2):
    return Turn(Prompt(), Reply("", (7,) * length), (-1.0,) * length, reward)


def episode(reward, length=2, stop_reason="done"):
    return Episode([turn(reward, length)], stop_reason)


def group(*episodes, index=0, env="test"):
    """Each argument is an episode, or just its reward."""
    episodes = [each if isinstance(each, Episode) else episode(each) for each in episodes]
    return Group(Task(Row(index, ()), env), Prompt((1, 2)), episodes)


def scores(logprobs, values=None, entropy=None):
    logprobs = torch.as_tensor(logprobs, dtype=torch.float32)
    entropy = torch.zeros_like(logprobs) if entropy is None else torch.as_tensor(entropy)
    return Scores(logprobs, entropy, None if values is None else torch.as_tensor(values, dtype=torch.float32))


def flat_scores(groups, logprob=-1.0, value=0.0):
    lengths = {each: [len(episode.reply_token_ids) for episode in each.episodes] for each in groups}
    return {each: [scores([logprob] * n, [value] * n) for n in lengths[each]] for each in groups}


def make_batch(algorithm, groups, old=None, reference=None):
    """A group's slot is its index. `old` and `reference` have, by group, the scores of each episode."""
    summaries = [summary_of(each)._replace(informative=algorithm.is_informative(each)) for each in groups]
    rollouts = Rollouts(dict(enumerate(groups)), summaries)
    trained = algorithm.trained_groups(rollouts)

    def of_trained(by_group):
        by_episode = {id(one): own for each in groups for one, own in zip(each.episodes, by_group[each], strict=True)}
        return joined([by_episode[id(one)] for each in trained.values() for one in each.episodes] or [scores([], [])])

    views = {REFERENCE: of_trained(reference)} if reference else {}
    return algorithm.make_batch(rollouts, Scored(trained, old and of_trained(old), views))


def first_advantages(batch, group):
    """Each episode's advantage on its first token; None for one that is left out."""
    return [span and batch.targets.advantages[span.start].item() for span in map(batch.span_of, group.episodes)]


def mini_batches(algorithm, batch, seed=0):
    """For each optimiser step, its slots and its batch, with the weights of the tokens."""
    for mini_batch in batch.mini_batches(algorithm.settings.mini_batches, algorithm.settings.ppo_epochs, seed):
        yield mini_batch.slots, algorithm.weigh(batch.of_slots(mini_batch.slots), mini_batch)


def joined(parts: list[Scores]):
    columns = zip(*((part.logprobs, part.entropy, part.values) for part in parts), strict=True)
    return Scores(*(None if rows[0] is None else torch.cat(rows) for rows in columns))


def pack_loss(algorithm, scored: list[Scores], batch: Batch, **options):
    episode_index = batch.per_token(torch.arange(len(scored)))
    return algorithm.loss(joined(scored), batch.targets, episode_index, len(scored), **options)
