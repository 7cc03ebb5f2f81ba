"""What the real server samples is what the trainer would, and nothing less is accepted."""

from dataclasses import replace
from statistics import fmean
from string import ascii_lowercase

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import ask, colour_overrides, mixed_rows, noise, read_metrics, train_colours
from tests.rollout.server.servers import CONTEXT, requests_for, tokens_of, trainers_logprobs
from vlm_rl.config import compose
from vlm_rl.errors import LastingFault, UserError
from vlm_rl.job.build import build_engine, sampling_engine
from vlm_rl.job.tasks import build_envs
from vlm_rl.main import train
from vlm_rl.models.loading import ModelLoader
from vlm_rl.rollout.engine import EngineDown, Request, SampleRequest
from vlm_rl.rollout.groups import Rollout
from vlm_rl.rollout.server.engine import ServerEngine
from vlm_rl.settings import SamplingSettings, Settings
from vlm_rl.types import Prompt, Row, Task
from vlm_rl.utils.background import in_background


def test_greedy_replies_are_the_embedded_engines(sampler):
    policy, engine = sampler
    requests, greedy = requests_for(policy, 2), SamplingSettings(temperature=0)
    expected = build_engine(policy, Settings()).generate(requests, greedy)
    assert tokens_of(engine.generate(requests, greedy)) == tokens_of(expected)


def test_logprobs_are_the_trainers_and_banned_tokens_never_come(sampler):
    policy, engine = sampler
    for temperature in (0.6, 2):
        sampling = SamplingSettings(temperature=temperature)
        for row, completions in zip(mixed_rows(), engine.generate(requests_for(policy, 3), sampling), strict=True):
            replies = [completion.token_ids for completion in completions]
            assert not any(policy.bias[list(reply)].any() for reply in replies) and len(set(replies)) > 1
            sampled = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
            expected = trainers_logprobs(policy, row, replies, temperature)
            torch.testing.assert_close(sampled, expected, atol=1e-3, rtol=0)


def test_a_reply_goes_on_after_a_token_at_which_only_the_server_stops(sampler):
    policy, engine = sampler
    eos, policy.family.stop_ids = policy.family.chat.tokenizer.eos_token_id, {policy.family.image_token_id}
    policy.bias[eos] = 6
    engine.sync_weights()
    [completions] = engine.generate(requests_for(policy, 3)[:1], SamplingSettings())
    replies = [completion.token_ids for completion in completions]
    assert all(len(reply) == 6 for reply in replies) and any(eos in reply[:-1] for reply in replies)
    sampled = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
    torch.testing.assert_close(sampled, trainers_logprobs(policy, mixed_rows()[0], replies), atol=1e-3, rtol=0)


def test_an_aborted_reply_is_never_returned(sampler):
    policy, engine = sampler
    engine._settings.retries, client = 0, engine._clients[0]
    engine._generation._bias |= {str(token): -1e9 for token in policy.family.stop_ids}
    endless = [Request(policy.family.render(ask("Go on.")), [SampleRequest(0, 900)])]
    result = in_background(lambda: engine.generate(endless, SamplingSettings()))
    while not result.done():
        client.abort_all()
    with pytest.raises(EngineDown, match="aborted"):
        result.result()


def test_weights_that_someone_else_loaded_are_replaced(sampler):
    policy, engine = sampler
    requests, greedy = requests_for(policy, 1, 2)[:1], SamplingSettings(temperature=0)
    engine._clients[0].call("update_weight_version", {"new_version": "another run's"})
    with pytest.raises(EngineDown, match="not the ones that this run sent") as down:
        engine.generate(requests, greedy)
    engine.recover(down.value)
    assert len(engine.generate(requests, greedy)[0]) == 1


def test_a_prompt_that_the_server_reads_otherwise_or_cannot_hold_stops_the_run(sampler):
    policy, engine = sampler
    prompt = policy.family.render(ask(noise(56, 56), "What?"))
    wider = replace(prompt, images=(replace(prompt.images[0], grid=(3, 3)),))
    with pytest.raises(LastingFault, match="not the trainer's"):
        engine.generate([Request(wider, [SampleRequest(0, 2)])], SamplingSettings())
    nearly_full = prompt + Prompt(prompt.token_ids[-1:] * (CONTEXT - len(prompt) - 2))
    with pytest.raises(LastingFault, match=r"context length|cut a reply off"):
        engine.generate([Request(nearly_full, [SampleRequest(0, CONTEXT)])], SamplingSettings())


