"""A converted recipe has verl's values, its defaults included. The expected values are from verl 0.9's source."""

import subprocess
import sys
from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vlm_rl.config import compose
from vlm_rl.config.verl_keys import KEYS, hint
from vlm_rl.errors import UserError
from vlm_rl.from_verl.__main__ import main
from vlm_rl.from_verl.launch import read_launch
from vlm_rl.from_verl.recipe import convert
from vlm_rl.settings import Settings
from vlm_rl.utils.nested import dotted_items

BASE = "model.path=Qwen/Qwen2.5-VL-3B-Instruct data.train_batch_size=8 actor.ppo_mini_batch_size=2"


def overrides(text):
    return [
        f"actor_rollout_ref.{one}" if one.startswith(("model.", "actor.", "rollout.")) else one for one in text.split()
    ]


def rows(path, source="hiyouga/geometry3k"):
    pq.write_table(pa.table({"data_source": [source] * 21}), path)
    return f"data.train_files={path} data.val_files={path}"


def assert_holds(settings, expected):
    found = dict(dotted_items(asdict(settings)))
    found |= {f"algorithm.{key}": value for key, value in settings.algorithm.parts._asdict().items()}
    assert {key: found[key] for key in expected} == expected


def test_a_recipe_has_verls_defaults_and_needs_no_torch(tmp_path):
    own = "algorithm.adv_estimator=grpo rollout.n=5 rollout.name=vllm actor.use_kl_loss=True rollout.enforce_eager=True"
    words = overrides(f"{BASE} {rows(tmp_path / 'a.parquet')} {own} trainer.total_epochs=15")
    (tmp_path / "run.sh").write_text(f"python3 -m verl.trainer.main_ppo {' '.join(words)} $@")
    code = "import sys; from vlm_rl.from_verl.__main__ import main; main(); assert 'torch' not in sys.modules"
    command = [tmp_path / "run.sh", "--out", tmp_path / "mine" / "geo.yaml", "trainer.save_freq=20"]
    printed = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, text=True, check=True).stdout
    assert "no effect here: rollout.enforce_eager." in printed and "+recipe=geo" in printed
    settings = compose(["+recipe=geo", "rollout=embedded"], str(tmp_path / "mine"))
    expected = {
        "algorithm.normalizer": "token",
        "algorithm.advantage": "group_norm",
        "algorithm.clip_epsilon_high": 0.2,
        "algorithm.dual_clip": 3,
        "algorithm.kl_coef": 0.001,
        "algorithm.kl_estimator": "k3",
        "algorithm.mini_batches": 4,
        "algorithm.on_truncation": "score",
        "optim.lr": 1e-6,
        "optim.weight_decay": 0.01,
        "model.freeze_vision": False,
        "model.default_max_pixels": {},
        "sampling.max_new_tokens": 512,
        "trainer.total_steps": 30,  # 21 // 8 in each epoch
        "trainer.checkpoint_interval": 20,
        "trainer.keep_checkpoints": -1,
        "env._target_": "vlm_rl.envs.geo3k.Geo3kEnv",
        "nproc": 8,
    }
    assert_holds(settings, expected)


