from dataclasses import replace

import torch

from tests.algorithms.batches import algorithm, group, make_batch, turn
from vlm_rl.algorithms.batch import Targets
from vlm_rl.tracking.episodes import episode_rows
from vlm_rl.types import Episode


def test_the_episode_log_has_each_turns_advantage_and_the_mean_over_tokens():
    own = group(Episode([turn(1.0, 1), turn(0.0, 3)]), None, Episode([turn(0.0, 2)]))
    batch = make_batch(algorithm("dr_grpo"), [own])
    batch = replace(batch, targets=Targets(advantages=torch.tensor([2.0, -1, -2, -3, 1, 0])))
    rows = episode_rows(own, 0, batch.mean_advantages(own))
    assert [(row["turn_advantages"], row["advantage"]) for row in rows] == [([2, -2], -1), ([None], None), ([0.5], 0.5)]
