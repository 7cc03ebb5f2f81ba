import pytest

from tests.processes import require_miniwob
from vlm_rl.config import compose
from vlm_rl.config.catalog import recipes_in
from vlm_rl.errors import UserError
from vlm_rl.job.tasks import Tasks
from vlm_rl.utils.paths import shipped_folder

OPTIONS = sorted(f"{path.parent.name}={path.stem}" for path in shipped_folder("conf").glob("*/*.yaml"))


@pytest.mark.parametrize("option", OPTIONS)
def test_every_shipped_option_composes(option):
    needed = {
        "algorithm=distill": ["algorithm.teacher=a/model"],
        "env=agent": ["env.program=operator.add"],
        "env=gym": ["env.id=CartPole-v1"],
        "env=miniwob": ["env.browsers=1"],
        "env=tools": ["+env.tools.zoom=zoom"],
    }
    if option == "env=miniwob":
        require_miniwob()
    settings = compose(["+recipe=geospot_ppo", option, *needed.get(option, [])])
    group, _, name = option.partition("=")
    if group in ("algorithm", "backend", "rollout", "curriculum"):
        assert name.startswith(getattr(settings, group).name)
    elif group == "env" and name not in ("mix", "custom", "math", "openenv"):
        assert list(Tasks(settings).envs) == [name.removesuffix("_laptop").replace("pointing", "grounding")]


@pytest.fixture(scope="module")
def dapo():
    return compose(["algorithm=dapo"]).algorithm


@pytest.mark.parametrize("recipe", recipes_in(shipped_folder("recipes")))
def test_a_recipe_leaks_nothing_into_the_algorithm_chosen_on_the_command_line(dapo, recipe):
    assert compose([f"+recipe={recipe}", "algorithm=dapo"]).algorithm == dapo


def test_a_recipe_that_is_edited_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_rl.config.command.find_recipes", lambda _: {"edited": tmp_path / "edited.yaml"})
    for seed in (3, 3, 4):
        (tmp_path / "edited.yaml").write_text(f"seed: {seed}\n")
        assert compose(["+recipe=edited"]).seed == seed


def test_the_defaults_and_full_size_recipes_have_the_published_settings():
    ppo = compose(["+recipe=geospot_ppo_qwen2vl_7b"])
    assert (ppo.model.path, ppo.nproc, ppo.optim.lr) == ("Qwen/Qwen2-VL-7B-Instruct", 4, 5e-7)
    assert (ppo.trainer.total_steps, ppo.trainer.groups_per_batch, ppo.sampling.max_new_tokens) == (10_000, 8, 128)
    keys = ("ppo_epochs", "clip_epsilon", "value_coef", "entropy_coef", "gamma", "gae_lambda")
    assert [getattr(ppo.algorithm, key) for key in keys] == [4, 0.2, 0.5, 0.01, 0.99, 0.95]
    grpo = compose(["+recipe=geo3k_grpo_qwen3vl_4b"])
    assert (grpo.model.path, grpo.optim.lr, grpo.sampling.max_new_tokens) == ("Qwen/Qwen3-VL-4B-Instruct", 1e-6, 2048)
    assert (grpo.algorithm.group_size, grpo.algorithm.kl_coef) == (5, 0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.total_step=5", "Did you mean trainer.total_steps"),
        ("+trainer.total_step=5", "Did you mean trainer.total_steps"),
        ("lr=1e-5", "Did you mean optim.lr"),
        ("+model.lora.rnk=8", "Did you mean model.lora.rank"),
        ("+typo.inner=1", "typo is not a config key"),
        ("+typo=1", "typo is not a config key"),
        ("recipe=geospot_ppo", r"\+recipe=NAME"),
        ("+recipe=geospot_pop", "geospot_ppo"),
        ("algorithm=gpro", "grpo"),
        ("optim.lr=fast", "optim.lr"),
        ("optim.lr=1,2", "--multirun"),
        ("sampling.top_p=0", "above 0 and at most 1"),
        ("optim.lr=inf", "optim.lr=inf is out of range: set it to a number at least 0"),
        ("optim.betas=[0.9,nan]", "optim.betas.1=nan is not valid: input should be a finite number"),
        ("curriculum.stages=[{},{start_reward:inf}]", "curriculum.stages.1.start_reward=inf .* finite number"),
        ("rollout=vllm rollout.memory_fraction=1", "memory_fraction=1.0 .* above 0 and below 1"),
        ("sample.num_rows=0", "sample.num_rows=0 .* at least 1"),
        ("tracking.wandb_mode=off", "wandb_mode=off is unknown: choose one of online, offline"),
        ("algorithm.advantage=grp", "advantage=grp is unknown: choose one of .*group_norm.* FILE.py:NAME"),
        ("+algorithm.views.a.images=[1]", r"views.a.images=\[1\] is not valid: input should be a valid string"),
        ("+algorithm.views.a={model:m,max_pixels:0}", "algorithm.views.a.max_pixels=0 .* at least 1"),
        ("model.dtype=half", "float32, bfloat16"),
        ("algorithm=grpo algorithm.group_size=1", "group_size to 2 or more"),
        ("algorithm=grpo algorithm.gamma=0.9", "would be ignored"),
        ("model.lora.alpha=8", "set a rank"),
        ("model.freeze_vision=false model.vision_cache_dir=cache", "freeze both"),
        ("env.near_mis=0", "near_mis"),
        ("+env.near_mis=0", "Did you mean near_miss"),
        ("env=mix +env.mix.vqa=vqa", r"\+env@env.mix.vqa=vqa"),
        ("output_dir=résumé(1)", "quoting special characters"),
        ("algorithm=grpo optim.critic_lr=0.1", "has no critic"),
        ("env=mix", "env.mix is empty"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(overrides, message):
    with pytest.raises(UserError, match=message):
        Tasks(compose(overrides.split()))
