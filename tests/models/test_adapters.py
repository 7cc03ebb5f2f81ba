"""Adapters as peft saves them, and updates too small for bfloat16."""

import json
import re
import shutil
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tests.helpers import ask, group_of, load_policy, noise, relative_error, train_colours
from tests.reference import Reference
from vlm_rl import export as command
from vlm_rl.errors import UserError
from vlm_rl.export import export
from vlm_rl.models.loading import ModelLoader
from vlm_rl.models.policy import Bundle
from vlm_rl.settings import ModelSettings

pytestmark = [
    pytest.mark.filterwarnings(f"ignore:{start}") for start in (".*tie_word_embeddings", "Setting `save_embedding")
]
ROW, REPLY = ask(noise(100, 80), "Which?"), [70, 71, 72]
BFLOAT16 = ["algorithm=grpo", "model.dtype=bfloat16", "model.lora.rank=4", "optim.lr=1e-5"]


def loaded(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def write_adapter(base, folder, size=0.1, model=None, **config):
    """Everything that it trains has moved."""
    torch.manual_seed(0)
    model = get_peft_model(model or loaded(base), LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | config))
    for weight in model.parameters():
        weight.data += size * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return folder


def pefts(base, adapter):
    return Reference(base, PeftModel.from_pretrained(loaded(base), adapter)).scores(ROW, REPLY)[0].detach()


def ours(policy):
    group = group_of(policy.family, ROW, [REPLY])
    return policy([Bundle(group.prompt, group.episodes)], 1.0).logprobs.detach()


def for_sampling(path, **settings):
    return ModelLoader(ModelSettings(path=str(path), device="cpu", **settings)).load_policy(merge_lora=False)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def assert_a_run_keeps(expected, start, folder):
    train_colours(start, folder / "run", "optim.lr=0", "model.lora.rank=2", "trainer.total_steps=1")
    export(folder / "run", folder / "trained")
    assert_same(Reference(folder / "trained").scores(ROW, REPLY)[0], expected)


