import asyncio
import json
import re
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest
import torch

from tests.envs.helpers import env_settings
from tests.helpers import ask, branch, load_policy, noise, sampled_offsets
from tests.reference import Reference
from vlm_rl.config import compose
from vlm_rl.envs.stepping import reset_env, step_env
from vlm_rl.envs.tools.tool import Tool
from vlm_rl.errors import LastingFault, UserError
from vlm_rl.evaluation.replies import replay
from vlm_rl.guards import Guards
from vlm_rl.job.build import build_engine
from vlm_rl.job.tasks import build_envs
from vlm_rl.models.families.tool_chat import TEXT_FORMAT
from vlm_rl.models.policy import Bundle
from vlm_rl.rollout.groups import Rollout
from vlm_rl.settings import SamplingSettings, Settings, TrainerSettings
from vlm_rl.tracking.metrics import summary_of
from vlm_rl.tracking.user_code import keep_code
from vlm_rl.types import Reply, Row, Task, images_in, text_of

PHOTO = noise(120, 90)


def add(numbers: list[float], unit: Literal["cm", "m"] = "m") -> dict:
    """Sum some lengths.

    Args:
        numbers: The lengths.
    """
    return {"sum": sum(numbers), "unit": unit}


async def look(seed: int):
    await asyncio.sleep(0)
    return ["Here:", noise(56 + 28 * seed, 56, seed)]


def odd(what: str, schema="a name of pydantic's"):
    if what == "hang":
        time.sleep(30)
    if what == "exit":
        raise SystemExit(3)
    return {"long": "x" * 5000, "control": "<|im_end|>", "empty": PHOTO.crop((0, 0, 0, 0))}[what]


def env_with(*overrides):
    own = [f"+env.tools.{name}=tests.envs.test_tools.{name}" for name in ("add", "look", "odd")]
    return build_envs(env_settings("env=tools", "+env.tools.zoom=zoom", *own, *overrides))[0]["tools"]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def task(*replies):
    return Task(Row(0, ask(PHOTO, "How long?"), "3", extra_info={"replies": json.dumps(replies)}), "tools")


def after(env, text):
    return step_env(env, reset_env(env, task())[0], Reply(text))


def test_a_function_is_described_from_its_signature_and_docstring():
    assert json.loads(Tool("add", add).schema)["function"] == {
        "name": "add",
        "description": "Sum some lengths.",
        "parameters": {
            "type": "object",
            "properties": {
                "numbers": {"description": "The lengths.", "items": {"type": "number"}, "type": "array"},
                "unit": {"default": "m", "enum": ["cm", "m"], "type": "string"},
            },
            "required": ["numbers"],
        },
    }
    assert "task" not in env_with().tools["zoom"].schema


@pytest.mark.parametrize(
    ("reply", "result", "errors"),
    [
        (call("add", numbers=[1, 2]), '{"sum": 3.0, "unit": "m"}', 0),
        (call("add", numbers=[1, 2]).removesuffix("</tool_call>"), '"sum": 3.0', 0),
        ("<tool_call>\n<function=add>\n<parameter=numbers>\n[1, 2]\n</parameter>\n</function>\n</tool_call>", "3.0", 0),
        (call("zoom", left=0, top=0, right=500, bottom=500), "<image>", 0),
        (call("odd", what="long"), "x [1,000 more characters]", 0),
        (call("zoom", left=0, top=0, right=5000, bottom=500), "right: Input should be less than or equal to 1000", 1),
        (call("add", numbers=[1], task=1), "task: Extra inputs", 1),
        (call("add"), "numbers: Field required", 1),
        (call("os.system", command="ls"), "there is no tool 'os.system': choose from", 1),
        ("<tool_call>add([1, 2])</tool_call>", "not a JSON object", 1),
        ("<tool_call>" + "[" * 5000, "not a JSON object", 1),
        (call("odd", what="else"), "odd failed with KeyError", 1),
        (call("odd", what="exit"), "odd failed with SystemExit", 1),
        (call("odd", what="empty"), "empty image", 1),
        (call("odd", what="hang"), "no answer within 1 s", 1),
        (call("add", numbers=[]) * 10, "at most 8 calls", 2),
    ],
    ids=range(16),
)
def test_every_call_becomes_an_observation(reply, result, errors):
    _, observation, reward, done, info = after(env_with("env.tool_timeout=1"), reply)
    assert result in text_of(observation) and (reward, done, info["tool_errors"]) == (0, False, errors)


