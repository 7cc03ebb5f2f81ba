"""The 4-bit base with real bitsandbytes, against transformers' own quantized model with peft."""

import json
from importlib.util import find_spec
from shutil import copytree

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig

from tests.helpers import colour_overrides, load_policy, mixed_rows, random_groups, relative_error, train_colours
from tests.processes import require
from tests.reference import Reference
from vlm_rl.config import compose
from vlm_rl.errors import UserError
from vlm_rl.eval import evaluate
from vlm_rl.export import export
from vlm_rl.main import train
from vlm_rl.models.loading import ModelLoader
from vlm_rl.models.parts import is_adapter
from vlm_rl.models.policy import Bundle
from vlm_rl.models.quantization import Nf4Linear, unquantized_modules
from vlm_rl.settings import ModelSettings

NF4 = ("model.quantization=nf4", "model.lora.rank=4")
ROWS = mixed_rows()[2:3]


@pytest.fixture(autouse=True, scope="module")
def installed():
    require(find_spec("bitsandbytes"), "install the bitsandbytes extra")


def quantized_by_transformers(folder):
    skipped = unquantized_modules(AutoConfig.from_pretrained(folder))
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped)
    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config, device_map="cpu"
    )
    for module in model.modules():  # on such a CPU, eval mode would compute in bfloat16, and pass no gradient
        module.support_avx512bf16_for_cpu = False
    return model


def logprobs_of(model, groups):
    if isinstance(model, Reference):
        pairs = ((group.task.row.messages, one.reply_token_ids) for group in groups for one in group.episodes)
        return torch.cat([model.scores(*pair)[0] for pair in pairs])
    return model([Bundle(group.prompt, group.episodes) for group in groups], 1.0).logprobs


def errors_against_peft(policy, folder, groups):
    """The largest error of a log-prob, and the largest relative error of an adapter's gradient."""
    model = quantized_by_transformers(folder)
    layers = [name for name, module in model.named_modules() if type(module).__name__ == "Linear4bit"]
    rank = policy.model.peft_config["default"].r
    get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers))
    ours, theirs = ({n: w for n, w in one.named_parameters() if is_adapter(n)} for one in (policy.model, model))
    assert ours.keys() == theirs.keys()
    model.load_state_dict(ours, strict=False)
    actual, expected = logprobs_of(policy, groups), logprobs_of(Reference(folder, model), groups)
    (actual.sum() + expected.sum()).backward()
    gradients = max(relative_error(ours[name].grad, theirs[name].grad) for name in ours)
    return float((actual - expected).detach().abs().max()), gradients


@pytest.fixture(scope="module")
def stored_in_bfloat16(tiny, tmp_path_factory):
    def folder(family):
        sizes = {"hidden_size": 96} if family == "gemma3" else {}  # bfloat16 rounds its root, which Gemma uses

        path = copytree(tiny(family, **sizes), tmp_path_factory.mktemp(family) / "model")
        AutoModelForImageTextToText.from_pretrained(path, dtype=torch.bfloat16).save_pretrained(path)
        return str(path)

    return folder


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "gemma3", "llava"])
def test_logprobs_and_gradients_equal_those_of_transformers_with_peft(stored_in_bfloat16, family):
    policy = load_policy(folder := stored_in_bfloat16(family), rank=4, quantization="nf4")
    quantized = {module for module in policy.modules() if isinstance(module, Nf4Linear)}
    assert quantized and quantized <= set(policy.model.get_decoder().modules())
    assert max(errors_against_peft(policy, folder, random_groups(policy.family, ROWS))) < 1e-4


def test_the_base_is_the_same_in_every_dtype(tiny):
    policies = (load_policy(tiny("qwen3_vl"), quantization="nf4", dtype=dtype) for dtype in ("float32", "bfloat16"))
    codes = [[one.packed for one in policy.modules() if isinstance(one, Nf4Linear)] for policy in policies]
    assert codes[0] and all(map(torch.equal, *codes))


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nf4") / "run"
    steps = train_colours(tiny("qwen3_vl"), folder, *NF4, "algorithm=grpo", "optim.lr=1e-2")
    assert max(step["parity/logprob_mean_abs"] for step in steps) < 1e-4
    assert steps[0]["loss/kl"] < 1e-9 < steps[1]["loss/kl"], "the reference is the 4-bit base"
    return folder


def opened(path, **settings):
    return ModelLoader(ModelSettings(path=str(path), device="cpu", **settings)).load_policy(merge_lora=False)


@torch.no_grad()
def test_a_checkpoint_and_both_exports_are_the_model_that_was_trained(tiny, run, tmp_path):
    base, notes = tiny("qwen3_vl"), []
    groups = random_groups((policy := opened(run)).family, ROWS)
    expected = logprobs_of(policy, groups)
    export(run, tmp_path / "merged")
    export(run, tmp_path / "adapter", adapter=True, tell=notes.append)
    with_peft = PeftModel.from_pretrained(quantized_by_transformers(base), tmp_path / "adapter").get_base_model()
    same = [Reference(tmp_path / "merged"), Reference(base, with_peft), opened(tmp_path / "adapter")]
    same += [opened(tmp_path / "merged"), load_policy(run, rank=8, random_adapters=False)]
    for model in same:
        torch.testing.assert_close(logprobs_of(model, groups), expected, atol=1e-4, rtol=0)
    on_the_original = PeftModel.from_pretrained(Reference(base).model, tmp_path / "adapter").get_base_model()
    assert (logprobs_of(Reference(base, on_the_original), groups) - expected).abs().max() > 1e-2
    assert "llm_int8_skip_modules=['lm_head', 'model.visual']" in notes[0]
    with pytest.raises(UserError, match="would round the adapter away"):
        opened(tmp_path / "merged", quantization="nf4")


def test_eval_compares_a_checkpoint_with_its_4_bit_base(run, tmp_path, caplog):
    with caplog.at_level("INFO", "vlm_rl"):
        evaluate(compose(colour_overrides(run, tmp_path / "eval", "eval.num_episodes=2")))
    assert json.loads((tmp_path / "eval/eval.json").read_text()).keys() >= {"model", "baseline"}
    assert sum("with an nf4 decoder" in message for message in caplog.messages) == 2


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("qwen3_vl", NF4[:1], "only adapters can train"),
        ("qwen3_vl", (*NF4, "rollout=vllm"), "would sample from the unquantized model"),
        ("qwen3_vl", (*NF4, "backend=megatron"), "Megatron's layers"),
        ("qwen3_vl_moe", NF4, "cannot quantize the experts"),
        ("qwen3_vl", ("optim.name=adamw_8bit", "nproc=2"), "cannot be sharded"),
        ("qwen3_vl", ("model.dtype=float16", "backend=megatron"), "no loss scaling"),
        ("gemma3", ("model.dtype=float16",), "overflow float16"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(tiny, tmp_path, monkeypatch, family, overrides, reason):
    monkeypatch.delattr(ModelLoader, "load_model")
    with pytest.raises(UserError, match=reason):
        train(compose(colour_overrides(tiny(family), tmp_path / "run", *overrides)))


def test_a_4_bit_checkpoint_is_never_merged_or_resumed_unquantized(tiny, run, tmp_path):
    with pytest.raises(UserError, match="only adapters can train"):
        train_colours(run, tmp_path / "whole")
    with pytest.raises(UserError, match="at least its rank"):
        load_policy(run, rank=2)
    with pytest.raises(UserError, match=r"model\.quantization was nf4 and is now None"):
        train_colours(tiny("qwen3_vl"), run, NF4[1], "algorithm=grpo", "model.quantization=null")
