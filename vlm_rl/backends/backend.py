"""The backend interface, and what all backends share: load balancing, micro-batches, the loss and checkpoints."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm_rl.algorithms.batch import Batch, Targets
from vlm_rl.backends.balancing import Placement
from vlm_rl.backends.loss_scale import PREFIX, LossScale
from vlm_rl.backends.micro_batches import by_image, evened, micro_batches, views_apart, with_views
from vlm_rl.backends.optimizer import Rates, learning_rates
from vlm_rl.errors import UserError
from vlm_rl.models.parts import is_adapter
from vlm_rl.models.policy import Bundle, FastPolicy, Policy
from vlm_rl.models.scores import Scores
from vlm_rl.models.shards import NamedShards, read_shards, write_shards
from vlm_rl.models.trained import OPTIMIZER_FILE, WEIGHTS_FILE
from vlm_rl.models.weights import NamedTensors, trained_weights
from vlm_rl.settings import Settings
from vlm_rl.types import Episode, Group, Metrics, Prompt, Reply, Turn
from vlm_rl.utils import collectives

# (scores, targets, each token's episode, number of episodes) -> the micro-batch's share of the loss and metrics.
LossFunction = Callable[[Scores, Targets, Tensor, int], tuple[Tensor, dict[str, Tensor]]]
# (a micro-batch, its scores) -> its share of the loss.
Consume = Callable[[list[Bundle], Scores], Tensor]

_SCALE_SAMPLE = 1 << 16  # of each tensor: an optimiser that has run away moves them all
_LEAST_SCALE = 0.1  # adapters and value heads start at or near 0


class Step(NamedTuple):
    metrics: Metrics
    old_logprobs: Tensor  # for each token of a batch that came without them; otherwise empty


class Backend(ABC):
    """Every rank makes the same calls, each with its own groups.

    The ranks that run one copy of the model together are a replica.
    """

    def __init__(self, policy: Policy, settings: Settings, replica: int, replicas: int) -> None:
        self.policy, self._settings, self._place = policy, settings, (replica, replicas)
        self.last_step = 0  # the latest in which the optimiser has begun to step
        self._trained = trained_weights(policy)
        self._start_scale, self._loss_scale = 0.0, LossScale(policy.model.dtype)
        self._reference_adapters: list[Tensor] = []
        # Then the reference is the policy with its adapters switched off, or with earlier values of them.
        own = [name for name in self._trained if name.startswith("model.")]
        self._adapters_only = all(map(is_adapter, own)) and not policy.continues_adapter
        end = policy.family.end_of_turn_id
        self._filler = [Bundle(Prompt((end,)), [Episode([Turn(Prompt(), Reply("", (end,)), (), 0.0)])])]

    @torch.no_grad()
    def score(self, groups: Sequence[Group | Bundle], reference: bool = False) -> Scores:
        """The scores of every sampled token under the policy, or under the KL reference."""
        results: list[tuple[Episode, np.ndarray]] = []
        count = 3 if self.policy.value_head else 2

        def keep(micro_batch: Batch, scores: Scores) -> Tensor:
            columns: list[Any] = [scores.logprobs, scores.entropy, scores.values]
            results.extend(_by_episode(micro_batch, torch.stack(columns[:count], dim=1)))
            return scores.logprobs.new_zeros(())

        placement = self._pass(Batch([Bundle(group.prompt, group.episodes) for group in groups]), keep, reference)
        logprobs, entropy, *values = _joined(placement.to_owners(results)).view(-1, count).T.contiguous()
        return Scores(logprobs, entropy, values[0] if values else None)

    def train_step(self, batch: Batch, loss: LossFunction, step: int, critic_only: bool = False) -> Step:
        """One optimiser step, on the batches of all ranks."""
        self._note_start()
        shares: list[dict[str, Tensor]] = []
        first_logprobs: list[tuple[Episode, np.ndarray]] = []

        def loss_of(micro_batch: Batch, scores: Scores) -> Tensor:
            device, count = self.policy.device, len(micro_batch.episodes)
            targets, episode_index = micro_batch.targets.to(device), micro_batch.per_token(torch.arange(count))
            if targets.old_logprobs is None:  # the first update is on-policy, so this pass is the old policy's too
                targets = replace(targets, old_logprobs=scores.logprobs.detach())
                first_logprobs.extend(_by_episode(micro_batch, scores.logprobs))
            value, metrics = loss(scores, targets, episode_index.to(device), count)
            shares.append({"loss/total": value.detach(), **metrics})
            # A loss that is not finite spoils the gradient, and is skipped.
            return value * (self._loss_scale.value + 0 * value.detach())

        old_logprobs = _joined(self._pass(batch, loss_of, reference=False).to_owners(first_logprobs))
        rates, self.last_step = learning_rates(self._settings, step), step
        norm = self._step(rates, critic_only)
        self.policy.weights_changed()
        skipped = float(not math.isfinite(norm))
        metrics = {"grad_norm": norm, "optim/lr": rates.actor, "optim/skipped": skipped} | self._totals(shares)
        return Step(metrics | self._loss_scale.update(metrics.get("loss/total", 0.0), norm), old_logprobs)

    @torch.no_grad()
    def reset_reference(self) -> None:
        """The KL reference becomes the policy as it is now. Until then it is the model that the run began with."""
        if self._adapters_only:
            self._reference_adapters = [weight.clone() for weight in self._local_weights()]
        else:
            self._copy_to_reference()

    def weight_growth(self) -> float:
        """The trained weights' root mean square, as a multiple of what it was in the model that the run began with."""
        self._note_start()
        return self._weight_scale() / self._start_scale

    def save(self, folder: Path) -> None:
        """Write the weights that differ from the base model's, and the optimiser's state."""
        inherited = self._stored_weights(sorted(self.policy.inherited - self._trained.keys()))
        write_shards(chain(inherited, self._masters()), folder, WEIGHTS_FILE)
        write_shards(chain(self._moments(), self._loss_scale.state_dict().items()), folder, OPTIMIZER_FILE)

    @torch.no_grad()
    def load(self, folder: Path, with_optimizer: bool = True) -> None:
        """Resume from what `save` wrote, under any backend and layout."""
        self._note_start()
        weights = read_shards(folder, WEIGHTS_FILE)
        for name, weight in self._trained.items():
            if name not in weights or weights[name].shape != weight.shape:
                raise UserError(f"{folder} did not train this model's {name}: resume with the settings it had")
        state = read_shards(folder, OPTIMIZER_FILE) if with_optimizer else {}
        self._loss_scale.load_state_dict(state)
        self._restore(weights, {label: state[label] for label in state if not label.startswith(PREFIX)})
        self.policy.weights_changed()

    @abstractmethod
    def weights(self, names: Iterable[str]) -> NamedTensors:
        """As `WeightSource.weights`: any of the policy's weights, trained or not, under their stored names."""

    @abstractmethod
    def _run(self, batches: list[list[Bundle]], consume: Consume, reference: bool) -> None:
        """Score each micro-batch and call `consume`, on at least one rank of the replica. All replicas get as many.

        With gradients enabled, also go backward from what it returns: they add up over micro-batches and replicas.
        """

    @abstractmethod
    def _step(self, rates: Rates, critic_only: bool) -> float:
        """Unscale, clip, step and clear the gradients. Returns their norm; if it is not finite, nothing changed."""

    @abstractmethod
    def _local_weights(self) -> list[Tensor]:
        """This rank's parts of the trained weights, as a forward pass reads them."""

    @abstractmethod
    def _copy_to_reference(self) -> None:
        """Give the reference's own model the trained weights' present values."""

    @abstractmethod
    def _masters(self) -> NamedShards:
        """The trained weights, in float32, in the same order on every rank."""

    @abstractmethod
    def _moments(self) -> NamedShards:
        """Likewise `NAME:exp_avg`, `NAME:exp_avg_sq` and the scalar `NAME:step`, of the weights that have stepped.

        The 8-bit optimiser has bitsandbytes' keys instead.
        """

    @abstractmethod
    def _restore(self, weights: Mapping[str, Tensor], moments: Mapping[str, Tensor]) -> None:
        """Take this rank's part of what `_masters` and `_moments` gave. The tensors are files: copy from them."""

    def _stored_weights(self, names: Iterable[str]) -> NamedShards:
        """As `weights`, but no rank needs to see one whole."""
        return self.weights(names)

    def _own_masters(self) -> Iterable[Tensor]:
        """The parts of the trained weights that this rank steps."""
        return self._trained.values()

    def _pass(self, own: Batch, consume: Callable[[Batch, Scores], Tensor], reference: bool) -> Placement:
        (replica, replicas), max_tokens = self._place, self._settings.backend.max_tokens_per_pack
        placement = Placement(own, replica, self.policy.family, least_tokens=max_tokens // 4)
        placeholders = self.policy.family.placeholder_ids if isinstance(self.policy, FastPolicy) else None
        batches = list(micro_batches(by_image(placement.batch.bundles), max_tokens, placeholders))
        count = collectives.all_reduce_max(len(batches))
        batches = evened(batches, count, max_tokens) if replicas > 1 else batches
        errors: list[Exception] = []
        passes = [with_views(list(map(placement.batch.with_candidates, batch))) for batch in batches]
        own_part = {id(whole): batch for whole, batch in zip(passes, batches, strict=True)}

        def consume_or_idle(whole: list[Bundle], scores: Scores) -> Tensor:
            """Sharded weights need the same number of passes on every rank. One that is done, or failed, adds zeros."""
            if (batch := own_part.get(id(whole))) and not errors:
                try:
                    return consume(placement.batch.select(batch), views_apart(scores, batch))
                except Exception as error:
                    if collectives.world_size() == 1:
                        raise
                    errors.append(error)
            return 0 * scores.logprobs.sum()

        swaps = reference and bool(self._reference_adapters)
        with self._with_reference_adapters() if swaps else nullcontext():
            self._run(passes + [self._filler] * (count - len(batches)), consume_or_idle, reference and not swaps)
        with collectives.shared_errors():
            for error in errors:
                raise error
        return placement

    @contextmanager
    def _with_reference_adapters(self) -> Iterator[None]:
        def put(values: list[Tensor]) -> None:
            torch._foreach_copy_(self._local_weights(), values)
            self.policy.weights_changed()

        present = [weight.clone() for weight in self._local_weights()]
        put(self._reference_adapters)
        try:
            yield
        finally:
            put(present)

    def _totals(self, shares: Sequence[Mapping[str, Tensor]]) -> Metrics:
        """Sums over the micro-batches of all replicas. Ranks of one replica have the same values, which count once."""
        own = {self._place[0]: _summed(shares)} if shares else {}
        return _summed([totals for _, totals in sorted(collectives.all_gather_dict(own).items())])

    def _note_start(self) -> None:
        self._start_scale = self._start_scale or max(self._weight_scale(), _LEAST_SCALE)

    def _weight_scale(self) -> float:
        samples = [master.detach().flatten()[:_SCALE_SAMPLE] for master in self._own_masters() if master.numel()]
        norm = float(torch.nn.utils.get_total_norm(samples))
        squares, counts = zip(*collectives.all_gather((norm * norm, sum(map(len, samples)))), strict=True)
        return math.sqrt(sum(squares) / max(sum(counts), 1))


def _summed(shares: Sequence[Mapping[str, Tensor | float]]) -> Metrics:
    totals: Metrics = defaultdict(float)
    for share in shares:
        for key, value in share.items():
            totals[key] += float(value)
    return dict(totals)


def _by_episode(batch: Batch, values: Tensor) -> Iterable[tuple[Episode, np.ndarray]]:
    """As arrays, which pickle in a fraction of a tensor's bytes."""
    parts = values.detach().float().cpu().split(batch.lengths)
    return zip(batch.episodes, (part.numpy().ravel() for part in parts), strict=True)


def _joined(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *arrays]))
