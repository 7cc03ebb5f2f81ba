import pytest

from tests.envs.helpers import build_env, make_task, play
from vlm_rl.errors import BadRow


@pytest.fixture(scope="module")
def env():
    return build_env("ocr")


@pytest.mark.parametrize(
    ("truth", "reply", "reward", "cer"),
    [
        ("Café au\nlait", " Cafe\u0301  au lait\n", 1, 0),
        ("Stop", "stop", 0.75, 0.25),
        ("007", "7", 1 / 3, 2 / 3),
        ("ab", "abababab", 0.25, 3),
        ("ab", "", 0, 1),
        ("", " ", 1, 0),
        ("", "abc", 0, 3),
        ("Stop", "<think>Shop?</think><answer>Stop</answer>", 1, 0),
        ("Stop", "```text\nStop\n```", 1, 0),
        ("Stop", "<think>Stop", 0, 1),
        pytest.param("ab" * 500, "ab" * 100_000, 0.005, 199, id="very long"),
    ],
)
def test_the_reward_and_the_character_error_rate(env, truth, reply, reward, cer):
    result = play(env, make_task(truth), reply)
    assert (result.reward, result.info["cer"], result.info["accuracy"]) == pytest.approx((reward, cer, float(cer == 0)))


@pytest.mark.parametrize(
    "truth", ["[1, 2]", '["a", "b"]', "2 + 2?\nAnswer: 4", r"**x** = \boxed{4}", "<answer>4</answer>", "```\nx\n```"]
)
def test_a_transcript_is_only_text(env, truth):
    task = make_task(truth)
    assert env.demonstrate(task) == [truth]
    assert play(env, task, truth).reward == 1 > play(env, task, "4").reward


@pytest.mark.parametrize("truth", [None, 12.0, ["a", "b"]])
def test_a_truth_that_is_not_text_is_a_bad_row(env, truth):
    with pytest.raises(BadRow, match="give the transcript as text"):
        env.check(make_task(truth).row)
