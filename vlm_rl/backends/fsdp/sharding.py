"""FSDP2 over a policy's weights. Frozen ones that the rank holds whole anyway, for sampling, are used as they are."""

from collections.abc import Sequence
from functools import cache
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from vlm_rl.models.meta_init import fill
from vlm_rl.models.parts import vision_parameters
from vlm_rl.models.policy import Bundle, Policy
from vlm_rl.models.shards import Fragment, Sharded
from vlm_rl.models.weights import WeightSource, stored_names
from vlm_rl.settings import BackendSettings
from vlm_rl.utils.collectives import TIMEOUT, world_size


class TrainingModel(nn.Module):
    """A policy as FSDP needs it: one entry point, plain tensors out, and the same gradients on every rank."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self._trained_vision = [
            name for name, weight in vision_parameters(policy.model).items() if weight.requires_grad
        ]

    def forward(
        self, bundles: Sequence[Bundle], temperature: float
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        scores = self.policy(bundles, temperature)
        # A pack may have no image, and a loss may not read the values. They still take part, with a gradient of 0,
        # which ranks need to stay in step, and one process to take the same Adam step as they do.
        idle = [self.policy.model.get_parameter(name).flatten()[0] for name in self._trained_vision]
        idle += [] if scores.values is None else [scores.values[0]]
        return scores.logprobs + 0 * sum(idle), scores.entropy, scores.values, scores.candidates


def build_training_model(start: WeightSource, settings: BackendSettings, frozen: bool = False) -> TrainingModel:
    """The model that trains, or a frozen one. Shards that train are float32, and are the master weights."""
    policy, sharded = start.policy, world_size() > 1 or settings.cpu_offload
    if not sharded and not frozen:
        return TrainingModel(policy)
    model = TrainingModel(_empty_copy(policy, frozen))
    names = {weight: name for name, weight in stored_names(model.policy).items()}
    shared = {weight for weight in names if not weight.is_meta}

    # A unit at a time, so that a rank holds one whole. The plain path calls its layers once an episode, a number that
    # differs between ranks, so they stay in the root.
    head = model.policy.value_head
    for unit in (*model.policy.layers_called_once(), *([head] if head else []), model):
        empty = [weight for weight in unit.parameters() if weight.is_meta]
        # Popped, because a whole weight is freed after sharding only if nothing else refers to it.
        for weight, (_, values) in zip(empty, start.weights([names.pop(weight) for weight in empty]), strict=True):
            fill(weight, values.to(torch.float32 if weight.requires_grad else values.dtype, copy=True))
        if sharded:
            dtype = torch.float32 if unit is head else policy.model.dtype
            fully_shard(
                unit,
                mesh=_mesh(dist.group.WORLD, policy.device.type, settings.shard_size or world_size()),
                mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
                offload_policy=CPUOffloadPolicy(policy.bias.is_cuda) if settings.cpu_offload else OffloadPolicy(),
                ignored_params=shared,
            )
    return model


def _empty_copy(policy: Policy, frozen: bool) -> Policy:
    """A copy in which the weights that train, or that the rank does not hold, are new meta tensors."""
    copies: dict[Tensor, Tensor] = {
        weight: nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad and not frozen)
        for weight in policy.parameters()
        if weight.requires_grad or weight.is_meta
    }
    return policy.clone(copies, own_features=frozen and policy.trains_vision)


@cache
def _mesh(_world: object, device: str, shard_size: int) -> DeviceMesh:
    if shard_size == world_size():
        return init_device_mesh(device, (shard_size,))
    mesh = init_device_mesh(device, (world_size() // shard_size, shard_size), mesh_dim_names=("replicate", "shard"))
    for group in mesh.get_all_groups():  # new groups do not inherit it
        dist.distributed_c10d._set_pg_timeout(TIMEOUT, group)
    return mesh


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call it, if the tensor is sharded."""
    if not isinstance(tensor, DTensor):
        return tensor
    on_device = cast(DTensor, tensor.to(tensor.device_mesh.device_type))  # it may be offloaded
    return on_device.full_tensor()


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def as_shards(tensor: Tensor) -> Tensor | Sharded:
    """For saving. FSDP2 cuts rows as `torch.chunk` does, and of several replicas only the first one writes."""
    if not isinstance(tensor, DTensor):
        return tensor
    *replica, shard = tensor.device_mesh.get_coordinate() or [0]
    rows = -(-len(tensor) // tensor.device_mesh.shape[-1])
    own = Fragment((slice(shard * rows, (shard + 1) * rows),), 0, tensor.to_local())
    return Sharded(tensor.shape, tensor.dtype, [] if any(replica) else [own])


def placed_like(tensor: Tensor, model: Tensor) -> Tensor:
    """A copy of a whole tensor on `model`'s device, sharded if that is."""
    if isinstance(model, DTensor) and tensor.shape == model.shape:
        tensor = distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
    return tensor.to(model.device, copy=True)
