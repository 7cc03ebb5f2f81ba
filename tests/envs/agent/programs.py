"""Agent programs on the stock `openai` client, and plain transformers' view of what they sent."""

from functools import cache

import openai
import pyarrow.parquet as pq
import pytest
import torch

from tests.helpers import noise, read_metrics
from tests.reference import Reference
from vlm_rl.config import compose
from vlm_rl.envs.agent import image_part
from vlm_rl.models.shards import read_shards
from vlm_rl.types import Message

HERE = "tests.envs.agent.programs"
TURNS = 6


@cache
def _first_client():
    return openai.OpenAI(api_key="none", max_retries=0)


def client_of(endpoint):
    """A copy, since each new client would load the certificates again."""
    return _first_client().with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)


def chat_of(messages):
    def part(one):
        return {"type": "text", "text": one} if isinstance(one, str) else image_part(one)

    return [{"role": one.role, "content": list(map(part, one.content))} for one in messages]


def messages_for(seed, replies):
    """An even seed keeps a window of two screenshots. An odd one replaces three turns by a summary."""
    first = 3 if seed % 2 and len(replies) >= 3 else 0
    messages = [Message("system", (f"So far {len(''.join(replies[:first]))} letters." if first else "Act.",))]
    for turn in range(first, len(replies) + 1):
        screen = [noise(56, 56 + 28 * (turn % 2), 10 * seed + turn)] if seed % 2 or turn >= len(replies) - 1 else []
        messages.append(Message("user", (*screen, f"Screen {turn}")))
        messages += [Message("assistant", (reply,)) for reply in replies[turn : turn + 1]]
    return tuple(messages)


def reward_of(replies):
    return sum(map(ord, "".join(replies))) % 997 / 997


def run(task, endpoint):
    client, replies = client_of(endpoint), []
    for _ in range(TURNS):
        messages = chat_of(messages_for(task.row.extra_info["seed"], replies))
        reply = client.chat.completions.create(model=endpoint.model, messages=messages, max_tokens=4)
        replies.append(reply.choices[0].message.content)
    return reward_of(replies)


def overrides(model, folder, *more, program=f"{HERE}.run"):
    """The data is a table of seeds alone. With an epsilon of 1, a first step of Adam shows the gradient."""
    (data := folder.parent / "seeds.jsonl").write_text('{"seed": 0}\n{"seed": 1}\n')
    return [
        *("env=agent", f"env.program={program}", f"model.path={model}", "model.device=cpu", f"output_dir={folder}"),
        *(f"data.train={data}", f"data.val={data}", "eval.num_episodes=0", "model.freeze_vision=false"),
        *("algorithm=grpo", "algorithm.kl_coef=0", "algorithm.group_size=2", "sampling.max_new_tokens=8"),
        *(
            "trainer.total_steps=1",
            "trainer.groups_per_batch=2",
            "optim.lr=1",
            "optim.eps=1",
            "optim.max_grad_norm=1e9",
        ),
        *more,
    ]


def settings_of(*arguments, **options):
    return compose(overrides(*arguments, **options))


def episodes_in(folder):
    return pq.read_table(folder / "episodes").to_pylist()


def plain_context(reference, seed, texts, replies):
    """The processor's tokens of the program's messages, with the sampled tokens in place of each earlier reply."""
    tokenizer, messages = reference.processor.tokenizer, messages_for(seed, texts)
    marked = tuple(Message(one.role, ("~",)) if one.role == "assistant" else one for one in messages)
    count, [mark] = sum(one.role == "assistant" for one in messages), tokenizer.encode("~", add_special_tokens=False)
    end, earlier = tokenizer.convert_tokens_to_ids("<|im_end|>"), iter(replies[len(replies) - count :])
    token_ids = []
    for token in reference.inputs(marked)["input_ids"][0].tolist():
        token_ids += [one for one in next(earlier) if one != end] if token == mark else [token]
    return marked, token_ids


def assert_equals_plain_transformers(model, folder, tolerance=1e-4):
    """Of a run of one step: each turn's log-probs as the engine sampled them, and the gradient of GRPO."""
    reference, episodes = Reference(model), episodes_in(folder)
    assert sorted(one["turn_context_images"] for one in episodes) == [[1, 2, 2, 2, 2, 2]] * 2 + [[1, 2, 3] * 2] * 2
    for episode in episodes:
        tokens, sampled = iter(episode["reply_token_ids"]), iter(episode["logprobs"])
        replies = [[next(tokens) for _ in range(length)] for length in episode["turn_lengths"]]
        assert episode["reward"] == reward_of(episode["turn_replies"])
        for turn, reply in enumerate(replies):
            messages, context = plain_context(
                reference, episode["index"], episode["turn_replies"][:turn], replies[:turn]
            )
            log_p = reference.log_softmax(messages, context + reply)[len(context) - 1 : -1]
            logprobs = log_p[range(len(reply)), reply]
            assert [next(sampled) for _ in reply] == pytest.approx(logprobs.tolist(), abs=tolerance)
            (-episode["advantage"] * logprobs.sum() / len(episode["logprobs"]) / len(episodes)).backward()
    assert all(any(one["advantage"] for one in episodes if one["index"] == index) for index in (0, 1))
    [metrics] = read_metrics(folder)
    assert metrics["parity/logprob_max_abs"] < tolerance  # the trainer's, against the engine's

    trained = read_shards(folder / "checkpoints/step_1", "weights.safetensors")
    own = {f"model.{name}": one for name, one in reference.model.named_parameters()}
    moved = torch.cat([(own[name].detach() - trained[name]).flatten() for name in trained])
    expected = torch.cat([own[name].grad.flatten() for name in trained])
    assert (moved / (1 - moved.abs()) - expected).norm() < 1e-3 * expected.norm()
