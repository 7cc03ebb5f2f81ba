"""`sampling.keep_images`: a turn's context holds the opening's images and the latest few others."""

import json
import logging
from dataclasses import replace
from functools import partial

import pyarrow.parquet as pq
import pytest
import torch

from tests.helpers import ask, colour_overrides, load_policy, noise, read_metrics
from tests.models.test_parity import assert_gradients_match, bundles_of, gradients_of, objective
from tests.reference import Reference
from tests.rollout.test_episodes import rollout_for, tasks
from tests.screens import OPENING, Screens, ended_replies, expected_scores, play, sampled_logprobs
from vlm_rl.algorithms.batch import Batch, Targets
from vlm_rl.algorithms.views import View
from vlm_rl.backends.fsdp import FsdpBackend
from vlm_rl.backends.fsdp.sharding import whole
from vlm_rl.check.worst_case import longest_episode
from vlm_rl.config import compose
from vlm_rl.envs.history import RepeatedHistory
from vlm_rl.errors import UserError
from vlm_rl.eval import evaluate
from vlm_rl.job.build import build_engine
from vlm_rl.job.launch import launch
from vlm_rl.main import train
from vlm_rl.models.policy import pack_episodes
from vlm_rl.report.episodes import _episode
from vlm_rl.settings import BackendSettings, ModelSettings, SamplingSettings, Settings
from vlm_rl.types import Message, Video, WholeContext
from vlm_rl.utils.collectives import rank

close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)


def played(policy, **options):
    return play(policy.family, build_engine(policy, Settings()), **options)


def contexts_of(group):
    """Each turn's context, in the first episode."""
    turns = group.episodes[0].turns
    for end, turn in enumerate(turns, 1):
        *_, last = replace(group.episodes[0], turns=turns[:end]).transcripts(group.prompt)
        yield replace(last.tokens, token_ids=last.tokens.token_ids[: -len(turn.reply.token_ids)])


@pytest.mark.parametrize(
    ("name", "template", "keep"),
    [
        ("qwen3_vl", None, 2),
        ("idefics3", None, 2),
        ("qwen3_5", None, 2),
        ("qwen3_5", "qwen3_5_think", 2),
        ("gemma3", None, 1),
    ],
)
def test_logprobs_and_gradients_equal_plain_transformers_turn_by_turn(tiny, device, name, template, keep):
    if template:
        pytest.importorskip("trl")
    folder = tiny(name, chat_template=template) if template else tiny(name)
    policy, reference = load_policy(folder, freeze_vision=False, device=device), Reference(folder, device=device)
    groups = played(policy, keep_images=keep)
    logprobs, entropy = expected_scores(reference, groups, keep=keep, as_text=bool(template))
    scores = policy(bundles_of(groups), 1.0)
    close(sampled_logprobs(groups), logprobs.detach().cpu())
    close(scores.logprobs, logprobs)
    objective(scores.logprobs, scores.entropy).backward()
    objective(logprobs, entropy).backward()
    assert_gradients_match(gradients_of(policy), reference)

    [viewed] = View("same", None, policy.family).of(groups)
    assert list(contexts_of(viewed)) == list(contexts_of(groups[0]))
    assert len(groups[0].episodes[0].turns[-1].reply.image_sizes) == 6


class WholeHistory(Screens):
    """As an agent does, it sends all of its history with every request."""

    def reset(self, task):
        return (1, OPENING), WholeContext(OPENING)

    def step(self, state, reply):
        turn, observation, *outcome = super().step(state[0], reply)
        messages = (*state[1], Message("assistant", (reply.text,), reply.token_ids), *observation)
        return (turn, messages), WholeContext(messages), *outcome


def test_an_agents_requests_have_the_window_too(tiny):
    policy = load_policy(tiny("qwen3_5"))
    groups = played(policy, env=WholeHistory())
    assert groups[0].episodes[0].context_images(groups[0].prompt) == [1, 2, 3, 3, 3, 3]
    with torch.no_grad():
        expected, _ = expected_scores(Reference(tiny("qwen3_5")), groups)
        close(policy(bundles_of(groups), 1.0).logprobs, expected)
    close(sampled_logprobs(groups), expected)


