"""Rollouts of envs that a test defines."""

from tests.helpers import ask
from vlm_rl.job.build import build_engine
from vlm_rl.job.tasks import build_envs
from vlm_rl.rollout.groups import Rollout
from vlm_rl.settings import SamplingSettings, Settings
from vlm_rl.types import Row, Task


def rollout_of(policy, kind, **options):
    envs, _ = build_envs({"mix": {"test": {"_target_": f"{kind.__module__}.{kind.__name__}", **options}}})
    engine = build_engine(policy, Settings())
    policy.family.stop_ids = frozenset(range(policy.family.chat.vocab_size))  # a reply at its limit ends its turn
    return Rollout(envs, policy.family, engine, SamplingSettings(max_new_tokens=2))


def tasks(count):
    return [Task(Row(index, ask("Go.")), "test", seed=index) for index in range(count)]
