"""PAPO and distillation, from the config to the gradient, against plain transformers on one row at a time."""

import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import ImageOps

from tests.helpers import colour_overrides, noise, read_metrics, relative_error, train_colours, write_colours
from tests.reference import Reference
from vlm_rl.algorithms.batch import TokenBatch
from vlm_rl.algorithms.distill import distill, group_kl
from vlm_rl.algorithms.papo import mask_patches
from vlm_rl.backends.fsdp import FsdpBackend
from vlm_rl.config import compose
from vlm_rl.data.writer import user_prompt, write_parquet
from vlm_rl.envs import BaseEnv
from vlm_rl.errors import UserError
from vlm_rl.job.build import build_trainer, open_model
from vlm_rl.job.tasks import Tasks
from vlm_rl.testing import Trial
from vlm_rl.testing.random_models import write_tiny_model
from vlm_rl.testing.trials import named
from vlm_rl.types import Message, Transition

HERE = "tests.algorithms.test_views"


def spoil(image, rng=None):
    """In place first, and then at another size."""
    image.paste("black", (0, 0, 30, 30))
    return ImageOps.invert(image).resize((image.width + 60, image.height))


def unchanged(image, rng):
    return image


class LooksTwice(BaseEnv):
    def reset(self, task):
        return 0, task.row.messages

    def step(self, state, reply):
        again = [noise(60, 90, reply.token_ids[0] % 2), "And this?"]
        return Transition(1, again, reply.token_ids[0] % 5, bool(state), {})


def one_step(model, folder, *overrides, turns=1):
    """Its metrics, its groups, and the gradient that the optimiser was about to use."""
    rows = [
        {"prompt": user_prompt("Which?", count), "images": [noise(70, 56 + 30 * n, n + count) for n in range(count)]}
        | {"data_source": "x", "ability": "", "reward_model": {"ground_truth": "a"}, "extra_info": {"index": count}}
        for count in (1, 2)
    ]
    write_parquet(rows, folder / "colours.parquet")
    more = ["model.max_pixels=null", "algorithm.group_size=4", "algorithm.kl_coef=0", *overrides]
    settings = compose(colour_overrides(model, folder / "run", *more))
    if turns > 1:
        settings.env = {"_target_": f"{HERE}.LooksTwice"}
    tasks, gradients, trial = Tasks(settings), {}, Trial()
    trainer = build_trainer(settings, tasks, tasks.open("train"), None, loader := open_model(settings.model))
    loader.family.stop_ids = range(10**6)  # no turn counts as cut off

    def keep(backend, *_):
        weights = backend.policy.model.named_parameters()
        gradients.update({name: weight.grad.clone() for name, weight in weights if weight.grad is not None})
        return 1.0

    with mock.patch.object(FsdpBackend, "_step", keep):
        trainer.train_step(trial)
    return trial.metrics[0], trial.groups, gradients


def plain_logprobs(reference, group, change=lambda image: image):
    parts = [part if isinstance(part, str) else change(part.copy()) for part in group.task.row.messages[0].content]
    rows = [reference.scores((Message("user", tuple(parts)),), one.reply_token_ids)[0] for one in group.episodes]
    return torch.cat(rows)


def plain_advantages(group):
    rewards = torch.tensor([episode.reward for episode in group.episodes])
    lengths = torch.tensor([len(episode.reply_token_ids) for episode in group.episodes])
    return ((rewards - rewards.mean()) / (rewards.std() + 1e-6)).repeat_interleave(lengths)


def assert_same(metrics, gradients, loss, reference):
    loss.backward()
    expected = dict(reference.model.named_parameters())
    assert metrics["loss/total"] == pytest.approx(loss.item(), abs=2e-5) and len(gradients) > 10
    ours, theirs = (
        torch.cat([one.flatten() for one in side])
        for side in (gradients.values(), (expected[n].grad for n in gradients))
    )
    assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize(
    ("family", "gradient", "more"),
    [
        ("qwen2_5_vl", False, []),
        ("qwen3_vl", True, ["model.freeze_vision=false", "backend.max_tokens_per_pack=100"]),
        ("idefics3", True, []),
        ("llava", True, []),
    ],
)
def test_papo_equals_plain_transformers(tiny, tmp_path, family, gradient, more):
    masked_coef = 0.2 * gradient
    options = f"{{perception_coef:0.5,original_entropy_coef:0.1,masked_entropy_coef:{masked_coef}}}"
    view = [f"+algorithm.views.masked.images={HERE}.spoil", f"+algorithm.views.masked.gradient={gradient}"]
    overrides = ["algorithm=papo", f"+algorithm.loss_options={options}", *view, *more]
    metrics, groups, gradients = one_step(tiny(family), tmp_path, *overrides)

    reference = Reference(tiny(family))
    logprobs = torch.cat([plain_logprobs(reference, group) for group in groups])
    with torch.set_grad_enabled(gradient):
        masked = torch.cat([plain_logprobs(reference, group, spoil) for group in groups])
    perception = ((masked - logprobs).exp() - (masked - logprobs) - 1).clamp(-10, 10).mean()
    surrogate = -(torch.cat(list(map(plain_advantages, groups))) * (logprobs - logprobs.detach()).exp()).mean()
    loss = surrogate - 0.5 * perception + 0.1 * -logprobs.mean() + masked_coef * -masked.mean()
    assert 0.01 < metrics["papo/kl"] == pytest.approx(perception.item(), abs=1e-4)
    assert_same(metrics, gradients, loss, reference)


