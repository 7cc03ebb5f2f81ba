"""The `eval`, `sample` and `tracking` sections: looking at what a model does."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Annotated, Any

from pydantic import NonNegativeFloat, NonNegativeInt

from vlm_rl.errors import refuse_any
from vlm_rl.settings.fields import (
    CountOrAll,
    PositiveInt,
    one_of,
)


@dataclass(slots=True)
class EvalSettings:
    num_episodes: CountOrAll = -1  # rows to evaluate: -1 is all, 0 is off, and any other number a random sample
    temperature: NonNegativeFloat = 0.0  # 0 is greedy; top-k and top-p are never applied
    samples_per_row: PositiveInt = 1  # above 1, pass@k is reported, which needs a temperature above 0
    baseline: str | None = None  # a model for `vlm_rl.eval` to compare with, or `none`; None: a checkpoint's base
    replies: str | None = None  # a file of replies for `vlm_rl.eval` to score, with no model
    shuffled_images: bool = True  # also run the final model with other rows' images, and shuffled frames
    always_shuffle: bool = False  # run that control in every evaluation, the baseline's too, at a pass each
    # labels to try as a constant answer; 0 is off. None: 16, or 0 with a judge or another costly reward
    constant_answers: NonNegativeInt | None = None
    breakdowns: list[str] | None = None  # fields of extra_info to split the results by; None: the usual ones
    seed: int | None = None  # chooses the rows, so that runs can be paired; None: 0, or that of the run being resumed
    # the env that scores one of data.val_sets, as in `+eval.envs.NAME=vqa`; the other sets use the run's env
    envs: dict[str, Any] = field(default_factory=dict)

    def validate(self) -> None:
        refuse_any(
            (
                bool(self.replies) and (self.samples_per_row > 1 or self.always_shuffle),
                "eval.samples_per_row and eval.always_shuffle need a model, and eval.replies loads none: "
                "leave them out. For pass@k, give each row several lines in the file.",
            ),
            (
                self.samples_per_row > 1 and self.temperature == 0,
                "eval.samples_per_row would repeat one greedy reply: set eval.temperature above 0, such as 1",
            ),
            (
                self.always_shuffle and not self.shuffled_images,
                "eval.always_shuffle needs the control that eval.shuffled_images=false switches off: remove one",
            ),
        )


@dataclass(slots=True)
class SampleSettings:
    num_rows: PositiveInt | None = None  # from data.val, or else data.train; None: trainer.groups_per_batch, up to 8
    rows: list[int] | None = None  # these rows, as in [0,7], in place of random ones
    group_size: PositiveInt | None = None  # replies to each; None: algorithm.group_size
    image: Any = None  # your own: a path or URL, or a list of them
    prompt: str | None = None  # your own, with one `<image>` for each image or none; None: the first row's
    truth: Any = None  # the label of your own input, without which the replies are not scored
    env: str | None = None  # which env of a mix runs your own input

    @property
    def is_own(self) -> bool:
        return self.image is not None or self.prompt is not None

    def validate(self) -> None:
        images = self.image if isinstance(self.image, list) else [self.image]
        refuse_any(
            (self.rows == [], "sample.rows is empty: give row numbers from 0, as in sample.rows=[0,7]"),
            (
                self.is_own + (self.rows is not None) + (self.num_rows is not None) > 1,
                "sample.num_rows, sample.rows and your own sample.image or sample.prompt each choose what to run: "
                "keep one",
            ),
            (
                not self.is_own and (self.truth is not None or self.env is not None),
                "sample.truth and sample.env are for your own input: give sample.image or sample.prompt too",
            ),
            (
                self.image is not None and not (images and all(isinstance(one, str) and one for one in images)),
                f"sample.image={self.image}: give a path or URL, or a list such as sample.image=[left.jpg,right.jpg]",
            ),
        )


@dataclass(slots=True)
class TrackingSettings:
    wandb_project: str | None = None  # naming one switches Weights & Biases on
    wandb_entity: str | None = None  # the team or user; None: your own
    wandb_mode: Annotated[str, one_of("online", "offline")] | None = None  # None: as wandb itself is set up

    def validate(self) -> None:
        refuse_any(
            (
                not self.wandb_project and bool(self.wandb_entity or self.wandb_mode),
                "Weights & Biases is off until it has a project: set tracking.wandb_project=NAME",
            ),
            (
                bool(self.wandb_project) and find_spec("wandb") is None,
                "tracking.wandb_project needs the wandb package: pip install wandb",
            ),
        )