CASES = {
    "algorithm.use_kl_in_reward=True trainer.critic_warmup=3 actor.clip_ratio=0.1 model.lora_rank=8 "
    "model.exclude_modules='.*visual.*' rollout.name=vllm rollout.top_p=0.9": {
        "algorithm.advantage": "gae_norm",
        "algorithm.gamma": 1,
        "algorithm.gae_lambda": 1,
        "algorithm.ppo_epochs": 1,
        "algorithm.entropy_coef": 0,
        "algorithm.clip_epsilon": 0.2,  # verl reads clip_ratio only where clip_ratio_low is null
        "algorithm.value_clip": 0.5,
        "algorithm.critic_warmup_steps": 2,
        "algorithm.kl_in": "reward",
        "algorithm.kl_estimator": "k1",
        "model.lora.alpha": 16,
        "model.freeze_vision": True,
        "rollout.name": "embedded",
    },
    "algorithm.adv_estimator=grpo rollout.n=4 algorithm.norm_adv_by_std_in_grpo=False actor.policy_loss.loss_mode=gspo "
    "actor.clip_ratio_low=null actor.clip_ratio=0.1 actor.optim.warmup_style=cosine "
    "actor.optim.lr_warmup_steps_ratio=0.1 reward_model.reward_manager=dapo "
    "custom_reward_function.path=mine.py +custom_reward_function.reward_kwargs.bonus=2 "
    "+reward_model.reward_kwargs={max_resp_len:512,overlong_buffer_cfg:{enable:true,len:128,penalty_factor:1.0}}": {
        "algorithm.advantage": "group",
        "algorithm.policy_loss": "gspo",
        "algorithm.clip_epsilon": 0.1,
        "algorithm.dual_clip": None,
        "algorithm.kl_coef": 0,
        "algorithm.overlong_fraction": 0.25,
        "optim.schedule": "cosine",
        "optim.warmup_steps": 6,
        "env.rewards": {"score": {"_target_": "mine.py:compute_score", "bonus": 2}},
    },
    "--config-name=ppo_megatron_trainer.yaml actor.megatron.tensor_model_parallel_size=2 algorithm.adv_estimator=rloo "
    "rollout.n=2 actor.optim.lr_decay_style=linear actor.optim.min_lr=5e-7 trainer.total_training_steps=7 "
    "rollout.val_kwargs.temperature=0.6 rollout.val_kwargs.n=4 data.filter_overlong_prompts=True rollout.name=sglang": {
        "backend.name": "megatron",
        "backend.tensor_parallel": 2,
        "algorithm.advantage": "leave_one_out",
        "optim.min_lr_ratio": 0.5,
        "trainer.total_steps": 7,
        "eval.samples_per_row": 4,
        "data.on_bad_row": "skip",
        "rollout.tensor_parallel": 2,
    },
}


@pytest.mark.parametrize("own", CASES, ids=["ppo", "gspo", "megatron"])
def test_keys_that_are_derived(tmp_path, own):
    verl = read_launch(None, overrides(f"{BASE} {rows(tmp_path / 'a.parquet')} {own}"))
    assert_holds(convert(verl, "run.sh").settings, CASES[own])


def test_all_that_we_lack_is_refused_at_once_and_nothing_is_written(tmp_path, capsys):
    lacking = overrides(
        "algorithm.adv_estimator=remax actor.loss_agg_mode=token-sum rollout.multi_turn.enable=True "
        "data.truncation=left data.max_prompt_length=long actor.ppo_mini_batch_size=3 algorithm.new_in_verl=1"
    )
    words = overrides(f"{BASE} {rows(tmp_path / 'a.parquet', 'openai/gsm8k')}")
    with pytest.raises(SystemExit, match="2"):
        main([*words, *lacking, "--out", str(tmp_path / "mine.yaml")])
    said = capsys.readouterr().err
    assert [one for one in [*lacking, "data_source openai/gsm8k"] if f"- {one}: " not in said] == []
    assert not (tmp_path / "mine.yaml").exists()


def test_a_file_is_replaced_only_on_request_and_holds_no_secret(tmp_path, capsys):
    (out := tmp_path / "mine.yaml").write_text("mine")
    own = "custom_reward_function.path=a.py +custom_reward_function.reward_kwargs.api_key=sk-0123456789abcdef"
    words = [*overrides(f"{BASE} {own} data.train_files=elsewhere.parquet"), "--out", str(out)]
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert out.read_text() == "mine" and "--overwrite" in capsys.readouterr().err
    main([*words, "--overwrite"])
    assert "epochs: 30" in out.read_text() and "could not be counted" in out.read_text()
    assert "sk-0123" not in out.read_text() + capsys.readouterr().out


def test_a_key_of_verl_on_our_command_line_gets_our_name():
    with pytest.raises(UserError, match="Here it is algorithm=NAME"):
        compose(["algorithm.adv_estimator=grpo"])
    assert "algorithm=NAME" in hint("adv_estimator") and "algorithm.group_size" in hint("actor_rollout_ref.rollout.n")
    assert "no effect" in hint("trainer.balance_batch") and "env=tools" in hint("rollout.multi_turn.enable")
    assert hint("optim.lrr") is None


def test_the_mapping_names_keys_that_we_have():
    assert {key.ours for key in KEYS.values()} - dict(dotted_items(asdict(Settings()))).keys() == {"env.rewards"}
