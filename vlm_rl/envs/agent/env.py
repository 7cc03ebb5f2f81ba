"""A user's program as an env: each of its requests is an observation, and what it returns ends the episode."""

import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import Condition
from typing import Any, NamedTuple

from vlm_rl.envs.agent.errors import ApiError
from vlm_rl.envs.agent.history import History
from vlm_rl.envs.agent.program import RunningProgram
from vlm_rl.envs.agent.request import ChatRequest
from vlm_rl.envs.agent.response import MODEL, answer_to, completion
from vlm_rl.envs.agent.server import bypass_proxy, serving
from vlm_rl.envs.base import with_system_prompt
from vlm_rl.envs.episode import EpisodeEnv
from vlm_rl.envs.options import require_number
from vlm_rl.errors import BadRow, UserError
from vlm_rl.types import Message, Observation, Reply, Task, text_of, with_messages
from vlm_rl.utils.user_calls import awaited

_SECONDS_TO_END = 10.0  # for a program whose request is refused because its episode was cut off
_ENDED = "the episode has ended, as at sampling.max_turns or sampling.max_episode_tokens: return from the program"


@dataclass(frozen=True, slots=True)
class Endpoint:
    """What an OpenAI client needs. It is valid for one episode, and may be handed to another process."""

    base_url: str
    api_key: str = field(repr=False)
    model: str = MODEL


class _Waiting(NamedTuple):
    request: ChatRequest
    context: Observation
    answered: Future[dict[str, Any]]


class AgentEnv(EpisodeEnv):
    """Requests that are made at the same time become turns in the order of their arrival."""

    is_checked_by_reset = False
    shows_row = False

    def __init__(self, program: str | None, expert: str | None = None, max_request_mb: float = 64) -> None:
        self._changed, self._waiting, self._is_closed = Condition(), deque[_Waiting](), False
        self._history, self._server = History(), ExitStack()
        self._running: RunningProgram | None = None
        if program is None:
            raise UserError("env=agent needs a program: set env.program=FILE.py:FUNCTION, which takes task, endpoint")
        require_number("env.max_request_mb", max_request_mb, at_least=0.001)
        bypass_proxy()  # before the program's file is loaded, which may make a client
        self._program = self._function(program, "env.program", "task", "endpoint")
        self._expert = self._function(expert, "env.expert", "task") if expert else None
        self._max_mb, self._system_prompt = max_request_mb, ""

    def reset(self, task: Task) -> Observation:
        self._system_prompt = task.row.system_prompt
        with self._changed:
            if self._is_closed:
                raise RuntimeError("the episode is closed")
            endpoint = Endpoint(*self._server.enter_context(serving(self._submit, self._max_mb)))
            self._running = RunningProgram(lambda: self._program(task, endpoint))
        self._running.outcome.add_done_callback(self._notify)
        if (context := self._next_context()) is None:
            self._running.outcome.result()
            raise RuntimeError("the program returned without a request: give its client endpoint.base_url and .api_key")
        return context

    def step(self, reply: Reply) -> Any:
        assert self._running
        answer, answers = answer_to(self._waiting[0].request, reply), self._history.answers
        whole = completion(answer, sum(one.reply.text == reply.text for one in answers))
        with self._changed:
            answers.append(answer)
            self._waiting.popleft().answered.set_result(whole)
        counts = {"truncated_replies": sum(one.reply.truncated for one in answers)}
        if (context := self._next_context()) is not None:
            return context, 0.0, False, counts
        reward, info = _read_outcome(self._running.outcome.result())
        return None, reward, True, counts | info

    def close(self) -> None:
        with self._changed:
            self._is_closed, refused = True, list(self._waiting)
            self._waiting.clear()
            self._changed.notify_all()
        try:
            for one in refused:
                one.answered.set_exception(ApiError(_ENDED, code="episode_ended"))
            if self._running:
                self._running.stop(_SECONDS_TO_END if refused else 0)
        finally:
            self._server.close()

    def demonstrate(self, task: Task) -> Sequence[str]:
        if not self._expert:
            raise BadRow(
                "env=agent has no replies to imitate: set trainer.sft_steps=0, or set env.expert=FILE.py:FUNCTION, "
                "from a task to the ideal reply to each of the program's requests"
            )
        replies = awaited(self._expert(task))
        if not (replies and isinstance(replies, list | tuple) and all(isinstance(one, str) for one in replies)):
            raise BadRow(f"env.expert returned {replies!r:.100}: return a list with a text for each request")
        return replies

    def _function(self, target: str, key: str, *arguments: str) -> Callable[..., Any]:
        function = self._load_once(target, key)
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError as error:
            raise UserError(f"{key}={target} cannot be called with ({', '.join(arguments)}): {error}") from None
        return function

    def _submit(self, request: ChatRequest) -> Future[dict[str, Any]]:
        context = _with_system_text(self._history.context_of(request), self._system_prompt)
        with self._changed:
            if self._is_closed:
                raise ApiError(_ENDED, code="episode_ended")
            self._waiting.append(waiting := _Waiting(request, context, Future()))
            self._changed.notify_all()
        return waiting.answered

    def _notify(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _next_context(self) -> Observation | None:
        """None once the program has ended."""
        assert self._running
        outcome = self._running.outcome
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or outcome.done() or self._is_closed)
            if self._is_closed:
                raise RuntimeError("the episode is closed")
            return None if outcome.done() else self._waiting[0].context


def _with_system_text(context: Observation, text: str) -> Observation:
    """It joins the program's own system message, since some chat templates refuse a second one."""
    first, *rest = context
    if first.role != "system" or text in text_of((first,)):
        return with_system_prompt(context, text)
    return with_messages(context, (Message("system", (f"{text}\n\n", *first.content)), *rest))


def _read_outcome(outcome: Any) -> tuple[float | str, dict[str, Any]]:
    """The reward or the answer, and what to log."""
    if isinstance(outcome, str):
        return outcome, {}
    info = dict(outcome) if isinstance(outcome, Mapping) else {"score": outcome}
    info = {str(key): value.item() if getattr(value, "ndim", None) == 0 else value for key, value in info.items()}
    if not isinstance(score := info.pop("score", None), int | float):
        raise ValueError(f"the program returned {outcome!r:.100}: return a number, a dict with 'score', or a text")
    return float(score), info
