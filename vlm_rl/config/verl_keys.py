"""verl's keys and ours. `vlm_rl.from_verl`, the hints for unknown keys and the docs' table all read this one mapping.

The defaults and meanings are those of verl 0.9. Keys are written without their `actor_rollout_ref.`.
"""

import re
from typing import Any, NamedTuple

PREFIX = "actor_rollout_ref."


class Key(NamedTuple):
    default: Any  # verl's. A type stands for null, or for a value that the user must give
    ours: str
    is_copied: bool = False  # else `from_verl` derives our value


def _copy(default: Any, ours: str) -> Key:
    return Key(default, ours, is_copied=True)


KEYS = {
    "data.train_files": Key(object, "data.train"),
    "data.val_files": Key(object, "data.val"),
    "data.prompt_key": Key("prompt", "data.prompt_key"),
    "data.image_key": Key("images", "data.image_key"),
    "data.video_key": Key("videos", "data.video_key"),
    "data.shuffle": _copy(True, "data.shuffle"),
    "data.seed": _copy(int, "seed"),
    "data.train_batch_size": _copy(1024, "trainer.groups_per_batch"),
    "data.max_prompt_length": _copy(512, "data.max_prompt_tokens"),
    "data.filter_overlong_prompts": Key(False, "data.on_bad_row"),
    "data.truncation": Key("error", "data.on_bad_row"),
    "data.max_response_length": _copy(512, "sampling.max_new_tokens"),
    "data.val_max_samples": Key(-1, "eval.num_episodes"),
    "data.apply_chat_template_kwargs": _copy(dict, "model.chat_template_kwargs"),
    "data.mm_processor_kwargs.max_pixels": _copy(int, "model.max_pixels"),
    "data.mm_processor_kwargs.min_pixels": _copy(int, "model.min_pixels"),
    "model.path": Key(str, "model.path"),
    "model.lora_rank": Key(0, "model.lora.rank"),
    "model.lora_alpha": Key(16.0, "model.lora.alpha"),
    "model.target_modules": Key(object, "model.lora.target_modules"),
    "model.exclude_modules": Key(object, "model.lora.vision"),
    "model.enable_gradient_checkpointing": _copy(True, "backend.gradient_checkpointing"),
    "actor.freeze_vision_tower": Key(False, "model.freeze_vision"),
    "algorithm.adv_estimator": Key("gae", "algorithm"),
    "algorithm.norm_adv_by_std_in_grpo": Key(True, "algorithm.advantage"),
    "algorithm.gamma": Key(1.0, "algorithm.gamma"),
    "algorithm.lam": Key(1.0, "algorithm.gae_lambda"),
    "actor.use_kl_loss": Key(False, "algorithm.kl_in"),
    "algorithm.use_kl_in_reward": Key(False, "algorithm.kl_in"),
    "actor.kl_loss_coef": Key(0.001, "algorithm.kl_coef"),
    "algorithm.kl_ctrl.kl_coef": Key(0.001, "algorithm.kl_coef"),
    "actor.kl_loss_type": Key("low_var_kl", "algorithm.kl_estimator"),
    "algorithm.kl_penalty": Key("kl", "algorithm.kl_estimator"),
    "algorithm.filter_groups.enable": Key(False, "algorithm.dynamic_sampling_rounds"),
    "algorithm.filter_groups.metric": Key("reward", "algorithm.dynamic_sampling_rounds"),
    "algorithm.filter_groups.max_num_gen_batches": Key(0, "algorithm.dynamic_sampling_rounds"),
    "algorithm.rollout_correction.rollout_is": Key(str, "algorithm.importance_cap"),
    "algorithm.rollout_correction.rollout_is_threshold": Key(2.0, "algorithm.importance_cap"),
    "actor.policy_loss.loss_mode": Key("vanilla", "algorithm.policy_loss"),
    "actor.loss_agg_mode": Key("token-mean", "algorithm.normalizer"),
    "actor.loss_scale_factor": Key(float, "algorithm.normalizer"),
    "actor.clip_ratio": Key(0.2, "algorithm.clip_epsilon"),
    "actor.clip_ratio_low": Key(0.2, "algorithm.clip_epsilon"),
    "actor.clip_ratio_high": Key(0.2, "algorithm.clip_epsilon_high"),
    "actor.clip_ratio_c": Key(3.0, "algorithm.dual_clip"),
    "actor.tau_pos": Key(1.0, "algorithm.tau_positive"),
    "actor.tau_neg": Key(1.05, "algorithm.tau_negative"),
    "actor.entropy_coeff": _copy(0.0, "algorithm.entropy_coef"),
    "actor.ppo_epochs": _copy(1, "algorithm.ppo_epochs"),
    "actor.ppo_mini_batch_size": Key(256, "algorithm.mini_batches"),
    "actor.optim.lr": _copy(1e-6, "optim.lr"),
    "actor.optim.weight_decay": _copy(0.01, "optim.weight_decay"),
    "actor.optim.betas": _copy([0.9, 0.999], "optim.betas"),
    "actor.optim.override_optimizer_config.eps": _copy(1e-8, "optim.eps"),
    "actor.optim.clip_grad": Key(1.0, "optim.max_grad_norm"),
    "actor.grad_clip": Key(float, "optim.max_grad_norm"),
    "actor.optim.lr_warmup_steps": Key(-1, "optim.warmup_steps"),
    "actor.optim.lr_warmup_steps_ratio": Key(0.0, "optim.warmup_steps"),
    "actor.optim.lr_scheduler_type": Key("constant", "optim.schedule"),
    "actor.optim.lr_decay_style": Key("constant", "optim.schedule"),
    "actor.optim.lr_decay_steps": Key(int, "optim.schedule"),
    "actor.optim.min_lr_ratio": Key(0.0, "optim.min_lr_ratio"),
    "actor.optim.min_lr": Key(0.0, "optim.min_lr_ratio"),
    "critic.optim.lr": Key(1e-5, "optim.critic_lr"),
    "critic.cliprange_value": Key(0.5, "algorithm.value_clip"),
    "trainer.critic_warmup": Key(0, "algorithm.critic_warmup_steps"),
    "rollout.n": _copy(1, "algorithm.group_size"),
    "rollout.temperature": _copy(1.0, "sampling.temperature"),
    "rollout.top_p": _copy(1.0, "sampling.top_p"),
    "rollout.top_k": Key(-1, "sampling.top_k"),
    "rollout.max_model_len": _copy(int, "sampling.max_episode_tokens"),
    "rollout.val_kwargs.temperature": _copy(0.0, "eval.temperature"),
    "rollout.val_kwargs.n": Key(1, "eval.samples_per_row"),
    "rollout.name": Key(str, "rollout"),
    "rollout.tensor_model_parallel_size": Key(2, "rollout.tensor_parallel"),
    "model_engine": Key("dp", "backend"),
    "actor.strategy": Key("fsdp", "backend"),
    "actor.use_dynamic_bsz": Key(False, "backend.max_tokens_per_pack"),
    "actor.ppo_max_token_len_per_gpu": Key(16384, "backend.max_tokens_per_pack"),
    "actor.fsdp_config.fsdp_size": Key(-1, "backend.shard_size"),
    "actor.fsdp_config.offload_policy": Key(False, "backend.cpu_offload"),
    "actor.megatron.tensor_model_parallel_size": Key(1, "backend.tensor_parallel"),
    "actor.megatron.pipeline_model_parallel_size": Key(1, "backend.pipeline_parallel"),
    "actor.megatron.expert_model_parallel_size": Key(1, "backend.expert_parallel"),
    "reward.custom_reward_function.path": Key(str, "env.rewards"),
    "reward.custom_reward_function.name": Key("compute_score", "env.rewards"),
    "reward.custom_reward_function.reward_kwargs": Key(dict, "env.rewards"),
    "reward.reward_manager.name": Key("naive", "env.rewards"),
    "reward.reward_kwargs": Key(dict, "algorithm.overlong_fraction"),
    "trainer.n_gpus_per_node": Key(8, "nproc"),
    "trainer.nnodes": Key(1, "nproc"),
    "trainer.total_epochs": Key(30, "trainer.epochs"),
    "trainer.total_training_steps": Key(int, "trainer.total_steps"),
    "trainer.test_freq": Key(-1, "trainer.eval_interval"),
    "trainer.val_before_train": Key(True, "eval.num_episodes"),
    "trainer.save_freq": Key(-1, "trainer.checkpoint_interval"),
    "trainer.max_actor_ckpt_to_keep": Key(int, "trainer.keep_checkpoints"),
    "trainer.default_local_dir": Key(str, "output_dir"),
    "trainer.resume_mode": Key("auto", "resume"),
    "trainer.logger": Key(object, "tracking.wandb_project"),
    "trainer.project_name": Key("verl_examples", "tracking.wandb_project"),
}

