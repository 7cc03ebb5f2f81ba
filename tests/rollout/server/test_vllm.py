"""What is vLLM's alone."""

import base64
import io
import json
import subprocess
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import torch

from tests.helpers import ask, load_policy, noise
from tests.models.test_parity import assert_gradients_match, bundles_of, gradients_of, objective
from tests.multimodal import write_rows
from tests.reference import Reference
from tests.rollout.server.servers import (
    KEY,
    largest_gap,
    opened,
    requests_for,
    tokens_of,
    train_mixed,
    wait_for,
)
from tests.screens import expected_scores, play, sampled_logprobs
from vlm_rl.config import compose
from vlm_rl.errors import UserError
from vlm_rl.export import export
from vlm_rl.job.build import build_engine
from vlm_rl.models.trained import ModelSource
from vlm_rl.rollout.engine import Request, SampleRequest
from vlm_rl.rollout.server.client import ServerClient
from vlm_rl.rollout.server.engine import ServerEngine
from vlm_rl.rollout.vllm.client import Client
from vlm_rl.rollout.vllm.process import ServerProcess, server_arguments, server_environment
from vlm_rl.settings import RolloutSettings, SamplingSettings, Settings

pytestmark = pytest.mark.xdist_group("vllm")

PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers())
keys = ("tensor_parallel_size", "device_ids", "enable_sleep_mode", "max_lora_rank", "gpu_memory_utilization")
parsed = [vars(parser.parse_args(arguments)) for arguments in json.load(sys.stdin)]
print(json.dumps([[flags[key] for key in keys] for flags in parsed]))
"""


@pytest.fixture
def kind():
    return "vllm"


def test_the_flags_for_gpus_pass_the_real_parser(python, tiny):
    dedicated = "max_staleness=2 kv_cache_mb=100 cuda_graphs=false memory_fraction=0.7 tensor_parallel=2"
    cases = [["model.lora.rank=20"], [f"rollout.{option}" for option in dedicated.split()]]
    policy, commands = load_policy(tiny("qwen3_vl")), []
    for settings in (compose(["rollout=vllm", *case]) for case in cases):
        source = ModelSource("Qwen/Qwen3-VL-4B-Instruct", "main", settings.model.lora, "bfloat16")
        commands.append(server_arguments(settings, source, policy, 6))
    parsed = subprocess.run(
        [python, "-c", PARSE], input=json.dumps(commands), capture_output=True, text=True, env=server_environment(False)
    )
    assert parsed.returncode == 0, parsed.stderr[-2000:]
    assert json.loads(parsed.stdout.splitlines()[-1]) == [[1, [6], True, 32, 0.5], [2, [6, 7], False, 16, 0.7]]


def test_a_group_sends_its_images_once_and_follows_its_seed(sampler, monkeypatch):
    policy, engine = sampler
    call, bodies = ServerClient.call, []
    monkeypatch.setattr(ServerClient, "call", lambda *given: bodies.append(given[2]) or call(*given))
    request = Request(requests_for(policy, 1)[0].prompt, [SampleRequest(2**63 - 1, 6)] * 3)
    first = tokens_of(engine.generate([request], SamplingSettings()))
    assert len(bodies) == 1 and len(set(first[0])) == 3
    assert tokens_of(engine.generate([request], SamplingSettings())) == first


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_clips_and_later_images_are_seen_as_the_trainer_sees_them(tiny, served, tmp_path, family):
    data = write_rows(tmp_path / "rows.parquet", with_video=True)
    own = [f"data.train={data}", "trainer.total_steps=2", "trainer.groups_per_batch=4"]
    own += ["env._target_=tests.multimodal.LookAgain", "sampling.stop=[a,e,i,o,u,t,s,n]", "sampling.max_new_tokens=30"]
    metrics = train_mixed(tiny(family), tmp_path / "run", *served(family), *own)
    assert largest_gap(metrics) < 1e-3 and max(step["reply/turns"] for step in metrics) > 1


def test_every_route_needs_the_key_and_no_statistics_are_sent(sampler):
    client = sampler[1]._clients[0]
    for path in ("pause", "collective_rpc", "update_weight_version", "sleep"):
        assert httpx.post(f"{client.url}/{path}", json={}, trust_env=False).status_code == 401
    assert client.call("server_info")["vllm_env"]["VLLM_NO_USAGE_STATS"] is True


def test_a_server_that_does_not_fit_is_refused(tiny, served, python, tmp_path, monkeypatch):
    attach = served("qwen3_vl")
    for family, overrides, message in [
        ("qwen2_5_vl", [], "start it with .*qwen2_5_vl"),
        ("qwen3_vl", ["model.dtype=bfloat16"], "use --dtype bfloat16"),
        ("qwen3_vl", ["model.lora.rank=9"], "--max-lora-rank 16"),
    ]:
        with pytest.raises(UserError, match=message):
            opened(tiny(family), tmp_path, *attach, *overrides)
    [version] = opened(tiny("qwen3_vl"), tmp_path, *attach)[1]._server_torch_versions()
    assert version.split("+")[0] == RolloutSettings(name="vllm", python=python).server_packages()["torch"].split("+")[0]
    monkeypatch.delenv("VLLM_API_KEY")
    with pytest.raises(UserError, match="VLLM_API_KEY"):
        opened(tiny("qwen3_vl"), tmp_path, *attach)


def test_too_many_banned_tokens_are_refused(tiny, tmp_path):
    with pytest.raises(UserError, match="can ban 1024 token ids"):
        opened(tiny("qwen2_vl", vocab_size=2048), tmp_path, "rollout=vllm", "rollout.url=http://127.0.0.1:1")


def test_a_tensor_parallel_server_is_sent_weights_each_way(launched, tiny, tmp_path, monkeypatch):
    """And SmolVLM2's tiles and frames."""
    sync, methods = ServerEngine.sync_weights, ["broadcast", "tensors", "disk", "broadcast"]

    def by_turns(engine, source):
        engine._method = methods.pop(0)
        sync(engine, source)

    monkeypatch.setattr(ServerEngine, "sync_weights", by_turns)
    data = write_rows(tmp_path / "rows.parquet", with_video=True)
    own = ["rollout.tensor_parallel=2", "rollout.retries=0", "rollout.sync=broadcast", "model.max_pixels=null"]
    own += [f"data.train={data}", "trainer.groups_per_batch=4"]
    assert largest_gap(train_mixed(tiny("smolvlm"), tmp_path / "run", *launched, *own)) < 1e-3 and not methods


