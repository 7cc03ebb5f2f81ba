"""The default backend. Across ranks it trains an FSDP2 copy of the policy; in one process, the policy itself."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from vlm_rl.backends.backend import Backend, Consume
from vlm_rl.backends.fsdp.optimizer import MasterAdamW
from vlm_rl.backends.fsdp.sharding import TrainingModel, as_shards, build_training_model, local, placed_like, whole
from vlm_rl.backends.optimizer import Rates
from vlm_rl.models.ops.kernels import recompute_layers
from vlm_rl.models.policy import Bundle, Policy
from vlm_rl.models.scores import Scores
from vlm_rl.models.shards import NamedShards
from vlm_rl.models.weights import NamedTensors, OwnWeights, WeightSource, stored_names, trained_weights
from vlm_rl.settings import Settings
from vlm_rl.utils.collectives import rank, world_size


class FsdpBackend(Backend):
    def __init__(
        self, policy: Policy, settings: Settings, with_reference: bool, start: WeightSource | None = None
    ) -> None:
        super().__init__(policy, settings, rank(), world_size())
        start = start or OwnWeights(policy)
        self._reference: TrainingModel | None = None
        if with_reference and not self._adapters_only:
            self._reference = build_training_model(start, settings.backend, frozen=True)
        self._model = build_training_model(start, settings.backend)
        embeddings = {module.weight for module in self._model.modules() if isinstance(module, nn.Embedding)}
        self._optimizer = MasterAdamW(trained_weights(self._model.policy), settings.optim, embeddings)
        if settings.backend.gradient_checkpointing:
            recompute_layers(self._model.policy.model)

    def weights(self, names: Iterable[str]) -> NamedTensors:
        ours, theirs = stored_names(self._model.policy), stored_names(self.policy)
        return ((name, whole(ours[name].detach().to(theirs[name].dtype))) for name in names)

    def _run(self, batches: list[list[Bundle]], consume: Consume, reference: bool) -> None:
        if not batches and torch.is_grad_enabled():  # every group is tied, and Adam's momentum still moves the weights
            for master in self._optimizer.masters.values():
                master.grad = torch.zeros_like(master)
        model = self._reference if reference and self._reference else self._model
        with model.policy.without_adapters() if reference and not self._reference else nullcontext():
            for batch in batches:
                loss = consume(batch, Scores(*model(batch, self._settings.sampling.temperature)))
                if torch.is_grad_enabled():
                    (loss * world_size()).backward()  # FSDP averages over ranks, and these are shares of a sum
            if isinstance(model, FSDPModule):
                model.reshard()

    def _step(self, rates: Rates, critic_only: bool) -> float:
        return self._optimizer.step(rates, critic_only, self._loss_scale.value)

    def _local_weights(self) -> list[Tensor]:
        return [local(weight.detach()) for weight in trained_weights(self._model.policy).values()]

    def _copy_to_reference(self) -> None:
        assert self._reference
        theirs = stored_names(self._reference.policy)
        for name, weight in trained_weights(self._model.policy).items():
            local(theirs[name]).copy_(local(weight))
        self._reference.policy.weights_changed()

    def _stored_weights(self, names: Iterable[str]) -> NamedShards:
        ours, theirs = stored_names(self._model.policy), stored_names(self.policy)
        return ((name, as_shards(ours[name].detach().to(theirs[name].dtype))) for name in names)

    def _masters(self) -> NamedShards:
        return ((name, as_shards(master.detach())) for name, master in self._optimizer.masters.items())

    def _moments(self) -> NamedShards:
        return ((label, as_shards(moment)) for label, moment in self._optimizer.state_dict().items())

    def _own_masters(self) -> Iterable[Tensor]:
        return (local(master.detach()) for master in self._optimizer.masters.values())

    def _restore(self, weights: Mapping[str, Tensor], moments: Mapping[str, Tensor]) -> None:
        for name, master in self._optimizer.masters.items():
            master.copy_(placed_like(weights[name], master))
        self._optimizer.round_masters()
        self._optimizer.load_state_dict(moments)
