"""Watches for faults that would otherwise waste a run silently."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from vlm_rl.errors import LastingFault
from vlm_rl.settings import TrainerSettings
from vlm_rl.types import Group, Metrics

# Mean nats a token. Rounding alone stays well under these.
PARITY_BOUNDS = {"float32": 1e-3, "bfloat16": 0.1}
_STALE_BOUND = 1.0  # no sound update moves the policy this far


def parity(groups: Sequence[Group], policy_version: int) -> Metrics:
    """The gap between the sampler's and the trainer's log-probs. For an older policy's samples it includes the lag."""
    gaps: dict[str, list[torch.Tensor]] = defaultdict(list)
    for episode in (episode for group in groups for episode in group.episodes):
        if episode.logprobs and episode.targets and episode.targets.old_logprobs is not None:
            kind = "logprob" if episode.policy_version == policy_version else "stale"
            gaps[kind].append(torch.tensor(episode.logprobs) - episode.targets.old_logprobs)
    metrics: Metrics = {}
    for kind, parts in gaps.items():
        gap = torch.cat(parts).abs()
        metrics |= {f"parity/{kind}_mean_abs": float(gap.mean()), f"parity/{kind}_max_abs": float(gap.max())}
    return metrics


class Guards:
    """Stops the run when a fault lasts for `trainer.patience` steps in a row."""

    def __init__(self, settings: TrainerSettings, dtype: str) -> None:
        self._patience, self._dtype = settings.patience, dtype
        self._bound = PARITY_BOUNDS[dtype] if settings.parity_bound is None else settings.parity_bound
        self._streaks: Counter[str] = Counter()

    def check(self, groups: Sequence[Group], metrics: Metrics) -> None:
        gap = metrics.get("parity/logprob_mean_abs", 0.0)
        if self._lasts("parity", not gap <= self._bound):
            raise LastingFault(
                f"sampler and trainer disagree: for {self._patience} steps their log-probs of the same tokens differed "
                f"by more than {self._bound:g} on average (now {gap:.3g}), which {self._dtype} rounding does not "
                "explain. The gradient is then for another policy than the one that sampled. Try model.dtype=float32 "
                "and rollout.cuda_graphs=false to find the cause, or raise trainer.parity_bound to accept it."
            )
        lag = metrics.get("parity/stale_mean_abs", 0.0)
        if self._lasts("lag", not lag <= max(self._bound, _STALE_BOUND)):
            raise LastingFault(
                f"for {self._patience} steps the samples were {lag:.3g} nats a token from the policy one update later: "
                "lower optim.lr, or set rollout.max_staleness=0 to see whether the sampler has the right weights"
            )
        episodes = [episode for group in groups for episode in group.episodes]
        if self._lasts("rewards", all(episode.reward is None for episode in episodes)):
            reason = episodes[0].info.get("error", "no reason given")
            raise LastingFault(f"every reward failed for {self._patience} steps. Mend this first: {reason}")
        if self._lasts("gradients", metrics.get("optim/skipped") == 1):
            raise LastingFault(
                f"the loss or gradient was not finite for {self._patience} steps: lower optim.lr, and check the rewards"
            )

    def _lasts(self, fault: str, present: bool) -> bool:
        self._streaks[fault] = self._streaks[fault] + 1 if present else 0
        return self._streaks[fault] >= self._patience
