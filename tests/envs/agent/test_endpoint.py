"""What a program is answered, and what becomes of its episode. The engine is scripted, and the rest is real."""

import base64
import json
import logging
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from functools import cache
from io import BytesIO
from urllib.parse import urlparse

import openai
import pytest
from PIL import Image

from tests.envs.agent.programs import client_of
from tests.helpers import load_policy, noise
from vlm_rl.envs.agent import image_part
from vlm_rl.errors import UserError
from vlm_rl.job.build import build_engine
from vlm_rl.job.tasks import build_envs
from vlm_rl.rollout.engine import Completion, Engine
from vlm_rl.rollout.groups import Rollout
from vlm_rl.settings import SamplingSettings, Settings
from vlm_rl.types import Row, Task

HERE = "tests.envs.agent.test_endpoint"
THINKS = "qwen3_5_think"  # a published template, whose tool calls are tags
HELLO = [{"role": "user", "content": "Hello."}]
PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer"}, "label": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "click", "description": "Click.", "parameters": PARAMETERS}}]


def program(task, endpoint):
    return task.row.ground_truth(endpoint)


def create(endpoint, messages=HELLO, **options):
    return client_of(endpoint).chat.completions.create(model=endpoint.model, messages=messages, **options)


class Says(Engine):
    """Spells its reply one character at a time, as the tokenizer would not, and keeps each context."""

    def __init__(self, family, text):
        self.family, self.contexts, self.batches = family, [], []
        self.token_ids = (*(id_ for one in text for id_ in family.chat.encode(one)), family.end_of_turn_id)

    def generate(self, requests, sampling):
        self.contexts += [one.prompt + sample.history for one in requests for sample in one.samples]
        self.batches.append(sum(len(one.samples) for one in requests))
        return [[Completion(self.token_ids, (0.0,) * len(self.token_ids)) for _ in one.samples] for one in requests]

    def sync_weights(self, source=None):
        pass


@pytest.fixture(scope="module")
def play(tiny):
    policy_of = cache(lambda name: load_policy(tiny("qwen3_5", chat_template=name) if name == THINKS else tiny(name)))

    def play(*functions, says="Hi", family="qwen2_5_vl", group_size=1, sampling=None, system_prompt="", **options):
        """The episodes of a row for each function, and the engine. With `says=None`, the model samples."""
        policy = policy_of(family)
        engine = build_engine(policy, Settings()) if says is None else Says(policy.family, says)
        envs, _ = build_envs({"_target_": "vlm_rl.envs.agent.AgentEnv", "program": f"{HERE}.program", **options})
        rows = [Row(index, (), one, system_prompt=system_prompt) for index, one in enumerate(functions)]
        rollout = Rollout(envs, policy.family, engine, sampling or SamplingSettings())
        groups = rollout.run([Task(row, "agent") for row in rows], group_size)
        return [episode for group in groups for episode in group.episodes], engine

    return play


def assert_succeeded(episodes):
    assert [(one.info.get("error"), one.reward) for one in episodes] == [(None, 1)] * len(episodes)


def holds(tokens, part):
    return any(tokens[start : start + len(part)] == part for start in range(len(tokens)))


def huge_image():
    Image.new("1", (11_000, 10_000)).save(file := BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_requests_are_refused_in_openais_form_and_are_no_turns(play, tmp_path):
    endpoints, both = [], threading.Barrier(2)
    noise(8, 8).save(file := tmp_path / "own.png")

    def refused(status, message, endpoint, key=None, **options):
        client = client_of(endpoint).with_options(api_key=key or endpoint.api_key)
        with pytest.raises(openai.APIStatusError, match=message) as caught:
            client.chat.completions.create(**{"model": "", "messages": HELLO, **options})
        assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")

    def other(endpoint):
        endpoints.append(endpoint)
        both.wait()
        return bool(create(endpoint))

    def tries(endpoint):
        def showing(url):
            return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

        both.wait()
        refused(401, "not this episode's", endpoint, key="sk-wrong")
        refused(401, "not this episode's", endpoint, key=endpoints[0].api_key)
        for url in (f"{endpoint.base_url}/models", file.as_uri(), str(file)):
            refused(400, "opens no address or file", endpoint, messages=showing(url))
        refused(400, "damaged", endpoint, messages=showing("data:image/png;base64,AAAA"))
        refused(400, "100,000,000 pixels", endpoint, messages=showing(huge_image()))
        refused(413, r"env\.max_request_mb", endpoint, messages=[{"role": "user", "content": "x" * 3 * 2**20}])
        refused(400, "cannot honour n", endpoint, n=2)
        refused(400, "cannot honour response_format", endpoint, response_format={"type": "json_object"})
        refused(400, "tool_choice", endpoint, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "x"}})
        refused(400, "messages", endpoint, messages=[])
        return bool(create(endpoint, n=1, user="me")) and client_of(endpoint).models.list().data[0].id == endpoint.model

    episodes, _ = play(other, tries, max_request_mb=1)
    assert_succeeded(episodes)
    assert [len(one.turns) for one in episodes] == [1, 1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("qwen2_5_vl", '{"arguments":{"x":3,"label":"7"},"name":"click"}'),
        (
            THINKS,
            "<function=click>\n<parameter=x>\n3\n</parameter>\n<parameter=label>\n7\n</parameter>\n</function>",
        ),
    ],
)
def test_a_tool_call_is_read_and_keeps_its_sampled_tokens(play, family, call, stream):
    thought = "So.\n</think>\n\n" * (family == THINKS)
    if thought:
        pytest.importorskip("trl")

    def calls(endpoint):
        if stream:
            with client_of(endpoint).chat.completions.stream(model="", messages=HELLO, tools=TOOLS) as events:
                [choice] = events.get_final_completion().choices
        else:
            [choice] = create(endpoint, tools=TOOLS).choices
        [made] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content[-6:]) == ("tool_calls", "There.")
        assert (made.function.name, json.loads(made.function.arguments)) == ("click", {"x": 3, "label": "7"})
        made.function.arguments = json.dumps(json.loads(made.function.arguments), indent=1, sort_keys=True)
        result = {"role": "tool", "tool_call_id": made.id, "content": "Clicked."}
        create(endpoint, [*HELLO, choice.message, result], tools=TOOLS)
        made.function.arguments = '{"x": 4}'  # which the model never said
        return bool(create(endpoint, [*HELLO, choice.message, result], tools=TOOLS))

    [episode], engine = play(calls, says=f"{thought}There.\n<tool_call>\n{call}\n</tool_call>", family=family)
    assert_succeeded([episode])
    first, second, third = (one.token_ids for one in engine.contexts)
    assert second[: len(first) + len(engine.token_ids)] == first + engine.token_ids
    written = "<parameter=x>\n4\n</parameter>" if thought else '{"name": "click", "arguments": {"x": 4}}'
    assert written in engine.family.chat.decode(third) and "Clicked." in engine.family.chat.decode(second)


