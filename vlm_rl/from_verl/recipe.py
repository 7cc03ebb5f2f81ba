"""Puts a recipe together from verl's config, and checks that it composes."""

import math
import re
import tempfile
import textwrap
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from vlm_rl.config import compose
from vlm_rl.config.validation import validate_training
from vlm_rl.config.verl_keys import KEYS
from vlm_rl.errors import UserError
from vlm_rl.from_verl.algorithm import Keys, algorithm_keys, optim_keys
from vlm_rl.from_verl.launch import VerlConfig
from vlm_rl.from_verl.task import Files, data_keys, files_of, length_keys, located, reward_keys
from vlm_rl.settings import Settings
from vlm_rl.utils.secrets import HIDDEN, without_secrets

_GROUPS = ("model", "backend", "rollout", "algorithm", "env")


class Recipe(NamedTuple):
    text: str
    remarks: str  # what differs from verl, and what has no effect. The text opens with them too
    settings: Settings


def convert(verl: VerlConfig, name: str, env: str | None = None) -> Recipe:
    """`name` is what the user calls the launch. One error gives every reason why it cannot be converted."""
    keys = _keys(verl, env)
    idle = verl.settle_unread()
    try:
        settings = _composed(_as_yaml(keys, name))
    except UserError as error:
        verl.refusals.append(f"as a recipe, {error}")
    if verl.refusals:
        reasons = "".join(f"\n- {_readable(line)}" for line in verl.refusals)
        fix = "After the script's name, add KEY=VALUE to change a key, or '~KEY' to remove it."
        raise UserError(f"{name} is not converted:{reasons}\n{fix}")
    text = _as_yaml(without_secrets(keys), name)
    if HIDDEN in text:
        verl.notes.append(f"A secret was left out. Replace {HIDDEN} in the recipe, as with '${{oc.env:VARIABLE}}'.")
    lines = ["Compared with verl 0.9:", *(f"- {_readable(note)}" for note in verl.notes)] * bool(verl.notes)
    lines += [f"These keys have no effect here: {', '.join(idle)}."] * bool(idle)
    remarks = "\n".join(textwrap.fill(line, 118, subsequent_indent="  ", break_long_words=False) for line in lines)
    comments = textwrap.indent(f"{remarks}\nThe keys below win over those of `algorithm=NAME` and `model=NAME`.", "# ")
    return Recipe(f"# @package _global_\n{comments}\n{text}", remarks, settings)


def _readable(line: str) -> str:
    return without_secrets(re.sub("[⟦⟧]", "", line).replace("\xa0", " "))


def _keys(verl: VerlConfig, env: str | None) -> Keys:
    keys = {key.ours: verl[name] for name, key in KEYS.items() if key.is_copied and verl[name] not in (None, {})}
    for name, ours in (("prompt", "data.max_prompt_tokens"), ("response", "sampling.max_new_tokens")):
        verl.require(f"rollout.{name}_length", [keys[ours]], f"it must equal data.max_{name}_length")
    train, val = files_of(verl, "data.train_files"), files_of(verl, "data.val_files")
    keys |= _model(verl) | data_keys(verl, train, val) | reward_keys(verl, train, val, env) | algorithm_keys(verl)
    keys |= length_keys(verl, train) | _backend(verl) | _engine(verl) | _evaluation(verl, val) | _outputs(verl)
    steps = verl["trainer.total_training_steps"] or keys.get("trainer.total_steps")
    keys |= optim_keys(verl, steps, keys["backend"] == "megatron")
    if keys["optim.schedule"] != "constant" and steps != keys.get("trainer.total_steps"):
        verl.refuse("trainer.total_training_steps", "the epochs end before the schedule does: lower it")
    return keys


def _model(verl: VerlConfig) -> Keys:
    if not (path := verl["model.path"]):
        verl.refuse("model.path", "it must name a vision-language model")
    # No option of the group, because each has a limit on the size of images, and verl keeps the model's own.
    keys: Keys = {"model": None, "model.path": located(verl, path or "unknown")}
    if frozen := verl["actor.freeze_vision_tower"]:
        verl.notes.append("The vision tower is frozen, as in verl 0.7. verl 0.9 ignores freeze_vision_tower.")
    if rank := verl["model.lora_rank"]:
        excluded, targets = verl["model.exclude_modules"], verl["model.target_modules"]
        if excluded and not re.fullmatch(r"\.\*(visual|vision\w*)\.\*", str(excluded)):
            verl.refuse("model.exclude_modules", "only the vision side can be left out, as with '.*visual.*'")
        if isinstance(targets, list):
            keys["model.lora.target_modules"] = targets
        elif targets not in (None, "all-linear"):
            verl.refuse("model.target_modules", "give all-linear or a list of names, not a pattern")
        frozen = frozen or bool(excluded)
        keys |= {"model.lora.rank": rank, "model.lora.alpha": verl["model.lora_alpha"], "model.lora.vision": not frozen}
    return keys | {"model.freeze_vision": frozen}


