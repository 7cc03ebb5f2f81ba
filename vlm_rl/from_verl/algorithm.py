"""verl's advantage, loss and optimiser, as our keys."""

from typing import Any

from vlm_rl.from_verl.launch import VerlConfig

Keys = dict[str, Any]  # ours, with dots. `algorithm`, `env` and the like choose a group's option

_ALGORITHMS = {
    **{name: name for name in ("grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline")},
    **{"gae": "ppo", "grpo_vectorized": "grpo", "rloo_vectorized": "rloo"},
}
_LOSSES = {"vanilla": "clip", "gspo": "gspo", "cispo": "cispo", "sapo": "sapo"}
_NORMALIZERS = {"token-mean": "token", "seq-mean-token-mean": "sequence", "seq-mean-token-sum-norm": "constant"}
_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_MANY_ROUNDS = 20


def algorithm_keys(verl: VerlConfig) -> Keys:
    name = verl.choice("algorithm.adv_estimator", _ALGORITHMS)
    batch, mini_batch = verl["data.train_batch_size"], verl["actor.ppo_mini_batch_size"]
    if mini_batch < 1 or batch % mini_batch:
        verl.refuse(
            "actor.ppo_mini_batch_size", f"it must divide data.train_batch_size={batch} (verl's default is 256)"
        )
    own: Keys = {"mini_batches": max(batch // max(mini_batch, 1), 1), "on_truncation": "score"}
    own |= _loss(verl) | _kl(verl) | _dynamic_sampling(verl)
    if own["mini_batches"] > 1:
        verl.notes.append("A mini-batch holds whole groups here. verl may split a group between mini-batches.")
    if verl.choice("algorithm.rollout_correction.rollout_is", {None: False, "token": True}):
        own["importance_cap"] = verl["algorithm.rollout_correction.rollout_is_threshold"]
    if name == "grpo" and not verl["algorithm.norm_adv_by_std_in_grpo"]:
        own["advantage"] = "group"
    if name in ("ppo", "reinforce_plus_plus"):
        own["gamma"] = verl["algorithm.gamma"]
    keys = {"algorithm": name} | {f"algorithm.{key}": value for key, value in own.items()}
    if name == "ppo":
        return keys | _critic(verl)
    verl.require("trainer.critic_warmup", [0], "there is no critic to warm up: set it to 0")
    return keys


def _loss(verl: VerlConfig) -> Keys:
    loss, normalizer = (
        verl.choice("actor.policy_loss.loss_mode", _LOSSES),
        verl.choice("actor.loss_agg_mode", _NORMALIZERS),
    )
    if normalizer == "constant":
        tokens = verl["data.max_response_length"]
        verl.require("actor.loss_scale_factor", [None, tokens], f"the loss is divided by the reply's limit, {tokens}")
        if verl["actor.loss_scale_factor"] is None:
            verl.notes.append(f"The loss is divided by {tokens}. verl divides by its padded length, which may be less.")
    if loss == "sapo":  # verl averages this loss by sequence, but its other terms as loss_agg_mode says
        if normalizer != "sequence" and (verl["actor.use_kl_loss"] or verl["actor.entropy_coeff"]):
            verl.refuse("actor.loss_agg_mode", "all terms of the loss share one mode here: use seq-mean-token-mean")
        taus = {"tau_positive": verl["actor.tau_pos"], "tau_negative": verl["actor.tau_neg"]}
        return {"policy_loss": loss, "normalizer": "sequence", "clip_epsilon": None, **taus}
    # verl reads clip_ratio only for a side that is set to null.
    low, high = (
        verl["actor.clip_ratio" if verl.value(key, 0) is None else key]
        for key in ("actor.clip_ratio_low", "actor.clip_ratio_high")
    )
    keys = {"normalizer": normalizer, "clip_epsilon": low, "clip_epsilon_high": high}
    return keys | ({"dual_clip": verl["actor.clip_ratio_c"]} if loss == "clip" else {"policy_loss": loss})


def _kl(verl: VerlConfig) -> Keys:
    terms = [
        {"kl_coef": verl[coefficient], "kl_in": place, "kl_estimator": verl.choice(estimator, _ESTIMATORS)}
        for place, switch, coefficient, estimator in (
            ("loss", "actor.use_kl_loss", "actor.kl_loss_coef", "actor.kl_loss_type"),
            ("reward", "algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty"),
        )
        if verl[switch] and verl[coefficient]
    ]
    if len(terms) > 1:
        verl.refuse("algorithm.use_kl_in_reward", "the KL term is in the loss or in the reward here, not in both")
    if terms and terms[0]["kl_estimator"] == "k3":
        verl.notes.append("verl caps each token's k3 estimate of the KL at 10. It is not capped here.")
    return terms[0] if terms else {"kl_coef": 0.0}


def _dynamic_sampling(verl: VerlConfig) -> Keys:
    if not verl["algorithm.filter_groups.enable"]:
        return {}
    batches, metric = verl["algorithm.filter_groups.max_num_gen_batches"], verl["algorithm.filter_groups.metric"]
    rounds = max(batches - 1, 1) if batches > 0 else _MANY_ROUNDS
    verl.notes.append(f"Groups whose rewards tie (in verl: `{metric}`) are replaced, for up to {rounds} more rounds.")
    return {"dynamic_sampling_rounds": rounds}


def _critic(verl: VerlConfig) -> Keys:
    reason = "the critic is a head on the policy here, and is trained with it"
    verl.require("critic.enable", [None, True], "GAE needs the critic")
    verl.require("critic.model.path", [verl["model.path"]], reason)
    for key in ("ppo_epochs", "ppo_mini_batch_size", "loss_agg_mode"):
        verl.require(f"critic.{key}", [verl[f"actor.{key}"]], reason)
    verl.notes.append(f"PPO's results will differ: {reason}. verl's is a second model.")
    return {
        "algorithm.gae_lambda": verl["algorithm.lam"],
        "algorithm.value_coef": 1.0,
        "algorithm.value_clip": verl["critic.cliprange_value"],
        "algorithm.critic_warmup_steps": max(verl["trainer.critic_warmup"] - 1, 0),  # verl's is the actor's first step
        "optim.critic_lr": verl["critic.optim.lr"],
    }


def optim_keys(verl: VerlConfig, steps: int | None, is_megatron: bool) -> Keys:
    """`steps` is the length of verl's schedule, if that is known."""
    keys = {"optim.max_grad_norm": verl["actor.optim.clip_grad"]}
    if "actor.optim.clip_grad" not in verl.given and verl["actor.grad_clip"] not in (None, 1):
        keys["optim.max_grad_norm"] = verl["actor.grad_clip"]
        verl.notes.append("actor.grad_clip is applied, as in verl 0.7. verl 0.9 ignores it, and clips at 1.")
    if is_megatron:
        schedule = verl.choice("actor.optim.lr_decay_style", {name: name for name in ("constant", "linear", "cosine")})
        if verl["actor.optim.weight_decay"]:
            verl.notes.append("Weight decay applies to biases and norms here. verl's Megatron leaves them out.")
    else:
        schedule = verl.choice("actor.optim.lr_scheduler_type", {name: name for name in ("constant", "cosine")})
    if schedule != "constant" and is_megatron:
        verl.require("actor.optim.lr_decay_steps", [None, steps], "a schedule falls until the last step here")
        keys["optim.min_lr_ratio"] = verl["actor.optim.min_lr"] / (verl["actor.optim.lr"] or 1)
    elif schedule != "constant":
        keys["optim.min_lr_ratio"] = verl["actor.optim.min_lr_ratio"]
    if (warmup := verl["actor.optim.lr_warmup_steps"]) <= 0:
        ratio = verl["actor.optim.lr_warmup_steps_ratio"]
        steps = (is_megatron and verl["actor.optim.lr_decay_steps"]) or steps
        if ratio and steps is None:
            fix = "add trainer.total_training_steps=N, or convert where the data is"
            verl.refuse("actor.optim.lr_warmup_steps_ratio", f"the number of steps is not known: {fix}")
        warmup = int(ratio * (steps or 0))
    if warmup:
        verl.notes.append("The warm-up is one step ahead of verl's, whose first step has a learning rate of 0.")
    return keys | {"optim.schedule": schedule, "optim.warmup_steps": warmup}