_OLDER_NAMES = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_manager": "reward.reward_manager",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model": "reward.reward_model",
    "actor.optim.warmup_style": "actor.optim.lr_scheduler_type",
}

_TOOLS = "a task with tools or several turns is an env here (env=tools)"
_ADAMW = "the optimiser here is AdamW"

# What would change the result: a pattern of keys, the values that mean the same here, and why the others do not.
LACKING: dict[str, tuple[tuple[Any, ...], str]] = {
    r"rollout\.multi_turn\.enable": ((False,), _TOOLS),
    r"(rollout\.multi_turn|data)\.(\w+_config_path|function_tool_path)": ((None,), _TOOLS),
    r"rollout\.agent\.(default_agent_loop|agent_loop_config_path)": (("single_turn_agent", None), _TOOLS),
    r"data\.(custom_cls|sampler|datagen)\.\w*path": ((None,), "a class for verl's data cannot run here"),
    r"data\.train_max_samples": ((-1,), "every row is used: save the rows that you want as a file"),
    r"data\.reward_fn_key": (("data_source",), "rewards read the column data_source: rename yours"),
    r"data\.tokenizer|model\.(tokenizer_path|hf_config_path|custom_chat_template|external_lib)": (
        (None,),
        "the tokenizer, config and chat template come from the model's folder: put yours there",
    ),
    r"model\.lora_adapter_path": ((None,), "to continue from an adapter, set our model.path to its folder"),
    r"model\.lora\.rank": ((0,), "this LoRA names Megatron's modules: use actor_rollout_ref.model.lora_rank"),
    r"model\.mtp\.enable": ((False,), "multi-token prediction is not trained here"),
    r"reward\.reward_model\.enable": ((False, None), "a reward model is a reward function or a judge here"),
    r"distillation\.enabled": (
        (False,),
        "our distillation does not clamp a token's KL as verl's does. For the nearest loss, write a recipe "
        "with algorithm=distill algorithm.teacher=MODEL algorithm.teacher_top_k=0 algorithm.teacher_gamma=0",
    ),
    r"algorithm\.use_pf_ppo": ((False,), "samples are not reweighted here"),
    r"algorithm\.kl_ctrl\.type": (("fixed",), "the KL coefficient is fixed here"),
    r"algorithm\.rollout_correction\.(rollout_rs|bypass_mode|rollout_is_batch_normalize)": (
        (None, False),
        "the only correction here is a capped importance weight for each token",
    ),
    r"actor\.optim\.optimizer": (("AdamW", "adam"), _ADAMW),
    r"actor\.optim\.optimizer_impl": (("torch.optim",), _ADAMW),
    r"actor\.optim\.num_cycles": ((0.5,), "a cosine schedule falls once here"),
    r"actor\.optim\.lr_warmup_init": ((0,), "the warm-up starts from 0 here"),
    r"actor\.optim\.weight_decay_incr_style": (("constant",), "the weight decay is constant here"),
    r".*\.router_replay\.mode|rollout\.enable_rollout_routing_replay": (
        ("disabled", False),
        "the engine's choice of experts is not replayed here",
    ),
    r".*\.moe_(\w+_loss_coeff|router_load_balancing_type)": ((0, None, "none"), "experts have no auxiliary loss here"),
    r".*\.qat\.enable|rollout\.quantization": ((False, None), "training and sampling use the same precision here"),
    r"rollout\.ignore_eos": ((False,), "a reply ends with its end token here"),
    r"rollout\.over_sample_rate": ((0,), "every reply is awaited here"),
    r"trainer\.val_only": ((False,), "convert the script without it, and give the recipe to vlm_rl.eval"),
    r"trainer\.v1\.trainer_mode": (("sync",), "sampling ahead works in another way here (rollout.max_staleness)"),
    r"ref\.model\.path": ((None,), "the reference is the starting model, unless you set algorithm.views"),
    r"rollout\.engine_kwargs\..*(generation_config|processor_kwargs|quantization|kv_cache_dtype|chat_template).*": (
        (None, "auto"),
        "the engine must sample from the model as it is trained",
    ),
}

