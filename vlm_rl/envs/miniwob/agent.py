"""Two example agents, on the stock `openai` client. Copy this file, and name your copy in `env.program`."""

from collections.abc import Callable
from typing import Any

from openai import OpenAI

from vlm_rl.envs.agent import Endpoint
from vlm_rl.envs.miniwob import WebTask
from vlm_rl.envs.miniwob.actions import Action, Page, called_action, describe_calls, named_element

SCREENSHOTS_KEPT = 3
# A copy for each episode saves 30 ms. A reply may wait for a whole batch, so there is no time limit.
_CLIENT = OpenAI(api_key="set for each episode", timeout=None)


def by_text(task: WebTask, endpoint: Endpoint) -> dict[str, float]:
    """The model names the element to click. The task's instruction is only in the screenshot."""

    def ask(page: Page) -> str:
        return f"Which of these should be clicked: {', '.join(text for text, _ in page.labels)}? Answer with one word."

    return play(task, endpoint, ask, named_element)


def by_coordinates(task: WebTask, endpoint: Endpoint) -> dict[str, float]:
    """The model clicks on points, types and presses keys."""

    def ask(page: Page) -> str:
        return f"Task: {page.instruction}\nReply with the next action only:\n{describe_calls(task.coordinates)}"

    return play(task, endpoint, ask, lambda reply, _: called_action(reply, task.coordinates))


def play(
    task: WebTask, endpoint: Endpoint, ask: Callable[[Page], str], parse: Callable[[str, Page], Action | None]
) -> dict[str, float]:
    client = _CLIENT.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages: list[Any] = []
    page, invalid = task.look(), list[bool]()
    while not page.done and len(invalid) < task.max_steps:
        screenshot = {"type": "image_url", "image_url": {"url": page.screenshot}}
        messages.append({"role": "user", "content": [screenshot, {"type": "text", "text": ask(page)}]})
        for earlier in messages[::2][:-SCREENSHOTS_KEPT]:
            earlier["content"] = "(An earlier screenshot.)"
        reply = client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message.content or ""
        messages.append({"role": "assistant", "content": reply})
        action = parse(reply, page)
        invalid.append(action is None)
        page = task.act(action) if action else page
    success = float(page.success)
    return {"score": success, f"success_{task.name}": success, "invalid_actions": sum(invalid) / len(invalid)}
