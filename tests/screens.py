"""An env that shows screenshots, and what plain transformers makes of its turns under a window of images."""

from dataclasses import replace
from unittest.mock import patch

import torch

from tests.helpers import ask, noise
from vlm_rl.envs import BaseEnv
from vlm_rl.rollout.conversation import Conversation
from vlm_rl.rollout.groups import Rollout
from vlm_rl.settings import SamplingSettings
from vlm_rl.types import Message, Row, Task, images_in

OPENING = ask(noise(56, 112), "Look.")
# An image first, last, alone or absent, and two at once. The first one comes back later.
SCREENS = [
    ask(noise(56, 56, 1), "This is the first screen of the five."),
    ask("Then:", noise(130, 70, 2)),
    ask(noise(56, 56, 3)),
    ask("Nothing has changed."),
    ask(noise(56, 56, 1), "or", noise(64, 90, 4), "?"),
]


class Screens(BaseEnv):
    def __init__(self, turns=6, rewards=None):
        self.turns = turns

    def reset(self, task):
        return 1, OPENING

    def step(self, turn, reply):
        return turn + 1, SCREENS[(turn - 1) % 5], sum(reply.token_ids[:1]) % 16 / 16, turn == self.turns, {}

    def demonstrate(self, task):
        return [f"click {turn}" for turn in range(self.turns)]


def ended_replies():
    """A random model never ends its turn, so within the block a reply that reaches its limit counts as ended."""
    reply = Conversation.reply
    return patch.object(Conversation, "reply", lambda *given: replace(reply(*given), truncated=False))


def play(family, engine, groups=1, env=None, **sampling):
    """Two episodes in each group."""
    tasks = [Task(Row(index, ()), "test", seed=index) for index in range(groups)]
    settings = SamplingSettings(**{"max_new_tokens": 5, "keep_images": 2, **sampling})
    with ended_replies():
        return Rollout({"test": env or Screens()}, family, engine, settings).run(tasks, 2)


def windowed(later, keep):
    """The messages after the opening, with only their last `keep` images."""
    gone = iter(range(len(images_in(later)) - keep, -99, -1))
    return tuple(
        Message(one.role, tuple(part for part in one.content if isinstance(part, str) or next(gone) <= 0) or ("",))
        for one in later
    )


def turn_by_turn(reference, episode, keep=2, as_text=False):
    """Each turn's log-probs and entropies, from a row of its own. Earlier replies are their tokens, or their text."""
    tokenizer, later, rows = reference.processor.tokenizer, (), []
    [mark], [space] = (tokenizer.encode(text, add_special_tokens=False) for text in "@ ")
    for number, turn in enumerate(episode.turns):
        later += SCREENS[number - 1] if number else ()
        messages, replies = OPENING + windowed(later, keep), iter(episode.turns)
        ids, row = iter(reference.inputs(messages)["input_ids"][0].tolist()), []
        for token in ids:
            if token == mark and not as_text:
                said, end = next(replies).reply.token_ids, next(ids)
                row[len(row) - (row[-1] == space) :] = [*said, end][: len(said) + (said[-1] != end)]
            else:
                row.append(token)
        reply = list(turn.reply.token_ids)
        log_p = reference.log_softmax(messages, row + reply)[len(row) - 1 : -1]
        rows.append((log_p[range(len(reply)), reply], -(log_p.exp() * log_p).sum(-1)))
        later += (Message("assistant", (turn.reply.text if as_text else "@",)),)
    assert len(rows) == 6
    return rows


def expected_scores(reference, groups, **options):
    rows = [row for group in groups for one in group.episodes for row in turn_by_turn(reference, one, **options)]
    return tuple(torch.cat(column) for column in zip(*rows, strict=True))


def sampled_logprobs(groups):
    return torch.tensor([value for group in groups for episode in group.episodes for value in episode.logprobs])