def step_on_two_ranks(folder, _):
    """The first rank has both groups, so one of them moves to the second."""
    policy = load_policy(folder, freeze_vision=False)
    groups, gradients = played(policy, groups=2), {}
    backend = FsdpBackend(policy, Settings(backend=BackendSettings(max_tokens_per_pack=64)), False)

    def keep_gradients(*_):
        gradients.update({name: whole(one) for name, one in gradients_of(backend._model.policy).items()})
        return 1.0

    backend._step, batch = keep_gradients, Batch([] if rank() else bundles_of(groups))
    batch = Batch(batch.bundles, Targets(advantages=torch.linspace(-1, 2, sum(batch.lengths))))
    trained = []

    def loss(scores, targets, *_):
        trained.append(len(scores.logprobs))
        return (scores.logprobs * targets.advantages).sum(), {}

    logprobs = backend.train_step(batch, loss, 1).old_logprobs
    assert 0 < sum(trained) < len(sampled_logprobs(groups))
    return groups, logprobs.numpy(), {name: one.numpy() for name, one in gradients.items()}


def test_two_ranks_equal_plain_transformers_turn_by_turn(tiny):
    folder, settings = tiny("qwen3_vl"), Settings(nproc=2, model=ModelSettings(device="cpu"))
    groups, logprobs, gradients = launch(partial(step_on_two_ranks, folder), settings)
    expected, _ = expected_scores(reference := Reference(folder), groups)
    close(torch.from_numpy(logprobs), expected.detach())
    (expected * torch.linspace(-1, 2, len(expected))).sum().backward()
    assert_gradients_match({name: torch.from_numpy(one) for name, one in gradients.items()}, reference)


@pytest.mark.parametrize(("name", "env"), [("qwen3_vl", Screens), ("qwen3_5", Screens), ("qwen3_5", WholeHistory)])
def test_a_turn_computes_only_what_follows_the_image_that_left(tiny, name, env):
    policy, read, encoded = load_policy(tiny(name)), [], []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(len(ids[0])))
    policy.model.model.visual.register_forward_hook(lambda *_: encoded.append(1))
    [group] = played(policy, env=env(16), max_turns=16, max_new_tokens=2)
    new = len(group.prompt) + sum(episode.branch_length for episode in group.episodes)
    rows = 2 * sum(map(len, contexts_of(group)))
    assert sum(read) < 1.3 * new < rows / 2
    assert len(pack_episodes(bundles_of([group]), policy.family, policy.device)[0].token_ids) < 1.1 * new
    with torch.no_grad():
        policy(bundles_of([group]), 1.0)
    assert len(encoded) == 5


class Clips(Screens):
    def step(self, turn, reply):
        clip = Video.of([noise(56, 56, 4 * turn + frame) for frame in range(4)])
        return turn + 1, ask(clip, "Next."), 0.0, turn == self.turns, {}


@pytest.mark.parametrize(
    ("env", "keep", "images"),
    [(Screens, 0, [1] * 6), (Screens, 1, [1] + [2] * 5), (Screens, -1, [1, 2, 3, 4, 4, 6]), (Clips, 1, [1] + [3] * 5)],
)
def test_demonstrations_have_the_window_too_and_a_video_counts_as_one_image(tiny, env, keep, images):
    policy = load_policy(tiny("qwen3_vl"))
    [group] = rollout_for(policy, env(), keep_images=keep).demonstrate(tasks())
    contexts = list(contexts_of(group))
    assert [len(context.images) for context in contexts] == images
    assert all(context.images[0].image is OPENING[0].content[0] for context in contexts)
    assert policy.family.chat.decode(contexts[-1].token_ids).count("click") == 5


def test_the_token_limit_is_on_each_context_and_check_predicts_the_sizes(tiny):
    class Large(Screens):
        def step(self, turn, reply):
            return turn + 1, ask(noise(320, 320, turn), "Next."), 0.0, turn == self.turns, {}

    policy, limits = load_policy(tiny("qwen3_vl")), {"max_turns": 12, "max_episode_tokens": 700, "max_new_tokens": 8}
    env, family = Large(12), policy.family
    assert rollout_for(policy, env, **limits).demonstrate(tasks())[0].episodes[0].stop_reason == "context"
    [group] = rollout_for(policy, env, keep_images=2, **limits).demonstrate(tasks())
    [episode] = group.episodes
    assert episode.stop_reason == "done" and len(episode.turns) == 12

    settings = Settings(sampling=SamplingSettings(keep_images=2, **limits))
    size = longest_episode(settings, family, {"test": env}, tasks())
    *earlier, last = (len(one.tokens) for one in episode.transcripts(group.prompt))
    assert size.turns == 12
    planned = size.prompt + size.branch, size.earlier_contexts, size.replies + size.observations + size.repeated
    for estimate, actual in zip(planned, (last, sum(earlier), episode.branch_length), strict=True):
        assert 0.99 * actual <= estimate <= 1.1 * actual


