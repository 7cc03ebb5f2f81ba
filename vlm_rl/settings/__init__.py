"""The typed config schema. Plain dataclasses, so that any layer can take its own section without knowing Hydra.

Slots make a key that does not exist an error, even when it is added with `+`.
The comment after a field, or else above it, is that key's meaning in docs/keys.md.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from vlm_rl.settings.algorithm import AlgorithmSettings
from vlm_rl.settings.backend import BackendSettings
from vlm_rl.settings.curriculum import CurriculumSettings
from vlm_rl.settings.evaluation import EvalSettings, SampleSettings, TrackingSettings
from vlm_rl.settings.fields import CountOrAll, Fraction, PositiveFraction, PositiveInt, one_of
from vlm_rl.settings.rollout import RolloutSettings


@dataclass(slots=True)
class LoraSettings:
    rank: NonNegativeInt = 0  # above 0, train peft adapters in place of the language model
    alpha: PositiveFloat | None = None  # the adapters are scaled by this over the rank; None: twice the rank
    # as in [q_proj,v_proj]; None: every linear layer, so no MoE expert
    target_modules: list[str] | None = None
    vision: bool = False  # with model.freeze_vision=false, adapt the vision side too, instead of training it in full


@dataclass(slots=True)
class VideoSettings:
    fps: PositiveFloat | None = None  # frames per second; None: the model's own
    max_frames: PositiveInt | None = None  # of a clip; None: the model's own
    max_pixels: PositiveInt | None = None  # of a frame; None: the model's own


@dataclass(slots=True)
class ModelSettings:
    # a hub id, a transformers folder, a run, a checkpoint or a peft adapter
    path: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    revision: str | None = None  # a hub branch, tag or commit
    # auto: bfloat16 on a GPU that has it, float16 on an older GPU, and float32 on a CPU or for a trained model that
    # 16 bits would round
    dtype: Annotated[str, one_of("auto", "float32", "bfloat16", "float16")] = "auto"
    device: Annotated[str, one_of("auto", "cpu", "cuda")] = "auto"  # auto: cuda if there is a GPU
    freeze_vision: bool = True  # freeze the vision tower and the projector
    train_projector: bool = False  # train the projector under a frozen tower
    lora: LoraSettings = field(default_factory=LoraSettings)
    # larger images are scaled down to this area; None: the checkpoint's, or else model.default_max_pixels
    max_pixels: PositiveInt | None = None
    min_pixels: PositiveInt | None = None  # smaller images are scaled up to this area; None: the model's own
    fused_kernels: bool = True  # RMS norm and SwiGLU that keep less for the backward pass; on a GPU, liger-kernel's
    # cap on the image features kept in the device's memory; beside a GPU, the host keeps up to 8 times as much
    vision_cache_mb: NonNegativeInt = 1024
    vision_cache_dir: str | None = None  # also keep frozen features here, for later jobs; no cap, and safe to delete
    # `FILE.py:CLASS`, `plain`, or `auto` to go by the model's type; None: the checkpoint's, or else auto
    family: str | None = None
    video: VideoSettings = field(default_factory=VideoSettings)
    # passed to the chat template: `+model.chat_template_kwargs.enable_thinking=false`; null removes an argument
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    # by the start of the model's type; `model=NAME` sets it. A model of another type keeps its processor's limit
    default_max_pixels: dict[str, int] = field(default_factory=dict)
    # nf4: a frozen 4-bit decoder under LoRA; None: the checkpoint's, or else none
    quantization: Annotated[str, one_of("nf4")] | None = None

    def for_inference(self) -> "ModelSettings":
        """Without what only training needs. A checkpoint brings its own adapters."""
        return replace(self, lora=LoraSettings(), freeze_vision=True, train_projector=False)


@dataclass(slots=True)
class DataSettings:
    train: Any = None  # a file, folder, glob, URL or hub id, or a list of them
    val: Any = None  # the same, for the validation rows
    image_key: str | None = None  # the images' column; None: found by its usual name. '': there is none
    prompt_key: str | None = None  # the prompt's column; None: found by its usual name
    max_prompt_tokens: PositiveInt = 4096  # a longer prompt, images included, is a bad row
    on_bad_row: Annotated[str, one_of("error", "skip")] = "error"  # stop at a bad row, or skip it
    shuffle: bool = True  # false keeps the files' order
    balance_by: str | None = None  # a column, such as extra_info.country, whose values are sampled evenly
    check_rows: CountOrAll = 256  # rows checked before training; -1 is every row
    answer_key: str | None = None  # the label's column; None: found by its usual name. '': there is none
    ignore_columns: list[str] = field(default_factory=list)  # columns to ignore
    system_prompt: str | None = None  # opens every prompt, in place of a row's own system message
    prompt_template: str | None = None  # a Jinja template for the last user message, or its file
    # further sources to evaluate on: `+data.val_sets.NAME=SOURCE`
    val_sets: dict[str, Any] = field(default_factory=dict)
    video_key: str | None = None  # the videos' column; None: found by its usual name. '': there is none


@dataclass(slots=True)
class SamplingSettings:
    temperature: NonNegativeFloat = 1.0  # log-probs are taken after it, and before top-p and top-k
    top_p: PositiveFraction = 1.0  # sample from the likeliest tokens that hold this much probability; 1 is off
    top_k: NonNegativeInt = 0  # sample from this many of the likeliest tokens; 0 is off
    max_new_tokens: PositiveInt = 128  # in one turn; algorithm.on_truncation says what a longer reply earns
    max_turns: PositiveInt = 8  # in one episode
    # of a turn's context and reply; an observation that does not fit ends the episode. None: the model's context
    max_episode_tokens: Annotated[int, Field(ge=2)] | None = None
    stop: list[str] = field(default_factory=list)  # a turn also ends with the token that completes one of these
    # a turn's context holds the opening prompt's images and the latest N others; -1: all. None: the checkpoint's, or
    # else all
    keep_images: CountOrAll | None = None

    def episode_limit(self, context_length: int) -> int:
        """The most tokens that an episode may have, for a model with that context length."""
        return self.max_episode_tokens or context_length


@dataclass(slots=True)
class OptimSettings:
    lr: NonNegativeFloat = 5e-7  # AdamW's learning rate for the model
    critic_lr: NonNegativeFloat = 1e-4  # AdamW's learning rate for PPO's value head
    weight_decay: NonNegativeFloat = 0.0  # AdamW's weight decay
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])  # AdamW's two decay rates
    eps: PositiveFloat = 1e-8  # AdamW's epsilon
    max_grad_norm: PositiveFloat = 1.0  # the gradient is clipped to this norm
    # of both rates; linear and cosine fall until trainer.total_steps
    schedule: Annotated[str, one_of("constant", "linear", "cosine")] = "constant"
    warmup_steps: NonNegativeInt = 0  # both rates rise linearly over these steps
    min_lr_ratio: Fraction = 0.0  # the share of the rate at which a falling schedule ends
    sft_lr: NonNegativeFloat | None = (
        None  # the learning rate of supervised steps, on the same schedule; None: optim.lr
    )
    name: Annotated[str, one_of("adamw", "adamw_8bit")] = "adamw"  # adamw_8bit keeps its moments in 8 bits


@dataclass(slots=True)
class TrainerSettings:
    total_steps: PositiveInt = 100  # a step is one rollout and its update
    groups_per_batch: PositiveInt = 8  # prompts per step, over all ranks
    checkpoint_interval: NonNegativeInt = 0  # in steps; 0 is off. The last step is always saved
    keep_checkpoints: int = 3  # the newest ones, beside the best; -1 keeps all
    eval_interval: NonNegativeInt = 0  # in steps; 0 is off. The baseline and the last step are evaluated anyway
    sft_steps: NonNegativeInt = 0  # the number of supervised (SFT) steps before RL begins
    # how far the inference engine's and the trainer's log-probs may differ on average; None: set by the precision
    parity_bound: NonNegativeFloat | None = None
    patience: PositiveInt = 3  # steps in a row with a fault, such as a parity gap, that stop the run
    # also save after the first step that ends this long after the last save; 0 is off
    checkpoint_minutes: NonNegativeFloat = 30.0
    # weights that have grown more than this many times have diverged; None: off
    max_weight_growth: Annotated[float, Field(gt=1)] | None = 10.0
    callbacks: dict[str, Any] = field(default_factory=dict)  # by name; each is `_target_` and that class's arguments
    # in place of trainer.total_steps: enough steps for this many passes over the training rows, not counting those
    # that are skipped or sampled again
    epochs: PositiveFloat | None = None
    # also end training once its steps have taken this long; evaluations and checkpoints do not count. None: no limit
    max_minutes: PositiveFloat | None = None


@dataclass(slots=True)
class CheckSettings:
    step: bool | None = None  # true: `vlm_rl.check` also takes one step at the worst case
    # `vlm_rl.check` plans for `nproc` GPUs with this many GiB each, on any machine; None: this machine's GPUs
    gpu_memory_gb: PositiveFloat | None = None
    # true: `vlm_rl.check` also samples groups on training rows, and reports whether RL has a signal to learn from
    signal: bool | None = None
    signal_rows: PositiveInt | None = None  # how many rows it samples; None: 32


@dataclass(slots=True)
class Settings:
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    env: dict[str, Any] = field(default_factory=dict)  # `_target_` and that class's arguments, chosen by `env=NAME`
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
    output_dir: str | None = None  # the run's folder; None: a new one under outputs/
    seed: int = 0  # seeds the order of the data, the samples and new adapters
    nproc: PositiveInt = 1  # ranks to start on this machine, one for each GPU
    # auto: from the newest checkpoint in output_dir, if any. never: refuse a folder that holds a run. Or a checkpoint's
    # path
    resume: str = "auto"
    about: str = ""  # printed when a run starts
    check: CheckSettings = field(default_factory=CheckSettings)
