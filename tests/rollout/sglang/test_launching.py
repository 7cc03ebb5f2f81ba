"""What is decided, or refused, before any server runs."""

import json
import logging
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from logging.handlers import BufferingHandler

import pytest
import torch
from transformers import AutoConfig

from tests.helpers import train_colours
from vlm_rl.config import compose
from vlm_rl.config.catalog import recipes_in
from vlm_rl.errors import UserError
from vlm_rl.job.launch import launch
from vlm_rl.models.loading import ModelLoader
from vlm_rl.models.trained import ModelSource
from vlm_rl.rollout.sglang import SglangEngine
from vlm_rl.rollout.sglang.client import Client, ServerError
from vlm_rl.rollout.sglang.placement import first_gpus
from vlm_rl.rollout.sglang.process import ServerProcess, server_arguments
from vlm_rl.rollout.sglang.transports import shareable_memory
from vlm_rl.settings import RolloutSettings
from vlm_rl.utils.background import in_background
from vlm_rl.utils.paths import shipped_folder

PARSE = """
import argparse, json, sys
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
keys = ("tp_size", "base_gpu_id", "enable_memory_saver", "max_lora_rank", "enable_weights_cpu_backup")
parsed = [vars(parser.parse_args(arguments)) for arguments in json.load(sys.stdin)]
print(json.dumps([[flags[key] for key in keys] for flags in parsed]))
"""


def test_the_recipes_flags_pass_the_real_parser(sglang_python, tiny):
    recipes = [compose([f"+recipe={recipe}"]) for recipe in recipes_in(shipped_folder("recipes"))]
    cases = [settings for settings in recipes if settings.rollout.name == "sglang"]
    assert len(cases) >= 3
    rest = "placement=dedicated kv_cache_mb=100 cuda_graphs=false memory_fraction=0.7 tensor_parallel=2"
    cases.append(compose(["rollout=sglang", "nproc=4", *(f"rollout.{option}" for option in rest.split())]))
    text_config = AutoConfig.from_pretrained(tiny("qwen3_vl")).get_text_config()
    commands, expected = [], []
    for settings in cases:
        rollout, lora = settings.rollout, settings.model.lora
        last = first_gpus(rollout, settings.nproc if settings.nproc > 1 else 8, 8)[-1]
        source = ModelSource(settings.model.path, "main", lora, "bfloat16")
        commands.append(server_arguments(settings, source, text_config, last))
        expected.append(
            [
                rollout.tensor_parallel,
                last,
                rollout.shares_gpus,
                lora.rank or None,
                rollout.shares_gpus and lora.rank > 0,
            ]
        )
    parsed = subprocess.run([sglang_python, "-c", PARSE], input=json.dumps(commands), capture_output=True, text=True)
    assert parsed.returncode == 0, parsed.stderr[-2000:]
    assert json.loads(parsed.stdout.splitlines()[-1]) == expected