# Speed, memory, logging and Ray; the options of a feature that LACKING refuses; and keys that verl does not read.
_NO_EFFECT = r"""
    (global_profiler|ray_kwargs|transfer_queue|hydra|distillation|reward\.reward_model)\..* | .*\.profiler\..*
    | (ref|critic)\..* | hybrid_engine | nccl_timeout | reward\.num_workers | (reward\.)?sandbox_fusion\..*
    | .*\.(use_shm|trust_remote_code|use_remove_padding|use_fused_kernels|use_torch_compile|\w*micro_batch_size\w*)
    | data\.(val_batch_size|gen_batch_size|dataloader_num_workers|filter_overlong_prompts_workers|return_\w+|audio_key
        |validation_shuffle|image_patch_size|(custom_cls|sampler|datagen)\.\w*name)
    | model\.(use_liger|enable_activation_offload|(fused_kernel_options|tiled_mlp|mtp|lora)\..*
        |override_config\._?attn_implementation)
    | actor\.(shuffle|data_loader_seed|calculate_\w+|entropy_(from|check)\w+|ulysses_\w+|use_prefix_grouper
        |pad_to_length|sum_pi\w+|(checkpoint|fsdp_config|veomni|qat|router_replay)\..*
        |policy_loss\.(\w+_cov_\w+|ppo_kl_coef|dro_beta))
    | actor\.megatron\.(?!override_(transformer|mcore_model)_config).*
    | actor\.megatron\.override_transformer_config\.(recompute_\w+|\w+_fusion|attention_backend|account_for_\w+
        |num_layers_in_\w+|moe_(router_dtype|enable_deepep|token_dispatcher_type|grouped_gemm|shared_expert_overlap)
        |use_(flash_attn|naive_l2norm|triton_gdn|ascend_gdn|fused_\w+)|sequence_parallel|context_parallel_\w+)
    | actor\.optim\.(total_training_steps|zero_indexed_step|use_\w+|muon_\w+|lr_wsd_\w+|\w+_dtype
        |override_optimizer_config\.(\w*offload\w*|overlap_\w+|use_precision_aware_optimizer|foreach|fused))
    | rollout\.(mode|dtype|seed|do_sample|val_kwargs\.(do_sample|top_.)|gpu_memory_utilization|enforce_eager
        |free_cache_engine|logprobs_mode|router_config_path|quantization_config_file|moe_load_balance_\w+
        |(data|expert|pipeline_model)_parallel_size|max_num_\w+|enable_(chunked_prefill|prefix_caching)|load_format
        |log_prob_\w+|disable_log_stats|multi_stage_wake_up|calculate_log_probs|layered_summon|cudagraph_\w+|nnodes
        |n_gpus_per_node|full_determinism|scheduling_policy|skip_tokenizer_init|update_weights_\w+|limit_images
        |agent\.num_workers|(engine_kwargs|checkpoint_engine|trace|prometheus|multi_turn|disaggregation)\..*)
    | algorithm\.((pf_ppo|rollout_correction)\..*|kl_ctrl\.(horizon|target_kl)|filter_groups\.max_inflight\w+)
    | trainer\.(experiment_name|balance_batch|device|log_val_generations|\w+_data_dir|default_hdfs_dir|use_v1|ray_\w+
        |use_legacy_worker_impl|esi_redundant_time|del_local_ckpt_after_load|max_critic_ckpt_to_keep
        |resume_from_path|v1\.\w+_async\..*)
"""


