"""Watches for faults that would otherwise waste a run silently."""

from collections import Counter
from collections.abc import Sequence
from math import isfinite

from vlm_rl.errors import LastingFault
from vlm_rl.settings import TrainerSettings
from vlm_rl.types import TOOL_FAULTS, TOOL_SUCCESSES, EpisodeSummary, GroupSummary, Metrics

# In nats per token, on average. Rounding alone stays well under these.
PARITY_BOUNDS = {"float32": 1e-3, "bfloat16": 0.1, "float16": 0.1}
_STALE_BOUND = 1.0  # a few healthy updates never move the policy this far


class Guards:
    """Stops the run when a fault lasts for `trainer.patience` steps in a row."""

    def __init__(self, settings: TrainerSettings, dtype: str) -> None:
        self._patience, self._dtype, self._max_growth = settings.patience, dtype, settings.max_weight_growth
        self._bound = PARITY_BOUNDS[dtype] if settings.parity_bound is None else settings.parity_bound
        self._streaks: Counter[str] = Counter()
        self._tool_streaks: Counter[str] = Counter()

    @property
    def suspicious(self) -> bool:
        """Whether the latest step had a fault."""
        return any(self._streaks.values())

    def has_diverged(self, weight_growth: float) -> bool:
        return self._max_growth is not None and not weight_growth <= self._max_growth

    def check_weights(self, weight_growth: float, step: int) -> None:
        """Stops the run at once, because no later step undoes a divergence."""
        if self.has_diverged(weight_growth):
            size = f"{weight_growth:.3g} times their size at the start" if isfinite(weight_growth) else "not finite"
            raise LastingFault(
                f"training has diverged: after step {step} the weights are {size}. They are kept as "
                f"checkpoints/diverged_step_{step}. Lower optim.lr (or optim.critic_lr), and the same command resumes "
                "from the newest healthy checkpoint, if there is one. To accept it, raise trainer.max_weight_growth."
            )

    def check(self, groups: Sequence[GroupSummary], metrics: Metrics) -> None:
        gap = metrics.get("parity/logprob_mean_abs")  # a step whose groups all tie may not measure it
        if gap is not None and self._lasts("parity", not gap <= self._bound):
            raise LastingFault(
                f"engine and trainer disagree: for {self._patience} steps their log-probs of the same tokens differed "
                f"by more than {self._bound:g} on average (now {gap:.3g}), which {self._dtype} rounding does not "
                "explain. The gradient is then for another policy than the one that sampled. Try model.dtype=float32 "
                "and rollout.cuda_graphs=false to find the cause, or raise trainer.parity_bound to accept it."
            )
        lag = metrics.get("parity/stale_mean_abs", None if gap is None else 0.0)
        if lag is not None and self._lasts("lag", not lag <= max(self._bound, _STALE_BOUND)):
            raise LastingFault(
                f"for {self._patience} steps the samples were {lag:.3g} nats per token from the policy being trained: "
                "lower optim.lr, or set rollout.max_staleness=0 to see whether the engine has the right weights"
            )
        episodes = [episode for group in groups for episode in group.episodes]
        if self._lasts("rewards", all(episode.reward is None for episode in episodes)):
            reason = episodes[0].info.get("error", "no reason given")
            raise LastingFault(f"every reward failed for {self._patience} steps. Fix this first: {reason}")
        self._check_tools(episodes)
        # An overflow is no fault while the loss scale can still fall.
        if self._lasts("gradients", metrics.get("optim/skipped") == 1 and not metrics.get("optim/overflow")):
            raise LastingFault(
                f"the loss or gradient was not finite for {self._patience} steps: lower optim.lr, and check the rewards"
            )

    def _check_tools(self, episodes: Sequence[EpisodeSummary]) -> None:
        """A step in which the model does not call a tool says nothing about that tool."""
        for name in _tools_with(TOOL_FAULTS, episodes):
            self._tool_streaks[name] += 1
        for name in _tools_with(TOOL_SUCCESSES, episodes):
            del self._tool_streaks[name]
        for name in sorted(name for name, steps in self._tool_streaks.items() if steps >= self._patience):
            errors = (one.info["error"] for one in episodes if one.info.get(TOOL_FAULTS + name) and "error" in one.info)
            reason = next(errors, "its errors are in the observations of the run's episodes")
            raise LastingFault(
                f"every call of the tool {name} failed for {self._patience} steps. Fix this first: {reason}"
            )

    def _lasts(self, fault: str, present: bool) -> bool:
        self._streaks[fault] = self._streaks[fault] + 1 if present else 0
        return self._streaks[fault] >= self._patience


def _tools_with(prefix: str, episodes: Sequence[EpisodeSummary]) -> set[str]:
    counts = (item for episode in episodes for item in episode.info.items())
    return {key.removeprefix(prefix) for key, count in counts if key.startswith(prefix) and count}