def test_a_gpu_server_needs_nvcc(sglang_python, tmp_path, monkeypatch):
    settings = RolloutSettings(name="sglang", python=sglang_python)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(UserError, match="finds no nvcc"):
        settings.check_installed(on_gpu=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    settings.check_installed(on_gpu=True)


def test_a_server_finds_the_programs_beside_its_interpreter(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for name, script in {"elsewhere/python": "ninja", "ninja": "echo found"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "python").symlink_to(tmp_path / "elsewhere/python")
    process = ServerProcess(str(tmp_path / "python"), [], {"PATH": "/bin"}, tmp_path / "server.log")
    process.start("key")
    process._process.wait()
    assert process.log.read_text() == "found\n"


def test_expandable_segments_are_off_while_handles_are_made(monkeypatch):
    options = []
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True")
    real = torch._C._accelerator_setAllocatorSettings
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda text: options.append(text) or real(text))
    monkeypatch.setattr(torch.cuda, "ipc_collect", lambda: options.append("collected"))
    with shareable_memory():
        assert options == ["max_split_size_mb:64,expandable_segments:False"]
    assert options[1:] == ["max_split_size_mb:64,expandable_segments:True", "collected"]


def test_servers_share_the_trainers_gpus_or_take_the_rest():
    pairs = RolloutSettings(name="sglang", tensor_parallel=2)
    assert first_gpus(pairs, 4, 8) == [0, 2]
    assert first_gpus(pairs, 1, 8) == [0]
    assert first_gpus(replace(pairs, max_staleness=1), 3, 8) == [3, 5]
    assert first_gpus(replace(pairs, placement="dedicated", replicas=1), 4, 8) == [4]
    with pytest.raises(UserError, match="needs 2 GPUs beside the trainer's 8"):
        first_gpus(replace(pairs, max_staleness=1), 8, 8)
    with pytest.raises(UserError, match=r"rollout\.sync=tensors"):
        first_gpus(replace(pairs, sync="broadcast"), 8, 8)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rollout.tensor_parallel=2", "not an option of embedded"),
        ("rollout=sglang rollout.url=http://127.0.0.1:1 rollout.replicas=2", "rollout.replicas is for servers that"),
        ("rollout=sglang rollout.url=localhost", "not a server's address"),
        ("rollout=sglang rollout.placement=shared rollout.max_staleness=1", "placement=dedicated"),
        ("rollout=sglang rollout.sync=post", "choose one of auto, broadcast"),
        ("rollout=sglang rollout.request_timeout=0", "above 0"),
        ("rollout=sglang rollout.server_args=[--port,80]", "cannot hold --port"),
        ("rollout=sglang rollout.python=/no/such/python", "is not a program"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        compose(overrides.split())


def test_an_environment_without_a_recent_sglang_is_refused(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    overrides = ["rollout=sglang", f"rollout.python={tmp_path}/bin/python"]
    with pytest.raises(UserError, match="has no SGLang"):
        compose(overrides)
    installed = next(tmp_path.glob("lib/*/site-packages")) / "sglang-0.5.9.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: sglang\nVersion: 0.5.9\n")
    with pytest.raises(UserError, match=r"upgrade it to 0\.5\.23"):
        compose(overrides)


def test_an_interpreter_is_asked_for_its_sglang_once(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho asked >> "$0.log"; echo 1.0.1\n')
    python.chmod(0o755)
    compose(["rollout=sglang", f"rollout.python={python}"]).rollout.check_installed()
    assert (tmp_path / "python.log").read_text() == "asked\n"


def test_a_server_that_is_absent_or_silent_ends_the_wait(tiny, tmp_path):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{own.getsockname()[1]}"
        for family, message in [("qwen3_vl", "no SGLang server answers"), ("llava", "it is on the plain path")]:
            with pytest.raises(UserError, match=message):
                train_colours(tiny(family), tmp_path / family, "rollout=sglang", f"rollout.url={url}")
        own.listen()
        with pytest.raises(ServerError, match=r"rollout\.request_timeout"):
            Client(url, "", 0.1).call("generate", {})


@contextmanager
def stand_in_server(forgetful):
    """Accepts any weights. The forgetful one has lost them when next asked, and is an old one with no image cache."""
    info = {"version": "0.5.23" if forgetful else "1.0.1", "mm_preprocess_cache_size_mb": 0, "weight_version": "none"}
    info |= {"model_type": "qwen2_vl", "model_path": "", "dtype": "auto", "device": "cpu", "max_lora_rank": None}
    info |= dict.fromkeys(("tp_size", "dp_size", "pp_size"), 1)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            if "new_version" in body and not forgetful:
                info["weight_version"] = body["new_version"]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(info).encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        in_background(server.serve_forever)
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def warnings_of_two_syncs(settings):
    logging.getLogger("vlm_rl.rollout").addHandler(handler := BufferingHandler(100))
    loader = ModelLoader(settings.model)
    with closing(SglangEngine(loader.load_policy(), loader.source, settings)) as engine:
        engine.sync_weights()
        engine.sync_weights()
    return [record.getMessage() for record in handler.buffer]


def test_the_first_rank_reports_the_troubles_of_another_ranks_server(tiny, tmp_path):
    with stand_in_server(forgetful=False) as first, stand_in_server(forgetful=True) as second:
        model = [f"model.path={tiny('qwen2_vl')}", "model.device=cpu", "model.freeze_vision=false"]
        rollout = ["rollout=sglang", f"rollout.url=[{first},{second}]", "rollout.sync=disk"]
        settings = compose([*model, *rollout, "nproc=2", f"output_dir={tmp_path}"])
        old_features, restart = launch(warnings_of_two_syncs, settings)
    assert old_features.startswith(f"rollout.url={second} may reuse an old tower's features")
    assert restart == f"Starting over with SGLang at {second}: its weights are not the ones that this run sent"


def test_a_server_that_cannot_start_shows_why(tiny, tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\n[ "$1" = -c ] && echo 1.0.1 && exit\necho out of memory; exit 3\n')
    python.chmod(0o755)
    with pytest.raises(UserError, match=r"(?s)exited with code 3.*server_0\.log.*out of memory"):
        train_colours(tiny("qwen3_vl"), tmp_path / "run", "rollout=sglang", f"rollout.python={python}")
