"""Write a checkpoint as a folder that plain transformers loads."""

import argparse
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_rl.errors import UserError, exit_on_user_error
from vlm_rl.models.adapters import base_of, is_adapter_folder
from vlm_rl.models.trained import ExportRecord, ModelSource, find_checkpoint
from vlm_rl.settings import ModelSettings

if TYPE_CHECKING:
    from vlm_rl.models.loading import ModelLoader

log = logging.getLogger(__name__)


def export(
    run_or_checkpoint: str | Path,
    out: str | Path,
    adapter: bool = False,
    dtype: str | None = None,
    tell: Callable[[str], None] = log.warning,
) -> Path:
    """LoRA is merged, unless `adapter` asks for it alone. `tell` is given what it takes to serve the result.

    `dtype` defaults to float32 if LoRA is merged, and else to the one that the run trained in.
    """
    checkpoint, out = find_checkpoint(run_or_checkpoint), Path(out).expanduser().resolve()
    is_adapter = checkpoint is None and is_adapter_folder(Path(run_or_checkpoint).expanduser())
    checkpoint = Path(run_or_checkpoint).expanduser().resolve() if is_adapter else checkpoint
    if is_adapter and adapter:
        raise UserError(f"{run_or_checkpoint} is an adapter already: leave out --adapter to merge it")
    if checkpoint is None:
        raise UserError(f"{run_or_checkpoint} holds no checkpoint: give a run's folder, or its checkpoints/step_N")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"--out {out} is not empty: name a new folder")
    source = ModelSource(*base_of(checkpoint)) if is_adapter else ModelSource.read(checkpoint)
    if adapter:
        _check_adapter_is_all(checkpoint, source)

    import transformers

    from vlm_rl.models.export_files import steps_left_to_the_user
    from vlm_rl.models.loading import ModelLoader

    transformers.logging.disable_progress_bar()
    merges = is_adapter or (source.lora.rank > 0 and not adapter)
    dtype = dtype or ("float32" if merges else source.dtype)
    loader = ModelLoader(ModelSettings(path=str(checkpoint), device="cpu", dtype=dtype), to_export=True)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        _write(loader, adapter, source, partial := Path(scratch, "model"))
        kept_code = _write_record(checkpoint, loader, adapter, partial)
        if out.exists():  # it may be the working folder, or a mount point
            for path in sorted(partial.iterdir(), key=lambda path: path.name.endswith("config.json")):
                shutil.move(path, out)
        else:
            partial.rename(out)
    notes = [f"The export holds the env's own code, in {out / 'user_code'}: read it before you share it."] * kept_code
    for note in (
        *notes,
        *_on_serving(loader, out, adapter),
        *steps_left_to_the_user(loader.family, loader.source.input),
    ):
        tell(note)
    return checkpoint


def _write(loader: "ModelLoader", adapter: bool, source: ModelSource, folder: Path) -> None:
    from vlm_rl.models import export_files
    from vlm_rl.models.families.loading import load_family
    from vlm_rl.models.updates import TOLERATED_ERROR

    model, _ = loader.load_model(merge_lora=not adapter)
    base, seen = _base_folder(loader.source), loader.source.input
    if adapter:
        model.save_pretrained(folder)
    else:
        _as_published(model)
        model.save_pretrained(folder, state_dict=model.state_dict() | _unloaded_weights(model, base))
        export_files.write_config(base, model, folder)
    own_files = Path(loader.adapter) if loader.adapter else None
    export_files.write_processor(base, own_files, loader.family, loader.source, folder)
    # An adapter's tokenizer and template may end a turn in another way than its base's.
    family = load_family(str(folder), None, seen.family) if loader.adapter else loader.family
    export_files.write_generation_config(base, family, len(model.get_output_embeddings().weight), folder)
    trained_whole = bool(loader.checkpoint) and source.dtype == "float32" and not source.lora.rank
    is_fragile = trained_whole or loader.update.rounding_error > TOLERATED_ERROR
    needs_float32 = is_fragile and loader.dtype == "float32"
    ExportRecord(loader.trained_input, needs_float32, loader.quantization, source.dtype).write(folder)


