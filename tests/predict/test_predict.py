"""`vlm_rl.predict` on a run, a checkpoint or an export."""

import csv
import gc
import os
import re
import shutil
import signal
import weakref
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import vlm_rl
from tests.envs.agent.programs import client_of
from tests.predict.files import NAMES, write_lines
from vlm_rl.config import compose
from vlm_rl.config.prompting import Prompting
from vlm_rl.data.dataset import Dataset
from vlm_rl.data.questions import Question, questions_of
from vlm_rl.envs.agent import image_part
from vlm_rl.envs.stepping import reset_env, step_env
from vlm_rl.errors import UserError
from vlm_rl.job.launch import launch
from vlm_rl.models.families.base import ModelFamily
from vlm_rl.models.loading import ModelLoader
from vlm_rl.models.trained import PROMPTING_FILE
from vlm_rl.predict import job
from vlm_rl.predict.asking import Asker
from vlm_rl.predict.options import Options, settings_for
from vlm_rl.rollout.groups import Rollout
from vlm_rl.settings import DataSettings
from vlm_rl.tracking.episodes import episode_rows
from vlm_rl.types import Reply, images_in, text_of
from vlm_rl.utils.collectives import all_gather

TOKENS = ["prompt_token_ids", "image_digests", "reply_token_ids"]


@pytest.fixture
def predict(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(home / "photos", "photos")

    def run(model="run", *overrides, source="photos", out="out.csv", **options):
        path = str(home / model if (home / model).exists() else model)
        job.predict(Options(path, Path(source), Path(out), **options), ["model.device=cpu", *overrides])
        if out.endswith(".csv"):
            with open(out, newline="", encoding="utf-8") as file:
                return [row | {"reply": re.sub(r"^'(?=\s*[=+@-])", "", row["reply"])} for row in csv.DictReader(file)]
        return (pd.read_parquet(out) if "parquet" in out else pd.read_json(out, lines=True)).to_dict("records")

    return run


@pytest.fixture
def sampled(monkeypatch):
    """The tokens of each prompt and reply, and the images. A random model's text hides most differences."""
    seen, run = [], Rollout.run

    def watched(*arguments):
        groups = run(*arguments)
        seen.extend(tuple(list(row[key]) for key in TOKENS) for one in groups for row in episode_rows(one, 0))
        return groups

    monkeypatch.setattr(Rollout, "run", watched)
    return seen


def evaluated_tokens(home, step):
    episodes = vlm_rl.read_episodes(home / "run", "model", ["step", *TOKENS])
    return [tuple(map(list, row)) for row in episodes[episodes.step == step][TOKENS].to_numpy()]


def replies(rows):
    return [row["reply"] for row in rows]


def evaluated(home, step):
    episodes = vlm_rl.read_episodes(home / "run", "model")
    return list(episodes[episodes.step == step].reply)


def test_a_run_a_lone_checkpoint_and_an_export_reply_as_in_evaluation(home, predict, sampled):
    assert len(set(evaluated(home, 3))) > 1 and evaluated(home, 3) != evaluated(home, 2)
    rows = predict()
    assert [row["image"] for row in rows] == NAMES and replies(rows) == evaluated(home, 3)
    shutil.copytree(home / "run/checkpoints/step_2", "alone")
    assert replies(predict("alone", out="a.parquet", batch_size=2)) == evaluated(home, 2)
    assert replies(predict("exported", out="a.jsonl")) == evaluated(home, 2)
    assert sampled == evaluated_tokens(home, 3) + evaluated_tokens(home, 2) * 2


def test_a_run_of_an_earlier_release_finds_its_question_in_its_data(home, predict, sampled):
    shutil.copytree(home / "run", "old", ignore=shutil.ignore_patterns(PROMPTING_FILE))
    config = Path("old/config.yaml")
    config.write_text(config.read_text().replace("mine/ask.jinja", "'Look. {{ content }}'"))
    assert replies(predict("old")) == evaluated(home, 3) and sampled == evaluated_tokens(home, 3)
    config.write_text(config.read_text().replace("train.jsonl", "gone.jsonl"))
    with pytest.raises(UserError, match=r"question is not known.*no longer there.*--prompt"):
        predict("old", out="other.csv")


def test_it_continues_after_an_interruption_and_a_bad_file_costs_one_row(home, predict, monkeypatch, capsys):
    Path("photos/2b.jpg").write_text("not a photo")
    sampled, plain = [], job._predict_batch

    def watched(asker, check, rollout, batch):
        sampled.extend(one.where for _, one in batch)
        if len(sampled) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return plain(asker, check, rollout, batch)

    monkeypatch.setattr(job, "_predict_batch", watched)
    with pytest.raises(KeyboardInterrupt, match="has 2 of 6 rows"):
        predict(batch_size=2)
    before = Path("out.csv").read_bytes()
    for change, reason in [
        (lambda: predict("run/checkpoints/step_2"), "another model"),
        (lambda: predict(prompt="Why?"), "another prompt"),
        (lambda: predict("run", "data.system_prompt=Hi"), "another prompt"),
        (lambda: predict("run", "sampling.max_new_tokens=2"), "another sampling"),
        (lambda: predict(source=home / "others"), "another --source"),
    ]:
        with pytest.raises(UserError, match=reason):
            change()
    assert Path("out.csv").read_bytes() == before

    Path("out.csv").write_bytes(before + b"my own note")
    rows = predict()
    bad = rows.pop(3)
    assert replies(rows) == evaluated(home, 3) and sorted(sampled) == sorted([*NAMES, "2b.jpg"])
    assert (bad["image"], bad["reply"]) == ("2b.jpg", "") and "no known format" in bad["error"]
    assert "2b.jpg" in capsys.readouterr().err and b"my own note" in Path("out_edited_1.csv").read_bytes()


def test_no_image_outlives_its_batch(predict, monkeypatch):
    """Without the garbage collector, which seldom runs in a process that has imported torch."""
    images, render = [], ModelFamily.lay_out_prompt

    def watched(family, messages):
        images.extend(map(weakref.ref, images_in(messages)))
        return render(family, messages)

    monkeypatch.setattr(ModelFamily, "lay_out_prompt", watched)
    gc.disable()
    try:
        predict(batch_size=1)
        assert len(images) > len(NAMES) and sum(one() is not None for one in images) <= 2
    finally:
        gc.enable()


def test_a_table_gives_a_row_for_each_of_its_own(home, predict, sampled):
    lines = ["My photos;;", "ID;File name;Question", "a;photos\\1.png;", "b;absent.png;Why?", "=c;photos/1.png;Why?"]
    Path("table.csv").write_text("\r\n".join(lines), "utf-8-sig")
    usual, absent, other = predict(source="table.csv")
    assert usual["reply"] == evaluated(home, 3)[1] and sampled[0] == evaluated_tokens(home, 3)[1] != sampled[1]
    predict(source="photos/1.png", out="one.csv", prompt="Why?")
    assert sampled[2] == sampled[1]
    assert (other["id"], other["question"]) == ("'=c", "Why?") and "absent.png" in absent["error"]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["run", "optim.lr=1"], {}, "optim.lr would be ignored"),
        (["run", "+recipe=vqa_grpo"], {}, "leave out .recipe"),
        (["run", "data.max_prompt_tokens=2"], {}, "no row can be put to the model"),
        (["run"], {"out": "photos.txt"}, "no known ending"),
        (["run"], {"out": "mine.csv"}, "predict did not write it"),
        (["run"], {"source": "empty"}, "holds no photo"),
        (["run"], {"source": "mine.csv"}, "no column for image"),
        (["run"], {"sheet": "A"}, "--sheet is for a table"),
        (["run"], {"env": "vqa"}, "--env is for a mix"),
        (["run", "env=gym"], {}, "makes its own tasks"),
        (["run", "env=openenv"], {}, "makes its own tasks"),
        (["empty"], {}, "the question is not known"),
    ],
)
def test_a_mistake_is_named(predict, arguments, options, message):
    Path("empty").mkdir()
    Path("mine.csv").write_text("a,b\n1,2\n")
    with pytest.raises(UserError, match=message):
        predict(*arguments, **options)
    assert Path("mine.csv").read_text() == "a,b\n1,2\n"


