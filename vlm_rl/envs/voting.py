"""A reward that needs no labels."""

from collections import Counter
from collections.abc import Sequence

from vlm_rl.envs.answers import comparable_answer
from vlm_rl.types import Reply, Task


def majority_vote(replies: Sequence[Reply], task: Task) -> list[float]:
    """1 for the group's commonest answer. An empty or cut-off reply has no vote."""
    answers = ["" if reply.truncated else comparable_answer(reply.text) for reply in replies]
    votes = Counter(filter(None, answers))
    return [float(votes[answer] == max(votes.values(), default=1)) for answer in answers]
