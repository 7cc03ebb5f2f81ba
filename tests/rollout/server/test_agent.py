from tests.envs.agent.programs import assert_equals_plain_transformers, client_of, episodes_in, settings_of
from tests.envs.agent.test_endpoint import HELLO
from tests.reference import load_processor
from vlm_rl.main import train


def stops(task, endpoint):
    """Each row has strings of its own: fewer, or more, than a server takes."""
    strings = list("abcdefghijklmnop"[: 3 + 13 * task.row.index])
    [choice] = client_of(endpoint).chat.completions.create(model="", messages=HELLO, stop=strings).choices
    return float(choice.finish_reason == "stop")


def test_an_agents_window_and_summary_train_as_in_plain_transformers(tiny, served, tmp_path):
    model = tiny("qwen2_5_vl")
    train(settings_of(model, tmp_path / "run", *served("qwen2_5_vl")))
    assert_equals_plain_transformers(model, tmp_path / "run", tolerance=1e-3)

    more = ("sampling.max_new_tokens=100", *served("qwen2_5_vl"))
    train(settings_of(model, tmp_path / "stops", *more, program="tests.rollout.server.test_agent.stops"))
    for episode in episodes_in(tmp_path / "stops"):
        assert not set(load_processor(model).decode(episode["reply_token_ids"][:-1])) & set(
            "abcdefghijklmnop"[: 3 + 13 * episode["index"]]
        )
    assert sum(one["reward"] for one in episodes_in(tmp_path / "stops")) >= 2
