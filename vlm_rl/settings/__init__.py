"""The typed config schema. Plain dataclasses, so that any layer can take its own section without knowing Hydra.

Slots make a key that does not exist an error, even when it is added with `+`.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

from vlm_rl.settings.algorithm import AlgorithmSettings
from vlm_rl.settings.backend import BackendSettings
from vlm_rl.settings.curriculum import CurriculumSettings
from vlm_rl.settings.evaluation import EvalSettings, SampleSettings, TrackingSettings
from vlm_rl.settings.limits import (
    CountOrAll,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    above,
    at_least,
    one_of,
)
from vlm_rl.settings.rollout import RolloutSettings


@dataclass(slots=True)
class LoraSettings:
    rank: NonNegativeInt = 0
    alpha: PositiveFloat | None = None  # None: twice the rank
    target_modules: list[str] | None = None  # None: every linear layer
    vision: bool = False  # adapt the vision side too, instead of training it in full


@dataclass(slots=True)
class VideoSettings:
    """None: as the model's own processor has it."""

    fps: PositiveFloat | None = None
    max_frames: PositiveInt | None = None
    max_pixels: PositiveInt | None = None  # of a frame


@dataclass(slots=True)
class ModelSettings:
    path: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    revision: str | None = None
    dtype: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"
    device: Annotated[str, one_of("auto", "cpu", "cuda")] = "auto"
    freeze_vision: bool = True
    train_projector: bool = False  # with freeze_vision, train the projector alone
    lora: LoraSettings = field(default_factory=LoraSettings)
    max_pixels: PositiveInt | None = None
    min_pixels: PositiveInt | None = None
    fused_kernels: bool = True  # on a GPU, they need liger-kernel
    vision_cache_mb: NonNegativeInt = 1024
    vision_cache_dir: str | None = None
    family: str | None = None  # FILE.py:CLASS, or `plain`; None: by the model's type
    video: VideoSettings = field(default_factory=VideoSettings)


@dataclass(slots=True)
class DataSettings:
    train: Any = None
    val: Any = None
    image_key: str | None = None  # None: found by its usual name. '': there is none
    prompt_key: str | None = None
    max_prompt_tokens: PositiveInt = 4096
    on_bad_row: Annotated[str, one_of("error", "skip")] = "error"
    shuffle: bool = True
    balance_by: str | None = None  # a column, such as extra_info.country, whose values are drawn evenly
    check_rows: CountOrAll = 256  # rows checked before training; -1 is every row
    answer_key: str | None = None
    ignore_columns: list[str] = field(default_factory=list)
    system_prompt: str | None = None
    prompt_template: str | None = None  # Jinja, or its file
    val_sets: dict[str, Any] = field(default_factory=dict)  # further sources, by name
    video_key: str | None = None  # None: found by its usual name. '': there is none


@dataclass(slots=True)
class SamplingSettings:
    temperature: NonNegativeFloat = 1.0
    top_p: PositiveFraction = 1.0
    top_k: NonNegativeInt = 0
    max_new_tokens: PositiveInt = 128  # per turn
    max_turns: PositiveInt = 8
    max_episode_tokens: Annotated[int, at_least(2)] | None = None  # None: the model's context
    stop: list[str] = field(default_factory=list)  # a turn also ends with the token that completes one of these


@dataclass(slots=True)
class OptimSettings:
    lr: NonNegativeFloat = 5e-7
    critic_lr: NonNegativeFloat = 1e-4
    weight_decay: NonNegativeFloat = 0.0
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: PositiveFloat = 1e-8
    max_grad_norm: PositiveFloat = 1.0
    schedule: Annotated[str, one_of("constant", "linear", "cosine")] = "constant"
    warmup_steps: NonNegativeInt = 0
    min_lr_ratio: Fraction = 0.0


@dataclass(slots=True)
class TrainerSettings:
    total_steps: PositiveInt = 100
    groups_per_batch: PositiveInt = 8
    checkpoint_interval: NonNegativeInt = 0
    keep_checkpoints: int = 3  # the newest ones, beside the best; -1 keeps all
    eval_interval: NonNegativeInt = 0
    sft_steps: NonNegativeInt = 0  # the first steps imitate the env's demonstrations
    parity_bound: NonNegativeFloat | None = None  # None: set by the precision
    patience: PositiveInt = 3  # steps in a row with a fault, such as a parity gap, that stop the run
    checkpoint_minutes: NonNegativeFloat = 30.0  # also save this often; 0 is off
    max_weight_growth: Annotated[float, above(1)] | None = 10.0  # beyond it, training has diverged
    callbacks: dict[str, Any] = field(default_factory=dict)  # each is `_target_` and that class's arguments
    epochs: PositiveFloat | None = None  # sets total_steps, once the rows are counted


@dataclass(slots=True)
class CheckSettings:
    step: bool | None = None  # true: `vlm_rl.check` also takes one step at the worst case


@dataclass(slots=True)
class Settings:
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    env: dict[str, Any] = field(default_factory=dict)  # `_target_` and that class's arguments
    curriculum: CurriculumSettings = field(default_factory=CurriculumSettings)
    algorithm: AlgorithmSettings = field(default_factory=AlgorithmSettings)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    backend: BackendSettings = field(default_factory=BackendSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    sample: SampleSettings = field(default_factory=SampleSettings)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)
    output_dir: str | None = None
    seed: int = 0
    nproc: PositiveInt = 1
    resume: str = "auto"
    about: str = ""  # printed when a run starts
    check: CheckSettings = field(default_factory=CheckSettings)