@pytest.mark.parametrize("with_reward", [False, True])
def test_distillation_equals_plain_transformers(tiny, tmp_path, with_reward):
    folder = write_tiny_model("qwen2_5_vl", tmp_path / "teacher", seed=1, num_hidden_layers=3)
    config = json.loads((folder / "preprocessor_config.json").read_text())
    config |= {"min_pixels": 12544, "size": {"shortest_edge": 12544, "longest_edge": 50176}, "image_mean": [0.1] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    overrides = ["algorithm=grpo", "algorithm.normalizer=token"] if with_reward else ["algorithm=distill"]
    overrides += [f"algorithm.teacher={folder}", "+algorithm.loss_options.teacher_coef=0.7"]
    overrides += ["algorithm.teacher_top_k=0", "backend.max_tokens_per_pack=60"]
    metrics, groups, gradients = one_step(tiny("qwen2_vl"), tmp_path, *overrides)

    student, teacher = Reference(tiny("qwen2_vl")), Reference(folder)
    messages = groups[0].task.row.messages
    assert teacher.inputs(messages)["input_ids"].numel() > student.inputs(messages)["input_ids"].numel()
    logprobs, taught = (torch.cat([plain_logprobs(one, group) for group in groups]) for one in (student, teacher))
    reverse_kl = (logprobs - taught).detach()
    lengths = [len(episode.reply_token_ids) for group in groups for episode in group.episodes]
    by_episode, later = reverse_kl.split(lengths), []
    for index, own in enumerate(by_episode):
        others = [one for other, one in enumerate(by_episode) if other != index and other // 4 == index // 4]
        excess = own - torch.cat(others).mean()
        later += [sum(0.9 ** (u - t) * excess[u] for u in range(t + 1, len(own))) for t in range(len(own))]
    own_terms = torch.cat(list(map(plain_advantages, groups))) if with_reward else -0.7 * torch.tensor(later)
    advantages = own_terms - 0.7 * reverse_kl
    assert 0.1 < metrics["distill/kl"] == pytest.approx(reverse_kl.mean().item(), abs=1e-4)
    assert_same(metrics, gradients, -(advantages * (logprobs - logprobs.detach()).exp()).mean(), student)


@pytest.mark.parametrize(("family", "more"), [("qwen2_vl", ["backend.max_tokens_per_pack=60"]), ("llava", [])])
def test_distillation_over_the_likeliest_tokens_equals_plain_transformers(tiny, tmp_path, family, more):
    folder = write_tiny_model(family, tmp_path / "teacher", seed=1)
    more = [*more, f"+algorithm.views.same.images={HERE}.unchanged", "+algorithm.views.same.gradient=true"]
    more += ["algorithm.teacher_gamma=0"]
    metrics, groups, gradients = one_step(
        tiny(family), tmp_path, "algorithm=distill", f"algorithm.teacher={folder}", *more
    )

    student, teacher, losses, in_rest = Reference(tiny(family)), Reference(folder), [], []
    for group in groups:
        prompt = student.inputs(messages := group.task.row.messages)["input_ids"][0].tolist()
        for reply in (episode.reply_token_ids for episode in group.episodes):
            own, theirs = (
                one.log_softmax(messages, [*prompt, *reply])[len(prompt) - 1 : -1] for one in (student, teacher)
            )
            for log_p, log_q, token in zip(own, theirs.detach(), reply, strict=True):
                top, rest = log_q.argsort(descending=True).tensor_split([32])
                ratio, log_rest = log_p - log_q, log_p[rest].logsumexp(0)
                rest_ratio = log_rest - log_q[rest].logsumexp(0)
                in_rest.append(token in rest)
                sampled = in_rest[-1] * (ratio[token] - rest_ratio).detach() * (log_p - log_p.detach())[token].exp()
                losses.append((log_p.exp() * ratio)[top].sum() + log_rest.exp() * rest_ratio + sampled)
    assert any(in_rest)
    assert_same(metrics, gradients, torch.stack(losses).mean(), student)


@pytest.mark.parametrize("foreign", [False, True])
def test_the_likeliest_tokens_keep_the_kls_gradient_and_lower_its_noise(foreign):
    generator = torch.Generator().manual_seed(0)
    logits, teacher = 2 * torch.randn(2, 12, generator=generator, dtype=torch.float64)
    log_p, log_q = logits.requires_grad_().log_softmax(0), teacher.log_softmax(0) - 0.1 * foreign
    top, ids = (one.expand(12, -1) for one in log_q.topk(4))
    if foreign:  # the teacher's likeliest tokens include one that the policy lacks
        top, ids = F.pad(top, (1, 0), value=-math.inf), F.pad(ids, (1, 0))

    def gradients(**likeliest):
        """One for each token that could be sampled."""
        zeros = torch.zeros(12)
        batch = TokenBatch(log_p, zeros, log_p.detach(), None, None, zeros, zeros, 1, {"teacher": log_q}, **likeliest)
        return torch.stack([torch.autograd.grad(one, logits, retain_graph=True)[0] for one in distill(batch, 0.2)[0]])

    [exact], chances = (
        torch.autograd.grad(log_p.exp() @ (log_p - log_q), logits, retain_graph=True),
        log_p.detach().exp(),
    )
    sampled, split = gradients(), gradients(top_logprobs=log_p[ids], teacher_top_logprobs=top)
    assert torch.allclose(chances @ sampled, exact) and torch.allclose(chances @ split, exact)
    assert chances @ (split - exact).square().sum(1) < 0.5 * chances @ (sampled - exact).square().sum(1)


def test_an_episode_alone_in_its_group_has_no_kl_to_be_compared_with():
    logprobs, zeros = torch.tensor([-1.0, -2.0, -3.0]), torch.zeros(3)
    views, baseline = {"teacher": zeros - 2.5}, group_kl([logprobs + 2.5])
    batch = TokenBatch(logprobs, zeros, logprobs, None, None, zeros, zeros, 1, views, group_kl=baseline)
    assert distill(batch, 0.2, teacher_gamma=0.9)[0].tolist() == [1.5, 0.5, -0.5]


def test_a_view_changes_the_images_of_every_turn(tiny, tmp_path):
    views = [f"+algorithm.views.{name}.images={HERE}.{name}" for name in ("spoil", "unchanged")]
    groups = []
    with named(lambda rewards, group: groups.append(group) or rewards) as advantage:
        one_step(tiny("qwen2_5_vl"), tmp_path, "algorithm=grpo", *views, f"algorithm.advantage={advantage}", turns=2)
    reference, group = Reference(tiny("qwen2_5_vl")), groups[0]
    for episode in group.episodes:
        first, second = episode.turns
        assert episode.targets.views["unchanged"] == pytest.approx(episode.logprobs, abs=1e-5)
        opening, later = (
            Message("user", tuple(part if isinstance(part, str) else spoil(part.copy()) for part in message.content))
            for message in (*group.task.row.messages, *second.messages)
        )
        prompt = reference.inputs((opening,))["input_ids"][0].tolist()
        whole = reference.inputs((opening, Message("assistant", ("",)), later))["input_ids"][0].tolist()
        row = [*prompt, *first.reply.token_ids, *whole[len(prompt) :], *second.reply.token_ids]
        count = len(second.reply.token_ids)
        expected = reference.log_softmax((opening, later), row)[-count - 1 : -1][range(count), row[-count:]]
        assert episode.targets.views["spoil"][-count:] == pytest.approx(expected.detach(), abs=1e-4)


def test_masked_images_stay_out_of_the_features_on_disk(tiny, tmp_path):
    one_step(tiny("qwen2_vl"), tmp_path, "algorithm=papo", f"model.vision_cache_dir={tmp_path / 'features'}")
    assert len(list(tmp_path.glob("features/*/*.safetensors"))) == 3


def test_patches_are_masked_whole_and_as_often_as_asked():
    image = noise(300, 450).point(lambda value: value | 1)
    black = np.asarray(mask_patches(image, np.random.default_rng(0))).sum(-1) == 0
    assert black.mean() == pytest.approx(0.6, abs=0.05)
    assert (black == black[::14, ::14].repeat(14, 0).repeat(14, 1)[:450, :300]).all()


def test_distillation_needs_no_reward_and_lowers_the_held_out_kl(tiny, tmp_path):
    teacher = write_tiny_model("qwen2_vl", tmp_path / "teacher", seed=1)
    more = "env.rewards.colour=null eval.num_episodes=8 trainer.total_steps=25 algorithm.group_size=16 optim.lr=3e-3"
    more += f" data.val={write_colours(tmp_path / 'val.parquet', height=57)}"
    train_colours(
        tiny("qwen2_vl"), tmp_path / "run", "algorithm=distill", f"algorithm.teacher={teacher}", *more.split()
    )
    results = json.loads((tmp_path / "run/eval.json").read_text())
    assert results["model"]["distill/kl"] < 0.7 * results["baseline"]["distill/kl"]
    assert results["model"]["verdict"][0]["level"] == "good"
    assert "no_variance" not in (tmp_path / "run/events.jsonl").read_text()
    assert read_metrics(tmp_path / "run")[0]["distill/kl"] > 0


def test_a_teacher_with_another_vocabulary_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match=r"algorithm\.teacher: .* another vocabulary"):
        train_colours(tiny("qwen2_vl"), tmp_path / "run", "algorithm=distill", f"algorithm.teacher={tiny('idefics3')}")
