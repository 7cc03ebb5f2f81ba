"""Loads the model family and the policy from `model.path`: a hub id, a model, a peft adapter or a checkpoint."""

import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModelForImageTextToText
from transformers.utils import cached_file

from vlm_rl.errors import UserError, require_bitsandbytes
from vlm_rl.models.adapters import base_of, has_own_tokenizer, is_adapter_folder, own_template
from vlm_rl.models.devices import choose_device
from vlm_rl.models.families.base import FastFamily, ModelFamily, kv_shape
from vlm_rl.models.families.loading import load_family
from vlm_rl.models.families.plain import PlainFamily
from vlm_rl.models.input_choice import adapters_input, check_input, default_input, family_name
from vlm_rl.models.inputs import ModelInput
from vlm_rl.models.meta_init import FirstRankWeights, move_to_meta
from vlm_rl.models.ops import onednn
from vlm_rl.models.ops.cpu_tower import use_native_tower
from vlm_rl.models.ops.kernels import use_fused_kernels
from vlm_rl.models.ops.self_check import check_flash_attention, fused_kernels_agree, onednn_agrees
from vlm_rl.models.parts import add_lora, choose_trainable, lora_layers, vision_parameters
from vlm_rl.models.plain_policy import PlainPolicy
from vlm_rl.models.policy import FastPolicy, Policy
from vlm_rl.models.precision import choose_dtype, choose_quantization
from vlm_rl.models.quantization import cast_unquantized, quantizable_layers, quantize, round_to_nf4
from vlm_rl.models.trained import EXPORT_FILE, ExportRecord, ModelSource, check_weights, find_checkpoint
from vlm_rl.models.updates import TOLERATED_ERROR, Update, add_checkpoint, is_tied, set_tied
from vlm_rl.models.vision_cache import HOST_MULTIPLE, VisionCache, cache_folder_for
from vlm_rl.models.weights import WeightSource
from vlm_rl.settings import LoraSettings, ModelSettings
from vlm_rl.utils.collectives import broadcast, rank, shared_errors

log = logging.getLogger(__name__)

_OPTIONAL_PACKAGES = ("torchvision", "timm", "torchaudio", "librosa")  # that some models' own code imports


