import shutil
import sys

import pytest
import torch
from torch import nn
from transformers import SiglipVisionConfig, SiglipVisionModel
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tests.helpers import ask, load_policy, mixed_rows, noise
from tests.models.ops.pages import paged_error
from tests.models.test_parity import assert_sampler_matches
from tests.processes import require
from tests.reference import Reference
from vlm_rl.job.build import build_engine
from vlm_rl.models.ops import native
from vlm_rl.models.ops.cpu_tower import use_native_tower
from vlm_rl.models.ops.paged_attention import in_c
from vlm_rl.models.ops.skinny_gemm import Projection
from vlm_rl.rollout.engine import Request, SampleRequest
from vlm_rl.settings import SamplingSettings, Settings


@pytest.fixture(scope="module", autouse=True)
def compiler():
    require(sys.platform == "linux" and shutil.which("gcc"), "needs Linux and gcc")


@pytest.fixture(scope="module")
def builds():
    """This CPU's, and those that older CPUs get, whose vectors are narrower."""
    older = [["-mno-avx512f"], ["-mno-avx"]] if torch.backends.cpu.get_cpu_capability().startswith("AVX") else []
    built = []
    for flags in [[], *older]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(native, "_FLAGS", (*native._FLAGS, *flags))
            built.append(native.library.__wrapped__())
    assert all(built)
    return built


@pytest.fixture
def calls(monkeypatch):
    names, call = [], native.call
    monkeypatch.setattr(native, "call", lambda name, *rest: names.append(name) or call(name, *rest))
    return names


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 16, 17, 20, 33, 128, 129])
@torch.no_grad()
def test_projections_equal_torchs_layers(builds, calls, monkeypatch, rows):
    torch.manual_seed(0)
    linears, norm = [nn.Linear(80, 24), nn.Linear(80, 8, bias=False), nn.Linear(80, 48)], LlamaRMSNorm(80, 0.1)
    norm.weight.normal_()
    hidden, residual = torch.randn(80, rows).T, torch.randn(80, rows).T
    for build in builds:
        monkeypatch.setattr(native, "library", lambda build=build: build)
        expected = torch.cat([linear(norm(hidden)) for linear in linears], dim=1) + residual
        torch.testing.assert_close(Projection(linears, norm)(hidden, residual), expected)
        torch.testing.assert_close(Projection(linears[:1])(hidden), linears[0](hidden))
    assert len(calls) == (2 * len(builds) if rows <= 128 else 0)


@pytest.mark.parametrize("layer", [(24, 8, torch.float32), (16, 9, torch.float32), (16, 8, torch.bfloat16)])
@torch.no_grad()
def test_layers_of_other_shapes_and_precisions_are_left_to_torch(calls, layer):
    inputs, outputs, dtype = layer
    linear, hidden = nn.Linear(inputs, outputs, bias=False, dtype=dtype), torch.randn(3, inputs, dtype=dtype)
    torch.testing.assert_close(Projection([linear])(hidden), linear(hidden))
    assert not calls


@pytest.mark.parametrize("size", [48, 64, 128])
def test_paged_attention_equals_the_plain_formula(builds, monkeypatch, size):
    for build in builds:
        monkeypatch.setattr(native, "library", lambda build=build: build)
        assert paged_error(in_c, size=size) < 1e-5


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(("rank", "kernels"), [(0, {"project", "decode"}), (2, {"project", "attend"})])
def test_the_engine_uses_the_kernels(tiny, calls, family, rank, kernels):
    policy = load_policy(tiny(family), rank=rank)
    request = Request(policy.family.render(ask(noise(64, 96), "Where?")), [SampleRequest(0, 2)])
    engine = build_engine(policy, Settings())
    calls.clear()
    engine.generate([request], SamplingSettings())
    assert set(calls) == kernels | ({"bias_gelu"} if family == "idefics3" else set())


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_every_build_decodes_as_plain_transformers_does(tiny, builds, monkeypatch, family):
    policy = load_policy(tiny(family))
    for build in builds:
        monkeypatch.setattr(native, "library", lambda build=build: build)
        assert_sampler_matches(policy, Reference(tiny(family)), mixed_rows())


def test_a_missing_compiler_is_no_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert native.library.__wrapped__() is None


def test_a_tower_without_gradient_equals_transformers(builds, calls, monkeypatch):
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 80, "num_hidden_layers": 1}
    tower = SiglipVisionModel(SiglipVisionConfig(**shape, image_size=32, patch_size=2, vision_use_head=False)).eval()
    for weight in tower.parameters():
        nn.init.normal_(weight, std=0.3)
    pixels = torch.randn(2, 3, 32, 32)
    expected = tower(pixels).last_hidden_state
    use_native_tower(tower)
    assert tower(pixels).last_hidden_state.equal(expected) and not calls
    for build in builds:
        monkeypatch.setattr(native, "library", lambda build=build: build)
        with torch.no_grad():
            torch.testing.assert_close(tower(pixels).last_hidden_state, expected, atol=1e-5, rtol=1e-5)
    assert set(calls) == {"attend_to_all", "bias_gelu"}
