import os
import sys
from collections.abc import Callable, Mapping, Sequence
from threading import Lock
from typing import Any

import gymnasium
import numpy as np
from PIL import Image

from vlm_rl.envs.base import with_instruction
from vlm_rl.envs.episode import EpisodeEnv
from vlm_rl.envs.extra_info import seed_of
from vlm_rl.envs.gym.actions import actions_of
from vlm_rl.envs.options import require_number, require_text
from vlm_rl.errors import BadRow, UserError
from vlm_rl.types import Message, Reply, Task

_MAX_DEMONSTRATION_TURNS = 1000
_RANDOM_MOVES = 500

gymnasium.register("vlm_rl/Doors-v0", "vlm_rl.envs.gym.doors:Doors")
_HEADLESS = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}

_render_lock = Lock()  # pygame is global to the process, and any env's `close` shuts it down
_measuring, _worst_rewards = Lock(), dict[str, float]()


class GymEnv(EpisodeEnv):
    """`id` is a registered id, or names a function or class that builds the env."""

    ends_at_turn_limit = True

    def __init__(
        self,
        id: str | None,
        options: Mapping[str, Any] | None = None,
        actions: Sequence[str] | None = None,
        instruction: str = "",
        invalid_reward: float | None = None,
        expert: str | None = None,
    ) -> None:
        require_text("env.instruction", instruction)
        if invalid_reward is not None:
            require_number("env.invalid_reward", invalid_reward)
        for variable, value in _HEADLESS.items():
            os.environ.setdefault(variable, value)
        build = self._load_once(id, "env.id") if isinstance(id, str) and ".py:" in id else None
        self._game = id, options or {}, build
        self._env = _make(*self._game)
        self._actions = actions_of(self._env, actions)
        self._instruction = f"{instruction} {self._actions.instruction}".strip()
        self._invalid_reward, self._expert = invalid_reward, expert and self._load_once(expert, "env.expert")
        self._logged: dict[str, float] = {"invalid_actions": 0}

    def reset(self, task: Task) -> Any:
        _, info = self._env.reset(seed=seed_of(task))
        self._note(info)
        *earlier, last = task.row.messages
        return with_instruction((*earlier, Message(last.role, (self._frame(), *last.content))), self._instruction)

    def step(self, reply: Reply) -> Any:
        if (action := self._actions.read(reply.text)) is None:
            self._logged["invalid_actions"] += 1
            cost = min(_worst_reward(*self._game), -1.0) if self._invalid_reward is None else self._invalid_reward
            return f"That is no action. {self._actions.instruction}", cost, False, dict(self._logged)
        _, reward, terminated, truncated, info = self._env.step(action)
        self._note(info)
        done = terminated or truncated
        if reply.truncated and not done and (worst := _worst_reward(*self._game)) < 0:  # it gives up the game
            reward = min(float(reward), worst)
        return None if done else self._frame(), reward, done, dict(self._logged)

    def close(self) -> None:
        with _render_lock:
            self._env.close()

    def demonstrate(self, task: Task) -> Sequence[str]:
        if not self._expert:
            raise BadRow(
                "env=gym has no replies to imitate: set env.expert=FILE.py:FUNCTION, from the env to an action"
            )
        self._env.reset(seed=seed_of(task))
        replies: list[str] = []
        while len(replies) < _MAX_DEMONSTRATION_TURNS:
            replies.append(self._actions.write(self._expert(self._env)))
            _, _, terminated, truncated, _ = self._env.step(self._actions.read(replies[-1]))
            if terminated or truncated:
                break
        return replies

    def _note(self, info: Mapping[str, Any]) -> None:
        if (success := info.get("is_success", info.get("success"))) is not None:
            self._logged["success"] = float(success)

    def _frame(self) -> Image.Image:
        with _render_lock:
            if pygame := sys.modules.get("pygame"):
                pygame.init()
            return Image.fromarray(np.array(self._env.render(), dtype=np.uint8))


def _make(name: str | None, options: Mapping[str, Any], build: Callable[..., Any] | None) -> gymnasium.Env[Any, Any]:
    if not isinstance(name, str):
        raise UserError("env=gym needs a game: set env.id to a Gymnasium id, such as FrozenLake-v1 or vlm_rl/Doors-v0")
    try:
        if build:
            env = build(render_mode="rgb_array", **options)
        else:
            env = gymnasium.make(name, render_mode="rgb_array", **options)
    except gymnasium.error.Error as error:
        raise UserError(f"env.id={name}: {error}") from None
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        env.close()
        raise UserError(f"env.id={name} renders no frames: add rgb_array to its metadata's render_modes")
    return env


def _worst_reward(name: str | None, options: Mapping[str, Any], build: Callable[..., Any] | None) -> float:
    """Return the lowest reward of a random policy, at most 0. A game does not declare its range of rewards."""
    with _measuring:
        if (key := repr((name, options))) not in _worst_rewards:
            env, worst = _make(name, options, build), 0.0
            try:
                env.reset(seed=0)
                env.action_space.seed(0)
                for _ in range(_RANDOM_MOVES):
                    _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                    worst = min(worst, float(reward))
                    if terminated or truncated:
                        env.reset()
            finally:
                with _render_lock:
                    env.close()
            _worst_rewards[key] = worst
        return _worst_rewards[key]
