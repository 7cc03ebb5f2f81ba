"""Users' own code, as they would run it: the manual's examples, and each way of getting one wrong."""

import json
import re
import runpy
import shlex
import textwrap
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import vlm_rl
from tests.helpers import colour_overrides, read_metrics, train_colours
from tests.processes import ended, start_command
from vlm_rl.envs import BaseEnv
from vlm_rl.envs.voting import majority_vote
from vlm_rl.errors import UserError
from vlm_rl.models.trained import checkpoints_in
from vlm_rl.testing import try_advantage, try_env, try_loss, try_reward
from vlm_rl.types import Reply
from vlm_rl.utils import tagged_json

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()
EXAMPLES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
COMMANDS = re.findall(r"^python -m vlm_rl.main (.*)", PAGE, re.MULTILINE)


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in EXAMPLES.items():
        assert text.count("\n") < 29
        Path(name).write_text(text)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(text).lstrip())


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: re.findall(r"[:.](\w+)(?: |$)", command)[0])
def test_the_manuals_commands_train(tiny, command):
    env = re.search(r"recipe=([a-z]+)", command)[1]
    data = [f"data.{split}='drawn://{env}/{split}?rows=4'" for split in ("train", "val")]
    small = "model.max_pixels=3136 trainer.total_steps=2 eval.num_episodes=2 sampling.max_new_tokens=3 output_dir=run"
    vlm_rl.train([*shlex.split(command), *data, *small.split(), f"model.path={tiny('qwen2_vl')}"])
    assert [(step["reward/failed"], step["optim/skipped"]) for step in read_metrics("run")] == [(0, 0)] * 2
    assert {path.name for path in Path("run").glob("user_code/*")} == set(re.findall(r"\w+\.py", command))


@pytest.mark.parametrize("name", re.findall(r"def (test_\w+)", PAGE))
def test_the_manuals_tests_pass(name):
    assert runpy.run_path("test_mine.py")[name]() is None


LOSS, ADVANTAGE = "algorithm.policy_loss=my.py:hook", "algorithm.advantage=my.py:hook"
VIEW, REWARD = "+algorithm.views.mine.images=my.py:hook", "+env.rewards.mine._target_=my.py:hook"
SOUND = {
    LOSS: ("batch", "-batch.logprobs"),
    ADVANTAGE: ("rewards, group", "rewards"),
    VIEW: ("image, rng", "image"),
    REWARD: ("replies, task", "[0] * len(replies)"),
}