def test_a_reply_that_comes_back_cut_or_added_to_keeps_the_tokens_that_still_spell_it(play):
    def edits(endpoint):
        said = create(endpoint, stop="STOP").choices[0].message.content
        assert said == "go <think> on "
        for text in (said, f"{said}\nand <|im_end|>"):
            create(endpoint, [*HELLO, {"role": "assistant", "content": text}, *HELLO])
        return 1

    episodes, engine = play(edits, says="go <think> on STOP", system_prompt="Be brief.")
    assert_succeeded(episodes)
    cut, longer = (one.token_ids for one in engine.contexts[1:])
    chat, kept = engine.family.chat, engine.token_ids[: len("go <think> on")]
    assert holds(cut, (*kept, engine.family.end_of_turn_id)) and chat.decode(cut).count("Be brief.") == 1
    assert holds(longer, kept) and "on \nand <|im_end|>" in chat.decode(longer) and "STOP" not in chat.decode(longer)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_each_request_has_its_own_stop_strings_and_length(play, family, caplog, monkeypatch):
    letters = list("abcdefghijklmnop")

    def stops(endpoint):
        [choice] = create(endpoint, stop=letters, temperature=0.2).choices
        return choice.finish_reason == "stop" and not set(choice.message.content) & set(letters)

    def limits(endpoint):
        long = create(endpoint, max_tokens=999, temperature=0.2, top_p=1)
        short = create(endpoint, max_completion_tokens=2)
        assert set(long.choices[0].message.content) & set(letters) and short.usage.prompt_tokens > 0
        assert (long.usage.completion_tokens, short.usage.completion_tokens) == (40, 2)
        return long.choices[0].finish_reason == short.choices[0].finish_reason == "length"

    monkeypatch.setattr(logging.getLogger("vlm_rl"), "propagate", True)
    episodes, _ = play(stops, limits, says=None, family=family, sampling=SamplingSettings(max_new_tokens=40))
    assert_succeeded(episodes)
    assert [(one.stop_reason, one.info["truncated_replies"]) for one in episodes] == [("done", 0), ("done", 1)]
    assert len(episodes[0].reply_token_ids) < 40
    assert [caplog.text.count(one) for one in ("temperature=0.2", "max_tokens=999", "top_p=")] == [1, 1, 0]


def test_the_runs_system_prompt_joins_the_programs_own(play):
    pytest.importorskip("trl")

    def instructs(endpoint):
        return all(create(endpoint, [{"role": "system", "content": "Click."}, *HELLO]) for _ in range(2))

    episodes, engine = play(instructs, family=THINKS, system_prompt="Be brief.")
    assert_succeeded(episodes)
    assert all("Be brief.\n\nClick." in engine.family.chat.decode(one.token_ids) for one in engine.contexts)


def test_a_request_does_not_go_through_the_machines_proxy(play, monkeypatch):
    def asks(endpoint):
        with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, max_retries=0) as client:
            return bool(client.chat.completions.create(model="", messages=HELLO))

    with socket.socket() as proxy:  # our own port, on which nothing listens
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "intranet")
        monkeypatch.setenv("NO_PROXY", "intranet")
        assert_succeeded(play(asks)[0])
    assert os.environ["no_proxy"] == "intranet,127.0.0.1"


