"""The backend: Megatron's schedules run the micro-batches, and weights go in and out under transformers' names."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from vlm_rl.backends.backend import Backend, Consume
from vlm_rl.backends.megatron.layout import start_groups
from vlm_rl.backends.megatron.model import uses_transformer_engine
from vlm_rl.backends.megatron.on_cpu import running_on
from vlm_rl.backends.megatron.optimizer import ShardedAdamW, data_parallel
from vlm_rl.backends.megatron.pieces import Piece
from vlm_rl.backends.megatron.quiet import silence_megatron
from vlm_rl.backends.megatron.stage import PipelineStage
from vlm_rl.backends.optimizer import Rates
from vlm_rl.models.parts import vision_parameters
from vlm_rl.models.policy import Bundle, FastPolicy, Policy
from vlm_rl.models.shards import NamedShards, Sharded
from vlm_rl.models.weights import NamedTensors, WeightSource, stored_names
from vlm_rl.settings import Settings
from vlm_rl.utils import collectives

log = logging.getLogger(__name__)

_MOMENTS = ("exp_avg", "exp_avg_sq")


class MegatronBackend(Backend):
    def __init__(self, policy: Policy, settings: Settings, with_reference: bool, start: WeightSource) -> None:
        assert isinstance(policy, FastPolicy)
        silence_megatron()
        layout = settings.backend
        with running_on(policy.device):
            start_groups(layout, has_experts=getattr(policy.family.text_config, "num_experts", 0) > 0)
            replicas = parallel_state.get_data_parallel_group()
            super().__init__(policy, settings, replicas.rank(), replicas.size())
            self._stage = PipelineStage(policy, layout)
            self._reference = (
                PipelineStage(policy, layout, frozen=True) if with_reference and not self._adapters_only else None
            )
            self._stored = stored_names(policy)
            self._frozen_vision = {
                weight for weight in vision_parameters(policy.model).values() if not weight.requires_grad
            }
            self._pieces = _by_stored_weight(self._stage.pieces)
            self._read(start)
            self._model = data_parallel(self._stage)
            self._optimizer = ShardedAdamW(self._model, settings.optim)
        ranks = f"tensor {layout.tensor_parallel} x pipeline {layout.pipeline_parallel} x data {replicas.size()}"
        layers = "TransformerEngine's" if uses_transformer_engine(policy.device) else "its own"
        log.info(f"megatron: {ranks}, with {layers} layers")

    def weights(self, names: Iterable[str]) -> NamedTensors:
        for name in names:
            stored = self._stored[name]
            if stored in self._frozen_vision:
                yield name, stored.detach()
                continue
            holders = parallel_state.get_model_parallel_group()
            if ".experts." in name:
                holders = parallel_state.get_expert_tensor_model_pipeline_parallel_group()
            yield name, self._whole(stored, holders)

    def _run(self, batches: list[list[Bundle]], consume: Consume, reference: bool) -> None:
        def forward(remaining: Iterator[list[Bundle]], model: Any) -> tuple[Any, Callable[[Any], Any]]:
            batch = next(remaining)
            output = model(batch, self._settings.sampling.temperature)
            return output, lambda scores: (consume(batch, scores), 0, {})  # with no count of tokens to divide by

        if not batches:
            return
        switched_off = self._stage.without_adapters() if reference and not self._reference else nullcontext()
        with running_on(self.policy.device), switched_off:
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(batches),
                model=self._reference if reference and self._reference else self._model,
                num_microbatches=len(batches),
                seq_length=self._settings.backend.max_tokens_per_pack,  # stages tell each other the true one
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
            )

    def _step(self, rates: Rates, critic_only: bool) -> float:
        with running_on(self.policy.device):
            return self._optimizer.step(rates, critic_only)

    def _local_weights(self) -> list[Tensor]:
        return [weight.detach() for weight in self._stage.parameters() if weight.requires_grad]

    def _copy_to_reference(self) -> None:
        assert self._reference
        for theirs, ours in zip(self._reference.parameters(), self._stage.parameters(), strict=True):
            theirs.copy_(ours)
        self._reference.weights_changed()

    def _stored_weights(self, names: Iterable[str]) -> NamedShards:
        for name in names:
            stored = self._stored[name]
            copy = parallel_state.get_expert_data_parallel_rank() if ".experts." in name else self._place[0]
            pieces = [piece for piece in self._pieces[stored] if piece.is_original and copy == 0]
            own = [piece.fragment(slice(None), piece.ours.detach()) for piece in pieces]
            yield name, stored.detach() if stored in self._frozen_vision else Sharded(stored.shape, stored.dtype, own)

    def _own_masters(self) -> Iterable[Tensor]:
        return (shard.master for shard in self._optimizer.shards.values())

    def _masters(self) -> NamedShards:
        return ((name, self._from_shards(stored, None)) for name, stored in self._trained.items())

    def _moments(self) -> NamedShards:
        own_steps = {
            name: float(shard.state["step"])
            for name, stored in self._trained.items()
            for piece in self._pieces[stored]
            if (shard := self._optimizer.shards.get(piece.ours)) and shard.state
        }
        for name, step in sorted(collectives.all_gather_dict(own_steps).items()):
            yield f"{name}:step", torch.tensor(step)
            yield from ((f"{name}:{key}", self._from_shards(self._trained[name], key)) for key in _MOMENTS)

    def _restore(self, weights: Mapping[str, Tensor], moments: Mapping[str, Tensor]) -> None:
        sources: dict[Tensor, dict[str, Piece]] = defaultdict(dict)
        for name, stored in self._trained.items():
            for piece in self._pieces[stored]:
                sources[piece.ours][name] = piece
        for weight, pieces in sources.items():
            weight.copy_(values := _assembled(weight, pieces, weights))
            if shard := self._optimizer.shards.get(weight):
                shard.master.copy_(values.flatten()[shard.run])
                shard.state.clear()
                if (step := moments.get(f"{next(iter(pieces))}:step")) is not None:
                    shard.state["step"] = step.to(weight.device, copy=True)
                    for key in _MOMENTS:
                        shard.state[key] = _assembled(weight, pieces, moments, f":{key}").flatten()[shard.run].clone()

    @torch.no_grad()
    def _read(self, start: WeightSource) -> None:
        pieces = _by_stored_weight([*self._stage.pieces, *(self._reference.pieces if self._reference else [])])
        names = [name for name, stored in self._stored.items() if stored not in self._frozen_vision]
        for name, whole in start.weights(names):
            for piece in pieces[self._stored[name]]:
                piece.read(piece.ours, whole)

    def _from_shards(self, stored: Tensor, moment: str | None) -> Sharded:
        """A moment, or else the master weight."""
        fragments = [
            piece.fragment(shard.run, (shard.state[moment] if moment else shard.master).detach())
            for piece in self._pieces[stored]
            if piece.is_original and (shard := self._optimizer.shards.get(piece.ours))
        ]
        return Sharded(stored.shape, torch.float32, fragments)

    @torch.no_grad()
    def _whole(self, stored: Tensor, holders: Any) -> Tensor:
        """One of the holders has each element and the others add zeros, so the sum is exact."""
        whole = torch.zeros(stored.shape, dtype=stored.dtype, device=self.policy.device)
        for piece in self._pieces[stored]:
            if piece.is_original:
                piece.write(piece.ours, whole)
        if holders.size() > 1:
            dist.all_reduce(whole, group=holders)
        return whole


def _by_stored_weight(pieces: Iterable[Piece]) -> dict[Tensor, list[Piece]]:
    found = defaultdict(list)
    for piece in pieces:
        found[piece.theirs].append(piece)
    return found


def _assembled(weight: Tensor, pieces: Mapping[str, Piece], tensors: Mapping[str, Tensor], suffix: str = "") -> Tensor:
    local = torch.zeros_like(weight, dtype=torch.float32)
    for name, piece in pieces.items():
        piece.read(local, tensors[name + suffix])
    return local