@pytest.mark.parametrize(
    ("override", "faulty", "message"),
    [
        (LOSS, "batch.views['absent']", r"KeyError: 'absent' \(my.py, line 5\). Expected a tensor"),
        (LOSS, "torch.stack([])", r"RuntimeError: .* \(my.py, line 5\)"),
        (LOSS, "batch.logprobs.mean()", r"hook \(my.py, line 3\) returned a tensor of shape \[\] for \d+ tokens"),
        (LOSS, "None", "returned None"),
        (LOSS, "batch.logprobs.log()", "NaN or infinity"),
        (LOSS, "batch.logprobs.detach()", "no gradient"),
        (LOSS, "(batch.logprobs - batch.old_logprobs).sqrt()", "gradient that is NaN"),
        (LOSS, "batch.logprobs.exp().add_(1)", "cannot be differentiated"),
        (LOSS, "batch.logprobs, {'grad_norm': 1}", "a name of its own"),
        (LOSS, "batch.logprobs, {'few': batch.logprobs[:2]}", "as the metric few"),
        (ADVANTAGE, "rewards.mean()", r"line 3\) returned a tensor of shape \[\] for 5 rewards. Expected"),
        (ADVANTAGE, "rewards[1:]", "for 5 rewards"),
        (ADVANTAGE, "[torch.ones(9)] * 5", "for an episode of"),
        (ADVANTAGE, "rewards * torch.nan", "NaN or infinity for the rewards"),
        (VIEW, "image.size", r"line 3\) returned a tuple of 2. Expected a PIL image"),
        (VIEW, "image.resize((1.5, 1))", r"TypeError: .* \(my.py, line 5\)"),
        (REWARD, "1.0", r"line 3\) returned 1.0 for 5 replies. Expected a list"),
    ],
)
def test_a_faulty_hook_is_named_and_the_finished_step_is_saved(tiny, tmp_path, override, faulty, message):
    arguments, sound = SOUND[override]
    body = f"    if Path('run/metrics.jsonl').read_text():\n        return {faulty}\n    return {sound}\n"
    write("my.py", f"import torch\nfrom pathlib import Path\ndef hook({arguments}):\n{body}")
    with pytest.raises(UserError, match=message):
        train_colours(tiny("qwen2_vl"), tmp_path / "run", "algorithm=grpo", override)
    assert list(checkpoints_in(tmp_path / "run")) == [1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.policy_loss=my_loss.py:trust_region +algorithm.loss_options.bta=1", "Did you mean beta"),
        ("algorithm.policy_loss=my_loss.py:trust_region algorithm.loss_options.beta=1", "with a plus sign"),
        ("algorithm.policy_loss=my_advantage.py:by_rank", r"add \+algorithm.loss_options.group"),
        ("algorithm.policy_loss=trust_region", "or name your own as FILE.py:NAME"),
        ("algorithm.advantage=my_view.py:absent", "has no function or class absent"),
        ("+algorithm.loss_options.beta=1", "beta is not an option of clip"),
        ("+algorithm.advantage_options.power=1", "would be ignored"),
        ("+algorithm.views.a.gradient=true", "changes nothing"),
        ("+algorithm.views.a.image=my_view.py:blurred", "not a key of a view"),
        ("+algorithm.views.a.images=my_callback.py:BestSoFar", r"is called with \(image, rng\)"),
        ("+algorithm.views.a.model=reference +algorithm.views.a.gradient=true", "for views of the policy"),
        ("algorithm=distill", "set algorithm.teacher"),
        ("algorithm=distill algorithm.teacher=./absent", "algorithm.teacher=./absent is not a folder"),
        ("algorithm=gspo algorithm.teacher=x", "algorithm.teacher=x would be ignored"),
        ("algorithm=papo +algorithm.loss_options.masked_entropy_coef=0.1", "masked.gradient=true"),
        ("+trainer.callbacks.a=my_callback.py:BestSoFar", "is not a callback"),
        ("+trainer.callbacks.a._target_=wrong.py:Misnamed", "on_step_end would never be called"),
        ("+trainer.callbacks.a._target_=wrong.py:Short", r"line 4\) takes \(step\), but is called with"),
        ("+trainer.callbacks.a._target_=wrong.py:Unsaved", "cannot be saved: it holds a object"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(tiny, tmp_path, monkeypatch, overrides, message):
    write(
        "wrong.py",
        """
        class Misnamed:
            def on_step_end(self, step, metrics, groups): ...
        class Short:
            def on_step(self, step): ...
        class Unsaved:
            def on_save(self, step, folder): ...
            def state_dict(self): return [object()]
            def load_state_dict(self, state): ...
        """,
    )
    monkeypatch.delattr("vlm_rl.models.loading.ModelLoader.load_model")
    with pytest.raises(UserError, match=message):
        train_colours(tiny("qwen2_vl"), tmp_path / "run", *overrides.split())


@pytest.mark.parametrize("name", ["ppo", "sapo", "dapo", "papo", "sft"])
def test_a_users_loss_goes_on_any_algorithm_and_trains_tied_groups_too(name):
    trial = try_loss(lambda batch: -batch.entropy, [f"algorithm={name}", f"algorithm.group_size={2 - (name == 'sft')}"])
    assert all(step["grad_norm"] > 0 for step in trial.metrics)


def test_a_run_keeps_its_files_and_an_edit_is_read_and_named(tiny, tmp_path, caplog):
    write("mine/reward.py", "import value\ndef score(reply, task):\n    from deep import er\n    return value.V + er.V")
    write("mine/value.py", "V = 1")
    write("mine/deep/er.py", "V = 10")
    write("mine/unused.py", "")
    write("other/reward.py", "from value import V\ndef score(reply, task):\n    return V")
    write("other/value.py", "V = 7")
    parts = [f"+env.rewards.{name}._target_={name}/reward.py:score" for name in ("mine", "other")]
    train_colours(tiny("qwen2_vl"), tmp_path / "run", *parts, "trainer.total_steps=1")
    write("mine/value.py", "V = 2")
    write("mine/deep/er.py", "V = 20")
    metrics = train_colours(tiny("qwen2_vl"), tmp_path / "run", *parts)
    assert [(step["reward/mine"], step["reward/other"]) for step in metrics] == [(11, 7), (22, 7)]
    assert "Changed since step 1, and used as it is now: value.py, deep/er.py" in caplog.text
    copies = {str(path.relative_to("run/user_code")) for path in Path("run/user_code").rglob("*.py")}
    assert copies >= {"reward.py", "value.py", "deep/er.py", "other/reward.py", "other/value.py", "tests/helpers.py"}
    assert "unused.py" not in copies and Path("run/user_code_until_step_1/value.py").read_text() == "V = 1"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_file_may_start_process_pools(tiny, tmp_path, ranks):
    write("mine/arithmetic.py", "def double(x):\n    return 2 * x")
    write(
        "mine/pools.py",
        """
        import time
        from concurrent.futures import ProcessPoolExecutor
        from functools import cache
        from multiprocessing.context import ForkContext, SpawnContext
        import arithmetic
        from vlm_rl.utils.collectives import world_size

        def work(x):
            return arithmetic.double(x)

        @cache
        def left_open():
            return ProcessPoolExecutor(1, SpawnContext())

        def score(replies, task):
            with ForkContext().Pool(1) as pool:
                assert pool.apply(work, [1]) == 2
                pool.apply_async(time.sleep, [600]).wait(0.1)
            pool = left_open() if world_size() > 1 else left_open.__wrapped__()
            scores = list(pool.map(work, [3] * len(replies)))
            if world_size() == 1:  # this test's own way to start a command would wait for it
                pool.shutdown()
            return scores
        """,
    )
    overrides = ["+env.rewards.mine._target_=mine/pools.py:score", f"nproc={ranks}", "+env.call_timeout=60"]
    arguments = colour_overrides(tiny("qwen2_vl"), tmp_path / "run", *overrides)
    assert ended(start_command(arguments, tmp_path / "output")) == 0, (tmp_path / "output").read_text()
    assert [step["reward/mine"] for step in read_metrics("run")] == [6, 6]


def test_callbacks_are_told_of_each_event_and_a_fault_in_one_loses_no_step(tiny, tmp_path):
    write(
        "mine.py",
        """
        class Notes:
            def note(self, text):
                with open("notes", "a") as file:
                    print(text, file=file)
            def on_step(self, step, metrics, groups):
                self.note(f"step {step} {len(groups)} {'reward/mean' in metrics}")
                metrics["mine"] = 1 / (3 - step)
            def on_eval(self, step, results):
                self.note(f"eval {step} {results['episodes']}")
            def on_save(self, step, folder):
                self.note(f"save {step} {(folder / 'state.json').exists()}")
        """,
    )
    more = "trainer.total_steps=4 eval.num_episodes=2 trainer.eval_interval=2 trainer.checkpoint_interval=2"
    with pytest.raises(UserError, match=r"notes.on_step raised ZeroDivisionError.* \(mine.py, line 7\)"):
        train_colours(
            tiny("qwen2_vl"), tmp_path / "run", "+trainer.callbacks.notes._target_=mine.py:Notes", *more.split()
        )
    expected = "eval 0 2,step 1 2 True,step 2 2 True,save 2 True,eval 2 2,step 3 2 True,save 3 True"
    assert Path("notes").read_text().splitlines() == expected.split(",")
    assert [step.get("mine") for step in read_metrics("run")] == [0.5, 1, None]


def test_a_callbacks_state_comes_back_as_it_was():
    plain = {1: (2, {3}), "a": [Counter("aab"), deque([1.5], 4), None, float("inf")], ("k",): {"tuple": True}}
    state = [plain, np.eye(2, dtype="f4"), torch.tensor([[1.5, 2]], dtype=torch.bfloat16)]
    back = tagged_json.decode(json.loads(json.dumps(tagged_json.encode(state))))
    assert repr(back) == repr(state)


def test_a_group_reward_adds_to_the_others_and_skips_failed_episodes(tiny, tmp_path):
    write(
        "mine.py",
        """
        def odd_fails(reply, task):
            return 1 / (reply.token_ids[0] % 4 != 1)
        def place(replies, task):
            return [{"score": number, "of": len(replies)} for number in range(len(replies))]
        """,
    )
    parts = [f"+env.rewards.{name}._target_=mine.py:{name}" for name in ("odd_fails", "place")]
    more = ["env.rewards.colour=null", "+env.rewards.place.weight=10", "algorithm.group_size=8"]
    train_colours(tiny("qwen2_vl"), tmp_path / "run", *parts, *more)
    rows = [row for row in pq.read_table("run/episodes").to_pylist() if (row["step"], row["slot"]) == (1, 0)]
    scored = [row["reward"] for row in rows if row["reward"] is not None]
    assert 1 < len(scored) < 8 and scored == [1 + 10 * number for number in range(len(scored))]
    assert "ZeroDivisionError" in Path("run/events.jsonl").read_text()


def test_a_majority_is_of_answers_and_not_of_silence():
    replies = [
        Reply("Red."),
        Reply("<answer>red</answer>"),
        Reply("blue"),
        Reply("red", truncated=True),
        *[Reply("")] * 3,
    ]
    assert majority_vote(replies, None) == [1, 1, 0, 0, 0, 0, 0]
    assert majority_vote(replies[-3:], None) == [0, 0, 0]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3", "llava"])
def test_a_reward_reads_the_size_that_the_model_saw(tiny, family):
    from tests.reference import Reference

    overrides = [f"model.path={tiny(family)}", "model.max_pixels=null", "trainer.total_steps=1"]
    group = try_reward(lambda reply, task: reply.image_sizes[0][0], overrides).groups[0]
    inputs = Reference(tiny(family)).inputs(group.messages)
    if "image_grid_thw" in inputs:
        height, width = (14 * inputs["image_grid_thw"][0, 1:]).tolist()
    else:
        rows, columns = group.prompt.images[0].grid if family == "idefics3" else (1, 1)
        height, width = np.multiply(inputs["pixel_values"].shape[-2:], (max(rows, 1), max(columns, 1)))
    assert group.episodes[0].turns[0].reply.image_sizes == ((width, height),) != (group.task.row.images[0].size,)
    assert group.episodes[0].reward == width


def test_a_trial_reaches_later_turns_and_raises_for_a_failed_episode():
    class Twice(BaseEnv):
        def __init__(self, divisor):
            self.divisor = divisor

        def step(self, state, reply):
            return None, "Again.", 1 / self.divisor if state is None else 0, state is None, {}

    assert try_env(Twice, divisor=2).metrics[0]["reward/max"] == 0.5
    with pytest.raises(UserError, match=r"Twice.step: ZeroDivisionError.*test_extending.py, line"):
        try_env(Twice(0))


def test_a_trial_finds_an_advantage_that_divides_by_no_spread():
    with pytest.raises(UserError, match="NaN or infinity for the rewards"):
        try_advantage(lambda rewards, group: (rewards - rewards.mean()) / rewards.std())
