"""Trained weights on disk: the tensors that differ from a base model, and a note of which model that is."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from vlm_rl.errors import UserError
from vlm_rl.settings import LoraSettings
from vlm_rl.utils.disk import checksum

FORMAT_VERSION = 2  # 2: the tensors may lie in several files
DESCRIPTION_FILE = "model.json"
STATE_FILE = "state.json"
WEIGHTS_FILE = "weights.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"


@dataclass(frozen=True, slots=True)
class ModelSource:
    base: str  # a hub id, or the absolute path of a transformers folder; never another checkpoint
    revision: str | None = None
    lora: LoraSettings = field(default_factory=LoraSettings)
    dtype: str = "float32"
    min_pixels: int | None = None
    max_pixels: int | None = None

    def write(self, folder: Path) -> None:
        (folder / DESCRIPTION_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2))

    @classmethod
    def read(cls, folder: Path) -> "ModelSource":
        fields = read_versioned_json(folder / DESCRIPTION_FILE, FORMAT_VERSION)
        return cls(**{**fields, "lora": LoraSettings(**fields["lora"])})


def read_versioned_json(path: Path, newest: int) -> dict:
    try:
        fields = json.loads(path.read_text())
        version = fields.pop("format_version")
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} cannot be read ({error}): use another checkpoint") from None
    if version > newest:
        raise UserError(f"{path} has format version {version}, and this release reads up to {newest}: upgrade vlm_rl")
    return fields


def check_weights(folder: Path) -> None:
    """Against the checksums in its state. Format 1 has none, and nor has a copy of the weights alone."""
    try:
        expected = json.loads((folder / STATE_FILE).read_bytes()).get("checksums", {})
    except (FileNotFoundError, ValueError):
        return
    for path in folder.glob("weights*.safetensors"):
        if path.name in expected and checksum(path) != expected[path.name]:
            raise UserError(f"{path} is damaged (its checksum is not the one saved): name an earlier checkpoint")


def checkpoints_in(run: Path) -> Mapping[int, Path]:
    """A run's checkpoints by step, oldest first. Only a whole one ever has such a name."""
    found = {
        int(path.name[5:]): path for path in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)
    }
    return dict(sorted(found.items()))


def find_checkpoint(path: str | Path) -> Path | None:
    """`path` if it is a checkpoint, the newest one if it is a run folder, else None."""
    folder = Path(path).expanduser()
    if (folder / DESCRIPTION_FILE).is_file() and not (folder / "config.json").exists():
        return folder
    return next(reversed(list(checkpoints_in(folder).values())), None)
