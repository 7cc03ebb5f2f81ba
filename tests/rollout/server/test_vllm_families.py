"""Qwen3.5, InternVL and Gemma 3 on the real vLLM, against plain transformers. Each starts one server."""

import json
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import ask, load_policy, mixed_rows, noise
from tests.multimodal import write_rows
from tests.reference import Reference
from tests.rollout.server.servers import KEY, largest_gap, opened, start_server, train_mixed
from vlm_rl.config import compose
from vlm_rl.errors import UserError
from vlm_rl.models.families.internvl import InternVL
from vlm_rl.models.families.loading import load_family
from vlm_rl.models.trained import ModelSource
from vlm_rl.models.weights import stored_names, trained_weights
from vlm_rl.rollout.engine import Request, SampleRequest
from vlm_rl.rollout.server import weights
from vlm_rl.rollout.server.client import ServerError
from vlm_rl.rollout.vllm import VllmEngine
from vlm_rl.rollout.vllm.process import server_arguments
from vlm_rl.rollout.vllm.server import Server
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Prompt, images_in

pytestmark = pytest.mark.xdist_group("vllm_families")

TEMPERATURE = 0.8


def with_a_head_that_the_config_ties(model, folder):
    """InternVL's config ties the head unless it says otherwise, and transformers then keeps a head that differs."""
    config_file = Path(shutil.copytree(model, folder / "model"), "config.json")
    config = json.loads(config_file.read_text())
    del config["tie_word_embeddings"]
    config_file.write_text(json.dumps(config))
    return str(config_file.parent)


@pytest.fixture
def kind():
    return "vllm"


@pytest.fixture(params=["qwen3_5", "qwen3_5_moe", "internvl", "gemma3"])
def server(request, tiny, python, tmp_path, monkeypatch):
    """The model's folder, and the overrides that attach a run to its server."""
    # vLLM's CPU code pads experts to a multiple of 32, and then cannot load them again.
    model = tiny(request.param, **({"moe_intermediate_size": 32} if "moe" in request.param else {}))
    if request.param == "internvl":
        model = with_a_head_that_the_config_ties(model, tmp_path)
    process, url = start_server("vllm", python, model, tmp_path)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    yield model, ("rollout=vllm", f"rollout.url={url}", "rollout.request_timeout=120", "rollout.retries=0")
    process.stop()


@torch.no_grad()
def update(policy, reference):
    """Move every weight that trains, and give the reference the same weights, with the adapters merged."""
    for weight in trained_weights(policy).values():
        weight += 0.03 * torch.randn_like(weight)
    own, layers = stored_names(policy.model), dict(policy.model.named_modules())
    for name, weight in reference.model.named_parameters():
        layer = layers[name.rpartition(".")[0]]
        is_adapted = hasattr(layer, "lora_A") and name.endswith(".weight")
        weight.copy_(own[name] + (layer.get_delta_weight("default") if is_adapted else 0))


@torch.no_grad()
def gap_over_two_turns(family, engine, reference):
    """The prompts are the same after each update, so any stale keys, recurrent state or image features would be hit."""
    rows = [*mixed_rows()[:2], ask("Past a block of the cache. " * 8, noise(56, 112, 1), "Where is this?")]
    prompts, follow_up = [family.render(row) for row in rows], ask(noise(60, 50, 7), "And now?")
    histories, gaps = [[Prompt()] * 2 for _ in rows], []
    for shown in ((), follow_up):
        requests = [
            Request(prompt, [SampleRequest(seed, 5, history) for seed, history in enumerate(own)])
            for prompt, own in zip(prompts, histories, strict=True)
        ]
        groups = engine.generate(requests, SamplingSettings(temperature=TEMPERATURE))
        for row, prompt, own, group in zip(rows, prompts, histories, groups, strict=True):
            for place, reply in enumerate(group):
                before, ids = (prompt + own[place]).token_ids, reply.token_ids
                messages = ask(*images_in((*row, *shown)), "The reference takes only the pixels from this.")
                log_p = reference.log_softmax(messages, before + ids, TEMPERATURE)[len(before) - 1 : -1]
                gaps.append((log_p[range(len(ids)), list(ids)] - torch.tensor(reply.logprobs)).abs().max().item())
                own[place] += Prompt(ids) + family.render_next(ids[-1], follow_up)
    return max(gaps)


