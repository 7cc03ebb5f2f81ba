"""A Gymnasium action space as words and numbers."""

import re
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from vlm_rl.envs.answers import final_answer
from vlm_rl.errors import UserError

_NUMBER = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?")
_GRID = ("left", "down", "right", "up")
_KNOWN_NAMES = {
    "Acrobot": ("left", "none", "right"),
    "Blackjack": ("stick", "hit"),
    "CartPole": ("left", "right"),
    "CliffWalking": ("up", "right", "down", "left"),
    "FrozenLake": _GRID,
    "FrozenLake8x8": _GRID,
    "MountainCar": ("left", "none", "right"),
    "Taxi": ("down", "up", "right", "left", "pickup", "dropoff"),
}


class Named:
    """A `Discrete` space. A reply must name one action."""

    def __init__(self, space: spaces.Discrete, names: Sequence[str]) -> None:
        self._first, self._names = int(space.start), [str(name) for name in names]
        if len({name.casefold() for name in self._names}) != space.n or len(names) != space.n:
            raise UserError(f"env.actions must give {space.n} different names, one for each action, in order")
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, longest_first))})(?!\w)", re.IGNORECASE)
        self.instruction = f"Reply with one action: {', '.join(self._names)}."

    def read(self, text: str) -> int | None:
        named = {name.casefold() for name in self._pattern.findall(final_answer(text))}
        places = [place for place, name in enumerate(self._names) if name.casefold() in named]
        return self._first + places[0] if len(places) == 1 else None

    def write(self, action: Any) -> str:
        return self._names[int(action) - self._first]


class Numbers:
    """An array of numbers, within the space's bounds."""

    def __init__(self, space: spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary) -> None:
        self._space, self._shape = space, space.shape or ()
        if isinstance(space, spaces.Box):
            low, high = space.low, space.high
        elif isinstance(space, spaces.MultiDiscrete):
            low, high = space.start, space.start + space.nvec - 1
        else:
            low, high = np.zeros(self._shape), np.ones(self._shape)
        ranges = [f"{one:g} to {other:g}" for one, other in zip(low.ravel(), high.ravel(), strict=True)]
        self.instruction = f"Reply with {len(ranges)} number(s), from: {', '.join(ranges)}."

    def read(self, text: str) -> np.ndarray | None:
        numbers = np.array([float(number) for number in _NUMBER.findall(final_answer(text))])
        if numbers.size != np.prod(self._shape) or not (np.abs(numbers) < 1e30).all():
            return None
        action = numbers.astype(self._space.dtype).reshape(self._shape)
        return action if action in self._space and np.allclose(action.ravel(), numbers) else None

    def write(self, action: Any) -> str:
        return " ".join(f"{number:g}" for number in np.ravel(action))


def actions_of(env: gymnasium.Env[Any, Any], names: Sequence[str] | None) -> Named | Numbers:
    space = env.action_space
    if isinstance(space, spaces.Discrete):
        meanings = getattr(env.unwrapped, "get_action_meanings", None)
        known = meanings() if meanings else _KNOWN_NAMES.get(env.spec.name if env.spec else "")
        numbers = [str(int(space.start) + place) for place in range(int(space.n))]
        return Named(space, names or known or numbers)
    if names:
        raise UserError(f"env.actions names discrete actions, and this env's are {space}: set it to null")
    if isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        return Numbers(space)
    raise UserError(f"the env's actions are {space}, which a reply cannot give: wrap it in an EpisodeEnv of your own")
