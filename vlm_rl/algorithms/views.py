"""Views: the same replies after other images, or as another model reads them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL.Image import Image

from vlm_rl.errors import BadRow, UserError
from vlm_rl.models.context import Context
from vlm_rl.models.families.base import ModelFamily, digest_of
from vlm_rl.models.scores import Scores
from vlm_rl.settings.algorithm import ViewSettings
from vlm_rl.types import Episode, Group, Observation, Prompt, Turn, images_in, replace_images
from vlm_rl.utils.collectives import shared_errors
from vlm_rl.utils.hooks import Hook, describe_value
from vlm_rl.utils.seeds import derive_seed
from vlm_rl.utils.targets import load_target


@dataclass(frozen=True, slots=True)
class View:
    """Every rank makes every call, with its own groups."""

    name: str
    scorer: Callable[[Sequence[Group]], Scores] | None  # None: the policy, inside the update
    family: ModelFamily | None = None  # None: the tokens and images stay as they are
    change: Hook | None = None

    def of(self, groups: Sequence[Group]) -> Sequence[Group]:
        """Each group as this view shows it."""
        if self.family is None:
            return groups
        with shared_errors():
            return [self._rendered(group, self.family) for group in groups]

    def scores(self, groups: Sequence[Group]) -> Scores:
        """Of each sampled token, with the episodes end to end."""
        assert self.scorer
        return self.scorer(self.of(groups))

    def _rendered(self, group: Group, family: ModelFamily) -> Group:
        changed: dict[str, Image] = {}  # by the original's digest, so that a group's episodes go on sharing

        def change(image: Image) -> Image:
            if (digest := digest_of(image)) not in changed:
                changed[digest] = self._changed(image, derive_seed(group.task.seed, self.name, digest))
            return changed[digest]

        def shown(messages: Observation) -> Observation:
            return replace_images(messages, map(change, images_in(messages))) if self.change else messages

        def marked(prompt: Prompt) -> Prompt:
            return replace(prompt, images=tuple(replace(one, transient=bool(self.change)) for one in prompt.images))

        def viewed(episode: Episode, context: Context) -> Episode:
            turns: list[Turn] = []
            for turn in episode.turns:
                if turns:
                    context.advance(turns[-1].reply, shown(turn.messages))
                turns.append(replace(turn, observation=marked(context.observation), dropped=context.dropped))
            return Episode(turns)

        try:
            # Where episodes open differently, the group has no messages, and each first turn has a whole opening.
            if group.messages or not group.episodes:
                openings = [family.render(shown(group.messages))] * max(len(group.episodes), 1)
            else:
                openings = [family.render(shown(episode.turns[0].messages)) for episode in group.episodes]
            contexts = Context.of_group(family, openings, group.keep_images)
            return Group(group.task, marked(contexts[0].prompt), list(map(viewed, group.episodes, contexts)))
        except BadRow as error:
            raise UserError(f"algorithm.views.{self.name} cannot show row {group.task.row.index}: {error}") from None

    def _changed(self, image: Image, seed: int) -> Image:
        assert self.change
        result = self.change(image.copy(), np.random.default_rng(seed))
        if not isinstance(result, Image) or 0 in result.size:
            raise self.change.refusal(f"returned {describe_value(result)}")
        return result


def image_changes(views: Mapping[str, ViewSettings]) -> dict[str, Hook]:
    hooks = {}
    for name, view in views.items():
        if view.images:
            key = f"algorithm.views.{name}"
            function = load_target(view.images, f"{key}.images")
            hooks[name] = Hook(f"{key}.images", function, "a PIL image that is not empty", view.options)
            hooks[name].check_signature("image", "rng", options_key=f"{key}.options")
    return hooks


def within_vocabulary(scores: Scores, policy: ModelFamily) -> Scores:
    """A teacher may have further tokens. A candidate that the policy cannot sample gets a probability of 0."""
    if (ids := scores.candidate_ids) is None or scores.candidates is None:
        return scores
    is_foreign = (ids >= policy.chat.vocab_size) | torch.isin(ids, torch.tensor(policy.placeholder_ids))
    candidates = scores.candidates.masked_fill(is_foreign, -math.inf)
    return replace(scores, candidates=candidates, candidate_ids=ids.masked_fill(is_foreign, 0))


def check_vocabulary(policy: ModelFamily, other: ModelFamily, key: str) -> None:
    """Each token that the policy can sample must mean the same to the other model."""

    def spellings(family: ModelFamily) -> dict[int, str]:
        tokens = family.files.tokenizer.get_vocab()
        return {id_: text for text, id_ in tokens.items() if id_ not in family.placeholder_ids}

    ours, theirs = spellings(policy), spellings(other)
    if differing := sorted(id_ for id_ in ours if ours[id_] != theirs.get(id_)):
        first = differing[0]
        raise UserError(
            f"{key}: {other.files.name} has another vocabulary than the policy's. {len(differing):,} token(s) differ: "
            f"{first} is {ours[first]!r} to the policy, and {repr(theirs[first]) if first in theirs else 'no text'} "
            "to it. Choose a model with the same tokenizer, such as a larger one of the same series."
        )