def test_the_server_equals_transformers_after_full_and_lora_updates(server, tmp_path, monkeypatch):
    model, attach = server
    monkeypatch.setattr(weights, "_BUCKET_BYTES", 20_000)  # less than most layers
    torch.manual_seed(0)
    reference, gaps = Reference(model), {}
    for training in ("model.lora.rank=0 rollout.sync=broadcast", "model.lora.rank=4 model.lora.vision=true"):
        policy, engine = opened(model, tmp_path, *attach, "model.freeze_vision=false", *training.split())
        with closing(engine):
            for step in range(2):
                update(policy, reference)
                engine.sync_weights()
                gaps[training, step] = gap_over_two_turns(policy.family, engine, reference)
    assert max(gaps.values()) < 1e-4, gaps

    data = write_rows(tmp_path / "rows.parquet", with_video=policy.family.video_marker is not None)
    own = [f"data.train={data}", "trainer.total_steps=2", "trainer.groups_per_batch=4", "algorithm.group_size=2"]
    own += ["env._target_=tests.multimodal.LookAgain", "rollout.sync=disk"]
    own += ["nproc=2"] * isinstance(policy.family, InternVL)  # only the first rank reads its head
    assert largest_gap(train_mixed(model, tmp_path / "run", *attach, *own)) < 1e-3


def gpu_flags(policy, monkeypatch, *overrides, dtype="bfloat16", memory=80 << 30, major=9):
    gpu = SimpleNamespace(total_memory=memory, major=major)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    settings = compose(["rollout=vllm", *overrides])
    words = " ".join(server_arguments(settings, ModelSource("m", None, settings.model.lora, dtype), policy, 0))
    return {flag: value for flag, _, value in (part.partition(" ") for part in words.split(" --"))}


def test_a_gpu_server_takes_as_many_sequences_as_it_has_recurrent_states_for(tiny, monkeypatch):
    policy = load_policy(tiny("qwen3_5"))
    state, model = policy.family.state_bytes, 2 * sum(weight.numel() for weight in policy.model.parameters())
    for overrides, memory, expected in [
        ([], 80 << 30, 512),
        ([], (model + 20.5 * state) / 0.4, 20),
        (["rollout.tensor_parallel=2"], (model + 20.5 * state) / 0.8, 20),
        (["rollout.kv_cache_mb=1"], 80 << 30, (1 << 20) // state),
    ]:
        assert gpu_flags(policy, monkeypatch, *overrides, memory=memory)["max-num-seqs"] == str(expected)


def test_experts_get_room_for_an_adapter_only_on_a_b200(tiny, monkeypatch):
    policy = load_policy(tiny("qwen3_5_moe"))
    for major in (9, 10):
        targets = gpu_flags(policy, monkeypatch, "model.lora.rank=4", major=major)["lora-target-modules"]
        assert ("experts" in targets) == (major == 10)


def test_the_shared_experts_gate_is_the_only_adapter_that_is_merged(tiny):
    buckets = weights.WeightBuckets(load_policy(tiny("qwen3_5_moe"), rank=4))
    assert {name.split(".")[-2] for name in buckets._merged} == {"shared_expert_gate"}


def test_a_pass_holds_internvls_largest_image(tiny, monkeypatch):
    policy = load_policy(tiny("internvl"))
    policy.family.files.config.image_seq_length, policy.family.image_processor.max_patches = 256, 40
    assert gpu_flags(policy, monkeypatch)["max-num-batched-tokens"] == str(41 * 256)


def test_what_the_server_would_get_wrong_is_refused(tiny, monkeypatch):
    with pytest.raises(UserError, match=r"recurrent layers .* in float32"):
        gpu_flags(load_policy(tiny("qwen3_5")), monkeypatch, dtype="float32")
    with pytest.raises(UserError, match="longer than the sliding window"):
        VllmEngine.check_family(load_family(tiny("gemma3", sliding_window=3)))
    on_cpu = SimpleNamespace(on_workers=lambda _: "Gemma3ForConditionalGeneration(backend=CPUAttentionBackendImpl)")
    with pytest.raises(ServerError, match="images causally"):
        Server(on_cpu, None, None, None, None)._take_over()
