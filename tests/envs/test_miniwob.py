"""MiniWoB++ in the real Chromium."""

import base64
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image

from tests.envs.helpers import env_settings, make_task
from tests.processes import ROOT, require_miniwob, wait_until
from vlm_rl.envs.grounding.coordinates import Coordinates
from vlm_rl.envs.gym.drawn import draw
from vlm_rl.envs.miniwob.actions import SCREENSHOT_SIZE, Click, Page, Press, Type, called_action, named_element
from vlm_rl.envs.model_aware import introduce
from vlm_rl.envs.per_episode import for_episode
from vlm_rl.errors import BadRow, UserError
from vlm_rl.job.tasks import build_envs
from vlm_rl.types import Reply, images_in, text_of

THOUSANDTHS = Coordinates("thousandths", SCREENSHOT_SIZE, SCREENSHOT_SIZE)


@pytest.fixture
def pool():
    require_miniwob()
    from vlm_rl.envs.miniwob.pool import shared_pool

    return shared_pool(1, os.getpid())


def env_of(convention="thousandths", **options):
    env = build_envs(env_settings("env=miniwob") | {"browsers": 1} | options)[0]["miniwob"]
    introduce([env], SimpleNamespace(coordinates=convention, size_seen=lambda _: (224, 308)))
    return env


def link_of(page):
    return page.instruction.split('"')[1]


@pytest.mark.parametrize(
    ("reply", "place"),
    [("Sed.", 0), ("sed", 1), ("SED or at", 0), ('Click on "at".', 2), ("at risus", 3), ("sedat", None), ("", None)],
)
def test_a_reply_names_the_element_that_comes_first_in_it(reply, place):
    page = Page(labels=tuple((text, Click(x, 0)) for x, text in enumerate(["Sed.", "sed", "at", "at risus"])))
    assert named_element(reply, page) == (None if place is None else Click(place, 0))


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("I will click(500, 100.0), then press(Tab)", Click(240, 63)),
        ('type("a "b")', Type('a "b')),
        ("press(Enter)", Press("<Enter>")),
        *((reply, None) for reply in ("click(1000, 5)", "click(-5, 5)", "press(F5)", 'type("\ue009w")')),
    ],
)
def test_a_reply_calls_an_action_that_stays_on_the_page(reply, action):
    assert called_action(reply, THOUSANDTHS) == action


def test_training_and_validation_share_no_seed():
    train, val = ({row["extra_info"]["seed"] for row in draw(split, 4096)} for split in ("train", "val"))
    assert len(train) == len(val) == 4096 and not train & val


def test_by_text_the_answer_is_only_in_the_screenshot(pool):
    env, page = env_of(program="vlm_rl.envs.miniwob.agent.by_text", tasks=["click-link"]), pool.page("click-link", 4)
    texts = [text for text, _ in page.labels]
    for reply, reward in [(link_of(page), 1), (texts[0], 0)]:
        with for_episode(env) as episode:
            state, seen = episode.reset(make_task(seed=4))
            assert [text_of(seen).count(text) for text in (link_of(page), texts[0])] == [1, 1]
            assert episode.step(state, Reply(reply))[2:4] == (reward, True)


@pytest.mark.parametrize("convention", ["thousandths", "thousandths_yx", "pixels"])
def test_a_click_is_read_in_the_models_own_convention(pool, convention):
    page = pool.page("click-link", 4)
    x, y = dict(page.labels)[link_of(page)]
    width, height = (224, 308) if convention == "pixels" else (1000, 1000)
    point = (round(x / 480 * width), round(y / 630 * height))[:: -1 if convention == "thousandths_yx" else 1]
    with for_episode(env_of(convention, tasks=["click-link"])) as episode:
        state, _ = episode.reset(make_task(seed=4))
        assert episode.step(state, Reply(f"click{point}"))[2:4] == (1, True)


