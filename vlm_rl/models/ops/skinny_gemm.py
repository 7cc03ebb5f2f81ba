"""Linear layers on a decoding step's handful of rows. BLAS repacks the weights on each call; `native.c` does not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vlm_rl.models.ops import native

MOST_ROWS = 128  # beyond them, repacking pays


class Projection:
    """`cat([linear(norm(rows)) for linear in linears]) + residual` on a CPU, without gradient.

    It reads the layers' weights where they lie now, so make a new one once they may have been replaced.
    """

    def __init__(self, linears: Sequence[Any], norm: Any = None) -> None:
        self._linears, self._norm = linears, norm
        self._gain: Tensor | None = norm.weight if norm else None
        self._epsilon: float = norm.variance_epsilon if norm else 0.0
        self.is_native = all(map(_suits_native, linears)) and native.takes(self._gain)
        if self.is_native:
            self.inputs, self.width = linears[0].in_features, sum(one.out_features for one in linears)
            self._table = torch.tensor(
                [[*map(native.address, (one.weight, one.bias)), len(one.weight)] for one in linears]
            )
            self.struct = torch.tensor(
                [*map(native.address, (self._gain, self._table)), len(linears), self.inputs, self.width]
            )

    def __call__(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        count, inputs = rows.shape
        if not self.is_native or count > MOST_ROWS:
            return self._by_torch(rows, residual)
        out = rows.new_empty(count, self.width)
        assert inputs == self.inputs and rows.dtype == torch.float32
        assert residual is None or (residual.shape, residual.dtype) == (out.shape, out.dtype)
        native.call("project", self._epsilon, self.struct, rows, count, residual, scratch_for(count, inputs), out)
        return out

    def _by_torch(self, rows: Tensor, residual: Tensor | None) -> Tensor:
        rows = rms_norm(self._norm, rows) if self._norm else rows
        out = torch.cat([_product(linear, rows) for linear in self._linears], dim=1).contiguous()
        return out if residual is None else out.add_(residual)


def scratch_for(rows: int, inputs: int) -> Tensor:
    return torch.empty(torch.get_num_threads(), rows + 32, inputs, dtype=torch.float32)


def rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    return torch.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def _product(linear: nn.Module, rows: Tensor) -> Tensor:
    if type(linear) is not nn.Linear or len(rows) == 1:  # it has adapters, or there is nothing to repack for
        return linear.forward(rows)
    product = torch.mm(linear.weight, rows.t()).t()  # this way round, BLAS repacks less
    return product if linear.bias is None else product.add_(linear.bias)


def _suits_native(linear: nn.Module) -> bool:
    if type(linear) is not nn.Linear or linear.in_features % 16 or linear.out_features % 8:
        return False
    return native.takes(linear.weight, linear.bias)
