"""A task that only looking solves, and policies that need no model."""

import pyarrow.dataset as ds
from PIL import Image

from vlm_rl.data.writer import user_prompt
from vlm_rl.envs.base import BaseEnv
from vlm_rl.types import Episode, Group, Prompt, PromptImage, Reply, Transition, Turn


class ShadeEnv(BaseEnv):
    """Name the images' shades. The reply "look" takes a turn, and "fail" breaks the reward."""

    def step(self, task, reply):
        if reply.text == "look":
            return Transition(task, "Closer.", 0.25, False, {})
        right = reply.text == task.row.ground_truth
        reward = None if reply.text == "fail" else float(right)
        return Transition(task, (), reward, True, {"accuracy": right, "_private": 1, "said": reply.text})

    def summarize(self, groups):
        return {"rows_summarized": len(groups)}


def record(*shades, env="shade", category=None, side=4, **extra_info):
    return {
        "data_source": env,
        "prompt": user_prompt("Which shades?", len(shades)),
        "images": [Image.new("RGB", (side, side), (shade, 0, 0)) for shade in shades],
        "reward_model": {"style": "rule", "ground_truth": str(list(shades))},
        "extra_info": {"category": category, **extra_info},
    }


def shades_of(task):
    return [image.getpixel((0, 0))[0] for image in task.row.images]


def digest_of(image):
    return str(image.getpixel((0, 0))[0]) + f"x{image.width}" * (image.width != 4)


def player(policy=lambda task: str(shades_of(task)), played=None):
    def episode(task):
        reply = Reply(policy(task), (5,))
        *_, reward, _, info = ShadeEnv().step(task, reply)
        return Episode([Turn(Prompt(), reply, (-1.0,), reward, info)], "done" if reply.text else "length")

    def play(tasks, group_size=1):
        groups = []
        for task in tasks:
            images = tuple(PromptImage(image, (1, 1), 1, digest_of(image)) for image in task.row.images)
            groups.append(Group(task, Prompt((1, 2), images), [episode(task) for _ in range(group_size)]))
        if played is not None:
            played.extend(tasks)
        return groups

    return play


def rows_in(path):
    return ds.dataset(path).to_table().to_pylist()
