"""Whole runs of env=agent, through the real endpoint."""

import asyncio
import json
from dataclasses import replace

import pytest
import torch
from openai import AsyncOpenAI
from smolagents import OpenAIModel, ToolCallingAgent, tool

from tests.envs.agent import programs
from tests.envs.agent.programs import assert_equals_plain_transformers, client_of, episodes_in, settings_of
from tests.helpers import noise, read_metrics
from vlm_rl.envs.agent import image_part
from vlm_rl.errors import BadRow
from vlm_rl.job.launch import launch
from vlm_rl.main import run_rank, train
from vlm_rl.models.shards import read_shards

HERE = "tests.envs.agent.test_training"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_window_and_a_summary_train_as_in_plain_transformers(tiny, tmp_path, ranks):
    settings = settings_of(tiny("qwen2_5_vl"), tmp_path / "run")
    launch(run_rank, replace(settings, nproc=2)) if ranks == 2 else run_rank(settings)
    assert_equals_plain_transformers(tiny("qwen2_5_vl"), tmp_path / "run")


async def asks_at_once(task, endpoint):
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:

        async def ask(number):
            messages = [{"role": "user", "content": [image_part(noise(56, 56, number))]}]
            chunks = await client.chat.completions.create(model="gpt-4o", messages=messages, stream=True, max_tokens=4)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

        replies = await asyncio.gather(*map(ask, range(3)))
    return {"score": programs.reward_of(replies), "replies": replies}


def test_an_async_program_that_streams_and_asks_at_once_trains(tiny, tmp_path):
    """Its replies do not depend on the order in which the requests arrive."""
    for name in ("first", "second"):
        run_rank(settings_of(tiny("qwen2_5_vl"), tmp_path / name, program=f"{HERE}.asks_at_once"))
    first, second = episodes_in(tmp_path / "first"), episodes_in(tmp_path / "second")
    assert [one["info"] for one in first] == [one["info"] for one in second]
    assert all(sorted(one["turn_replies"]) == sorted(json.loads(one["info"])["replies"]) for one in first)
    assert read_metrics(tmp_path / "first")[0]["grad_norm"] > 0


@tool
def look(place: str) -> str:
    """Look at a place.

    Args:
        place: where to look
    """
    return "a wall"


def uses_smolagents(task, endpoint):
    model = OpenAIModel(endpoint.model, api_base=endpoint.base_url, api_key=endpoint.api_key, max_tokens=4)
    agent = ToolCallingAgent([look], model, max_steps=2, verbosity_level=-1)
    return programs.reward_of([str(agent.run("What is there?", images=[noise(56, 56)]))])


def test_an_agent_of_smolagents_trains(tiny, tmp_path):
    model, program = tiny("qwen2_5_vl", max_position_embeddings=16384), f"{HERE}.uses_smolagents"
    run_rank(settings_of(model, tmp_path / "run", "trainer.groups_per_batch=1", program=program))
    [metrics], episodes = read_metrics(tmp_path / "run"), episodes_in(tmp_path / "run")
    assert [len(one["turn_replies"]) for one in episodes] == [3, 3] and '"look"' in episodes[0]["prompt"]
    assert metrics["grad_norm"] > 0 and metrics["parity/logprob_max_abs"] < 1e-4


def twice(task, endpoint):
    """Its first request has no image."""
    seed, messages, replies = task.row.extra_info["seed"], [], []
    for content in ("Go.", [image_part(noise(56, 56, seed))]):
        messages.append({"role": "user", "content": content})
        said = client_of(endpoint).chat.completions.create(model="", messages=messages, max_tokens=6).choices[0]
        messages.append(said.message)
        replies.append(said.message.content)
    return {"score": programs.reward_of(replies), "solved": replies == expert(task)}


def expert(task):
    return ["look", f"row {task.row.index}"[-1]]


def test_resuming_is_exact_after_a_warm_start_and_with_a_view(tiny, tmp_path):
    def run(name, steps):
        more = ("algorithm=papo", "optim.lr=1e-2", f"env.expert={HERE}.expert", "trainer.sft_steps=1")
        more += (f"trainer.total_steps={steps}",)
        run_rank(settings_of(tiny("qwen2_5_vl"), tmp_path / name, *more, program=f"{HERE}.twice"))
        return read_shards(tmp_path / name / f"checkpoints/step_{steps}", "weights.safetensors")

    whole, _, resumed = run("whole", 3), run("resumed", 2), run("resumed", 3)
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert all(step["grad_norm"] > 0 for step in read_metrics(tmp_path / "whole"))
    demonstrated = [one for one in episodes_in(tmp_path / "whole") if one["scripted"]]
    assert [json.loads(one["info"])["solved"] for one in demonstrated] == [True, True]


def test_a_warm_start_with_no_expert_is_refused(tiny, tmp_path):
    with pytest.raises(BadRow, match=r"no replies to imitate.*env\.expert"):
        train(settings_of(tiny("qwen2_5_vl"), tmp_path / "run", "trainer.sft_steps=1"))


def test_the_image_control_swaps_what_the_program_sends(tiny, tmp_path):
    """The plain path, whose engine is another."""
    train(settings_of(tiny("llava"), tmp_path / "run", "eval.num_episodes=2", "optim.lr=0", program=f"{HERE}.twice"))

    def screens(pattern):
        [file] = (tmp_path / "run").rglob(pattern)
        return [one["turn_image_digests"][1] for one in programs.pq.read_table(file).to_pylist()]

    own, swapped = screens("*model.parquet"), screens("*shuffled_images.parquet")
    assert own == swapped[::-1] != swapped
    assert '"context_images":1' in (tmp_path / "run/report.html").read_text().replace(" ", "")