@pytest.mark.parametrize("staleness", [0, 1, 2])
def test_reward_rises(tiny, served, tmp_path, staleness):
    run = tmp_path / "run"
    learning = "algorithm=grpo algorithm.group_size=16 algorithm.ppo_epochs=2 sampling.max_new_tokens=1"
    steps = f"trainer.total_steps=16 algorithm.kl_coef=0 rollout.max_staleness={staleness}"
    reward = "env.rewards.colour._target_=tests.rollout.server.servers.even_token"
    metrics = train_colours(tiny("qwen3_vl"), run, *served("qwen3_vl"), reward, *learning.split(), *steps.split())
    rewards = [step["reward/mean"] for step in metrics]
    assert min(rewards[:3]) < 0.7 < fmean(rewards[-4:])  # chance is 0.5, give or take 0.045
    updated = [step for step in metrics if step["advantage/tied_groups"] < 1]  # late steps may get every reply right
    assert ("policy/importance_weight" in updated[-1]) == bool(staleness)
    episodes = pq.read_table(run / "episodes").to_pylist()
    ages = {episode["step"] - 1 - episode["policy_version"] for episode in episodes if episode["step"] > staleness}
    assert max(ages) == staleness and (staleness > 1 or len(ages) == 1)

    settings = compose(colour_overrides(run, tmp_path / "again", *served("qwen3_vl")))
    loader = ModelLoader(settings.model)
    with sampling_engine(loader, settings) as (on_meta, engine):  # as `eval` and `sample` open a checkpoint
        requests, greedy = requests_for(on_meta, 1, 2), SamplingSettings(temperature=0)
        expected = build_engine(loader.load_policy(), Settings()).generate(requests, greedy)
        assert tokens_of(engine.generate(requests, greedy)) == tokens_of(expected)


def test_a_small_update_is_evaluated_whole_in_bfloat16(tiny, launched, tmp_path, monkeypatch):
    """The server is given the adapter itself, and starts with room for it."""
    lora = ["model.dtype=bfloat16", "model.lora.rank=4", "optim.lr=1e-5", "algorithm=grpo"]
    train_colours(tiny("qwen3_vl"), run := tmp_path / "run", *lora)
    limit = f"sampling.max_episode_tokens={CONTEXT}"
    settings = compose(colour_overrides(run, tmp_path / "eval", lora[0], limit, *launched))
    monkeypatch.setattr(ServerEngine, "sync_weights", lambda engine, source: setattr(engine, "source", source))
    with sampling_engine(ModelLoader(settings.model), settings) as (_, engine):
        _, sent = engine._weights.adapter(engine.source)
        assert "--enable-lora" in map(str, engine._own[0].process.arguments)
    trained = [one for name, one in load_file(run / "checkpoints/step_2/weights.safetensors").items() if "_B" in name]
    norms = [torch.nn.utils.get_total_norm(one) for one in (trained, [sent[n].float() for n in sent if "_B" in n])]
    assert norms[0] > 0 and abs(norms[1] / norms[0] - 1) < 0.01


def test_a_zoom_episode_completes(tiny, served, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_rl.backends.learner.PARITY_INTERVAL", 1)  # its groups may tie
    data = [f"data.{split}='drawn://zoom/{split}?rows=2'" for split in ("train", "val")]
    small = "trainer.groups_per_batch=2 algorithm.group_size=3 eval.num_episodes=0 sampling.max_new_tokens=24"
    taught = "trainer.sft_steps=30 trainer.total_steps=31 optim.lr=5e-3 sampling.temperature=0.5 model.max_pixels=4096"
    where = [f"model.path={tiny('qwen3_vl')}", "model.device=cpu", f"output_dir={tmp_path}", *served("qwen3_vl")]
    train(compose(["+recipe=zoom_grpo", *data, *small.split(), *taught.split(), *where]))
    last = [episode for episode in pq.read_table(tmp_path / "episodes").to_pylist() if episode["step"] == 31]
    assert any(episode["stop_reason"] == "done" and len(episode["turn_image_digests"][-1]) == 1 for episode in last)
    assert read_metrics(tmp_path)[-1]["parity/logprob_max_abs"] < 1e-3


def test_the_parity_guard_fires_when_samples_are_stale(tiny, served, tmp_path, monkeypatch):
    overrides = [*served("qwen3_vl"), "rollout.max_staleness=1", "trainer.total_steps=6", "optim.lr=1e-4"]
    sound = train_colours(tiny("qwen3_vl"), tmp_path / "sound", *overrides)
    assert all(step["parity/logprob_max_abs"] < 1e-3 for step in sound) and "parity/stale_mean_abs" in sound[-1]
    sync = ServerEngine.sync_weights
    monkeypatch.setattr(ServerEngine, "sync_weights", lambda engine, source: engine._syncs or sync(engine, source))
    with pytest.raises(UserError, match="engine and trainer disagree"):
        train_colours(tiny("qwen3_vl"), tmp_path / "unsynced", *overrides)


def test_a_reply_ends_at_a_stop_string(sampler):
    policy, engine = sampler
    decode, stops = policy.family.chat.tokenizer.decode, list("0123456789")
    [replies] = engine.generate(requests_for(policy, 8, 200)[:1], SamplingSettings(stop=stops))
    assert not any(stop in decode(one.token_ids[:-1]) for one in replies for stop in stops)
    assert sum(decode(one.token_ids)[-1] in stops for one in replies) >= 4
    assert all(len(one.logprobs) == len(one.token_ids) for one in replies)


def test_episodes_advance_on_their_own(sampler):
    policy, engine = sampler
    envs, _ = build_envs({"mix": {"test": {"_target_": "tests.envs.test_episode_env.Waits", "call_timeout": 60}}})
    envs["test"].kind.others_ended.clear()
    rollout = Rollout(envs, policy.family, engine, SamplingSettings(stop=list(ascii_lowercase), max_new_tokens=200))
    groups = rollout.run([Task(Row(index, ()), "test", seed=index) for index in range(2)], 2)
    assert [episode.reward for group in groups for episode in group.episodes] == [4] * 4
