import importlib
from collections import defaultdict
from statistics import fmean

import pytest

from tests.envs.helpers import build_env, make_task, play
from vlm_rl.envs.answers import reference_texts

ROWS = {"geo3k": 48, "vqa": 48, "nlvr2": 48, "caption": 16, "zoom": 24, "extract": 8, "ocr": 8}


def draw(name, split, rows):
    return list(importlib.import_module(f"vlm_rl.envs.{name}.drawn").draw(split, rows))


def pixels(records):
    return [hash(image.tobytes()) for record in records for image in record["images"]]


@pytest.fixture(scope="module", params=ROWS)
def drawn(request):
    name = request.param
    records = draw(name, "val", ROWS[name])
    tasks = [
        make_task(r["reward_model"]["ground_truth"], r["images"], r["prompt"][0]["content"], **r["extra_info"])
        for r in records
    ]
    env = build_env("zoom_laptop" if name == "zoom" else name)
    env.prepare(lambda: (task.row.ground_truth for task in tasks), evaluation=False)
    return name, records, env, tasks


def test_scenes_repeat_exactly_and_validation_is_held_out(drawn):
    name, records, _, _ = drawn
    assert len(records) == ROWS[name]
    assert draw(name, "val", 5) == records[:5]
    assert not set(pixels(records)) & set(pixels(draw(name, "train", ROWS[name])))
    for record in records:
        assert record["prompt"][0]["content"].count("<image>") == len(record["images"])
        assert (record["data_source"], record["extra_info"]["synthetic"]) == (name, True)


def test_demonstrations_earn_the_top_reward(drawn):
    name, _, env, tasks = drawn
    for task in tasks:
        env.check(task.row)
        result = play(env, task, *env.demonstrate(task))
        assert result.done
        assert result.reward > 0.5 if name == "caption" else result.reward == 1


def test_no_constant_answer_pays(drawn):
    _, _, env, tasks = drawn
    by_category = defaultdict(list)
    for task in tasks:
        by_category[task.row.extra_info["category"]].append(task)
    for tasks in by_category.values():
        answers = {reference_texts(task.row.ground_truth)[0] for task in tasks}
        best = max(fmean(play(env, task, f"\\boxed{{{answer}}}").reward for task in tasks) for answer in answers)
        assert best <= (0.5 if len(answers) == 2 else 0.3)
