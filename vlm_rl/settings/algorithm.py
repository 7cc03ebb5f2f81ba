"""The `algorithm` section of the config. No torch here, so that a mistake is reported at once."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, get_type_hints

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from vlm_rl.errors import UserError, refuse_any
from vlm_rl.settings.built_in import ALGORITHMS, LOSSES, Parts
from vlm_rl.settings.fields import (
    Fraction,
    PositiveInt,
    one_of,
    one_of_or_target,
    validated,
)
from vlm_rl.utils.targets import is_target

_CRITIC_ADVANTAGES = ("gae_norm", "gae_group", "gae")
_GROUP_ADVANTAGES = ("group_norm", "group", "maxrl", "leave_one_out", "turn_norm", "gdpo")
_ADVANTAGES = (*_CRITIC_ADVANTAGES, *_GROUP_ADVANTAGES, "reinforce_plus_plus", "zero", "none")
_WHITENED = {"reinforce_plus_plus": "token", "gdpo": "episode"}

# A loss or advantage function gets those of these keys that it has a parameter for.
LOSS_KEYS = ("clip_epsilon", "clip_epsilon_high", "dual_clip", "tau_positive", "tau_negative", "teacher_gamma")
CRITIC_KEYS = ("value_coef", "value_clip", "gamma", "gae_lambda", "critic_warmup_steps")

REFERENCE, TEACHER, MASKED = "reference", "teacher", "masked"  # views
_TEACHER_TOP_K = 32


@dataclass(slots=True)
class ViewSettings:
    """The same replies, scored under other conditions."""

    images: str | None = None  # a function that changes each image
    model: str | None = None  # a path or hub id, or `reference` for the KL reference; None: the policy
    gradient: bool = False  # score a view of the policy inside each update, and not once before the first
    options: dict[str, Any] = field(default_factory=dict)  # further arguments of the `images` function
    max_pixels: PositiveInt | None = None  # of another model; None: model.max_pixels

    @classmethod
    def read(cls, name: str, config: Any) -> "ViewSettings":
        key, known = f"algorithm.views.{name}", get_type_hints(cls)
        if not isinstance(config, dict):
            raise UserError(f"{key}={config} is not a view: write +{key}.images=FILE.py:NAME or +{key}.model=PATH")
        if unknown := [leaf for leaf in config if leaf not in known]:
            raise UserError(f"{key}.{unknown[0]} is not a key of a view: it has {', '.join(known)}")
        return validated(cls, config, f"{key}.")

    @property
    def has_own_model(self) -> bool:
        return self.model not in (None, REFERENCE)

    def validate(self, key: str) -> None:
        refuse_any(
            (not self.images and not self.model, f"{key} changes nothing: set {key}.images or {key}.model"),
            (self.gradient and bool(self.model), f"{key}.gradient is for views of the policy, which alone is trained"),
            (bool(self.options) and not self.images, f"{key}.options are those of {key}.images, which is not set"),
            (bool(self.max_pixels) and not self.has_own_model, f"{key}.max_pixels is for {key}.model=PATH: remove it"),
        )


@dataclass(slots=True)
class AlgorithmSettings:
    """An option that only some algorithms read is None or 0 here; conf/algorithm/ holds each algorithm's values.

    Each of `views` has `ViewSettings`' keys. It is not typed that way, because `+` could then add no view.
    """

    name: Annotated[str, one_of(*ALGORITHMS)] = "ppo"  # choose it with `algorithm=NAME`, which brings its values too
    group_size: PositiveInt = 1  # samples per prompt; at least 2 where the advantage compares them
    ppo_epochs: PositiveInt = 1  # passes over a step's groups
    mini_batches: PositiveInt = 1  # optimiser steps per pass; groups are shuffled, never split

    # how rewards become advantages (`none` is only for sft); None: the algorithm's own
    advantage: Annotated[str, one_of_or_target(*_ADVANTAGES)] | None = None
    # each token's loss (`likelihood` is only for sft); None: the algorithm's own
    policy_loss: Annotated[str, one_of_or_target(*LOSSES)] | None = None
    # how tokens are weighted in the loss; None: the algorithm's own
    normalizer: Annotated[str, one_of("token", "sequence", "constant")] | None = None
    kl_in: Annotated[str, one_of("loss", "reward")] | None = None  # where the KL term goes; None: the algorithm's own

    clip_epsilon: PositiveFloat | None = None  # how far the ratio may fall below 1
    clip_epsilon_high: PositiveFloat | None = None  # how far it may rise above 1; None: algorithm.clip_epsilon
    # SAPO's temperature for positive advantages; higher closes the gate sooner
    tau_positive: PositiveFloat | None = None
    tau_negative: PositiveFloat | None = None  # the same for the other advantages
    # turns on the correction for the engine's log-probs, up to this weight; 2 is a fair start
    importance_cap: Annotated[float, Field(ge=1)] | None = None

    entropy_coef: NonNegativeFloat = 0.0  # weight of the entropy bonus
    kl_coef: NonNegativeFloat = 0.0  # weight of the KL term; at 0 no reference is run
    # how the KL is estimated from sampled tokens; None: k3 in the loss, k1 in the reward
    kl_estimator: Annotated[str, one_of("k1", "k2", "k3")] | None = None

    value_coef: PositiveFloat | None = None  # weight of the value loss
    value_clip: PositiveFloat | None = None  # the value loss's clip; None: off
    gamma: Fraction | None = None  # the per-token discount, in GAE and REINFORCE++
    gae_lambda: Fraction | None = None  # GAE's lambda
    critic_warmup_steps: NonNegativeInt = 0  # first steps in which the value loss alone is trained

    # what a truncated episode trains with. worst: its reward if that is positive, and otherwise its group's lowest.
    # score: its reward. zero: at most 0. drop: it is left out
    on_truncation: Annotated[str, one_of("worst", "score", "zero", "drop")] = "worst"
    # over this last share of sampling.max_new_tokens, a penalty on the longest reply grows to 1; 0 is off
    overlong_fraction: Fraction = 0.0
    dynamic_sampling_rounds: NonNegativeInt = (
        0  # the maximum number of extra rounds to replace groups whose rewards tie; 0 is off
    )
    dual_clip: Annotated[float, Field(gt=1)] | None = None  # the ratio's cap where the advantage is negative; None: off

    loss_options: dict[str, Any] = field(default_factory=dict)  # further arguments of the policy loss
    advantage_options: dict[str, Any] = field(default_factory=dict)  # further arguments of the advantage
    # standardise advantages over the step; None: as the advantage's authors do
    whiten: Annotated[str, one_of("token", "episode", "none")] | None = None
    views: dict[str, Any] = field(default_factory=dict)  # other conditions to score the replies under, by name
    teacher: str | None = None  # the path or hub id of a model to distil from
    # the KL to the teacher is exact over this many of its likeliest tokens, and sampled over the rest; 0 samples all of
    # it. None: 32 for the distill loss, if the teacher is a model of its own
    teacher_top_k: Annotated[int, Field(ge=0, le=1024)] | None = None
    # a token's advantage includes the KL of the tokens after it, with this per-token discount; None or 0: off
    teacher_gamma: Fraction | None = None

    def __post_init__(self) -> None:
        """A part that is the algorithm's own is kept as None, so that any other value is a choice of the user's."""
        for key, own in zip(Parts._fields, ALGORITHMS.get(self.name, ()), strict=False):
            if getattr(self, key) == own:
                setattr(self, key, None)

    @property
    def parts(self) -> Parts:
        own = ALGORITHMS[self.name]
        if self.teacher and own.policy_loss == "clip":
            own = own._replace(policy_loss="distill")
        return Parts(*(getattr(self, key) or part for key, part in own._asdict().items()))

    @property
    def has_critic(self) -> bool:
        return self.parts.advantage in _CRITIC_ADVANTAGES

    @property
    def has_own_loss(self) -> bool:
        return is_target(self.parts.policy_loss)

    @property
    def has_own_advantage(self) -> bool:
        return is_target(self.parts.advantage)

    @property
    def reads_rewards(self) -> bool:
        return self.parts.advantage != "zero"

    @property
    def whitening(self) -> str:
        return self.whiten or _WHITENED.get(self.parts.advantage, "none")

    @property
    def all_views(self) -> dict[str, ViewSettings]:
        """With those that other keys stand for."""
        views = {name: ViewSettings.read(name, view) for name, view in self.views.items() if view is not None}
        if self.kl_coef or REFERENCE in views:
            own = views.get(REFERENCE, ViewSettings())
            views[REFERENCE] = replace(own, model=own.model or REFERENCE)
        if self.teacher:
            views[TEACHER] = replace(views.get(TEACHER, ViewSettings()), model=self.teacher)
        if "papo" in (self.name, self.policy_loss):
            own = views.get(MASKED, ViewSettings())
            views[MASKED] = replace(own, images=own.images or "vlm_rl.algorithms.papo.mask_patches")
        return views

    @property
    def top_k(self) -> int:
        """How many of its likeliest tokens the teacher reports at each position."""
        if self.teacher_top_k is None:
            return _TEACHER_TOP_K if self.parts.policy_loss == "distill" else 0
        return self.teacher_top_k

    @property
    def has_reference(self) -> bool:
        return any(view.model == REFERENCE for view in self.all_views.values())

    def validate(self) -> None:
        validated(AlgorithmSettings, self, "algorithm.")
        if self.name == "sft":
            self._check_sft()
        elif self.advantage == "none" or self.policy_loss == "likelihood":
            raise UserError(
                "algorithm.advantage=none and algorithm.policy_loss=likelihood would imitate every sampled reply, "
                "whatever its reward: remove them, or use algorithm=sft"
            )
        self._check_options_of_parts()
        self._check_views()
        if self.group_size == 1 and self.parts.advantage in _GROUP_ADVANTAGES and not self.has_own_loss:
            raise UserError(
                f"algorithm.group_size=1 leaves {self.name} no other reply to compare with, so every advantage "
                "would be 0: set algorithm.group_size to 2 or more, or use algorithm=ppo"
            )
        if self.group_size == 1 and self.dynamic_sampling_rounds:
            raise UserError(
                "algorithm.dynamic_sampling_rounds keeps groups whose rewards differ, which needs two replies: "
                "set algorithm.group_size to 2 or more, or algorithm.dynamic_sampling_rounds=0"
            )

    def check_name(self, is_chosen: Callable[[str], bool]) -> None:
        """Where the user set `name`, the parts must not come from the file of another algorithm."""
        for key in Parts._fields:
            if is_chosen("algorithm.name") and getattr(self, key) and not is_chosen(f"algorithm.{key}"):
                raise UserError(
                    f"algorithm.name={self.name} would still train with algorithm.{key}={getattr(self, key)}: "
                    f"choose the algorithm with algorithm={self.name}, or set algorithm.{key} too"
                )

    def _check_sft(self) -> None:
        reason = "sft imitates one demonstration per row, without sampling or rewards"
        self._refuse("group_size advantage advantage_options whiten kl_in importance_cap", reason)
        self._refuse("overlong_fraction dynamic_sampling_rounds", reason)
        if not self.has_own_loss:
            self._refuse("policy_loss", reason)
        if self.on_truncation == "zero":
            self._refuse("on_truncation", reason)

    def _check_options_of_parts(self) -> None:
        """A user's function takes a part's place on any recipe, so the keys that it leaves unread get a warning."""
        if self.has_critic:
            self._require("value_coef gamma gae_lambda", "ppo")
            self._refuse("advantage_options whiten", "the critic's advantages have keys of their own")
        elif not self.has_own_advantage:
            keys = [key for key in CRITIC_KEYS if (key, self.parts.advantage) != ("gamma", "reinforce_plus_plus")]
            self._refuse(" ".join(keys), f"{self.name} has no critic here (algorithm=ppo has one)")
        if not self.has_own_loss:
            self._check_options_of_loss(self.parts.policy_loss)
        if not self.kl_coef:
            self._refuse("kl_in kl_estimator", "algorithm.kl_coef is 0")
        if not self.reads_rewards:
            reason = "algorithm.advantage=zero reads no reward (group_norm does)"
            self._refuse("overlong_fraction dynamic_sampling_rounds whiten", reason)
            if self.parts.kl_in == "reward" and self.kl_coef:
                raise UserError(f"the KL term would be ignored, because {reason}: set algorithm.kl_in=loss")

    def _check_views(self) -> None:
        views, loss = self.all_views, self.parts.policy_loss
        for name, view in views.items():
            view.validate(f"algorithm.views.{name}")
        if loss != "distill" and not self.has_own_loss:
            self._refuse("teacher", f"the {loss} loss does not read it (algorithm.policy_loss=distill does)")
        refuse_any(
            (loss == "distill" and TEACHER not in views, "distillation needs a model: set algorithm.teacher=PATH"),
            (
                bool(self.teacher_top_k) and not (TEACHER in views and views[TEACHER].has_own_model),
                "algorithm.teacher_top_k needs a teacher that is a model of its own: set algorithm.teacher=PATH",
            ),
            (
                bool(self.teacher and (self.views.get(TEACHER) or {}).get("model")),
                "algorithm.teacher and algorithm.views.teacher.model name the same thing: remove one",
            ),
            (
                loss == "papo" and bool(self.loss_options.get("masked_entropy_coef")) and not views[MASKED].gradient,
                "masked_entropy_coef changes no weight without a gradient: add +algorithm.views.masked.gradient=true",
            ),
        )

    def _check_options_of_loss(self, policy_loss: str) -> None:
        parameters = LOSSES[policy_loss].parameters
        example = next((name for name, own in ALGORITHMS.items() if own.policy_loss == policy_loss), policy_loss)
        for key in LOSS_KEYS:
            if key not in parameters:
                self._refuse(key, f"the {policy_loss} loss does not read it")
            elif parameters[key]:
                self._require(key, example)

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
