"""Training with a function as the reward, and reading the episodes as a DataFrame."""

import pytest

import vlm_rl
from vlm_rl import main
from vlm_rl.config import compose
from vlm_rl.errors import UserError


def test_a_closure_is_a_reward_and_the_episodes_are_a_frame(home, tiny, tmp_path):
    seen, data = [], f"data.train={home / 'train.jsonl'}"

    def counted(reply, task):
        seen.append(reply.text)
        return len(seen)

    job = ["env=custom", "algorithm=grpo", data, f"model.path={tiny('qwen2_vl')}", "model.device=cpu"]
    job += ["trainer.total_steps=1", "trainer.groups_per_batch=1", "algorithm.group_size=2", "eval.num_episodes=0"]
    job += ["sampling.max_new_tokens=2", f"output_dir={tmp_path}", "+env.rewards.count.weight=0.5"]
    vlm_rl.train(job, rewards={"count": counted})
    episodes = vlm_rl.read_episodes(tmp_path)
    assert list(episodes["reward/count"]) == [1, 2] == list(2 * episodes.reward) and list(episodes.reply) == seen
    assert list(episodes.ground_truth) == ["red"] * 2
    assert "seen.append" in (tmp_path / "user_code/passed_functions.txt").read_text()
    with pytest.raises(UserError, match="count was passed from Python"):
        main.train(compose(["+recipe=repeat", f"output_dir={tmp_path / 'again'}"], str(tmp_path)))
    with pytest.raises(UserError, match="has no evaluation 'model'"):
        vlm_rl.read_episodes(tmp_path, "model")