@pytest.mark.parametrize(
    "config",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
    ],
    ids=str,
)
def test_an_adapter_that_unties_the_head_trains_only_once_it_is_exported(tiny, tmp_path, config):
    adapter = write_adapter(base := tiny("qwen2_5_vl"), tmp_path / "adapter", **config)
    expected = pefts(base, adapter)
    assert_same(ours(for_sampling(adapter)), expected)
    with pytest.raises(UserError, match=r"tied in its base model.*vlm_rl\.export"):
        train_colours(adapter, tmp_path / "refused")
    export(adapter, tmp_path / "merged")
    assert_same(Reference(tmp_path / "merged").scores(ROW, REPLY)[0], expected)
    if len(config.get("modules_to_save", ())) == 2:
        assert_a_run_keeps(expected, tmp_path / "merged", tmp_path)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_vl", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3_vl", {"trainable_token_indices": REPLY}),
        ("gemma3", {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        ("idefics3", {"target_modules": ["embed_tokens", "lm_head"], "use_rslora": True}),
        ("qwen2_vl", {"use_dora": True, "bias": "all"}),
        ("qwen2_vl", {"target_modules": "all-linear", "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"qkv": 1}}),
    ],
    ids=str,
)
def test_other_adapters_give_pefts_logprobs_everywhere(tiny, tmp_path, family, config):
    adapter = write_adapter(base := tiny(family), tmp_path / "adapter", **config)
    expected = pefts(base, adapter)
    assert_same(ours(for_sampling(adapter)), expected)
    overrides = {"idefics3": ["model.max_pixels=null"]}.get(family, [])
    train_colours(adapter, tmp_path / "run", "optim.lr=0", "model.lora.rank=2", "trainer.total_steps=1", *overrides)
    assert_same(ours(load_policy(tmp_path / "run")), expected)


@pytest.mark.parametrize("resized", [False, True])
def test_an_adapters_own_tokens_are_refused_until_it_is_exported(tiny, tmp_path, resized):
    tokenizer, model = AutoTokenizer.from_pretrained(base := tiny("qwen2_5_vl")), loaded(base)
    tokenizer.add_tokens(["<fruit>"])
    if resized:
        model.resize_token_embeddings(len(tokenizer))
    write_adapter(base, adapter := tmp_path / "adapter", model=model)
    tokenizer.save_pretrained(adapter)
    with pytest.raises(UserError, match=r"a different tokenizer.*vlm_rl\.export"):
        ModelLoader(ModelSettings(path=str(adapter)))
    export(adapter, tmp_path / "merged")
    policy = load_policy(tmp_path / "merged")
    assert policy.family.chat.encode("<fruit>") == [len(tokenizer) - 1]
    assert_same(ours(policy), Reference(tmp_path / "merged", model).scores(ROW, REPLY)[0].detach())


def test_an_adapters_own_template_and_image_limits_are_not_dropped(tiny, tmp_path):
    adapter = write_adapter(base := tiny("qwen2_5_vl"), tmp_path / "adapter")
    AutoTokenizer.from_pretrained(base).save_pretrained(adapter)  # with its template for text alone
    images = load_policy(base, max_pixels=4096).family
    images.image_processor.save_pretrained(adapter)
    assert load_policy(adapter).family.render(ROW).token_ids == images.render(ROW).token_ids

    (adapter / "chat_template.jinja").write_text(images.files.chat_template.replace("helpful", "terse"))
    with pytest.raises(UserError, match="a different chat template"):
        load_policy(adapter)
    export(adapter, tmp_path / "merged")
    theirs = Reference(tmp_path / "merged").inputs(ROW)["input_ids"][0].tolist()
    assert images.chat.decode(theirs) == images.chat.decode(images.render(ROW).token_ids).replace("helpful", "terse")
    assert theirs.count(images.image_token_id) == images.lay_out(ROW[0].content[0]).num_tokens


OLD_NAMES = {
    "qwen2_5_vl": {"model.language_model.": "model.", "model.visual.": "visual."},
    "gemma3": {"model.language_model.": "language_model.model.", "model.vision_tower.": "vision_tower.vision_model."},
}


@pytest.mark.parametrize("family", OLD_NAMES)
def test_an_adapter_with_the_names_of_an_older_transformers_loads(tiny, tmp_path, family):
    first = "model.language_model.layers.0.mlp.up_proj"
    config = {
        "target_modules": ["up_proj", "q_proj"],
        "rank_pattern": {first: 3},
        "modules_to_save": ["input_layernorm"],
    }
    adapter = write_adapter(base := tiny(family), tmp_path / "adapter", **config)
    expected = pefts(base, adapter)

    def old(text):
        return re.sub("|".join(map(re.escape, OLD_NAMES[family])), lambda new: OLD_NAMES[family][new[0]], text)

    weights = load_file(file := adapter / "adapter_model.safetensors")
    save_file({old(name): weight.clone() for name, weight in weights.items()}, file)
    (adapter / "adapter_config.json").write_text(old((adapter / "adapter_config.json").read_text()))
    assert_same(ours(load_policy(adapter)), expected)
    assert_a_run_keeps(expected, adapter, tmp_path)


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    """Stored in bfloat16, as published models are."""
    folder = shutil.copytree(tiny("qwen3_vl"), tmp_path_factory.mktemp("rounded") / "model")
    weights = {name: weight.bfloat16() for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    """With its adapter beside it."""
    train_colours(base, folder := tmp_path_factory.mktemp("small_update") / "run", *BFLOAT16)
    export(folder, folder.with_name("adapter"), adapter=True)
    return folder


def update_in(model, base):
    """With any adapters added in float32."""
    layers = {name.removeprefix("base_model.model."): layer for name, layer in model.named_modules()}

    def weight(layer):
        adapter = layer.float().get_delta_weight("default") if hasattr(layer, "lora_A") else 0
        return layer.weight.detach().float() + adapter

    linear = {name: layer for name, layer in loaded(base).named_modules() if name.endswith("_proj")}
    return torch.cat([(weight(layers[name]) - linear[name].weight).detach().flatten() for name in linear])


def error_of(model, base, run):
    return relative_error(
        update_in(model, base), update_in(PeftModel.from_pretrained(loaded(base), run.with_name("adapter")), base)
    )


def test_an_export_keeps_a_small_update_and_says_how_to_serve_it(base, run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["export", str(run), "--out", str(tmp_path / "out")])
    command.main()
    assert error_of(AutoModelForImageTextToText.from_pretrained(tmp_path / "out"), base, run) < 0.01
    assert re.search("--dtype float32.*--adapter", capsys.readouterr().out)

    export(run, tmp_path / "rounded", dtype="bfloat16", tell=(notes := []).append)
    assert f"an error of {error_of(loaded(tmp_path / 'rounded'), base, run):.1%}" in notes[0]

    gpu = {"is_available": True, "is_bf16_supported": True, "current_device": 0, "get_device_capability": (9, 0)}
    for name, answer in gpu.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer, **_: answer)
    dtypes = [ModelLoader(ModelSettings(path=str(one))).dtype for one in (tmp_path / "out", tmp_path / "rounded", run)]
    assert dtypes == ["float32", "bfloat16", "bfloat16"]


def test_a_small_adapter_is_evaluated_whole_in_bfloat16(base, run):
    assert error_of(for_sampling(run.with_name("adapter"), dtype="bfloat16").model, base, run) < 0.01


@pytest.mark.parametrize("start", ["run", "adapter"])
def test_a_run_in_bfloat16_goes_on_training_the_adapter_that_it_starts_from(base, run, tmp_path, start):
    still = [*BFLOAT16, "optim.lr=0", "model.lora.rank=6", "model.lora.alpha=5"]
    train_colours(run.with_name(start), tmp_path / "run", *still, "trainer.total_steps=1")
    train_colours(run.with_name(start), tmp_path / "run", *still, "model.dtype=float32")  # which alone would merge it
    for step in ("step_1", "step_2"):
        export(tmp_path / "run/checkpoints" / step, tmp_path / step, dtype="float32")
        assert error_of(loaded(tmp_path / step), base, run) < 0.01


def test_the_reference_of_a_continued_adapter_is_the_model_that_the_run_began_with(base, tmp_path):
    adapter = write_adapter(base, tmp_path / "adapter", size=0.3)
    first, second = train_colours(adapter, tmp_path / "run", *BFLOAT16, "optim.lr=0.03", "algorithm.kl_coef=0.1")
    assert first["loss/kl"] < 1e-4 < second["loss/kl"]


def test_a_run_that_merged_its_adapter_resumes_that_way(base, run, tmp_path):
    still = [*BFLOAT16, "optim.lr=0"]
    train_colours(run, tmp_path / "run", *still, "trainer.total_steps=1", "model.dtype=float32")
    train_colours(run, tmp_path / "run", *still)
    checkpoint = tmp_path / "run/checkpoints/step_2"
    assert not json.loads((checkpoint / "model.json").read_text())["continues_adapter"]
    assert any(name.endswith("q_proj.weight") for name in load_file(checkpoint / "weights.safetensors"))


@pytest.mark.parametrize("lora", ["model.lora.rank=0", "model.lora.rank=2", "model.lora.target_modules=[q_proj]"])
def test_an_update_that_training_would_round_away_is_refused(base, run, tmp_path, lora):
    with pytest.raises(UserError, match=r"an error of \d+% .* model\.dtype=float32"):
        train_colours(run, tmp_path / "refused", *BFLOAT16, lora)


def test_a_server_is_not_sent_a_vision_update_that_merging_rounds_away(base, tmp_path):
    adapter = write_adapter(base, tmp_path / "adapter", size=1e-4, target_modules=["qkv", "q_proj"])
    loader = ModelLoader(ModelSettings(path=str(adapter), device="cpu", dtype="bfloat16"))
    loader.load_policy(merge_lora=False)
    with pytest.raises(UserError, match=r"an error of \d+% .* model\.dtype=float32$"):
        loader.load_on_meta(merge_lora=False)


def test_an_update_that_bfloat16_can_hold_is_merged(base, tmp_path):
    adapter = write_adapter(base, tmp_path / "adapter")
    expected = update_in(PeftModel.from_pretrained(loaded(base), adapter), base)
    assert relative_error(update_in(load_policy(adapter, dtype="bfloat16").model, base), expected) < 0.02
