"""The `backend` section: how training is spread over ranks."""

from dataclasses import dataclass
from typing import Annotated

from vlm_rl.errors import UserError, refuse_any
from vlm_rl.settings.fields import (
    PositiveInt,
    one_of,
)

_OWN_KEYS = {
    "fsdp": ("shard_size", "cpu_offload"),
    "megatron": ("tensor_parallel", "pipeline_parallel", "expert_parallel", "sequence_parallel"),
}


@dataclass(slots=True)
class BackendSettings:
    name: Annotated[str, one_of(*_OWN_KEYS)] = "fsdp"  # choose it with `backend=NAME`
    max_tokens_per_pack: PositiveInt = 4096  # tokens in a micro-batch; it changes memory and speed, never the result
    gradient_checkpointing: bool = False  # recompute each layer in the backward pass
    # FSDP: ranks that share one copy of the weights, such as a machine's; None: all
    shard_size: PositiveInt | None = None
    cpu_offload: bool = False  # FSDP: keep the shards and step the optimiser on the host; works on one GPU too
    tensor_parallel: PositiveInt = 1  # Megatron: ranks that split each layer
    pipeline_parallel: PositiveInt = 1  # Megatron: the number of pipeline stages
    expert_parallel: PositiveInt = 1  # Megatron: how many ways the experts are split
    sequence_parallel: bool | None = None  # Megatron: split the tokens too; None: on with backend.tensor_parallel

    def validate(self) -> None:
        for name, keys in _OWN_KEYS.items():
            for key in keys:
                if name != self.name and getattr(self, key) != getattr(BackendSettings(), key):
                    raise UserError(f"backend.{key} is not an option of {self.name}: set backend={name}, or remove it")
        if self.sequence_parallel and self.tensor_parallel == 1:
            raise UserError("backend.sequence_parallel works across tensor-parallel ranks: set backend.tensor_parallel")

    def check_ranks(self, ranks: int) -> None:
        layout = f"backend.tensor_parallel={self.tensor_parallel} x backend.pipeline_parallel={self.pipeline_parallel}"
        needed = self.tensor_parallel * self.pipeline_parallel * self.expert_parallel
        if self.expert_parallel > 1:
            layout += f" x backend.expert_parallel={self.expert_parallel}"
        refuse_any(
            (
                ranks % needed > 0,
                f"{layout} needs a multiple of {needed} ranks, and this job has {ranks}: set nproc={needed}, "
                "or start that many with torchrun",
            ),
            (
                ranks % (self.shard_size or 1) > 0,
                f"backend.shard_size={self.shard_size} does not divide this job's {ranks} ranks: change it or nproc",
            ),
        )