def test_an_exports_own_env_runs_only_if_it_is_trusted(home, predict):
    shutil.copytree(home / "exported", "theirs")
    Path("theirs/user_code").mkdir()
    Path("theirs/user_code/env.py").write_text("from vlm_rl.envs.classify import ClassifyEnv as Mine\n")
    stored = Prompting.read(Path("theirs", PROMPTING_FILE))
    stored.values["env"]["_target_"] = "gone/env.py:Mine"
    replace(stored, user_code={"gone/env.py": ["env.py"]}).write(Path("theirs"))
    with pytest.raises(UserError, match="--trust-code"):
        predict("theirs")
    assert replies(predict("theirs", trust_code=True)) == evaluated(home, 2)


def test_an_export_with_a_built_in_env_brings_no_code_by_another_way(home, tmp_path):
    stored = Prompting.read(home / "exported" / PROMPTING_FILE)
    target = stored.values["env"]["_target_"]
    stored.values["env"]["defaults"] = ["_self_", "agent"]
    stored.values["model"] = {"family": "family.py:Mine"}
    replace(stored, user_code={target: ["env.py:Mine"]}).write(tmp_path)
    settings, _ = settings_for(Options(str(tmp_path), home / "photos", Path("out.csv")), [])
    assert (settings.env["_target_"], settings.model.family) == (target, None)


