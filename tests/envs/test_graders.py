"""Answers on which graders have gone wrong."""

import json
from importlib.util import find_spec

import pytest

from tests.envs.helpers import build_env, make_task, play
from tests.processes import require
from vlm_rl.envs.geo3k.expressions import equivalent


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ("4.25", [r"\$4.25", "€4.25", "4.25 dollars"], [r"\$425"]),
        ("B", ["(B)", r"\text{(B)}"], ["(A)", "(B) or (C)"]),
        ("(15, 200)", ["(15,200)", r"\left(\frac{30}{2}, 200\right)"], ["15200", "(200, 15)", "[15, 200]", "(15)"]),
        ("(15,200)", ["(15, 200)"], ["15,200"]),
        (r"\{1, 2\}", [r"\{2,1\}"], [r"\{1\}", r"\{1,2,3\}"]),
        ("3500", ["3,500", r"3,500 \text{ km/h}"], ["(3,500)"]),
        (
            "7",
            [r"7 \text{ kg}", "7 kg", r"7\,\mathrm{g}", r"7 \text{ apples}", "7 hours", "7 m/s"],
            [r"7\text{ million}"],
        ),
        ("7", [r"7 \text{ N}"], [r"7 \text{ or more}", r"7\text{x}", "7g", r"7 \text{ is wrong}"]),
        (r"7 \text{ kg}", ["7", "7 kilograms"], [r"7 \text{ g}", "7 cm"]),
        ("6", ["x = 2+4 = 6", "2+4=6", r"A = \frac{bh}{2} = 12/2 = 6"], ["x = 2+5 = 6", "2x + 2 = 6", "x = 5, y = 6"]),
        (r"2\sqrt{3}", [r"x = \sqrt{12} \approx 3.46"], [r"\sqrt{12} \approx 5"]),
        ("2/3", [r"0.\overline{6}", r"0.6\bar6", r"0.\dot{6}"], ["0.6", "0.66"]),
        ("1/6", [r"0.1\overline{6}"], [r"0.\overline{16}"]),
        ("2x", [r"2x \text{ cm}", "2x units"], ["2xm"]),
        ("0.6", [".6"], [r"0.\overline{6}"]),
        ("0", ["1-1", "0.1+0.2-0.3"], ["1e-20"]),
    ],
)
def test_maths(truth, right, wrong):
    assert [answer for answer in right + wrong if equivalent(answer, truth)] == right


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        (
            "B",
            ["B. giraffe", "(B) a giraffe", "b", "Option B", "B) Vitamin A"],
            ["A, B", "A B", "A. cat B. dog", "B. or C"],
        ),
        ("A, C", ["C, A", "A and C", "AC"], ["C", "A", "A, B, C"]),
        ("A", ["A: zebra"], ["A zebra"]),
        ("vitamin A", ["Vitamin a."], ["vitamin"]),
        ("红色", ["红色。", "「红色」", "红色！"], ["蓝色。"]),
        ("[-3, 6]", ["[-3, 6]"], ["6", "-3"]),
        ('["red", "dark red"]', ["dark red", "red"], ["dark"]),
        ("<answer> 8 </answer>", ["8", "<answer>8</answer>"], ["answer 8 answer"]),
    ],
)
def test_questions(label, right, wrong):
    env = build_env("vqa")
    assert [reply for reply in right + wrong if play(env, make_task(label), reply).reward] == right


@pytest.mark.parametrize(("label", "right"), [("[-3, 6]", "[-3,6]"), ("<think>So.</think><answer> 8 </answer>", "8")])
def test_a_maths_label_is_one_answer(label, right):
    env = build_env("geo3k")
    assert [play(env, make_task(label), f"\\boxed{{{one}}}").info["accuracy"] for one in (right, "6")] == [1, 0]


LYON = {"city": "Lyon"}


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        ({"country": "China"}, ["Hong Kong, China", "Country: Macau, China"], ["Hong Kong or China", "Japan, China"]),
        ({"country": "HK"}, ["Hong Kong SAR", "Hong Kong, China", "Country: Hong Kong S.A.R., China"], ["China"]),
        ({"country": "Hong Kong SAR"}, ["Hong Kong"], ["Macau"]),
        ({"country": "Hong Kong, China"}, ["Hong Kong"], ["Macau"]),
        ({"country": "US"}, ["San Juan, Puerto Rico, USA", "Guam, United States"], ["Guam, France"]),
        ({"country": "Norway"}, ["Svalbard, Norway"], []),
        (LYON, ['{"country": "France", "city": "Lyon", "street": "Victor Hugo"}'], ['{"city": "Lyon", "or": "Paris"}']),
        (LYON, ["Address: 12 Rue de Marseille, Lyon, France", "Avenue Victor Hugo, Lyon"], ["Marseille, Lyon, France"]),
        ({"country": "FR", "region": "Not specified"}, ["France"], ["Country: Peru\nRegion: Not specified"]),
    ],
)
def test_places(label, right, wrong):
    env, task = build_env("geospot"), make_task(json.dumps(label))
    rewards = [play(env, task, reply).reward for reply in right + wrong]
    assert rewards[: len(right)] == [1] * len(right) and all(reward <= 0.5 for reward in rewards[len(right) :])


def test_math_verify_grades_what_ours_does_not_and_runs_no_reply(tmp_path):
    require(find_spec("math_verify"), "install the math extra")
    env, task = build_env("math"), make_task(r"x \le 2")
    answers = [r"(-\infty, 2]", "x < 2", f"__import__('os').mkdir('{tmp_path}/ran')"]
    assert [play(env, task, f"\\boxed{{{one}}}").info["accuracy"] for one in answers] == [1, 0, 0]
    assert not (tmp_path / "ran").exists()
