from copy import deepcopy
from functools import cache

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from PIL import Image

from vlm_rl import config
from vlm_rl.types import Message, Reply, Row, Task
from vlm_rl.utils.paths import shipped_folder
from vlm_rl.utils.targets import instantiate


@cache
def _config(*overrides):
    with initialize_config_dir(str(shipped_folder("conf")), version_base=None):
        return compose(overrides=list(overrides))


def build_env(name, *overrides):
    return instantiate(OmegaConf.to_container(_config(f"+env={name}", *overrides).env), "env")


@cache
def _settings(*overrides):
    return config.compose(overrides)


def env_settings(*overrides):
    """A command line's `env` section. Many cases share theirs, and composing takes longer than they do."""
    return deepcopy(_settings(*overrides).env)


def make_task(ground_truth="", images=None, text="What is it?", evaluation=False, **extra_info):
    images = [Image.new("RGB", (64, 64), "red")] if images is None else images
    row = Row(0, (Message("user", (*images, text)),), ground_truth, "test", extra_info)
    return Task(row, "test", evaluation=evaluation)


def play(env, task, *replies):
    """The last turn's result."""
    result = env.reset(task)
    for reply in replies:
        result = env.step(result[0], Reply(reply))
    return result