class Returns(Screens):
    """`observation(turn, reply)` is what it shows."""

    def __init__(self, observation):
        self.turns, self.observation = 6, observation

    def step(self, turn, reply):
        return turn + 1, self.observation(turn, reply), 0.0, turn == 6, {}


@pytest.mark.parametrize(
    ("observation", "is_refused"),
    [
        (lambda turn, reply: (*OPENING, Message("assistant", (reply.text,)), *ask("Next.")), True),
        (lambda turn, _: ask(noise(56, 56, turn - 1), noise(56, 56, turn)), True),
        (lambda turn, _: ask(*(noise(56, 56, one) for one in range(turn))), True),
        (lambda turn, _: ask("The goal:", noise(56, 56), "Now:", noise(56, 56, turn)), False),
        (lambda turn, _: ask(noise(56, 56), noise(56, 56)), False),
        (
            lambda turn, _: ask(*(noise(56, 56, int(card)) for card in ["01", "23", "30", "02", "21"][turn % 5 - 1])),
            False,
        ),
        (lambda turn, reply: ask(f"You said {reply.text}."), False),
    ],
    ids=["messages", "last two", "all so far", "a goal", "a still screen", "cards by chance", "a quotation"],
)
def test_an_observation_that_repeats_the_history_is_refused(tiny, observation, is_refused):
    policy, env = load_policy(tiny("qwen3_vl")), Returns(observation)
    for run in (
        lambda: rollout_for(policy, env).demonstrate(tasks()),
        lambda: longest_episode(Settings(), policy.family, {"test": env}, tasks()),
    ):
        if is_refused:
            with pytest.raises(UserError, match=r"repeats .*sampling.keep_images=N.*env=agent"):
                run()
        else:
            run()


@pytest.mark.parametrize(
    ("text", "warnings"),
    [(lambda turn: "Go." + " You: left. A wall." * turn, 1), (lambda turn: f"You: left. Room {turn}.", 0)],
)
def test_a_history_in_plain_text_gets_one_warning(text, warnings, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vlm_rl"), "propagate", True)
    history, shown = RepeatedHistory(), [ask(noise(8, 8, turn), text(turn)) for turn in range(1, 6)]
    for end in range(1, 6):
        history.refuse("left", shown[:end][-3:])
    assert caplog.text.count("repeat the text of the one before") == warnings


class OwnImage(Screens):
    def reset(self, task):
        return 1, task.row.messages


@pytest.fixture
def replies_end():
    with ended_replies():
        yield


def test_a_run_trains_with_it_and_its_checkpoint_stores_it(tiny, tmp_path, caplog, replies_end):
    env = ["env._target_=tests.rollout.test_window.OwnImage", "eval.num_episodes=2"]
    ppo = ["trainer.sft_steps=1", "algorithm.critic_warmup_steps=0", "algorithm.group_size=2", "sampling.keep_images=1"]
    train(compose(colour_overrides(tiny("qwen3_vl"), run := tmp_path / "run", *env, *ppo)))
    _, step = read_metrics(run)
    assert step["parity/logprob_max_abs"] < 1e-4 and step["loss/value"] > 0

    def most_images(folder):
        """In one context, for each episode of training, the baseline, the model and the control."""
        rows = [row for path in folder.glob("**/*.parquet") for row in pq.read_table(path).to_pylist()]
        rows = [row for row in rows if "turn_image_digests" in row]
        assert len(rows) >= 6
        assert all([len(turn["images"]) for turn in _episode(row)["turns"]][:5] == [0, 1, 1, 1, 0] for row in rows)
        return {max(row["turn_context_images"]) for row in rows}

    assert most_images(run) == {2}
    assert json.loads((run / "checkpoints/step_2/model.json").read_text())["keep_images"] == 1
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("# @package _global_\nsampling:\n  keep_images: 3\n")
    recipe = [f"hydra.searchpath=[file://{tmp_path}]", "+recipe=mine"]  # the checkpoint wins over it
    evaluate(compose(colour_overrides(run, tmp_path / "stored", *env, *recipe)))
    assert most_images(tmp_path / "stored") == {2} and "was trained with" not in caplog.text
    evaluate(compose(colour_overrides(run, tmp_path / "all", *env, "sampling.keep_images=-1")))
    assert most_images(tmp_path / "all") == {6}
    assert caplog.text.count("was trained with sampling.keep_images=1, not None") == 1
