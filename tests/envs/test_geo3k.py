from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.envs.helpers import build_env, make_task, play
from vlm_rl.envs.geo3k.expressions import equivalent


@pytest.fixture(scope="module")
def env():
    return build_env("geo3k")


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        (r"2 \sqrt { 3 }", [r"\sqrt{12}", "2√3", "x = 2*sqrt(3)", "3.464102", r"2\sqrt3"], ["3.46", r"3\sqrt{2}"]),
        (r"3 \frac { 1 } { 2 }", ["7/2", "3 1/2", r"3.5 \text{ cm}", r"3\tfrac12", "7:2"], ["1.5", "31/2"]),
        (r"\frac { 3 } { 5 } \pi", [r"0.6\pi", r"\dfrac{3\pi}{5}", "3pi/5", "3π/5 cm²"], ["0.6", r"\frac{3}{5\pi}"]),
        (
            "35",
            [r"35^\circ", r"m\angle ABC = 35°", "35.0", "$35$", "35 square units", "AB=35"],
            ["3 5", "-35", "35.01"],
        ),
        ("35", [r"5 \times 7", "6^2-1", r"\sqrt[3]{42875}"], ["35 or 40", "35, 40", "40 = 35", "x=40 or x=35", ""]),
        ("1000000", ["1,000,000", "1{,}000{,}000", "10^{6}", "1e6"], ["1000001"]),
        ("-4", ["-2^2", "−4", r"-\frac{8}{2}"], ["(-2)^2"]),
        ("0", ["0.0", "1-1"], ["0.0000001"]),
        ("2x + 2", ["2(x+1)", r"2 + x \cdot 2"], ["2y + 2", "4"]),
        ("y = 2x", ["2x", "y=x+x"], ["z = 2x"]),
        ("A D and B C", ["AD and BC", r"\overline{AD} \text{ and } \overline{BC}"], ["AB and CD"]),
    ],
)
def test_equal_values_are_accepted_and_others_are_not(truth, right, wrong):
    assert [answer for answer in right + wrong if equivalent(answer, truth)] == right


@pytest.mark.parametrize(
    ("reply", "reward", "accuracy"),
    [
        (r"<think>Half of 8.</think> So \boxed{\frac{8}{2}}.", 1.0, 1),
        (r"\boxed{4}", 0.9, 1),
        (r"<think>Maybe \boxed{4}.</think> \boxed{5}", 0.1, 0),
        (r"<think></think> \boxed{4", 0, 0),
        ("4", 0, 0),
    ],
)
def test_the_last_box_and_the_format_are_scored_apart(env, reply, reward, accuracy):
    result = play(env, make_task(4.0), reply)
    assert (result.reward, result.info["accuracy"]) == (pytest.approx(reward), accuracy)


@pytest.mark.parametrize(
    "answer",
    [
        "9^9^9^9",
        "9**9**9**9",
        "{" * 2000,
        "(" * 140 + "5" + ")" * 140,
        "1/0",
        "99999999!",
        "1e999",
        r"\sqrt{-1}",
        "nan",
    ],
    ids=lambda answer: answer[:12],
)
def test_explosive_answers_score_zero_off_the_main_thread(env, answer):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(play, env, make_task("4"), f"\\boxed{{{answer}}}").result().reward == 0


def test_a_reply_is_never_run(env, tmp_path):
    assert play(env, make_task("4"), f"\\boxed{{open('{tmp_path}/ran', 'w').write('four')}}").reward == 0
    assert not (tmp_path / "ran").exists()


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(st.sampled_from([*"0129.,+-*/^(){}[]= x", r"\frac", r"\sqrt", r"\pi"]), max_size=20).map("".join))
def test_no_answer_makes_the_grader_fail(answer):
    assert not equivalent(answer, "0.7654321 z")
