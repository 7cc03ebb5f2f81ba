"""Describes trained weights on disk: which base model they belong to, and where a run's checkpoints are."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from vlm_rl.errors import UserError
from vlm_rl.models.inputs import ModelInput
from vlm_rl.settings import LoraSettings, Settings
from vlm_rl.utils.disk import checksum

FORMAT_VERSION = 3  # 2: the tensors may lie in several files. 3: all of `ModelInput`, and the quantization
BEST = "best"  # in a run's checkpoints/: a link to the step with the best validation reward
DESCRIPTION_FILE = "model.json"
EXPORT_FILE, EXPORT_FORMAT_VERSION = "vlm_rl_export.json", 1
PROMPTING_FILE = "vlm_rl_prompt.json"  # in a run, a checkpoint and an export
STATE_FILE = "state.json"
WEIGHTS_FILE = "weights.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"


@dataclass(frozen=True, slots=True)
class ModelSource:
    base: str  # a hub id, or the absolute path of a transformers folder; never another checkpoint
    revision: str | None = None
    lora: LoraSettings = field(default_factory=LoraSettings)
    dtype: str = "float32"
    input: ModelInput = field(default_factory=ModelInput)
    continues_adapter: bool = False  # its adapters began as those of the model that the run started from
    saw_video: bool = False  # in its training data
    quantization: str | None = None  # of the base, under the adapters

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        return {key: fields[key] for key in fields if key != "input"} | fields["input"]

    def write(self, folder: Path) -> None:
        write_versioned_json(folder / DESCRIPTION_FILE, self.as_json(), FORMAT_VERSION)

    @classmethod
    def read(cls, folder: Path) -> "ModelSource":
        fields = read_versioned_json(folder / DESCRIPTION_FILE, FORMAT_VERSION)
        if "video" not in fields:
            fields |= _kept_by_the_run(folder)
        lora, seen = LoraSettings(**fields["lora"]), ModelInput.from_json(fields)
        history = fields.get("continues_adapter", False), fields.get("saw_video", False)
        return cls(
            fields["base"], fields["revision"], lora, fields["dtype"], seen, *history, fields.get("quantization")
        )


def _kept_by_the_run(checkpoint: Path) -> dict[str, Any]:
    """Before format 3, the family and the video limits were stored only in the run's config."""
    folder = checkpoint.resolve().parent
    if folder.name != "checkpoints" or not (config := folder.parent / "config.yaml").is_file():
        return {}
    model = yaml.safe_load(config.read_bytes())["model"]
    return {key: model[key] for key in ("family", "video") if key in model}


@dataclass(frozen=True, slots=True)
class ExportRecord:
    """The metadata that an export stores beside transformers' files."""

    input: ModelInput | None = None  # None: it was not trained here
    needs_float32: bool = False  # bfloat16 would round away too much of what was trained
    quantization: str | None = None  # of the base that it was trained on
    dtype: str | None = None  # that it was trained in

    def write(self, folder: Path) -> None:
        write_versioned_json(folder / EXPORT_FILE, asdict(self), EXPORT_FORMAT_VERSION)

    @classmethod
    def read(cls, path: Path) -> "ExportRecord":
        fields = read_versioned_json(path, EXPORT_FORMAT_VERSION)
        seen = fields["input"] and ModelInput.from_json(fields["input"])
        return cls(seen, fields["needs_float32"], fields.get("quantization"), fields.get("dtype"))


def with_command_line(settings: Settings, typed: Collection[str]) -> Settings:
    """`typed` holds the keys from the command line. A trained model named there overrides the config files."""
    model, sampling = settings.model, settings.sampling
    if "model.max_pixels" in typed:  # even if to null
        model = replace(model, default_max_pixels={})
    is_trained = find_checkpoint(model.path) or (Path(model.path).expanduser() / EXPORT_FILE).is_file()
    if "model.path" in typed and is_trained:
        model = ModelInput.of(model).only(typed).put_in(model)
        if not {"sampling", "sampling.keep_images"} & set(typed):
            sampling = replace(sampling, keep_images=None)
    return replace(settings, model=model, sampling=sampling)


def write_versioned_json(path: Path, fields: Mapping[str, Any], version: int) -> None:
    path.write_text(json.dumps({"format_version": version, **fields}, indent=2))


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
    """Verify the weight files' checksums. Format 1 has none, and neither has a copy of only the weights."""
    try:
        expected = json.loads((folder / STATE_FILE).read_bytes()).get("checksums", {})
    except (FileNotFoundError, ValueError):
        return
    for path in folder.glob("weights*.safetensors"):
        if path.name in expected and checksum(path) != expected[path.name]:
            raise UserError(f"{path} is damaged (its checksum is not the one saved): name an earlier checkpoint")


def checkpoints_in(run: Path) -> Mapping[int, Path]:
    """Return a run's checkpoints by step, oldest first. Only a complete checkpoint is ever named step_N."""
    found = {
        int(path.name[5:]): path for path in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)
    }
    return dict(sorted(found.items()))


def run_and_step(checkpoint: Path) -> tuple[Path | None, int]:
    """The run is None for a checkpoint that was copied out of its run, and for any other folder."""
    run = checkpoint.resolve().parent.parent
    steps = [step for step, path in checkpoints_in(run).items() if path == checkpoint.resolve()]
    return (run, steps[0]) if steps and (run / "config.yaml").is_file() else (None, 0)


def as_of_step(path: Path, step: int) -> Path:
    """A run's config or code as it was at that step. A resume that changes one keeps it as NAME_until_step_N."""
    kept = path.parent.glob(f"{path.stem}_until_step_*{path.suffix}")
    earlier = {int(last): one for one in kept if (last := one.stem.rpartition("_")[2]).isdecimal()}
    return next((earlier[last] for last in sorted(earlier) if step <= last), path)


def find_checkpoint(path: str | Path) -> Path | None:
    """Return `path` if it is a checkpoint, the latest checkpoint if it is a run's folder, and otherwise None."""
    folder = Path(path).expanduser()
    if (folder / DESCRIPTION_FILE).is_file() and not (folder / "config.json").exists():
        # A running job may point the link elsewhere between two reads.
        return folder.parent / folder.readlink() if folder.name == BEST and folder.is_symlink() else folder
    if folder.name == BEST and checkpoints_in(folder.parent.parent):
        raise UserError(f"{path} is not a checkpoint: give one of the step_N folders beside it, or the run's folder")
    return next(reversed(list(checkpoints_in(folder).values())), None)
