"""CUDA graphs of one function: one for each shape of its inputs, kept until what they point to moves."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from vlm_rl.models.ops.self_check import agrees

Function = Callable[..., Tensor]


class Graphs:
    """Each graph is compared with its function before it is used, so the function runs more than once."""

    def __init__(self) -> None:
        self.work = True
        self._addresses: Hashable = None
        self.clear()

    def clear(self) -> None:
        self._replays: dict[tuple[torch.Size, ...], Function] = {}
        self._memory: tuple[int, int] | None = None

    def rely_on(self, addresses: Hashable) -> None:
        """Of every tensor that the function reads or writes, beside its inputs."""
        if addresses != self._addresses:
            self._addresses = addresses
            self.clear()

    def __call__(self, function: Function, *inputs: Tensor, updated: Sequence[Tensor] = ()) -> Tensor:
        """`function` must give the same again once the tensors in `updated` are put back as they were."""
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes in self._replays:
            return self._replays[shapes](*inputs)
        if not self.work:
            return function(*inputs)
        before = [tensor.clone() for tensor in updated]
        expected = function(*inputs)  # which also warms it up

        def again(run: Function) -> Tensor:
            for tensor, old in zip(updated, before, strict=True):
                tensor.copy_(old)
            return run(*inputs)

        def first_replay() -> list[Tensor]:
            self._replays[shapes] = self._capture(function, [tensor.clone() for tensor in inputs])
            return [again(self._replays[shapes])]

        if not agrees("Decoding by CUDA graphs", first_replay, lambda: [expected]):
            self.work = False
            self.clear()
            return again(function)  # over whatever the graph wrote
        return expected

    def _capture(self, function: Function, buffers: list[Tensor]) -> Function:
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # a capture that fails would leave its own stream current
            # Other threads, such as NCCL's watchdog, may use the device meanwhile.
            torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"),  # type: ignore[arg-type]
        ):
            output = function(*buffers)
        self._memory = graph.pool()

        def replay(*inputs: Tensor) -> Tensor:
            torch._foreach_copy_(buffers, inputs)
            graph.replay()
            return output.clone()  # the graphs share their memory

        return replay