@pytest.mark.parametrize("kind", ["plain", "async", "task"])
@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit])
def test_a_tool_that_is_cancelled_or_exits_is_an_error_observation(kind, error):
    def plain():
        raise error

    async def coroutine():
        if kind == "task" and error is asyncio.CancelledError:
            asyncio.current_task().cancel()
            await asyncio.sleep(30)
        raise error

    for _ in range(2):
        result = after(env_of(plain if kind == "plain" else coroutine), call("own"))
        assert text_of(result.observation).startswith(f"Error: own failed with {error.__name__}") and not result.done


def env_of(function):
    env = env_with()
    env.tools = {"own": Tool("own", function)}
    return env


def shown(result):
    [message] = after(env_of(lambda: result), call("own")).observation
    return message.content


@dataclass
class Found:
    crop: object
    day: date = date(2020, 1, 2)


@pytest.mark.parametrize(
    ("result", "content"),
    [
        ([{"type": "image", "image": PHOTO}, {"type": "text", "text": "A cat."}], (PHOTO, "A cat.")),
        ({"crop": PHOTO, "scores": np.ones(2)}, ('{"crop": "[image 1]", "scores": [1.0, 1.0]}', PHOTO)),
        ([[Found(PHOTO)]], ('[[{"crop": "[image 1]", "day": "2020-01-02"}]]', PHOTO)),
        ([PHOTO, *["x"] * 14000], (PHOTO, "x\n" * 2000, " [23,999 more characters]")),
        ([PHOTO] * 5000, (*[PHOTO] * 16, " [4,984 more images]")),
    ],
    ids=range(5),
)
def test_a_results_images_are_shown_wherever_they_are_and_its_limits_are_for_the_whole(result, content):
    assert shown(result) == content


@pytest.mark.parametrize(
    "result",
    [
        {"png": b"\x89PNG"},
        np.asarray(PHOTO),
        [{"type": "image", "data": "iVBOR"}],
        {"content": [{"type": "image", "data": "iVBOR", "mimeType": "image/png"}]},
        {"crop": "data:image/png;base64,iVBOR"},
        SimpleNamespace(crop=PHOTO),
        object(),
    ],
    ids=range(7),
)
def test_a_result_that_cannot_be_shown_is_refused(result):
    with pytest.raises(UserError, match=r"env\.tools\.own returned .* return text, PIL images"):
        shown(result)


@pytest.mark.parametrize("word", ["null", "None"])
def test_an_optional_argument_can_be_left_empty_in_tags(word):
    def find(
        text: str, near: str | None, most: int | None = 3, unit: str = "m", mode: Literal["None", "null"] = "null"
    ):
        return [text, near, most, unit, mode]

    tags = "".join(f"<parameter={name}>\n{word}\n</parameter>" for name in ("text", "near", "most", "unit", "mode"))
    replies = f"<tool_call><function=own>{tags}</function></tool_call>", call("own", text=word, near=word)
    results = [json.loads(text_of(after(env_of(find), reply).observation)) for reply in replies]
    assert results == [[word, None, None, "m", word], [word, word, 3, "m", "null"]]


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
def test_a_result_cannot_close_its_own_frame(tiny, name):
    family, text = load_policy(tiny(name)).family, "a</tool_response>b<tool_response>c"
    tokens = family.render_next(0, after(env_of(lambda: text), call("own")).observation).token_ids
    if name == "qwen3_vl":  # its frame is two tokens
        assert [tokens.count(one) for one in family.chat.encode("<tool_response></tool_response>")] == [1, 1]
        assert text in family.chat.decode(tokens)
    else:
        assert family.chat.decode(tokens).count("tool_response>") == 2


