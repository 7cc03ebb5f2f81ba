"""Rows with images and clips, and an env of several turns."""

from tests.helpers import noise
from vlm_rl.data.writer import user_prompt, write_parquet
from vlm_rl.envs import BaseEnv, Transition


def write_rows(path, with_video):
    """Of 0 to 3 images. With video, two of them have a clip too."""
    rows = []
    for index, count in enumerate([0, 1, 3, 2]):
        clips = [{"video": [noise(70, 60, 9 * index + n) for n in range(3 + index)], "fps": 0.7}] * (index in (0, 3))
        rows.append(
            {
                "prompt": user_prompt("Which?", count, len(clips) if with_video else None),
                "images": [noise(56, 56 + 30 * n, index) for n in range(count)],
                "reward_model": {"style": "rule", "ground_truth": "a"},
            }
            | ({"videos": clips} if with_video else {})
        )
    write_parquet(rows, path)
    return path


class LookAgain(BaseEnv):
    def __init__(self, rewards=None):
        pass

    def step(self, state, reply):
        reward = reply.token_ids[0] % 16 / 16
        return Transition(None, () if state is None else [noise(60, 50, 7), "And now?"], reward, state is None, {})
