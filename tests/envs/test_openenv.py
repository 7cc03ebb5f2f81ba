"""`env=openenv`, against a real server."""

import base64
import json
import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.helpers import ask, load_policy, noise, read_metrics
from tests.screens import ended_replies
from vlm_rl.check.worst_case import longest_episode
from vlm_rl.config import compose
from vlm_rl.envs.openenv.actions import Actions
from vlm_rl.envs.openenv.observations import parts_of
from vlm_rl.envs.per_episode import for_episode
from vlm_rl.envs.stepping import reset_env, step_env
from vlm_rl.errors import UserError
from vlm_rl.evaluation.replies import replay
from vlm_rl.job.tasks import build_envs
from vlm_rl.main import train
from vlm_rl.settings import Settings
from vlm_rl.types import Reply, Row, Task, images_in, text_of

TASK = Task(Row(0, ask("Play."), extra_info={"seed": 7}), "openenv")


@pytest.fixture(scope="module")
def url():
    if not find_spec("openenv") and not os.environ.get("CI_REQUIRE_ALL"):
        pytest.skip("needs the openenv extra")
    # Its web interface is optional, and takes seconds to import.
    start = "import runpy, sys; sys.modules['gradio'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    command = [sys.executable, "-c", start, str(Path(__file__).with_name("openenv_server.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        server.stdin.close()


def env_at(url, **options):
    return build_envs({"_target_": "vlm_rl.envs.openenv.OpenEnvEnv", "url": url, **options})[0]["openenv"]


def test_the_model_sees_the_servers_text_and_images_and_its_reply_is_the_action(url):
    with for_episode(env_at(f"{url}/click", options={"detailed": True, "turns": 2}, instruction="Click.")) as env:
        state, opening = reset_env(env, TASK)
        assert text_of(opening).startswith("Play.\ntext: Start.<image><image>score: 0\nClick.\nReply with one JSON")
        assert [image.getcolors() for image in images_in(opening)] == [[(600, (7, 0, 0))]] * 2
        replies = ['<think>{"x": 9}</think>So: {"x": 3, "y": 4}.', "Left.", '{"x": "left"}', '{"x": 5}']
        first, prose, wrong, last = (step_env(env, state, Reply(text)) for text in replies)
    assert "You did [3, 4]." in text_of(first.observation) and images_in(first.observation)[0].getpixel((0, 0))[1] == 40
    assert "no JSON object" in text_of(prose.observation) and "x: Input should be" in text_of(wrong.observation)
    assert (prose.reward, wrong.reward, first.done, last.done) == (-1, -1, False, True)
    assert last.reward == sum(b"{'x': 5, 'y': 0}") % 8 / 8 and last.info == {"invalid_actions": 2, "success": 1}


def test_fields_choose_what_is_shown_and_what_is_said(url):
    env = env_at(f"{url}/click/".replace("http", "ws"), fields=["text"], action_field="x")
    [episode] = replay(env, TASK, ["Answer: 12.", "13"]).episodes
    assert episode.turns[1].observation_text == "You did [12, 0]."
    assert episode.failed and "unlucky" in episode.info["error"]


def test_a_demonstration_may_be_json_text_as_in_a_csv_file(url):
    task = Task(Row(0, ask("Play."), extra_info={"replies": '["Hello.", "Bye."]'}), "openenv")
    assert env_at(f"{url}/say").demonstrate(task) == ["Hello.", "Bye."]


def test_an_mcp_servers_tools_are_listed_and_called(url):
    with for_episode(env_at(f"{url}/tools")) as env:
        state, opening = reset_env(env, TASK)
        result = step_env(env, state, Reply('{"tool_name": "add", "arguments": {"a": 1200, "b": 34}}'))
    assert "Add two numbers." in text_of(opening) and "1234" in text_of(result.observation)


def test_a_lost_connection_fails_the_episode_and_never_goes_on_in_another_game(url):
    with for_episode(env_at(f"{url}/say")) as env:
        state, _ = reset_env(env, TASK)
        env._own._object._session.close()
        assert step_env(env, state, Reply("Hello.")).reward is None


def test_mistakes_are_named(url):
    with socket.socket() as silent:  # our own port, on which nothing listens
        silent.bind(("127.0.0.1", 0))
        for address, options, message in [
            (None, {}, "write it as http://"),
            (f"http://127.0.0.1:{silent.getsockname()[1]}", {}, "start it first"),
            (url, {}, "does not answer as an OpenEnv server"),
            (f"{url}/say", {"fields": ["screen"]}, "no screen: choose from .*screenshot"),
            (f"{url}/click", {"action_field": "z"}, "choose from x, y"),
            (f"{url}/click", {"action_field": "y"}, "leaves out x"),
        ]:
            with pytest.raises(UserError, match=message):
                env_at(address, **options)
    with for_episode(env := env_at(f"{url}/click")) as first, for_episode(env) as second:
        reset_env(first, TASK)
        with pytest.raises(UserError, match=r"only 1 session.*max_concurrent_envs.*env.concurrency"):
            reset_env(second, TASK)


def test_a_run_trains_and_is_evaluated_within_the_servers_sessions(tiny, url, tmp_path):
    own = f"env=openenv env.url={url}/say env.concurrency=2 algorithm=grpo algorithm.group_size=2"
    small = "trainer.total_steps=1 trainer.groups_per_batch=2 sampling.max_new_tokens=3 eval.num_episodes=3"
    where = [f"model.path={tiny('qwen3_vl')}", "model.device=cpu", f"output_dir={tmp_path}"]
    with ended_replies():
        train(compose([*own.split(), *small.split(), "sampling.keep_images=1", *where]))
    [step], results = read_metrics(tmp_path), json.loads((tmp_path / "eval.json").read_text())
    assert step["grad_norm"] > 0 and step["parity/logprob_max_abs"] < 1e-4
    assert pq.read_table(tmp_path / "episodes")["turn_context_images"].to_pylist() == [[1, 2, 2, 2]] * 4
    assert (results["model"]["success"], results["model"]["failed"]) == (1, 0)
    control = results["model"]["shuffled_images"]
    assert (control["episodes"], control["failed"]) == (3, 0)


def test_check_plans_for_a_screenshot_in_each_turn_even_with_no_valid_action(tiny, url):
    size = longest_episode(
        Settings(), load_policy(tiny("qwen3_vl")).family, {"openenv": env_at(f"{url}/click")}, [TASK]
    )
    assert size.observation_images == 7 * size.prompt_images > 0


def test_images_are_found_in_the_forms_that_published_envs_use():
    noise(40, 20).save(file := BytesIO(), "JPEG")
    encoded, board = base64.b64encode(file.getvalue()).decode(), [[0] * 16] * 16
    observation = {
        "screen": [9] * 17 * 16 * 3,
        "screen_shape": [17, 16, 3],
        "cameras": [encoded, f"data:image/jpeg;base64,{encoded}"],
        "info": {"view": encoded, "path": "/tmp/a.png"},
        "board": board,
        "metadata": {"answer": 4},
    }
    *images, text = parts_of(observation, None)
    assert [image.size for image in images] == [(16, 17), (40, 20), (40, 20), (40, 20)]
    assert text == f'info: {{"path": "/tmp/a.png"}}\nboard: {board}'


def test_a_reply_of_one_text_field_is_sent_as_it_is():
    assert Actions({"properties": {"code": {"type": "string"}}}, None).read("print(2**3)") == {"code": "print(2**3)"}
    assert Actions({"properties": {"way": {"enum": ["up"]}}}, None).read("**up**.") == {"way": "up"}
