import json
import shutil
from importlib.util import find_spec

import pyarrow.parquet as pq
import pytest

from tests.processes import require
from tests.report.folders import episode, write_episodes, write_pictures, write_run, write_warm_started
from vlm_rl.report import refresh
from vlm_rl.tracking.episodes import step_file


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    advice = "needs chromium on the PATH (apt-get install chromium) and playwright (pip install playwright)"
    require(chromium and find_spec("playwright"), advice)
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """visit(path) opens a page offline. The test fails on any request, console error or warning, or exception."""
    context, faults = browser.new_context(offline=True, has_touch=True), []
    context.set_default_timeout(120_000)

    def open_page(path, width=1280):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", lambda request: request.url.startswith((path.as_uri(), "data:")) or faults.append(request))
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert not faults


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Three steps of two groups. A reply names its step, row and reward."""
    metrics = [
        {"reward/mean": step / 10, "policy/entropy": 1.0, "curriculum/stage": step // 3, "episodes/count": 6}
        for step in (1, 2, 3)
    ]
    model = {
        "reward": 0.75,
        "episodes": 2,
        "intervals": {"reward": [0.5, 0.9]},
        "shuffled_images": {"reward": 0.125},
        "constant_answer": {"reward": 0.375, "reply": "yes"},
        "verdict": [{"level": "good", "text": "It looks."}],
    }
    stages = {"curriculum": {"stages": [{"name": "easy"}, {"name": "hard"}]}}
    folder = write_run(tmp_path_factory.mktemp("page") / "run", metrics, stages, baseline={"reward": 0.25}, model=model)
    for step in (1, 2, 3):
        episodes = [
            episode(row, f"{step} {row} {reward}", reward, category=category, advantage=reward and reward - 0.5)
            for row, category in enumerate(["count", "colour"])
            for reward in (None, 0.25, 1.0)
        ]
        write_episodes(step_file(folder / "episodes", step), episodes)
    zoomed = {
        "turn_observations": ["", "<image>Closer."],
        "turn_image_digests": [[], ["crop"]],
        "turn_replies": ["zoom", "coat"],
        "turn_rewards": [0.0, 1.0],
    }
    evaluations = folder / "evaluations"
    write_episodes(step_file(evaluations, 0, "baseline"), [episode(1, "hat", 0.5), episode(0, "dog", 0.0)])
    write_episodes(step_file(evaluations, 3, "model"), [episode(0, **zoomed), episode(1, "cap", 0.5)])
    write_episodes(step_file(evaluations, 3, "model_shuffled_images"), [episode(0, "cap", image_digests=["picture1"])])
    write_pictures(folder, ["picture0", "picture1", "crop"])
    return refresh(folder)


@pytest.fixture(scope="module")
def warm_started(tmp_path_factory):
    """In step 3, one episode gets its first turn right and its second wrong, and another fails."""
    paired = {"reward": {"mean": 0.125, "interval": [0.05, 0.2], "p_value": 0.004, "rows": 80}}
    results = {"baseline": {"reward": 0.25}, "warm_start": {"reward": 0.625}}
    results["model"] = {"reward": 0.75, "differences": {"warm_start": paired}}
    folder = write_warm_started(tmp_path_factory.mktemp("warm") / "run", **results)
    for step, name in [(0, "baseline"), (2, "warm_start"), (4, "model")]:
        write_episodes(step_file(folder / "evaluations", step, name), [episode(reply=name, reward=0.5)])
    turns = {"turn_observations": ["", "A wall is ahead."], "turn_image_digests": [[], []], "advantage": -0.25}
    turns |= {"turn_replies": ["left", "up"], "turn_rewards": [0.25, 0.0]}
    failed = episode(1, "down", None, info=json.dumps({"padding": "x" * 900, "error": "Timeout", "more": "x" * 900}))
    episodes = [episode(reward=0.25, **turns, turn_advantages=[0.5, -1.0]), failed]
    write_episodes(step_file(folder / "episodes", 3), episodes)
    write_episodes(path := step_file(folder / "episodes", 4), [episode(reward=0.25, **turns)])
    pq.write_table(pq.read_table(path).drop_columns("turn_advantages"), path)  # as in formats 1 and 2
    write_pictures(folder, ["picture0"])
    return refresh(folder)
