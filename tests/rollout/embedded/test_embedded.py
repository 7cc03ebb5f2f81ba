from itertools import chain

import pytest
import torch

from tests.helpers import ask, branch, group_of, load_policy, mixed_rows, noise
from tests.models.test_parity import assert_sampler_matches, reference_for
from tests.reference import Reference
from vlm_rl.job.build import build_engine
from vlm_rl.models.ops import decode_ops, native
from vlm_rl.models.policy import Bundle
from vlm_rl.rollout.embedded import engine as embedded
from vlm_rl.rollout.embedded.engine import EmbeddedEngine
from vlm_rl.rollout.embedded.gpu_decoder import GpuDecoder
from vlm_rl.rollout.embedded.graphs import Graphs
from vlm_rl.rollout.embedded.kv_cache import pages_for
from vlm_rl.rollout.embedded.sampling import Replies, _invert_cdf, _invert_cdf_by_blocks, choose_tokens, random_draws
from vlm_rl.rollout.engine import Request, SampleRequest
from vlm_rl.settings import RolloutSettings, SamplingSettings, Settings
from vlm_rl.types import Episode, Prompt, Reply, Turn


def as_on_a_gpu(policy):
    return GpuDecoder(policy, decode_ops.in_torch())


@pytest.fixture(params=["compiled", "in_torch", "as_on_a_gpu", "transformers_layers"])
def decoder(request, monkeypatch, device):
    if request.param != "compiled":
        if device != "cpu":
            pytest.skip("a GPU has one decoder")
        monkeypatch.setattr(native, "library", lambda: None)
    if request.param == "as_on_a_gpu":
        monkeypatch.setattr(embedded, "CpuDecoder", as_on_a_gpu)
    if request.param == "transformers_layers":
        monkeypatch.setattr(embedded, "CpuDecoder", lambda policy: policy)


def requests_for(policy, sizes=(3, 1, 4, 2), tokens=12):
    return [
        Request(policy.family.render(row), [SampleRequest(10 * group + seed, tokens) for seed in range(size)])
        for group, (row, size) in enumerate(zip(mixed_rows(), sizes, strict=True))
    ]


def trainer_logprobs(policy, row, completions, temperature):
    group = group_of(policy.family, row, [completion.token_ids for completion in completions])
    with torch.no_grad():
        return policy([Bundle(group.prompt, group.episodes)], temperature).logprobs.cpu()


def sampler_logprobs(completions):
    return torch.tensor([logprob for completion in completions for logprob in completion.logprobs])


def test_long_replies_that_end_at_different_times_equal_the_trainer(tiny, device, decoder):
    policy = load_policy(tiny("qwen3_vl"), device=device)
    policy.family.stop_ids = frozenset(range(40, 43))
    results = build_engine(policy, Settings()).generate(requests_for(policy, tokens=300), SamplingSettings())
    lengths = [len(completion.token_ids) for group in results for completion in group]
    assert min(lengths) < 100 and max(lengths) > 140
    for row, completions in zip(mixed_rows(), results, strict=True):
        expected = trainer_logprobs(policy, row, completions, 1.0)
        torch.testing.assert_close(sampler_logprobs(completions), expected, atol=1e-4, rtol=0)
        for completion in completions:
            assert policy.family.stop_ids.isdisjoint(completion.token_ids[:-1])
            assert completion.token_ids[-1] in policy.family.stop_ids or len(completion.token_ids) == 300


def test_samples_do_not_depend_on_the_batch_or_the_cache_budget(tiny, device):
    policy = load_policy(tiny("qwen2_5_vl"), device=device)
    requests = requests_for(policy)

    def tokens(requests, **settings):
        results = EmbeddedEngine(policy, RolloutSettings(**settings)).generate(requests, SamplingSettings())
        return [[completion.token_ids for completion in group] for group in results]

    together = tokens(requests)
    assert tokens(requests, kv_cache_mb=0) == tokens(requests[::-1], cuda_graphs=False)[::-1] == together
    assert tokens([Request(requests[2].prompt, requests[2].samples[3:])]) == [together[2][3:]]
    assert len(set(together[2])) == 4


@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graphed"])
def test_waiting_groups_take_the_room_of_replies_that_end(tiny, device, decoder, graphs_anywhere, monkeypatch, graphed):
    policy = load_policy(tiny("qwen3_vl"), device=device)
    policy.family.stop_ids = frozenset()
    limits = [[260, 150], [2, 5, 9], [140], [7, 20]]
    requests = [
        Request(policy.family.render(row), [SampleRequest(seed, limit) for seed, limit in enumerate(own)])
        for row, own in zip(mixed_rows(), limits, strict=True)
    ]
    engine, sample, batches = EmbeddedEngine(policy, RolloutSettings(cuda_graphs=graphed)), Replies.sample, []
    engine = graphs_anywhere(engine) if graphed else engine
    engine._cache.budget = pages_for(len(requests[0].prompt)) + pages_for(260 + 16) + pages_for(150 + 16) + 3
    monkeypatch.setattr(Replies, "sample", lambda *all_: batches.append(set(all_[1].tolist())) or sample(*all_))
    results = engine.generate(requests, SamplingSettings())
    assert [[len(completion.token_ids) for completion in group] for group in results] == limits
    assert batches[0] == {0, 1} and any({0, 2} <= batch for batch in batches), "it joins while the first group runs"
    assert engine._cache.pools[0].shape[2] <= engine._cache.budget + 1
    for row, completions in zip(mixed_rows(), results, strict=True):
        expected = trainer_logprobs(policy, row, completions, 1.0)
        torch.testing.assert_close(sampler_logprobs(completions), expected, atol=1e-4, rtol=0)


