"""A real OpenEnv server on loopback. It prints its port, and ends when its standard input closes."""

import base64
import os
import socket
import sys
import threading
from io import BytesIO

import numpy as np
import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)
from PIL import Image


class Say(Action):
    message: str


class Click(Action):
    x: int
    y: int = 0


class Page(Observation):
    text: str
    screenshot: str
    pixels: list[list[list[int]]] | None = None
    score: int | None = None


class Pages(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, turns=4, detailed=False):
        self.seed, self.turns, self.detailed, self.turn = seed, turns, detailed, 0
        return self.page("Start.", None)

    def step(self, action):
        said = action.model_dump(exclude={"metadata"})
        if said.get("x") == 13:
            raise KeyError("unlucky")
        self.turn += 1
        return self.page(f"You did {list(said.values())}.", sum(repr(said).encode()) % 8 / 8)

    def page(self, text, reward):
        pixels, file = np.full((20, 30, 3), (self.seed % 256, 40 * self.turn, 0), np.uint8), BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        more = {"pixels": pixels.tolist(), "score": self.turn} if self.detailed else {}
        done, screenshot = self.turn == self.turns, base64.b64encode(file.getvalue()).decode()
        return Page(text=text, screenshot=screenshot, reward=reward, done=done, metadata={"success": done}, **more)


class Calculator(MCPEnvironment):
    state = State()

    def __init__(self):
        super().__init__(tools := FastMCP("calculator"))

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

    def reset(self, seed=None):
        return Observation()

    def _step_impl(self, action, **_):
        return Observation()


if __name__ == "__main__":
    app = FastAPI()
    app.mount("/say", create_fastapi_app(Pages, Say, Page, max_concurrent_envs=2))
    app.mount("/click", create_fastapi_app(Pages, Click, Page))
    app.mount("/tools", create_fastapi_app(Calculator, CallToolAction, CallToolObservation))
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