def _write_record(checkpoint: Path, loader: "ModelLoader", adapter: bool, folder: Path) -> bool:
    """The model card, and how the model is asked. Returns whether that takes any of the user's code."""
    from vlm_rl.config.prompting import code_folder, is_game, prompting_of
    from vlm_rl.report.card import model_card
    from vlm_rl.tracking.user_code import FOLDER

    prompting = prompting_of(checkpoint)
    env = prompting.values["env"] if prompting else {}
    card = model_card(checkpoint, loader.source, adapter, bool(prompting), is_game(env))
    (folder / "README.md").write_text(card, "utf-8", "replace")
    if not prompting:
        return False
    prompting.write(folder)
    kept = code_folder(checkpoint).resolve()
    files = [(kept / name).resolve() for own in prompting.user_code.values() for name in own]
    for path in (path for path in files if path.is_file() and path.is_relative_to(kept)):
        (copy := folder / FOLDER / path.relative_to(kept)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    return (folder / FOLDER).exists()


def _on_serving(loader: "ModelLoader", out: Path, adapter: bool) -> Iterator[str]:
    if loader.quantization:
        yield _on_quantized_base(loader, adapter)
    if not (error := loader.update.rounding_error):
        return
    loss = f"bfloat16 makes an error of {error:.1%} of the merged update"
    unmerged = "its base in bfloat16 with the adapter unmerged" + (" (export with --adapter)" * bool(loader.checkpoint))
    if loader.quantization:
        yield f"The weights are in {loader.dtype}, and {loss}. Without loss, serve an export in float32."
    elif loader.dtype == "float32":
        yield (
            f"The weights are in float32, since {loss}. To serve it without loss, keep float32, as in "
            f"`vllm serve {out} --dtype float32`, or serve {unmerged}."
        )
    else:
        yield f"As asked, the weights are rounded: {loss}. Without loss, use --dtype float32, or serve {unmerged}."


def _on_quantized_base(loader: "ModelLoader", adapter: bool) -> str:
    from vlm_rl.models.quantization import unquantized_modules

    if not adapter:
        return "The adapter is merged into the values of its 4-bit base. Quantizing them again would round it away."
    return (
        "The adapter was trained on a 4-bit base. Outside vlm_rl, load that with BitsAndBytesConfig(load_in_4bit=True, "
        f'bnb_4bit_quant_type="nf4", llm_int8_skip_modules={unquantized_modules(loader.family.files.config)}).'
    )


def _check_adapter_is_all(checkpoint: Path, source: ModelSource) -> None:
    from vlm_rl.models.parts import is_adapter
    from vlm_rl.models.shards import read_shards
    from vlm_rl.models.trained import WEIGHTS_FILE

    if not source.lora.rank:
        raise UserError(f"{checkpoint} was trained without LoRA, so it has no adapter: leave out --adapter")
    names = read_shards(checkpoint, WEIGHTS_FILE)
    if others := [name for name in names if name.startswith("model.") and not is_adapter(name)]:
        raise UserError(f"{checkpoint} also changes {others[0]}, which an adapter would lose: leave out --adapter")


def _as_published(model: Any) -> None:
    """Qwen3-VL's experts are stored as [expert, in, out]. transformers 5 turns them on loading, but not back."""
    for name, weight in model.named_parameters() if model.config.model_type == "qwen3_vl_moe" else ():
        if ".experts." in name and weight.shape[1] != weight.shape[2]:  # it goes by the shape
            weight.data = weight.data.mT.contiguous()


def _unloaded_weights(model: Any, base: Path) -> dict[str, Any]:
    """Those that transformers passes over, such as Qwen3.5's `mtp.*`. The config declares them for servers."""
    from safetensors import safe_open

    patterns, found = model._keys_to_ignore_on_load_unexpected or (), dict[str, Any]()
    for path in base.glob("model*.safetensors") if patterns else ():
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if any(re.search(one, name) for one in patterns)]  # noqa: SIM118
            found |= {name: file.get_tensor(name) for name in names}
    return {name: one.to(model.dtype) if one.is_floating_point() else one for name, one in found.items()}


def _base_folder(source: ModelSource) -> Path:
    """It also holds the weights, which loading the model has fetched."""
    from huggingface_hub import snapshot_download

    from vlm_rl.models.export_files import PROCESSOR_FILES

    if Path(source.base).is_dir():
        return Path(source.base)
    files = [*PROCESSOR_FILES, "config.json", "generation_config.json"]
    return Path(snapshot_download(source.base, revision=source.revision, allow_patterns=files))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m vlm_rl.export", description=__doc__)
    parser.add_argument(
        "source",
        metavar="RUN_OR_CHECKPOINT",
        help="a checkpoint such as RUN/checkpoints/best, a run's folder for its newest one, or an adapter to merge",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone, for peft, unmerged")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="default: float32 if LoRA is merged, else the run's own"
    )
    arguments = parser.parse_args()
    notes: list[str] = []
    with exit_on_user_error():
        checkpoint = export(arguments.source, arguments.out, arguments.adapter, arguments.dtype, notes.append)
    print(f"Exported {checkpoint} to {arguments.out}", *notes, sep="\n")


if __name__ == "__main__":
    main()