class PlainServer(ServerProcess):
    plugins = Path("/no/plugins")


def test_plain_vllm_serves_an_export_and_can_be_attached_to(python, tiny, tmp_path, monkeypatch):
    model, out = tiny("qwen2_vl"), tmp_path / "exported"
    train_mixed(model, tmp_path / "trained", "model.lora.rank=4", "optim.lr=1e-2", "model.max_pixels=null")
    export(tmp_path / "trained", out)
    on_cpu = "--dtype float32 --enforce-eager --kv-cache-memory-bytes 64M --max-model-len 1024"
    flags = [*on_cpu.split(), "--gpu-memory-utilization", "0.01", "--compilation-config", '{"custom_ops":["none"]}']
    flags += ["--distributed-executor-backend", "uni", "--logprobs-mode", "processed_logprobs"]
    flags += ["--mm-processor-kwargs", '{"do_resize": false}']
    process = PlainServer(python, ["serve", str(out), *flags], server_environment(False), tmp_path / "server.log")
    client = Client(process.start(KEY), KEY, 60)
    try:
        wait_for(lambda: process.check_running() or client.is_up())
        (image := noise(112, 84)).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        picture = {"type": "image_url", "image_url": {"url": url}}
        messages = [{"role": "user", "content": [picture, {"type": "text", "text": "What?"}]}]
        body = {"messages": messages, "max_tokens": 5, "temperature": 0, "return_token_ids": True}
        policy = load_policy(out)
        body["logit_bias"] = dict.fromkeys(policy.bias.nonzero()[:, 0].tolist(), -100)  # a random model says those too
        [choice] = client.call("v1/chat/completions", body)["choices"]
        request = Request(policy.family.render(ask(image, "What?")), [SampleRequest(0, 5)])
        expected = build_engine(policy, Settings()).generate([request], SamplingSettings(temperature=0))
        assert [[tuple(choice["token_ids"])]] == tokens_of(expected)

        monkeypatch.setenv("VLLM_API_KEY", KEY)
        attach = ("rollout=vllm", f"rollout.url={client.url}")
        with pytest.raises(UserError, match="can only load weights from the disk"):
            opened(model, tmp_path, *attach, "rollout.sync=broadcast")
        data = write_rows(tmp_path / "rows.parquet", with_video=True)
        assert largest_gap(train_mixed(model, tmp_path / "attached", *attach, f"data.train={data}")) < 1e-3
    finally:
        process.stop()


def test_a_window_of_images_gives_plain_transformers_logprobs_and_gradients(tiny, served, tmp_path):
    policy, engine = opened(tiny("qwen3_vl"), tmp_path, *served("qwen3_vl"))
    with closing(engine):
        engine.sync_weights()
        groups = play(policy.family, engine)
    logprobs, entropy = expected_scores(reference := Reference(tiny("qwen3_vl")), groups)
    torch.testing.assert_close(sampled_logprobs(groups), logprobs.detach(), atol=1e-3, rtol=0)
    scores = policy(bundles_of(groups), 1.0)
    objective(scores.logprobs, scores.entropy).backward()
    objective(logprobs, entropy).backward()
    assert_gradients_match(gradients_of(policy), reference)