def short_name(key: str) -> str:
    """The key as this module has it."""
    key = key.removeprefix(PREFIX)
    older = next((name for name in _OLDER_NAMES if f"{key}.".startswith(f"{name}.")), None)
    return _OLDER_NAMES[older] + key.removeprefix(older) if older else key


def lacking(key: str) -> tuple[tuple[Any, ...], str] | None:
    return next((rule for pattern, rule in LACKING.items() if re.fullmatch(pattern, key)), None)


def has_no_effect(key: str) -> bool:
    return key not in KEYS and not lacking(key) and bool(re.fullmatch(_NO_EFFECT, key, re.VERBOSE))


def hint(typed: str) -> str | None:
    """What to say if this unknown key is verl's, whole or by its last parts."""
    if typed.startswith(("hydra.", "model.lora.")):  # we have these sections too, so it is more likely a typo
        return None
    key = short_name(typed)
    if name := key if key in KEYS else next((name for name in KEYS if name.endswith(f".{key}")), None):
        ours = KEYS[name].ours
        said = f"Here it is {ours}=NAME" if ours in ("algorithm", "rollout", "backend") else f"Here it is {ours}"
        said += "" if KEYS[name].is_copied else ", but its values may differ"
    elif rule := lacking(key):
        said = f"We have none like it: {rule[1]}"
    elif has_no_effect(key):
        said = "It has no effect here: remove it"
    elif f"{typed}.".startswith(PREFIX):
        said = "Ours have other names"
    else:
        return None
    return f"{typed} is verl's key. {said}. `python -m vlm_rl.from_verl` converts a whole script."