def _backend(verl: VerlConfig) -> Keys:
    engine = verl.choice("model_engine", {"dp": "fsdp", "megatron": "megatron"})
    strategy = verl.choice("actor.strategy", {"fsdp": "fsdp", "fsdp2": "fsdp", "megatron": "megatron"})
    gpus, nodes = verl["trainer.n_gpus_per_node"], verl["trainer.nnodes"]
    keys: Keys = {"nproc": gpus} if nodes == 1 else {}
    if nodes != 1:
        verl.notes.append(f"Start the recipe with torchrun, on {nodes} machines with {gpus} GPUs each.")
    if verl["actor.use_dynamic_bsz"]:
        keys["backend.max_tokens_per_pack"] = verl["actor.ppo_max_token_len_per_gpu"]
    if "megatron" not in (engine, strategy):
        if 0 < verl["actor.fsdp_config.fsdp_size"] < gpus * nodes:
            keys["backend.shard_size"] = verl["actor.fsdp_config.fsdp_size"]
        return keys | {"backend": "fsdp", "backend.cpu_offload": verl["actor.fsdp_config.offload_policy"]}
    sizes = {kind: verl[f"actor.megatron.{kind}_model_parallel_size"] for kind in ("tensor", "pipeline", "expert")}
    copies, left_over = divmod(gpus * nodes, max(sizes["tensor"] * sizes["pipeline"], 1))
    if left_over:
        verl.refuse("trainer.nnodes", f"{gpus * nodes} GPUs are not a multiple of the tensor and pipeline sizes")
    elif copies % max(sizes["expert"], 1):
        sizes["expert"] = math.gcd(copies, sizes["expert"])
        verl.notes.append(f"backend.expert_parallel is {sizes['expert']}: it multiplies with tensor_parallel here.")
    return keys | {"backend": "megatron"} | {f"backend.{kind}_parallel": size for kind, size in sizes.items()}


def _engine(verl: VerlConfig) -> Keys:
    name, keys = verl["rollout.name"], {"sampling.top_k": max(verl["rollout.top_k"], 0)}
    if name == "vllm" and (keys["sampling.top_k"] or verl["rollout.top_p"] < 1):
        verl.notes.append("The embedded engine samples, because vLLM has no log-probs from before top-k and top-p.")
    elif name in ("vllm", "sglang"):
        verl.notes.append(f"If {name} is in another environment, set rollout.python. Or add rollout=embedded.")
        size = min(verl["rollout.tensor_model_parallel_size"], verl["trainer.n_gpus_per_node"])
        return keys | {"rollout": name, "rollout.tensor_parallel": f"${{if_server:${{rollout.name}},{size},1}}"}
    elif name:
        verl.notes.append(f"The embedded engine samples in place of {name}.")
    return keys | {"rollout": "embedded"}


def _evaluation(verl: VerlConfig, val: Files) -> Keys:
    interval = max(verl["trainer.test_freq"], 0)
    if not val.paths or not (interval or verl["trainer.val_before_train"]):
        return {"eval.num_episodes": 0}
    is_sampled = verl["rollout.val_kwargs.temperature"] > 0
    for name, off in (("top_p", [1]), ("top_k", [-1, 0])):
        if is_sampled:
            verl.require(f"rollout.val_kwargs.{name}", off, f"evaluation samples from all tokens: set it to {off[0]}")
    return {
        "trainer.eval_interval": interval,
        "eval.num_episodes": verl["data.val_max_samples"] if verl["data.val_max_samples"] > 0 else -1,
        "eval.samples_per_row": verl["rollout.val_kwargs.n"] if is_sampled else 1,
    }


def _outputs(verl: VerlConfig) -> Keys:
    verl.require("trainer.resume_mode", ["auto", "disable"], "merge verl's checkpoint, and make it the model's path")
    keys: Keys = {"resume": "never" if verl["trainer.resume_mode"] == "disable" else "auto"}
    if (interval := verl["trainer.save_freq"]) > 0:
        keys["trainer.checkpoint_interval"], keys["trainer.checkpoint_minutes"] = interval, 0
        keys["trainer.keep_checkpoints"] = verl["trainer.max_actor_ckpt_to_keep"] or -1
    if verl.is_known("trainer.default_local_dir") and (folder := verl["trainer.default_local_dir"]):
        if any((verl.folder / Path(folder).expanduser()).glob("global_step_*")):
            verl.notes.append(f"{folder} holds verl's checkpoints, so this run starts afresh in a folder of its own.")
        else:
            keys["output_dir"] = folder
    if "wandb" in str(verl["trainer.logger"]):
        if find_spec("wandb") and verl.is_known("trainer.project_name"):
            keys["tracking.wandb_project"] = verl["trainer.project_name"]
        else:
            verl.notes.append("To log to Weights & Biases, install wandb and set tracking.wandb_project.")
    return keys


def _as_yaml(keys: Keys, name: str) -> str:
    about = f"Converted from {Path(name).name.replace('$', '')}."
    recipe: dict[str, Any] = {"defaults": [{f"override /{group}": keys[group]} for group in _GROUPS], "about": about}
    for key in sorted(keys.keys() - set(_GROUPS), key=lambda key: ("." in key, key)):
        *sections, leaf = key.split(".")
        reduce(lambda inner, section: inner.setdefault(section, {}), sections, recipe)[leaf] = keys[key]
    return yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True, width=120)


def _composed(text: str) -> Settings:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "from_verl.yaml").write_text(text, encoding="utf-8")
        validate_training(settings := compose(["+recipe=from_verl"], folder))
    return settings
