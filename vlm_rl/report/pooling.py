"""Pools runs that differ only in their seed. Both the seeds and the validation rows add sampling noise."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import sqrt
from operator import and_
from statistics import fmean, variance
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from vlm_rl.evaluation.rows import clusters_of, mean_rewards, row_keys
from vlm_rl.evaluation.uncertainty import by_cluster
from vlm_rl.report.results import Score, score
from vlm_rl.report.runs import Run
from vlm_rl.tracking.files import Record

Rewards = Mapping[Hashable, float]  # by a row's content


class Noise(NamedTuple):
    """One source of error in a mean."""

    variance: float
    degrees_of_freedom: float


@dataclass(frozen=True)
class Pool:
    """The held-out rewards of one setting."""

    means: Sequence[float]  # one per seed
    rows: Sequence[Rewards]  # one per seed; empty if the episodes were deleted
    images: Mapping[Hashable, Sequence[str]]
    stored_noise: Noise  # from the runs' own intervals, for when there are no rows in common

    @classmethod
    def of(cls, runs: Sequence[Run]) -> Self:
        return cls.of_scores(
            [score(run.results["model"]) for run in runs], [run.evaluated_rows("model") for run in runs]
        )

    @classmethod
    def of_scores(cls, scores: Sequence[Score], evaluations: Sequence[Sequence[Record]]) -> Self:
        """Each seed's stored score, and the episodes whose `reward` it is the mean of, if there are any."""
        rows, images = [], dict[Hashable, Sequence[str]]()
        for episodes in evaluations:
            rewards, digests = mean_rewards(episodes), {e["index"]: e["image_digests"] or () for e in episodes}
            keys = {key: index for key, index in row_keys(episodes).items() if rewards[index] is not None}
            rows.append({key: rewards[index] or 0.0 for key, index in keys.items()})
            images |= {key: digests[index] for key, index in keys.items()}
        widths = [high - low for low, high in (own.interval or (0, 0) for own in scores)]
        return cls([own.value or 0.0 for own in scores], rows, images, Noise((fmean(widths) / 3.92) ** 2, 1e6))

    @property
    def mean(self) -> float:
        return fmean(self.means)

    def score(self) -> Score:
        keys = shared_rows([self])
        of_rows = self._row_noise(keys, self._matrix(keys).mean(axis=0)) if len(keys) > 1 else self.stored_noise
        return _with_interval(self.mean, [*_seed_noise(self.means), of_rows])

    def minus(self, other: "Pool") -> Score:
        """Return the paired difference on the rows that all runs have scored. Seeds are not paired."""
        keys = shared_rows([self, other])
        if len(keys) < 2:
            noises = [*_seed_noise(self.means, other.means), self.stored_noise, other.stored_noise]
            return _with_interval(self.mean - other.mean, noises)
        ours, theirs = self._matrix(keys), other._matrix(keys)
        gaps = ours.mean(axis=0) - theirs.mean(axis=0)
        of_seeds = _seed_noise(ours.mean(axis=1).tolist(), theirs.mean(axis=1).tolist())
        return _with_interval(float(gaps.mean()), [*of_seeds, self._row_noise(keys, gaps)])

    def _matrix(self, keys: Sequence[Hashable]) -> np.ndarray:
        return np.array([[own[key] for key in keys] for own in self.rows])

    def _row_noise(self, keys: Sequence[Hashable], values: np.ndarray) -> Noise:
        """Return the cluster-robust variance of the mean of `values`."""
        clusters = clusters_of(dict(enumerate(self.images[key] for key in keys)))
        sums = by_cluster(values - values.mean(), [clusters[place] for place in range(len(keys))])
        if len(sums) < 2:
            return Noise(np.inf, 1)
        return Noise(float(sums @ sums) * len(sums) / (len(sums) - 1) / len(keys) ** 2, len(sums) - 1)


def over_seeds(values: Sequence[float]) -> Score:
    """Of a training metric, which has no validation rows to add noise."""
    return _with_interval(fmean(values), _seed_noise(values))


def shared_rows(pools: Sequence[Pool]) -> list[Hashable]:
    everywhere = reduce(and_, (set(own) for pool in pools for own in pool.rows))
    return [key for key in pools[0].rows[0] if key in everywhere]


def _seed_noise(*settings: Sequence[float]) -> list[Noise]:
    """Return the seed noise of a sum or difference of the settings' means. It needs at least two seeds."""
    several = [means for means in settings if len(means) > 1]
    total = Noise(sum(variance(means) / len(means) for means in several), sum(len(means) - 1 for means in several))
    return [total] if several else []


def _with_interval(mean: float, noises: Sequence[Noise]) -> Score:
    """Add a 95% interval, if it can be estimated: each source's Student's t interval, added in squares (Banerjee)."""
    reach = sqrt(sum(stdtrit(noise.degrees_of_freedom, 0.975) ** 2 * noise.variance for noise in noises))
    is_measured = np.isfinite(reach) and (reach > 1e-9 or len(noises) > 1)
    return Score(mean, [mean - reach, mean + reach] if is_measured else None)
