"""The body of a chat completion request, and which of its parameters can be honoured."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from vlm_rl.envs.agent.errors import ApiError

# The run's own settings replace these. Each has the value that asks for nothing.
_SAMPLING: dict[str, Any] = {
    "temperature": None,
    "top_p": None,
    "top_k": None,
    "seed": None,
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "reasoning_effort": None,
    "verbosity": None,
    "chat_template_kwargs": {},
}
_ONLY = {"n": 1, "logprobs": False, "top_logprobs": 0, "response_format": {"type": "text"}, "modalities": ["text"]}
_BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier"}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _as_object(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class Function(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    function: Function


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = []
    tool_calls: list[ToolCall] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value or []


class FunctionSchema(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: FunctionSchema


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str = ""  # whichever it names, the model that trains answers
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | None = None
    parallel_tool_calls: bool | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or []

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools or []

    @property
    def sampling(self) -> dict[str, Any]:
        """What it asks of sampling, beyond `max_tokens` and `stop`. Libraries send "required" by default."""
        extra = (self.model_extra or {}).items()
        asked = {key: value for key, value in extra if key in _SAMPLING and value not in (None, _SAMPLING[key])}
        return asked | ({"tool_choice": "required"} if self.tool_choice == "required" else {})


def read_request(body: bytes) -> ChatRequest:
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        raise ApiError(f"{param or 'the body'}: {first['msg']:.300}", param, "invalid_value") from None
    for key, value in (request.model_extra or {}).items():
        is_harmless = key in _SAMPLING or key in _BOOKKEEPING or key.startswith("prompt_cache_")
        if not is_harmless and value not in (None, _ONLY.get(key)):
            fix = "make a request for each reply" if key == "n" else "leave it out"
            raise ApiError(f"a model in training cannot honour {key:.60}: {fix}", key, "unsupported_parameter")
    return request
