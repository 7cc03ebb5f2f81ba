"""The typed config schema. Plain dataclasses, so that any layer can take its own section without knowing Hydra.

Slots make a key that does not exist an error, even when it is added with `+`.
"""

from dataclasses import dataclass, field
from typing import Any

from vlm_rl.algorithms.settings import AlgorithmSettings
from vlm_rl.curriculum import CurriculumSettings
from vlm_rl.settings.backend import BackendSettings
from vlm_rl.settings.evaluation import EvalSettings, SampleSettings, TrackingSettings
from vlm_rl.settings.rollout import RolloutSettings


@dataclass(slots=True)
class LoraSettings:
    rank: int = 0
    alpha: float | None = None  # None: twice the rank
    target_modules: list[str] | None = None  # None: every linear layer
    vision: bool = False  # adapt the vision side too, instead of training it in full


@dataclass(slots=True)
class ModelSettings:
    path: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    revision: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    freeze_vision: bool = True
    train_projector: bool = False  # with freeze_vision, train the projector alone
    lora: LoraSettings = field(default_factory=LoraSettings)
    max_pixels: int | None = None
    min_pixels: int | None = None
    fused_kernels: bool = True  # on a GPU, they need liger-kernel
    vision_cache_mb: int = 1024
    vision_cache_dir: str | None = None


@dataclass(slots=True)
class DataSettings:
    train: Any = None
    val: Any = None
    image_key: str = "images"
    prompt_key: str = "prompt"
    max_prompt_tokens: int = 4096
    on_bad_row: str = "error"
    shuffle: bool = True
    balance_by: str | None = None  # a column, such as extra_info.country, whose values are drawn evenly
    check_rows: int = 256  # rows checked before training; -1 is every row


@dataclass(slots=True)
class SamplingSettings:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    max_new_tokens: int = 128  # per turn
    max_turns: int = 8
    max_episode_tokens: int | None = None  # prompt, replies and observations; None: the model's context


@dataclass(slots=True)
class OptimSettings:
    lr: float = 5e-7
    critic_lr: float = 1e-4
    weight_decay: float = 0.0
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    max_grad_norm: float = 1.0
    schedule: str = "constant"
    warmup_steps: int = 0
    min_lr_ratio: float = 0.0


@dataclass(slots=True)
class TrainerSettings:
    total_steps: int = 100
    groups_per_batch: int = 8
    checkpoint_interval: int = 0
    keep_checkpoints: int = 3  # the newest ones, beside the best; -1 keeps all
    eval_interval: int = 0
    sft_steps: int = 0  # the first steps imitate the env's demonstrations
    parity_bound: float | None = None  # None: set by the precision
    patience: int = 3  # steps in a row with a fault, such as a parity gap over its bound, that stop the run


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
    nproc: int = 1
    resume: str = "auto"
    about: str = ""  # printed when a run starts
