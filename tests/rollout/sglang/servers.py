"""Real servers, and runs that use them."""

import time

from tests.helpers import noise, train_colours
from vlm_rl.config import compose
from vlm_rl.data.writer import write_parquet
from vlm_rl.models.loading import ModelLoader
from vlm_rl.rollout.sglang.client import Client
from vlm_rl.rollout.sglang.process import ServerProcess, server_arguments, server_environment

KEY = "test-key"
CONTEXT = 1024


def start_server(python, model, folder):
    """With room for an adapter, which a run need not use."""
    overrides = ["rollout=sglang", "model.lora.rank=4", f"sampling.max_episode_tokens={CONTEXT}", "model.device=cpu"]
    settings = compose([*overrides, f"model.path={model}"])
    loader = ModelLoader(settings.model)
    arguments = server_arguments(settings, loader.source, loader.family.text_config, None)
    process = ServerProcess(python, arguments, server_environment(loader.family, False), folder / "server.log")
    client = Client(process.start(KEY), KEY, 60)
    try:
        wait_for(lambda: process.check_running() or client.is_up())
    except Exception as error:
        process.stop()
        raise AssertionError(f"{error}\n{process.last_lines()}") from None
    return process, client.url


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return found


def first_token(reply, task):
    """Differs within nearly every group, so that every step moves the weights."""
    return reply.token_ids[0] % 16 / 16


def even_token(reply, task):
    """Easy enough to be learned from any samples, since SGLang 0.5 follows no seed."""
    return float(reply.token_ids[0] % 2 == 0)


def train_mixed(model, folder, *overrides):
    """Every step sees the same rows, of 2, 0 and 1 images, and trains the tower."""
    repeated = noise(130, 60, 1)
    rows = [
        ("<image>Left or<image>right?", [repeated, noise(64, 64, 2)]),
        ("No picture.", []),
        ("<image>?", [repeated]),
    ]
    data = folder.with_suffix(".parquet")
    write_parquet([{"prompt": [{"role": "user", "content": text}], "images": images} for text, images in rows], data)
    return train_colours(
        model,
        folder,
        "env.rewards.colour._target_=tests.rollout.sglang.servers.first_token",
        f"data.train={data}",
        "algorithm=grpo",
        "algorithm.group_size=3",
        "trainer.groups_per_batch=3",
        "trainer.total_steps=3",
        "sampling.temperature=0.8",
        "model.freeze_vision=false",
        "model.max_pixels=6000",
        *overrides,
    )


def largest_gap(metrics):
    assert all(step["grad_norm"] > 0 for step in metrics)
    return max(step["parity/logprob_max_abs"] for step in metrics)
