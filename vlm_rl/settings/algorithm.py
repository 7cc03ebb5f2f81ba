"""The `algorithm` section of the config. No torch here, so that a mistake is reported at once."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from vlm_rl.errors import UserError
from vlm_rl.settings.limits import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    above,
    at_least,
    check_limits,
    one_of,
)


class Parts(NamedTuple):
    """An algorithm is one choice of each."""

    advantage: str
    policy_loss: str
    normalizer: str
    kl_in: str


ALGORITHMS = {
    "ppo": Parts("gae_norm", "clip", "token", "reward"),
    "grpo": Parts("group_norm", "clip", "sequence", "loss"),
    "dapo": Parts("group_norm", "clip", "token", "loss"),
    "dr_grpo": Parts("group", "clip", "constant", "loss"),
    "gspo": Parts("group_norm", "gspo", "sequence", "loss"),
    "rloo": Parts("leave_one_out", "clip", "constant", "reward"),
    "cispo": Parts("group_norm", "cispo", "token", "loss"),
    "sapo": Parts("group_norm", "sapo", "sequence", "loss"),
    "sft": Parts("none", "likelihood", "token", "loss"),
}


@dataclass(slots=True)
class AlgorithmSettings:
    """An option that only some algorithms read is None or 0 here; conf/algorithm/ holds each algorithm's values."""

    name: Annotated[str, one_of(*ALGORITHMS)] = "ppo"
    group_size: PositiveInt = 1
    ppo_epochs: PositiveInt = 1
    mini_batches: PositiveInt = 1

    # None: the part that `name` stands for.
    advantage: Annotated[str, one_of("gae_norm", "gae_group", "gae", "group_norm", "group", "leave_one_out")] | None = (
        None
    )
    policy_loss: Annotated[str, one_of("clip", "gspo", "cispo", "sapo")] | None = None
    normalizer: Annotated[str, one_of("token", "sequence", "constant")] | None = None
    kl_in: Annotated[str, one_of("loss", "reward")] | None = None

    clip_epsilon: PositiveFloat | None = None
    clip_epsilon_high: PositiveFloat | None = None  # None: clip_epsilon on both sides
    tau_positive: PositiveFloat | None = None
    tau_negative: PositiveFloat | None = None
    importance_cap: Annotated[float, at_least(1)] | None = None  # None: no sampler-trainer correction

    entropy_coef: NonNegativeFloat = 0.0
    kl_coef: NonNegativeFloat = 0.0
    kl_estimator: Annotated[str, one_of("k1", "k2", "k3")] | None = None  # None: k3 in the loss, k1 in the reward

    value_coef: PositiveFloat | None = None
    value_clip: PositiveFloat | None = None
    gamma: Fraction | None = None
    gae_lambda: Fraction | None = None
    critic_warmup_steps: NonNegativeInt = 0

    on_truncation: Annotated[str, one_of("score", "zero", "drop")] = "score"
    overlong_fraction: Fraction = 0.0  # the last share of sampling.max_new_tokens, over which the penalty grows to 1
    dynamic_sampling_rounds: NonNegativeInt = 0
    dual_clip: Annotated[float, above(1)] | None = None  # the ratio's cap where the advantage is negative

    @property
    def parts(self) -> Parts:
        own = ALGORITHMS[self.name]
        return Parts(*(getattr(self, key) or part for key, part in own._asdict().items()))

    @property
    def has_critic(self) -> bool:
        return self.parts.advantage in ("gae", "gae_norm", "gae_group")

    def validate(self) -> None:
        check_limits(self, "algorithm.")
        if self.name == "sft":
            self._check_sft()
        self._check_options_of_parts()
        if self.group_size == 1 and self.name != "sft" and not self.has_critic:
            raise UserError(
                f"algorithm.group_size=1 leaves {self.name} no other reply to compare with, so every advantage "
                "would be 0: set algorithm.group_size to 2 or more, or use algorithm=ppo"
            )
        if self.group_size == 1 and self.dynamic_sampling_rounds:
            raise UserError(
                "algorithm.dynamic_sampling_rounds keeps groups whose rewards differ, which needs two replies: "
                "set algorithm.group_size to 2 or more, or algorithm.dynamic_sampling_rounds=0"
            )

    def _check_sft(self) -> None:
        reason = "sft imitates one demonstration a row, without sampling or rewards"
        self._refuse("group_size advantage policy_loss kl_in importance_cap", reason)
        self._refuse("overlong_fraction dynamic_sampling_rounds", reason)
        if self.on_truncation == "zero":
            self._refuse("on_truncation", reason)

    def _check_options_of_parts(self) -> None:
        policy_loss = self.parts.policy_loss
        if self.has_critic:
            self._require("value_coef gamma gae_lambda", "ppo")
        else:
            reason = f"{self.name} has no critic here (algorithm=ppo has one)"
            self._refuse("value_coef value_clip gamma gae_lambda critic_warmup_steps", reason)
        if policy_loss in ("clip", "gspo", "cispo"):
            self._require("clip_epsilon", "ppo" if policy_loss == "clip" else policy_loss)
        else:
            self._refuse("clip_epsilon clip_epsilon_high", f"the {policy_loss} loss does not clip")
        if policy_loss not in ("clip", "gspo"):
            self._refuse("dual_clip", "only the clip and gspo losses read it")
        if policy_loss == "sapo":
            self._require("tau_positive tau_negative", "sapo")
        else:
            self._refuse("tau_positive tau_negative", "only the sapo loss reads it")
        if not self.kl_coef:
            self._refuse("kl_in kl_estimator", "algorithm.kl_coef is 0")

    def _require(self, keys: str, example: str) -> None:
        for key in keys.split():
            if getattr(self, key) is None:
                raise UserError(f"algorithm.{key} is needed but not set: conf/algorithm/{example}.yaml has a value")

    def _refuse(self, keys: str, reason: str) -> None:
        unset = AlgorithmSettings()
        for key in keys.split():
            if (value := getattr(self, key)) != (default := getattr(unset, key)):
                raise UserError(
                    f"algorithm.{key}={value} would be ignored, because {reason}: "
                    f"remove it, or set algorithm.{key}={'null' if default is None else default}"
                )
