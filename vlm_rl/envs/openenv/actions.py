"""A reply as an OpenEnv action. The server checks it against its schema."""

import json
from collections.abc import Mapping
from typing import Any

from vlm_rl.envs.answers import final_answer, without_thinking
from vlm_rl.envs.openenv.session import InvalidAction
from vlm_rl.errors import UserError


class Actions:
    """A reply is a JSON object. If there is only one field, or `field` names one, it is that field's value."""

    def __init__(self, schema: Mapping[str, Any], field: str | None) -> None:
        fields = {name: one for name, one in schema.get("properties", {}).items() if name != "metadata"}
        required = schema.get("required", [])
        if field is not None and field not in fields:
            raise UserError(f"env.action_field={field} is not a field of the action: choose from {', '.join(fields)}")
        if field is not None and (others := set(required) - {field}):
            raise UserError(f"env.action_field={field} leaves out {min(others)}, which is required: set it to null")
        self._field = field or (next(iter(fields)) if len(fields) == 1 else None)
        self.calls_tools = "tool_name" in fields  # as the actions of OpenEnv's MCP servers do
        own = fields[self._field] if self._field else {"properties": fields, "required": required}
        self._is_text = "string" in (one.get("type") for one in (own, *own.get("anyOf", ()))) and "enum" not in own
        own = {key: value for key, value in own.items() if key != "title"}
        own |= {"$defs": schema["$defs"]} if "$defs" in schema else {}
        what = f"only the {self._field}" if self._field else "one JSON object"
        self.instruction = f"Reply with {what}, which has this schema: {json.dumps(own, ensure_ascii=False)}"

    def read(self, reply: str) -> dict[str, Any]:
        said = without_thinking(reply).strip()
        if self._field and self._is_text:
            return {self._field: said}
        try:
            if self._field:
                return {self._field: json.loads(final_answer(said).removesuffix("."))}
            return json.JSONDecoder().raw_decode(said, said.index("{"))[0]
        except (ValueError, RecursionError):
            if self._field:  # it may be one of an enum's words
                return {self._field: final_answer(said).removesuffix(".")}
            raise InvalidAction("it holds no JSON object") from None
