"""Named tensors in a file for each rank. Every tensor is whole in one of them, so any layout can read them."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vlm_rl.errors import UserError
from vlm_rl.models.weights import read_tensors
from vlm_rl.utils.collectives import rank, shared_errors, world_size
from vlm_rl.utils.disk import sync


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, name: str) -> None:
    """Every rank sees each tensor go by, and the one that has kept the fewest bytes keeps it."""
    loads, kept = [0] * world_size(), {}
    for label, tensor in tensors:
        taker = loads.index(min(loads))
        loads[taker] += tensor.nbytes
        if taker == rank():
            is_view = tensor.untyped_storage().nbytes() > tensor.nbytes  # it would keep its whole buffer alive
            kept[label] = tensor.detach().to("cpu", copy=is_view).contiguous()
    path = folder / _shard_names(name, world_size())[rank()]
    with shared_errors():
        try:
            save_file(kept, path)
            sync(path)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot write {path} ({error})") from None


def shard_paths(folder: Path, name: str) -> list[Path]:
    """The files that should be there, judging by one that is."""
    some = next(folder.glob(f"{Path(name).stem}-*-of-*.safetensors"), None)
    return [folder / shard for shard in _shard_names(name, int(some.stem.rpartition("-")[2]) if some else 1)]


def read_shards(folder: Path, name: str) -> dict[str, Tensor]:
    """The tensors are mapped, not read: only the parts that are used reach memory."""
    return {label: tensor for path in shard_paths(folder, name) for label, tensor in read_tensors(path).items()}


def _shard_names(name: str, count: int) -> list[str]:
    if count == 1:
        return [name]
    return [f"{Path(name).stem}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