def test_buffers_and_graphs_outlive_a_step_and_follow_its_weights(tiny, device, graphs_anywhere):
    policy = load_policy(tiny("qwen2_5_vl"), device=device)
    policy.family.stop_ids = frozenset()
    engine, found = graphs_anywhere(EmbeddedEngine(policy, RolloutSettings())), []
    for _ in range(2):
        results = engine.generate(requests_for(policy, tokens=40), SamplingSettings())
        for row, completions in zip(mixed_rows(), results, strict=True):
            expected = trainer_logprobs(policy, row, completions, 1.0)
            torch.testing.assert_close(sampler_logprobs(completions), expected, atol=1e-4, rtol=0)
        found.append((engine._cache.pools[0].data_ptr(), dict(engine._graphs._replays)))
        engine.sleep()
        policy.model.get_decoder().layers[0].self_attn.v_proj.weight.detach().mul_(1.5)
        engine.sync_weights()
    assert found[0] == found[1] and found[0][1]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_experts_and_recurrent_layers_decode_from_graphs(tiny, family, dtype):
    policy = load_policy(tiny(family), rank=2, device="cuda", dtype=dtype)
    engine = EmbeddedEngine(policy, RolloutSettings())
    results = engine.generate(requests_for(policy), SamplingSettings())
    assert engine._graphs.work and engine._graphs._replays
    for row, completions in zip(mixed_rows(), results, strict=True):
        assert (sampler_logprobs(completions) - trainer_logprobs(policy, row, completions, 1.0)).abs().mean() < 0.1


def test_a_graph_that_differs_gives_way(tiny, monkeypatch, caplog):
    policy = load_policy(tiny("qwen2_vl"))
    engine = EmbeddedEngine(policy, RolloutSettings())
    expected = engine.generate(requests_for(policy), SamplingSettings())
    engine._graphs = Graphs()
    monkeypatch.setattr(Graphs, "_capture", lambda _, function, buffers: lambda *inputs: function(*inputs) * 1.1)
    actual = engine.generate(requests_for(policy), SamplingSettings())
    assert [one.token_ids for group in actual for one in group] == [one.token_ids for own in expected for one in own]
    assert caplog.text.count("CUDA graphs differs from plain torch") == 1


def play(policy, engine, turns=4, between_turns=lambda: None):
    """Two groups, whose episodes see an image a turn. Two of them say the same. Returns the tokens that were read."""
    family, read = policy.family, []
    prompts = [family.render(row) for row in mixed_rows()[:2]]
    episodes = [[Episode() for _ in range(3)] for _ in prompts]
    pending = {id(episode): Prompt() for group in episodes for episode in group}
    hook = policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(len(ids[0])))
    for turn in range(turns):
        forks = [
            [
                SampleRequest(10 * turn + n // 2, 19 + n // 2, branch(one) + pending[id(one)])
                for n, one in enumerate(group)
            ]
            for group in episodes
        ]
        results = engine.generate(list(map(Request, prompts, forks)), SamplingSettings())
        for episode, completion in zip(chain(*episodes), chain(*results), strict=True):
            episode.turns.append(Turn(pending[id(episode)], Reply("", completion.token_ids), completion.logprobs, 0.0))
            pending[id(episode)] = family.render_next(completion.token_ids[-1], ask(noise(64, 96, turn), "And?"))
        between_turns()
    hook.remove()
    with torch.no_grad():
        expected = policy(list(map(Bundle, prompts, episodes)), 1.0).logprobs.cpu()
    sampled = [logprob for episode in chain(*episodes) for turn in episode.turns for logprob in turn.logprobs]
    torch.testing.assert_close(torch.tensor(sampled), expected, atol=1e-4, rtol=0)
    return sum(read), sum(map(len, prompts)) + sum(episode.branch_length - 1 for episode in chain(*episodes))


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_no_token_of_an_episode_is_read_twice(tiny, family):
    policy = load_policy(tiny(family))
    read, every_token = play(policy, EmbeddedEngine(policy, RolloutSettings()))
    assert read < every_token, "equal histories are read once, too"


@pytest.mark.parametrize("pages", [0, 25, 10_000])
def test_later_turns_equal_the_trainer_whatever_is_evicted(tiny, device, graphs_anywhere, pages):
    policy = load_policy(tiny("qwen3_vl"), device=device)
    policy.family.stop_ids = frozenset(range(40, 60))
    engine = graphs_anywhere(EmbeddedEngine(policy, RolloutSettings()))
    engine._cache.budget = pages
    play(policy, engine)
    engine._cache.keep_only([])
    assert sum(engine._cache._users) == 1, "every page but that for padding has come back"


def test_nothing_is_kept_across_a_change_of_weights(tiny):
    policy = load_policy(tiny("qwen3_vl"))
    engine = EmbeddedEngine(policy, RolloutSettings())
    read, every_token = play(policy, engine, between_turns=engine.sync_weights)
    assert read > 1.5 * every_token


def test_an_image_and_its_prompt_are_computed_once_a_group(tiny):
    policy = load_policy(tiny("qwen3_vl"))
    patches, tokens = [], []
    policy.model.model.visual.patch_embed.register_forward_hook(lambda _, __, output: patches.append(len(output)))
    policy.model.get_decoder().norm.register_forward_hook(lambda _, __, output: tokens.append(output.shape[1]))
    row = ask(noise(64, 96), "Where?")
    prompt = policy.family.render(row)
    [completions] = build_engine(policy, Settings()).generate(
        [Request(prompt, [SampleRequest(n, 3) for n in range(8)])], SamplingSettings()
    )
    trainer_logprobs(policy, row, completions, 1.0)
    assert patches == [4 * prompt.images[0].num_tokens]
    assert tokens == [len(prompt), 8, 8, len(prompt) + 8 * 2]


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "llava"])
def test_greedy_replies_equal_plain_transformers(tiny, device, decoder, family):
    policy, row = load_policy(tiny(family), device=device), mixed_rows()[2]
    [[completion]] = build_engine(policy, Settings()).generate(
        [Request(policy.family.render(row), [SampleRequest(0, 6)])], SamplingSettings(0)
    )
    assert list(completion.token_ids) == Reference(tiny(family), device=device).greedy(row, 6)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe", "internvl"])