def test_the_agent_types_and_keeps_its_last_three_screenshots(pool):
    page = pool.page("enter-text", 1)
    x, y = dict(page.labels)["Submit"]
    field, submit = ("click({}, {})".format(*THOUSANDTHS.to_model(point)) for point in [(x, y - 90), (x, y)])
    with for_episode(env_of(tasks=["enter-text"])) as episode:
        state, _ = episode.reset(make_task(seed=1))
        turns = [episode.step(state, Reply(text)) for text in ("?", field, f'type("{link_of(page)}")', submit)]
    assert [len(images_in(turn.observation)) for turn in turns] == [2, 3, 3, 0]
    assert len({image.tobytes() for image in images_in(turns[2].observation)}) == 3
    *_, reward, done, info = turns[-1]
    assert (reward, done, info["success_enter-text"], info["invalid_actions"]) == (1, True, 1, 0.25)


def test_episodes_share_a_browser_and_pages_that_depend_on_no_history_or_clock(pool, monkeypatch):
    from vlm_rl.envs.miniwob import browser

    pool._pages.clear()
    browsers, play = [], browser.Browser.play
    monkeypatch.setattr(browser.Browser, "play", lambda self, *key: browsers.append(self) or play(self, *key))
    with ThreadPoolExecutor(8) as threads:
        [page] = set(threads.map(lambda _: pool.page("click-button", 4), range(8)))
    assert Image.open(BytesIO(base64.b64decode(page.screenshot.partition(",")[2]))).size == SCREENSHOT_SIZE
    # An hour passes between any two readings of the page's clock.
    hurry = "{let now = 0; Date.prototype.getTime = () => now += 3.6e6}"
    monkeypatch.setattr(browser, "_STOP_THE_CLOCK", browser._STOP_THE_CLOCK + hurry)
    assert pool.page("click-button", 4, (dict(page.labels)[link_of(page)],)).success
    pool._pages.clear()
    assert pool.page("click-button", 4) == page
    assert len(browsers) == 3 and len(set(browsers)) == 1


def test_a_crashed_browser_is_replaced_and_an_idle_one_closes(pool, monkeypatch):
    from vlm_rl.envs.miniwob import pool as pools

    opened, closed, faults = [], [], [pools.WebDriverException("crashed")] * 3

    class Crashing:
        def __init__(self):
            opened.append(self)

        def play(self, *_):
            if faults:
                raise faults.pop()
            return Page()

        def close(self):
            closed.append(self)

    monkeypatch.setattr(pools, "Browser", Crashing)
    monkeypatch.setattr(pools, "IDLE_SECONDS", 0.01)
    own = pools.BrowserPool(1)
    with pytest.raises(pools.WebDriverException, match="crashed"):
        own.page("click-link", 0)
    assert own.page("click-link", 0) == Page()
    wait_until(lambda: len(opened) == 4 and closed == opened)


def test_a_killed_process_leaves_no_browser_and_no_profile(pool):
    """No code of ours runs after SIGKILL, so this covers every other ending too."""
    program = (
        "import selenium.webdriver.common.selenium_manager as manager; del manager.SeleniumManager.binary_paths\n"
        "from vlm_rl.envs.miniwob.chromium import Chromium; browser = Chromium(); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, cwd=ROOT) as process:
        assert process.stdout.readline()
        started = psutil.Process(process.pid).children(recursive=True)
        profile = Path(started[0].environ()["TMPDIR"])
        assert {"chromedriver", "chromium"} <= {one.name() for one in started} and any(profile.iterdir())
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not profile.exists() and not any(map(is_alive, started)), 60)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "", "needs chromium, which is not on PATH: .*apt-get install chromium chromium-driver"),
        ("MINIWOB_CHROMEDRIVER", "/missing", "MINIWOB_CHROMEDRIVER=/missing is not a program"),
        ("MINIWOB_CHROMEDRIVER", "false", "false exited as it started"),
        ("MINIWOB_CHROME_BINARY", "false", "could not start .*false"),
    ],
)
def test_a_missing_or_broken_program_is_named_before_any_episode(pool, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match=message):
        env_of(browsers=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": ["click-lnk"]}, "no task 'click-lnk'. The nearest names are click-link"),
        ({"tasks": "click-link"}, "env.tasks must be a list"),
        ({"max_steps": 0}, "env.max_steps must be"),
    ],
)
def test_a_wrong_option_is_named(pool, options, message):
    with pytest.raises(UserError, match=message):
        env_of(**options)


def test_a_row_needs_a_seed(pool):
    with pytest.raises(BadRow, match=r"extra_info\.seed"):
        env_of().check(make_task(seed="1); alert(1").row)