def agent(task, endpoint):
    content = [*map(image_part, task.row.images), {"type": "text", "text": "Look."}]
    client_of(endpoint).chat.completions.create(model=endpoint.model, messages=[{"role": "user", "content": content}])
    return f"{len(task.row.images)} {task.row.extra_info.get('city')}"


def test_an_agent_program_answers_for_photos_and_for_a_table_of_its_own_columns(predict, tiny):
    write_lines("cities.jsonl", [{"city": "Oslo"}, {"city": "Lima"}])
    job = ["env=agent", f"env.program={__name__}.agent", "algorithm=grpo", f"model.path={tiny('qwen2_vl')}"]
    job += ["model.device=cpu", "data.train=cities.jsonl", "data.answer_key=''", "eval.num_episodes=0"]
    job += ["trainer.total_steps=1", "trainer.groups_per_batch=1", "algorithm.group_size=2", "output_dir=agent"]
    vlm_rl.train([*job, "sampling.max_new_tokens=2"], rewards={"size": lambda reply, task: len(reply.text)})
    assert replies(predict("agent", source="cities.jsonl")) == ["0 Oslo", "0 Lima"]
    assert replies(predict("agent", source="photos/1.png", out="one.csv")) == ["1 None"]


def test_an_agent_is_not_given_an_empty_question_in_place_of_the_rows_own(home):
    settings = compose(["env=agent", f"env.program={__name__}.agent", "data.train=null"])
    with pytest.raises(UserError, match="ask different questions"):
        Asker(settings, Options("model", home / "photos", Path("out.csv")), Prompting({}, {"": Question()}))


@pytest.mark.parametrize(
    ("overrides", "asks"),
    [
        (["env=extract", "env.fields=[date,total]"], "date, total"),
        (
            ["env=geospot", "curriculum=geospot_laptop", "curriculum.stages.4.params.weights.city=0"],
            "Region: <name>\nCo",
        ),
        (["env=grounding"], "bbox"),
        (["env=zoom"], "To look closer"),
        (["env=caption"], "What?"),
    ],
)
def test_an_env_writes_its_prompt_with_no_label(home, overrides, asks):
    options = Options("model", home / "photos", Path("out.csv"))
    asker = Asker(compose(overrides), options, Prompting({}, {"": Question("What?")}))
    env = asker.tasks.envs[asker.env_name]
    state, messages = reset_env(env, asker.task(0, next(iter(asker.inputs)).content))
    assert asks in text_of(messages) and step_env(env, state, Reply("A cat.")).done
    assert step_env(env, state, Reply("zoom center")).done == ("env=zoom" not in overrides)


def test_what_the_training_prompts_share_is_kept_for_a_new_question(tmp_path):
    def question_of(*texts, system="Be brief."):
        said = [[{"from": "system", "value": system}, {"from": "human", "value": text}] for text in texts]
        rows = [{"conversations": [*turns, {"from": "gpt", "value": "Yes"}]} for turns in said]
        write_lines(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl", rows)
        return questions_of(Dataset(path, DataSettings(), "data.train"), lambda _: "env")["env"]

    varied = question_of(*["<image>\nFind x. Use a box."] * 3, "<image>\nFind the max. Use a box.")
    system, user = varied.prompt("Find y.", 1, None)
    assert varied.text is None and (system["content"], user["content"]) == ("Be brief.", "<image>\nFind y. Use a box.")
    assert varied.prompt("Is <image> it? Use a box.", 1, None)[1]["content"] == "Is <image> it? Use a box."
    assert question_of("Is the cat in New York?", "Is the dog in New York?").ending == ""
    assert question_of("What? <image>", "What? <image>").prompt(None, 1, None)[1]["content"] == "What? <image>"


def parameter_names(settings):
    policy, _ = ModelLoader(settings.model).load_on_meta(merge_lora=False)
    return all_gather([name for name, _ in policy.named_parameters()])


def test_two_ranks_predict_and_evaluate_as_one_does(home, predict, tmp_path):
    Path("photos/0a.jpg").write_text("")
    rows = predict("run", "nproc=2", batch_size=1)
    assert rows.pop(1)["error"] and replies(rows) == evaluated(home, 3)

    factor, model = 3, [f"model.path={home / 'run'}", "model.device=cpu"]
    job = [*model, "env=custom", f"data.val={home / 'val.jsonl'}", "sampling.max_new_tokens=4", "eval.baseline=none"]
    rewards = {"size": lambda reply, task: sum(reply.token_ids) % factor}
    alone, shared = (vlm_rl.evaluate([*job, f"nproc={n}", f"output_dir=on_{n}"], rewards) for n in (1, 2))
    assert shared == alone and alone["model"]["reward/size"] > 0
    assert vlm_rl.read_episodes("on_2").equals(vlm_rl.read_episodes("on_1"))

    first, second = launch(parameter_names, compose([*model, "nproc=2"]))  # as for a server with unmerged adapters
    assert first == second and any("lora_A" in name for name in second)