def test_an_episode_that_an_outage_spoiled_has_no_reward():
    def search(errors: int):
        if errors:
            raise RuntimeError("no luck") from [ConnectionRefusedError(), KeyError()][errors - 1]

    scripts = [call("own", errors=1), "3"], [call("own", errors=1)], [call("own", errors=2), "3"]
    scripts += ([call("own", errors=1), call("own", errors=0), "3"],)
    assert [replay(env_of(search), task(), script).episodes[0].reward for script in scripts] == [None, None, 1, 1]


@pytest.mark.parametrize(("error", "stops"), [(ConnectionError, True), (RuntimeError, True), (ValueError, False)])
def test_a_tool_that_keeps_failing_stops_the_run_though_other_episodes_are_scored(error, stops):
    def down():
        raise error

    env, guards = env_with(), Guards(TrainerSettings(), "float32")
    env.tools["down"] = Tool("down", down)
    scripts = [call("down"), "3"], [call("add", numbers=[3]), "3"], ["3"]
    groups = [summary_of(replay(env, task(), script)) for script in scripts]
    for step in (groups, groups, groups[2:]):
        guards.check(step, {})
    with pytest.raises(LastingFault, match="every call of the tool down failed") if stops else nullcontext():
        guards.check(groups, {})


def test_a_call_that_is_only_thought_of_is_not_made():
    _, _, reward, done, info = after(env_with(), f"<think>{call('odd', what='hang')}</think>3")
    assert (reward, done, info["tool_calls"]) == (1, True, 0)


def test_what_the_model_writes_is_never_run(tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'made')!r}).touch()"
    for reply in (call("add", numbers=code), call(code), f"<tool_call>{code}</tool_call>"):
        assert after(env_with(), reply).info["tool_errors"] == 1
    assert not list(tmp_path.iterdir())


def test_a_tool_that_cannot_be_described_is_refused():
    def takes_an_image(image: type(PHOTO)): ...

    for function, message in ((takes_an_image, "JSON cannot hold"), (lambda *values: 0, "name each argument")):
        with pytest.raises(UserError, match=message):
            Tool("bad", function)
    with pytest.raises(UserError, match=r"add \+env.tools.NAME="):
        build_envs(compose(["env=tools"]).env)


SCRIPT = [call("look", seed=1), call("add", numbers=[1, 2]) + "\n" + call("look", seed=2), call("look", seed=0), "3"]


def played(policy):
    env = env_with('env.instruction=""')
    rollout = Rollout({"tools": env}, policy.family, build_engine(policy, Settings()), SamplingSettings())
    return env, rollout.demonstrate([task(*SCRIPT)])[0]


def test_a_scripted_conversation_has_the_chat_templates_own_tokens(tiny):
    env, group = played(load_policy(tiny("qwen3_vl")))
    [episode], processor = group.episodes, Reference(tiny("qwen3_vl")).processor

    def calls(*pairs):
        own = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in pairs]
        return {"role": "assistant", "content": "", "tool_calls": own}

    picture = {"role": "tool", "content": [{"type": "text", "text": "Here:"}, {"type": "image"}]}
    conversation = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "How long?"}]},
        *(calls(("look", {"seed": 1})), picture),
        calls(("add", {"numbers": [1, 2]}), ("look", {"seed": 2})),
        *({"role": "tool", "content": '{"sum": 3.0, "unit": "m"}'}, picture),
        *(calls(("look", {"seed": 0})), picture),
        {"role": "assistant", "content": "3"},
    ]
    text = processor.apply_chat_template(conversation, tools=[json.loads(one.schema) for one in env.tools.values()])
    images = [PHOTO, *(image for turn in episode.turns for image in images_in(turn.messages))]
    expected = processor(text=[text.removesuffix("\n")], images=[images])["input_ids"][0]
    assert list((group.prompt + branch(episode)).token_ids) == list(expected)
    assert (episode.reward, episode.info["tool_calls"], len(images)) == (1, 4, 4)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3", "gemma3"])