class ModelLoader:
    """Reads the small files at once, so that the data can be checked before any weights are fetched.

    `like` is the model that this one is compared with or teaches. Unless this one was trained with an input of its
    own, it sees what that one sees, as far as its type allows. `to_export` also opens an adapter that changes its
    base's tokenizer or template.
    """

    family: ModelFamily
    source: ModelSource

    def __init__(
        self,
        settings: ModelSettings,
        key: str = "model.path",
        like: "ModelLoader | None" = None,
        to_export: bool = False,
    ) -> None:
        self.settings, self._key, self._to_export = settings, key, to_export
        self.device = choose_device(settings.device)
        self.checkpoint = find_checkpoint(settings.path)
        folder = Path(settings.path).expanduser()
        if not folder.is_dir() and (settings.path.startswith((".", "/", "~")) or settings.path.count("/") > 1):
            raise UserError(f"{key}={settings.path} is not a folder: give a model's folder, a checkpoint or a hub id")
        if settings.revision and folder.is_dir():
            raise UserError(f"model.revision is for hub ids, and {settings.path} is a folder: set it to null")
        base = str(folder.resolve()) if folder.is_dir() else settings.path
        self.adapter = base if not self.checkpoint and is_adapter_folder(folder) else None
        start = base_of(Path(base)) if self.adapter else (base, settings.revision)
        self._start = ModelSource.read(self.checkpoint) if self.checkpoint else ModelSource(*start)
        with self._explained_errors():
            self._start = _pinned(self._start)
            record = self._record()
            trained = record.input or (adapters_input(self.adapter, self._start) if self.adapter else None)
            other = (like.family.files.config.model_type, like.source.input) if like else None
            chosen = ModelInput.of(settings).over(trained or default_input(settings, self._start, other))
            chosen = replace(chosen, family=family_name(chosen.family, settings, bool(self.checkpoint)))
            base, revision = self._start.base, self._start.revision
            self.family = load_family(base, revision, chosen.family, chosen.chat_template_kwargs)
            if self.adapter and not to_export and not record.input:
                self._check_adapters_files(Path(self.adapter))
        if like is None and key == "model.path":
            check_input(chosen, self.family, settings.path)
        chosen = replace(chosen, chat_template_kwargs=self.family.chat.arguments)
        text = self.family.text_config
        self.dtype = choose_dtype(settings, self.device, text, record, quiet=to_export)
        self.quantization = choose_quantization(settings, text, record, not (self.checkpoint or self.adapter))
        # Merging into fewer bits would round part of the update away, so new adapters begin as the old ones.
        rounds = self.dtype != "float32" or bool(self.quantization)
        continues = rounds and bool(settings.lora.rank and (self.adapter or self._start.lora.rank))
        self.source = ModelSource(
            base, revision, settings.lora, self.dtype, chosen, continues, self._start.saw_video, self.quantization
        )
        self.trained_input = trained
        self._warn_of_change(trained or chosen, chosen)
        self.family.trained_keep_images = chosen.keep_images
        self.family.limit_pixels(chosen.min_pixels, chosen.max_pixels)
        self.update = Update()  # `load_model` fills it in
        self._resumes = self._for_server = False
        self._unmerged: LoraSettings | None = None  # the adapters that `load_model` has left in the model

    def record_window(self, keep_images: int | None) -> None:
        """Put the job's `sampling.keep_images` in `source`, which checkpoints and evaluations store."""
        chosen = replace(self.source.input, keep_images=self.family.image_window(keep_images))
        self._warn_of_change(self.source.input, chosen)
        self.source = replace(self.source, input=chosen)

    def _warn_of_change(self, before: ModelInput, chosen: ModelInput) -> None:
        then, now = before.by_key(), chosen.by_key()
        for name in (name for name in then | now if self.trained_input and then.get(name) != now.get(name)):
            log.warning(f"{self.settings.path} was trained with {name}={then.get(name)}, not {now.get(name)}")

    def start_run(self, resumed: Path | None, has_video: bool) -> ModelSource:
        """Return what the run's checkpoints store. A resumed run treats its starting adapter as it did before."""
        continues = (ModelSource.read(resumed) if resumed else self.source).continues_adapter
        self.source = replace(self.source, continues_adapter=continues, saw_video=has_video or self.source.saw_video)
        self._resumes = resumed is not None
        return self.source

    def _record(self) -> ExportRecord:
        if self.checkpoint:
            start = self._start
            return ExportRecord(start.input, start.dtype == "float32", start.quantization, start.dtype)
        where = (self.adapter, None) if self.adapter else (self._start.base, self._start.revision)
        quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        file = cached_file(where[0], EXPORT_FILE, revision=where[1], **quietly)
        return ExportRecord.read(Path(file)) if file else ExportRecord()

    def _check_adapters_files(self, folder: Path) -> None:
        files = self.family.files
        own = (
            "tokenizer"
            if has_own_tokenizer(folder, files.tokenizer)
            else own_template(folder, files) and "chat template"
        )
        if own:
            raise self._export_first(f"has a different {own} from its base model")

    def _export_first(self, reason: str) -> UserError:
        path = self.settings.path
        return UserError(f"{self._key}={path} {reason}: run `python -m vlm_rl.export {path} --out DIR`, and use DIR")

    def load_policy(self, with_values: bool = False, merge_lora: bool = True) -> Policy:
        """`merge_lora=False` is for a model that does not train, and runs with its adapters as they are."""
        model, value_head = self._load_trainable(merge_lora)
        if merge_lora:
            self._refuse_untied()
        if self.quantization:
            quantize(model, self.device)
        return self._as_policy(model.to(self.device), with_values, value_head)

    def load_on_meta(self, with_values: bool = False, merge_lora: bool = True) -> tuple[Policy, WeightSource]:
        """Return a policy on the meta device, and the source of its weights. A frozen vision tower is loaded.

        Every rank must call this. Only rank 0 reads the weights, and it keeps them in host memory.
        `merge_lora=False` is for sampling from a server.
        """
        self._for_server = not merge_lora
        with shared_errors():
            if rank() == 0:
                model, value_head = self._load_trainable(merge_lora)
                self._refuse_untied()
            else:
                choose_trainable(model := self._empty_model(), self.settings)
                value_head = {}
        self.update.changed, value_head, tied = broadcast((self.update.changed, value_head, is_tied(model)))
        if tied != is_tied(model):  # transformers keeps a checkpoint's own head, even if the config ties it
            set_tied(model, tied)
            model.get_output_embeddings().requires_grad_(model.get_input_embeddings().weight.requires_grad)
        if (unmerged := broadcast(self._unmerged)) and rank():
            add_lora(model, unmerged)
        kept = move_to_meta(model, self.device)
        policy = self._as_policy(model, with_values, value_head)
        return policy, FirstRankWeights(policy, {f"model.{name}": weight for name, weight in kept.items()})

    def load_model(self, merge_lora: bool = True) -> tuple[Any, dict[str, Tensor]]:
        """Return a transformers model (or its peft wrapper, if not merged), and the checkpoint's value head.

        Adapters that the run continues are left in `update`. Layers that are to be quantized are still as stored,
        or have their 4-bit values if the model is for an export.
        """
        dtype = getattr(torch, self.dtype)
        if self.quantization:
            require_bitsandbytes(f"model.quantization={self.quantization}")
        if self.checkpoint:
            check_weights(self.checkpoint)
        with self._explained_errors():
            model, report = AutoModelForImageTextToText.from_pretrained(
                self._start.base,
                revision=self._start.revision,
                dtype="auto" if self.quantization else dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are reported here
            )
        self._check_loaded(report)
        if self.quantization:
            cast_unquantized(model, dtype)
            if self._to_export and merge_lora:
                round_to_nf4(model, dtype)
        self.update, value_head = add_checkpoint(model, self.checkpoint) if self.checkpoint else (Update(), {})
        if self.adapter:
            from vlm_rl.models.peft_weights import add_adapter

            self.update = add_adapter(model, Path(self.adapter), may_resize=self._to_export)
        update, lora = self.update, self.settings.lora
        if merge_lora:
            targets = set(lora_layers(model, lora)) if self.source.continues_adapter else set()
            continued = {
                name for name, one in update.adapters.items() if name in targets and len(one.down) <= lora.rank
            }
            update.merge(model, [name for name in update.adapters if name not in continued])
        elif self._for_server:  # which takes adapters for the decoder alone
            decoder = set(lora_layers(model, LoraSettings()))
            update.merge(model, [name for name in update.adapters if name not in decoder])
        if update.adapters and not merge_lora:
            own = self._unmerged = self._start.lora if self.checkpoint else update.smallest_lora()
            wrapper = add_lora(model, own, full_precision=self._to_export)
            update.start_adapters(model)
            model = wrapper
        return model, value_head

    def _load_trainable(self, merge_lora: bool) -> tuple[Any, dict[str, Tensor]]:
        model, value_head = self.load_model(merge_lora)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        if self.quantization:
            self._refuse_changed_decoder(model)
        if self.dtype != "float32" and not self._resumes and self.update.rounding_error > TOLERATED_ERROR:
            more = ", or go on training it, with a model.lora of at least its rank and its layers" * merge_lora
            raise UserError(
                f"merging the adapter of {self.settings.path} into {self.dtype} would make an error of "
                f"{self.update.rounding_error:.0%} of what it has learned: set model.dtype=float32{more}"
            )
        choose_trainable(model, self.settings)
        if merge_lora:
            self.update.start_adapters(model)
        return model, value_head

    def _refuse_changed_decoder(self, model: Any) -> None:
        """A checkpoint could not store such weights, and quantizing would round a merged adapter away."""
        layers = (name.removesuffix(".base_layer") for name, _ in quantizable_layers(model))
        if any(f"{name}.weight" in self.update.changed for name in layers):
            reason = f"changes weights that model.quantization={self.quantization} rounds to 4 bits"
            if self.source.continues_adapter:
                raise UserError(
                    f"merging the adapter of {self.settings.path} {reason}: go on training it, with a model.lora of "
                    "at least its rank and its layers"
                )
            raise self._export_first(reason)

    def _refuse_untied(self) -> None:
        """Backends, servers and checkpoints all rely on the base's config, in which these weights are tied."""
        if self.update.untied:
            raise self._export_first("makes the head differ from the embedding, and they are tied in its base model")

    def _check_loaded(self, report: dict[str, Any]) -> None:
        """transformers fills a weight that it does not find with random numbers."""

        def some(names: Iterable[str]) -> str:
            names = sorted(names)
            return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")

        where = f"{self._key}: {self._start.base}"
        if missing := report["missing_keys"]:
            others = f" It has unknown ones instead: {some(unknown)}." if (unknown := report["unexpected_keys"]) else ""
            raise UserError(f"{where} lacks the weights {some(missing)}.{others} Save or download all of it again.")
        if mismatched := [one[0] for one in report["mismatched_keys"]]:
            raise UserError(f"{where}: {some(mismatched)} do not have the shapes of its config.json: use the right one")

    def _empty_model(self) -> Any:
        with torch.device("meta"):
            config = copy.deepcopy(self.family.files.config)
            return AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, self.dtype))

    def _as_policy(self, model: Any, with_values: bool, value_head: dict[str, Tensor]) -> Policy:
        policy = self._wrap(model, with_values)
        policy.inherited = {f"model.{name}" for name in self.update.changed}
        policy.continues_adapter = self.source.continues_adapter
        if policy.value_head and value_head:
            policy.value_head.load_state_dict(value_head)
        return policy

    def _wrap(self, model: Any, with_values: bool) -> Policy:
        settings = self.settings
        if isinstance(self.family, PlainFamily):
            log.warning(f"{model.config.model_type} runs on the slower plain path: each episode repeats its prompt")
            if settings.vision_cache_dir:
                raise UserError("the plain path keeps no image features: set model.vision_cache_dir=null")
            return PlainPolicy(model, self.family, with_values, VisionCache(0))
        assert isinstance(self.family, FastFamily)
        self._choose_kernels(model)
        folder = None
        if settings.vision_cache_dir:
            family = self.source.input.family or ""
            recipe = f"{transformers.__version__} {self.family.image_processor.to_json_string()}{family}"
            folder = cache_folder_for(settings.vision_cache_dir, vision_parameters(model).values(), recipe)
        cap = settings.vision_cache_mb << 20
        cache = VisionCache(cap, folder, HOST_MULTIPLE * cap if self.device.type == "cuda" else 0)
        return FastPolicy(model, self.family, with_values, cache)

    def _choose_kernels(self, model: Any) -> None:
        config, on_gpu = self.family.text_config, self.device.type == "cuda"
        windows = bool(getattr(config, "sliding_window", None))
        check_flash_attention(config.num_attention_heads, *kv_shape(config)[1:], model.dtype, self.device, windows)
        with_onednn = not on_gpu and onednn_agrees()
        if not self.settings.fused_kernels or not (on_gpu or model.dtype == torch.float32):
            return
        if with_onednn:
            onednn.use_for_linear_layers(model)
        if not on_gpu:
            use_native_tower(model)
        if on_gpu and not find_spec("liger_kernel"):
            log.warning("No fused norm and MLP kernels: install the `kernels` extra, or set model.fused_kernels=false")
        elif fused_kernels_agree(model.get_decoder(), model.dtype, self.device):
            use_fused_kernels(model.get_decoder())

    @contextmanager
    def _explained_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            reason = str(error).strip().splitlines()[0]
            fix = "Give a hub id that you can reach (`hf auth login` if it is gated), a model's folder or a checkpoint."
            if isinstance(error, ImportError):
                needed = [name for name in _OPTIONAL_PACKAGES if name in str(error).lower() and not find_spec(name)]
                fix = f"Install it: pip install {' '.join(needed)}" if needed else "Install the package that it names."
            elif self.checkpoint:
                fix = f"It is the base of {self.checkpoint}; if it has moved, correct `base` in model.json there."
            raise UserError(f"{self._key}: cannot load {self._start.base}: {reason}\n{fix}") from None


def _pinned(source: ModelSource) -> ModelSource:
    """Pin a hub model to its commit, so that the base of a checkpoint cannot change later."""
    if Path(source.base).is_dir():
        return source
    return replace(source, revision=Path(cached_file(source.base, "config.json", revision=source.revision)).parent.name)
