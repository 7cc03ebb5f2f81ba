"""GRPO as a user would write it, with nothing of ours."""

import torch


def advantage(rewards, group):
    assert len(rewards) == len(group.episodes)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)


def loss(batch, epsilon):
    ratio = torch.exp(batch.logprobs - batch.old_logprobs)
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
    return -torch.minimum(ratio * batch.advantages, clipped * batch.advantages), {"ratio": ratio}


class Counts:
    def __init__(self):
        self.rows = []

    def on_step(self, step, metrics, groups):
        self.rows += [group.task.row.index for group in groups]
        metrics["rows_here"] = len(self.rows)

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]
