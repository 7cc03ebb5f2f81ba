import json
import sys

import pyarrow.parquet as pq
import pytest

from tests.helpers import colour_overrides
from vlm_rl.config import command
from vlm_rl.main import train
from vlm_rl.utils.secrets import without_secrets

SECRET = "Zq81xW7pLm42"


@pytest.mark.parametrize(
    "config",
    [
        {"api_key": SECRET},
        {"options": {"openaiKey": SECRET, "note": f"uses {SECRET}"}},
        {"clients": [{"access-token": SECRET}]},
        {"headers": {"X-Anything": SECRET}},
        {"credentials": ["me", SECRET]},
        {"url": f"https://me:{SECRET}@host/v1"},
        {"url": f"https://{SECRET}@host/v1"},
        {"url": f"postgres://me:a/{SECRET}@host/db"},
        {"train": ["a.parquet", f"s3://bucket/b.parquet?X-Amz-Signature={SECRET}&x=1"]},
        {"hook": f"https://host/services/T01/{SECRET}{SECRET}"},
        {"extra": f"Bearer {SECRET}"},
        {"anything": f"sk-{SECRET}{SECRET}"},
        [f"+env.rewards.own.password=first,{SECRET}"],
        [f"+env.rewards.own={{weight:1,token:{SECRET}}}"],
        [f"seed=1,+env.api_key=first,{SECRET},optim.lr=1"],
    ],
)
def test_a_secret_is_hidden_and_stays_so(config):
    hidden = without_secrets(config)
    assert SECRET not in json.dumps(hidden) and without_secrets(hidden) == hidden


def test_a_secret_from_the_environment_is_hidden_under_any_key(monkeypatch):
    monkeypatch.setenv("GRADER_TOKEN", SECRET)
    assert without_secrets({"login": SECRET}) == {"login": "(hidden)"}


def test_ordinary_settings_are_kept():
    config = {
        "data": {"image_key": "images", "train": "drawn://vqa/train?rows=72", "val": "owner/name@test"},
        "sampling": {"max_new_tokens": 12},
        "url": "http://localhost:8000/v1",
        "instruction": "Key: red is north. Basic rules apply.",
        "rewards": {"pass": {"_target_": "own.py:passes", "weight": 1, "api_key_env": "KEY", "eos_token": "</s>"}},
        "command": ["data.answer_key=solution", "+env.rewards.pass._target_=own.py:passes"],
    }
    assert without_secrets(config) == config


def leaky(reply, task, url, options):
    if task.row.index == 1:
        raise ConnectionError(f"{url} refused {options['password']}")
    return {"score": float(reply.token_ids[0] % 2), "asked": url}


def test_no_file_of_a_sweep_holds_a_secret_and_a_run_resumes_without_them(tiny, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    folder, own = tmp_path / "sweep", "+env.rewards.leaky"
    overrides = colour_overrides(tiny("qwen2_vl"), folder, "eval.num_episodes=-1", "trainer.groups_per_batch=8")
    overrides = list({item.partition("=")[0]: item for item in overrides}.values())
    overrides += [f"{own}._target_={__file__}:leaky", f"{own}.url='https://host/?token={SECRET}a'"]
    overrides += [f"{own}.options.password={SECRET}b", "tracking.wandb_project=p", "tracking.wandb_mode=offline"]
    monkeypatch.setattr(command, "log_to_console", lambda: None)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    for more in ([], ["optim.weight_decay=0.1", "++trainer.total_steps=3"]):
        for name in ("argv", "orig_argv"):
            monkeypatch.setattr(sys, name, ["main", "--multirun", *overrides, *more])
        command.run_command(train, "")

    files = [path for path in folder.rglob("*") if path.is_file() and "user_code" not in path.parts]
    assert {"multirun.yaml", "config_until_step_2.yaml", "events.jsonl", "report.html"} <= {one.name for one in files}
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    info = pq.read_table(folder / "0/episodes")["info"].to_pylist()
    assert "refused (hidden)" in str(info) and SECRET not in str(info)