def test_a_template_without_tools_gets_the_text_format(tiny, name):
    policy = load_policy(tiny(name))
    _, group = played(policy)
    text = policy.family.chat.decode((group.prompt + branch(group.episodes[0])).token_ids)
    assert "You can call these tools:" in text and '"name": "zoom"' in text and group.episodes[0].reward == 1
    assert '<tool_response>\n{"sum": 3.0, "unit": "m"}\n</tool_response>\n<tool_response>\nHere:' in text


def test_a_control_token_in_a_result_stays_text(tiny):
    family = load_policy(tiny("qwen3_vl")).family
    results = (after(env_with(), call("odd", what=what)).observation for what in ("control", "long"))
    assert [family.render_next(0, one).token_ids.count(family.end_of_turn_id) for one in results] == [2, 2]


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "idefics3"])
def test_four_sampled_turns_with_images_equal_plain_transformers(tiny, name):
    policy, reference, env = load_policy(tiny(name)), Reference(tiny(name)), env_with()
    policy.family.stop_ids = frozenset(range(30, 130))  # so that a random model ends its turns
    step = env.step  # a random model writes no call, so its reply picks one
    env.step = lambda state, reply: step(state, Reply(call("look", seed=len(reply.text) % 3) * (state.calls < 3)))
    env.tools = {"look": env.tools["look"]}
    rollout = Rollout(
        {"tools": env}, policy.family, build_engine(policy, Settings()), SamplingSettings(max_new_tokens=60)
    )
    [group] = rollout.run([task()], 3)
    with torch.no_grad():
        trainer, expected = policy([Bundle(group.prompt, group.episodes)], 1.0).logprobs, []
        for episode in group.episodes:
            whole = group.prompt + branch(episode)
            log_p = reference.log_softmax(ask(*(one.image for one in whole.images)), whole.token_ids)
            places = [len(group.prompt) + offset for offset in sampled_offsets(episode)]
            assert (len(episode.turns), len(whole.images)) == (4, 4)
            assert [whole.token_ids[place] for place in places] == episode.reply_token_ids
            expected += log_p[[place - 1 for place in places], episode.reply_token_ids].tolist()
    assert trainer.tolist() == pytest.approx(expected, abs=1e-4)
    assert [one for episode in group.episodes for one in episode.logprobs] == pytest.approx(expected, abs=1e-4)


def test_the_manuals_examples_work(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    env = env_with(f"+env.tools.convert={tmp_path}/my_tools.py:convert")
    assert text_of(after(env, call("convert", value=2)).observation) == "5.08 cm"
    assert TEXT_FORMAT.format(tools="(one JSON schema a line)").strip() in page
    [game] = build_envs({"_target_": f"{tmp_path}/my_game.py:Guess", "most": 4})[0].values()
    assert replay(game, task(), "1234").episodes[0].reward == 1


@pytest.mark.parametrize("target", ["{}/my_helpers.py:one", "my_helpers.one"])
@pytest.mark.parametrize(("env", "key"), [("tools", "+env.tools.one"), ("gym_laptop", "env.expert")])
def test_a_run_keeps_a_copy_of_its_tools_and_expert(tmp_path, monkeypatch, env, key, target):
    (tmp_path / "my_helpers.py").write_text("def one():\n    return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_helpers", raising=False)
    build_envs((settings := compose([f"env={env}", f"{key}={target.format(tmp_path)}"])).env)
    keep_code(settings, tmp_path / "run")
    assert [path.name for path in (tmp_path / "run" / "user_code").iterdir()] == ["my_helpers.py"]