def test_the_gpu_decoder_equals_plain_transformers_under_lora(tiny, monkeypatch, family):
    monkeypatch.setattr(embedded, "CpuDecoder", as_on_a_gpu)
    policy = load_policy(tiny(family), rank=2)
    assert_sampler_matches(policy, reference_for(policy, tiny(family), "cpu"), mixed_rows())


def test_a_search_by_blocks_finds_the_token_of_one_long_search(device):
    p = torch.randint(8, (2000, 1000), generator=torch.Generator().manual_seed(0)).float()  # so that sums are exact
    p[:, :130] = p[:, 250:600] = p[:, 990:] = 0
    draws = ((random_draws(0, len(p)) * p.sum(1)).floor() + 0.5) / p.sum(1)
    draws[0] = 0
    assert torch.equal(_invert_cdf_by_blocks(p.to(device), draws.to(device)).cpu(), _invert_cdf(p, draws))


def test_top_k_and_top_p_leave_the_importance_ratio_at_one(tiny, device):
    policy = load_policy(tiny("qwen3_vl"), device=device)
    sampling = SamplingSettings(temperature=0.7, top_k=5, top_p=0.8)
    for row, completions in zip(
        mixed_rows(), build_engine(policy, Settings()).generate(requests_for(policy), sampling), strict=True
    ):
        ratio = (trainer_logprobs(policy, row, completions, 0.7) - sampler_logprobs(completions)).exp()
        torch.testing.assert_close(ratio, torch.ones_like(ratio), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0, 0.3, 0.2]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7, 0]),
        ({"top_p": 0.8}, [0, 4 / 9, 0, 3 / 9, 2 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7, 0]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 0, 9 / 30, 4 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_stated_probabilities(options, expected):
    logits = torch.tensor([1.0, 4, 9, 3, 2]).log().expand(40_000, -1)
    bias = torch.tensor([0, 0, -1e9, 0, 0])
    tokens, _ = choose_tokens(logits, bias, random_draws(0, len(logits)), SamplingSettings(**options))
    shares = tokens.bincount(minlength=5) / len(tokens)
    assert shares.tolist() == pytest.approx(expected, abs=0.01)
    assert (shares == 0).tolist() == [share == 0 for share in expected]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "idefics3", "gemma3", "llava"])
def test_placeholders_and_ids_past_the_tokenizer_are_never_sampled(tiny, family):
    policy = load_policy(tiny(family))
    banned = [*policy.family.placeholder_ids, len(policy.bias) - 1]
    assert banned[-1] >= policy.family.chat.vocab_size
    # One coordinate of the last hidden state is pinned, so that these rows' logits are raised by 20 everywhere.
    policy.model.get_decoder().norm.register_forward_hook(
        lambda _, __, output: output.index_fill(-1, torch.tensor([0]), 1.0)
    )
    with torch.no_grad():
        policy.model.get_output_embeddings().weight[banned, 0] = 20
    row = mixed_rows()[2]
    request = Request(policy.family.render(row), [SampleRequest(seed, 5) for seed in range(4)])
    [completions] = build_engine(policy, Settings()).generate([request], SamplingSettings())
    assert all(set(banned).isdisjoint(completion.token_ids) for completion in completions)
    torch.testing.assert_close(
        sampler_logprobs(completions), trainer_logprobs(policy, row, completions, 1.0), atol=1e-4, rtol=0
    )
