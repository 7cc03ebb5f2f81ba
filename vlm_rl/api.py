"""The commands, for use from Python. Nothing heavy is imported until one is called."""

import json
import logging
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_rl.errors import UserError, explained_shortages

if TYPE_CHECKING:
    from pandas import DataFrame

    from vlm_rl.settings import Settings

Rewards = Mapping[str, Callable[..., Any]]


def train(overrides: Sequence[str], rewards: Rewards | None = None) -> dict[str, Any]:
    """As `python -m vlm_rl.main OVERRIDES`. Returns what summary.json holds; under torchrun, on the first rank.

    `rewards` are functions by name. Each becomes the part `env.rewards.NAME`.
    """
    from vlm_rl import main

    return _run(main.train, overrides, rewards, "summary.json")


def evaluate(overrides: Sequence[str], rewards: Rewards | None = None) -> dict[str, Any]:
    """As `python -m vlm_rl.eval OVERRIDES`. Returns what eval.json holds. `rewards` are as in `train`."""
    from vlm_rl import eval as command

    return _run(command.evaluate, overrides, rewards, "eval.json")


def read_episodes(
    folder: str | os.PathLike[str], evaluation: str | None = None, columns: Sequence[str] | None = None
) -> "DataFrame":
    """A row for each training episode, or for each of an `evaluation`, such as "baseline" or "model"."""
    from vlm_rl.report.frames import episodes_frame

    return episodes_frame(Path(folder).expanduser(), evaluation, columns)


def load(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "Model":
    """A run's newest checkpoint, a checkpoint, a model's folder or a hub id. `overrides` are such as `model.dtype`."""
    settings = _settings(overrides)
    if others := [item for item in overrides if not re.match(r"[+~]*model\.(?!path=)", item)]:
        raise UserError(f"{others[0]} would be ignored: load takes a path, and model.* keys such as model.dtype")
    settings.model.path = os.fspath(path)
    settings.model.default_max_pixels = {}  # the model's own limit holds
    return Model(settings)


class Model:
    """What `load` returns."""

    def __init__(self, settings: "Settings") -> None:
        from vlm_rl.job.build import build_engine, open_for_sampling

        loader = open_for_sampling(settings.model)
        self._family, self._video_settings = loader.family, loader.source.input.video
        self._engine = build_engine(loader.load_policy(merge_lora=False), settings)

    def generate(
        self,
        prompt: Any,
        images: Any = (),
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
        videos: Any = None,
    ) -> str:
        """The reply to a text or a list of messages. An image is a path, a URL, bytes or a PIL image.

        `videos` is a list of what a row's may be.
        """
        from vlm_rl.data.images import load_image
        from vlm_rl.data.prompts import build_messages
        from vlm_rl.data.videos import VideoReader
        from vlm_rl.rollout.engine import Request, SampleRequest
        from vlm_rl.settings import SamplingSettings
        from vlm_rl.settings.fields import validated

        sampling = validated(SamplingSettings, {"temperature": temperature, "max_new_tokens": max_new_tokens})
        family = self._family
        images, videos = (list(own) if isinstance(own, tuple) else own for own in (images, videos))
        read_video = VideoReader(self._video_settings, family.plan_video).read
        tokens = family.render(build_messages(prompt, images, load_image, videos, read_video))
        if (room := family.context_length - len(tokens)) < 1:
            raise UserError(
                f"the prompt has {len(tokens)} tokens, and the model takes {family.context_length}: shorten it"
            )
        [[completion]] = self._engine.generate(
            [Request(tokens, [SampleRequest(seed, min(max_new_tokens, room))])], sampling
        )
        return family.chat.reply_text([token for token in completion.token_ids if token not in family.stop_ids])


def _run(command: Callable[..., Any], overrides: Sequence[str], rewards: Rewards | None, result: str) -> dict[str, Any]:
    from vlm_rl.job.launch import is_first_process
    from vlm_rl.utils.live_code import PASSED, passing

    rewards = {} if rewards is None else rewards
    if not isinstance(rewards, Mapping) or not all(
        str(name).isidentifier() and callable(rewards[name]) for name in rewards
    ):
        raise UserError("""rewards takes functions by their names, as in rewards={"short": my_function}""")
    settings = _with_folder(_settings(overrides, [f"++env.rewards.{name}._target_={PASSED}{name}" for name in rewards]))
    with explained_shortages(), passing(rewards):
        command(settings)
    return json.loads(Path(str(settings.output_dir), result).read_bytes()) if is_first_process() else {}


def _settings(overrides: Sequence[str], first: Sequence[str] = ()) -> "Settings":
    from vlm_rl.config.command import compose, log_to_console

    if isinstance(overrides, str):
        raise UserError(f"overrides must be a list: write {overrides.split()}")
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise UserError('ranks import the script that starts them: put this call under `if __name__ == "__main__":`')
    if not logging.getLogger("vlm_rl").hasHandlers():
        log_to_console()
    return compose([*first, *overrides])


def _with_folder(settings: "Settings") -> "Settings":
    """By default a new one, named as the commands name theirs."""
    from vlm_rl.job.launch import under_torchrun

    if not settings.output_dir:
        if under_torchrun():
            raise UserError("under torchrun, every rank needs the same folder: set output_dir")
        now = time.strftime("outputs/%Y-%m-%d/%H-%M-%S")
        names = (f"{now}-{number}" if number else now for number in count())
        settings.output_dir = next(name for name in names if not os.path.exists(name))
        logging.getLogger(__name__).info(f"output_dir={settings.output_dir}")
    settings.output_dir = str(Path(settings.output_dir).expanduser().absolute())
    return settings