def test_programs_that_block_run_at_once_and_are_sampled_together(play):
    everyone = threading.Barrier(6, timeout=60)

    def blocks(endpoint):
        everyone.wait()
        return bool(create(endpoint))

    async def blocks_its_loop(endpoint):
        return blocks(endpoint)

    episodes, engine = play(blocks, blocks_its_loop, group_size=3)
    assert_succeeded(episodes)
    assert min(engine.batches) >= 3


def test_a_program_that_raises_hangs_or_makes_no_call_costs_one_episode(play):
    cleaned = []

    def hangs(endpoint):
        try:
            create(endpoint)
            while True:
                time.sleep(0.01)
        finally:
            cleaned.append("hung")

    def never_ends(endpoint):
        try:
            while True:
                create(endpoint)
        except openai.BadRequestError as error:
            cleaned.append(error.code)

    faults = {
        "ZeroDivisionError: division by zero (test_endpoint.py, line": lambda endpoint: bool(create(endpoint)) / 0,
        "SystemExit": lambda endpoint: sys.exit(3),
        "returned without a request": lambda endpoint: 1.0,
        "the program returned None": lambda endpoint: create(endpoint) and None,
        "no answer within 5 s": hangs,
    }
    play(good := lambda endpoint: bool(create(endpoint)))  # the client's first request imports much
    sampling = SamplingSettings(max_turns=2)
    [*failed, cut_off, fine], _ = play(*faults.values(), never_ends, good, call_timeout=5, sampling=sampling)
    for message, episode in zip(faults, failed, strict=True):
        assert episode.failed and message in episode.info["error"]
    assert (cut_off.stop_reason, len(cut_off.turns), fine.reward) == ("turns", 2, 1)
    assert sorted(cleaned) == ["episode_ended", "hung"]


def is_yes(reply, task):
    return reply.text == "yes"


def are_yes(replies, task):
    return [one.text == "yes" for one in replies]


def test_the_rewards_score_an_answer_in_place_of_the_last_reply(play):
    def answers(endpoint):
        return create(endpoint) and "yes"

    rewards = {name: {"_target_": f"{HERE}.{name}", "weight": 0.5, "processes": 0} for name in ("is_yes", "are_yes")}
    assert_succeeded(play(answers, rewards=rewards, group_size=2)[0])
    with pytest.raises(UserError, match="no reward scores it"):
        play(answers)


ASK = """
import json, sys, urllib.request as http
url, key, body = sys.argv[1:]
request = http.Request(url + "/chat/completions", body.encode(), {"Authorization": "Bearer " + key})
print(json.load(http.build_opener(http.ProxyHandler({})).open(request))["choices"][0]["message"]["content"])
"""


def test_another_process_may_ask_and_the_port_closes_with_the_last_episode(play):
    addresses, children = [], []

    def hands_over(endpoint):
        addresses.append(urlparse(endpoint.base_url))
        children.append(multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,)))
        children[0].start()  # it outlives the episode, with a copy of every open file
        body = json.dumps({"messages": [{"role": "user", "content": [image_part(noise(56, 56))]}]})
        command = [sys.executable, "-S", "-c", ASK, endpoint.base_url, endpoint.api_key, body]
        return subprocess.check_output(command, text=True) == "Hi\n"

    try:
        assert_succeeded(play(hands_over)[0])
        assert addresses[0].hostname == "127.0.0.1"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", addresses[0].port))
    finally:
        children[0].kill()


@pytest.mark.parametrize(("target", "message"), [(None, "needs a program"), ("math.sqrt", r"with \(task, endpoint\)")])
def test_a_wrong_program_is_refused_at_once(target, message):
    with pytest.raises(UserError, match=message):
        build_envs({"_target_": "vlm_rl.envs.agent.AgentEnv", "program": target})


def test_a_request_that_times_out_and_is_sent_again_is_one_turn(play, monkeypatch):
    gave_up, generate = threading.Event(), Says.generate
    monkeypatch.setattr(Says, "generate", lambda *given: gave_up.wait(60) and generate(*given))

    def impatient(endpoint):
        with pytest.raises(openai.APITimeoutError):
            client_of(endpoint).with_options(max_retries=1).chat.completions.create(
                model=endpoint.model, messages=HELLO, timeout=0.3
            )
        time.sleep(0.3)  # for the server to see the connection close
        gave_up.set()
        return float(create(endpoint).choices[0].message.content == "Hi")

    [episode], _ = play(impatient)
    assert len(episode.turns) == 1 and episode.reward == 1


def test_a_program_that_is_edited_during_a_run_stays_as_it_was(tmp_path):
    (file := tmp_path / "own.py").write_text("def run(task, endpoint): ...\ndef expert(task): return ['old']\n")
    envs, _ = build_envs(
        {"_target_": "vlm_rl.envs.agent.AgentEnv", "program": f"{file}:run", "expert": f"{file}:expert"}
    )
    file.write_text("def half_written(")
    assert envs["agent"].demonstrate(Task(Row(0, ()), "agent")) == ["old"]
