import json
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from vlm_rl.envs.base import with_instruction
from vlm_rl.envs.episode import EpisodeEnv
from vlm_rl.envs.extra_info import replies_of, seed_of
from vlm_rl.envs.openenv.actions import Actions
from vlm_rl.envs.openenv.observations import parts_of
from vlm_rl.envs.openenv.session import InvalidAction, Session, schemas_of
from vlm_rl.envs.options import require_number, require_text
from vlm_rl.errors import BadRow, UserError
from vlm_rl.types import Message, Reply, Task


class OpenEnvEnv(EpisodeEnv):
    """Each episode is one session on the server at `url`."""

    concurrency = 8
    ends_at_turn_limit = True
    is_checked_by_reset = False  # the row check would take sessions that the episodes need

    def __init__(
        self,
        url: str | None,
        options: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = None,
        action_field: str | None = None,
        instruction: str = "",
        invalid_reward: float = -1.0,
    ) -> None:
        self._session: Session | None = None
        if not find_spec("websockets"):
            raise UserError("env=openenv needs an extra: pip install 'vlm_rl[openenv]'")
        if not isinstance(url, str) or not re.match(r"(http|ws)s?://\S+$", url):
            raise UserError(f"env.url={url} is not a server's address: write it as http://127.0.0.1:8000")
        require_text("env.instruction", instruction)
        require_number("env.invalid_reward", invalid_reward)
        self._url = re.sub("^ws", "http", url).rstrip("/")
        schemas = schemas_of(self._url)
        known = [
            name for key in ("observation", "reset_observation") for name in schemas.get(key, {}).get("properties", ())
        ]
        self._fields = [fields] if isinstance(fields, str) else fields
        if unknown := [name for name in self._fields or () if name not in known]:
            choices = ", ".join(name for name in dict.fromkeys(known) if name not in ("done", "reward"))
            raise UserError(f"env.fields: the server's observations have no {unknown[0]}: choose from {choices}")
        self._actions, self._options = Actions(schemas["action"], action_field), options or {}
        self._instruction, self._invalid_reward = instruction, invalid_reward
        self._logged: dict[str, float] = {"invalid_actions": 0}

    def reset(self, task: Task) -> Any:
        self._session = session = Session(self._url)
        result = session.call("reset", {"seed": seed_of(task), **self._options})
        lines = [self._instruction, self._actions.instruction]
        if self._actions.calls_tools:
            listed = session.call("mcp", {"jsonrpc": "2.0", "method": "tools/list", "id": 0}).get("result") or {}
            lines += [f"A tool: {json.dumps(tool, ensure_ascii=False)}" for tool in listed.get("tools", ())]
        *earlier, last = task.row.messages
        opening = Message(last.role, (*last.content, "\n", *parts_of(result["observation"], self._fields)))
        return with_instruction((*earlier, opening), "\n".join(filter(None, lines)))

    def step(self, reply: Reply) -> Any:
        assert self._session
        try:
            result = self._session.call("step", self._actions.read(reply.text))
        except InvalidAction as error:
            self._logged["invalid_actions"] += 1
            return f"That is not a valid action: {error}.", self._invalid_reward, False, dict(self._logged)
        observation, done = result["observation"], result.get("done", False)
        if isinstance(success := (observation | (observation.get("metadata") or {})).get("success"), int | float):
            self._logged["success"] = float(success)
        shown = None if done else Message("user", tuple(parts_of(observation, self._fields)))
        return shown, result.get("reward") or 0.0, done, dict(self._logged)

    def close(self) -> None:
        if self._session:
            self._session.close()

    def demonstrate(self, task: Task) -> Sequence[str]:
        if not (replies := replies_of(task)):
            raise BadRow("env=openenv has no replies to imitate: list each turn's reply in extra_info.replies")
        return replies
