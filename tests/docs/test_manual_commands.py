"""The manual's commands run as written, in this process, with a tiny model and few steps as further overrides."""

import argparse
import base64
import json
import logging
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from hydra.core.hydra_config import HydraConfig
from PIL import ExifTags, Image

import vlm_rl
from tests.data_prep.samples import osv5m_layout, photo_table, save
from tests.docs.manual import PAGES, blocks, commands
from tests.helpers import noise, read_metrics, write_colours
from vlm_rl.config import compose
from vlm_rl.data.writer import user_prompt, write_parquet
from vlm_rl.settings import Settings

# runpy warns of a module that other tests have imported.
pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")

HYDRA_COMMANDS = ("vlm_rl.main", "vlm_rl.eval", "vlm_rl.sample", "vlm_rl.check")
SMALL = [
    *("model.device=cpu", "model.max_pixels=3136", "model.min_pixels=null", "data.check_rows=2"),
    *("trainer.total_steps=1", "trainer.groups_per_batch=2", "sampling.max_new_tokens=8", "sampling.max_turns=2"),
]
# What each would need, or why else it is not run. Any other command is.
ONLY_PARSED = {
    "a server, a judge or a plug-in": r"rollout=|env=openenv|judge|hydra/",
    "several ranks": r"nproc=|output_dir=/",
    "a public data set": r"hiyouga/|data_prep\.(vqa|nlvr2|captions)",
    "six jobs, and a smaller sweep runs": r"output_dir=sweep",
    "minutes": r"vlm_rl\.bench",
    "tests/config/test_recipes.py trains each recipe": r"^vlm_rl.main \+recipe=\w+$",
    "tests/from_verl/ converts scripts of its own": r"^vlm_rl.from_verl",
    "tests/envs/ plays these": r"my_task.py:(brevity|compute_score)",
}
BLOCKS = {
    f"{page}-{number}": own
    for page in sorted(PAGES.keys() - {"guide", "extending"})  # a test below and tests/test_extending.py run theirs
    for number, own in enumerate(filter(None, map(commands, blocks(page, "", "bash"))))
}


def is_run(words):
    return not re.search("|".join(ONLY_PARSED.values()), " ".join(words))


@pytest.fixture(autouse=True)
def as_in_a_new_process(tmp_path, monkeypatch):
    """Undoes what a command does to its process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    for logger in map(logging.getLogger, ("vlm_rl", "hydra", "hydra_plugins")):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", logger.propagate)


def python_m(module, *arguments):
    with patch.object(sys, "argv", [module, *arguments]):
        runpy.run_module(module, run_name="__main__")


def value_of(words, key, default=None):
    found = re.findall(rf"(?:^|\n){key}[=\n](.*)", "\n".join(words))
    return found[-1] if found else default


@pytest.fixture
def run(tiny, capsys):
    """Runs a command, and checks that it made what it is for."""

    def run(words, *overrides, family="qwen2_vl"):
        module, added = words[0], []
        if module in HYDRA_COMMANDS and "--help" not in words:
            added = [*SMALL, *([] if value_of(words, "model.path") else [f"model.path={tiny(family)}"])]
            added += [f"algorithm.teacher={tiny(family)}"] if value_of(words, "algorithm.teacher") else []
            added += ["trainer.epochs=0.1"] if value_of(words, "trainer.epochs") else []
            if module == "vlm_rl.main":
                added += ["eval.num_episodes=0", "trainer.eval_interval=0"]
                added += [] if value_of(words, "output_dir") else [f"output_dir=job_{len(list(Path().iterdir()))}"]
            elif module == "vlm_rl.eval" and not value_of(words, "eval.replies"):
                added += ["eval.num_episodes=2"]
        # Hydra takes no flag between overrides.
        words = sorted([*words[1:], *added, *overrides], key=lambda word: word != "--multirun")
        capsys.readouterr()
        python_m(module, *(str(Path(word).expanduser()) if word[0] == "~" else word for word in words))
        said, folder = capsys.readouterr().out, Path(value_of(words, "output_dir") or value_of(words, "--out", "."))
        if "--help" in words:
            assert "classify_grpo" in said
        elif module == "vlm_rl.main":
            jobs = [path.parent for path in folder.rglob("summary.json")]
            assert len(jobs) == (2 if "--multirun" in words else 1)
            assert {(step["reward/failed"], step["optim/skipped"]) for job in jobs for step in read_metrics(job)} == {
                (0, 0)
            }
        elif module == "vlm_rl.eval":
            assert json.loads((folder / "eval.json").read_bytes())["model"]["reward"] is not None
        elif module == "vlm_rl.sample":
            assert re.search(r"^  \d\.\d{3} \(", said, re.MULTILINE)  # a reply's reward
        elif module == "vlm_rl.check":
            only_plans = any("gpu_memory_gb" in word for word in words)
            assert ("It fits" if only_plans else "The config and the data are ready to train.") in said
        elif module == "vlm_rl.export":
            assert list(folder.glob("*model.safetensors"))
        elif module == "vlm_rl.predict":
            table = (pd.read_excel if folder.suffix == ".xlsx" else pd.read_csv)(folder)
            assert len(table) >= 10 and table.error.isna().all()
        elif module == "vlm_rl.report" and folder.suffix in (".csv", ".pdf"):
            assert folder.read_bytes().startswith((b"setting,", b"%PDF"))
        elif module == "vlm_rl.report":
            assert "<html" in Path(said.split()[-1]).read_text(encoding="utf-8")
        else:
            assert len(pd.read_parquet(next(folder.glob("*.parquet"))))
        return said

    return run


def write_class_folders():
    for label, colour in (("apple", "red"), ("lime", "green")):
        Path("photos", label).mkdir(parents=True)
        for number in range(1, 9):
            Image.blend(Image.new("RGB", (64, 64), colour), noise(64, 64, number), 0.3).save(
                f"photos/{label}/{number}.jpg"
            )


def test_the_guide_leads_from_photos_to_a_model_that_answers(run, capsys):
    write_class_folders()
    convert, check, train, export, predict, *on_a_gpu = commands("".join(blocks("guide", "bash")))
    run(convert)
    run(check, "model.max_pixels=4096", family="idefics3")
    first_look = ["trainer.total_steps=3", "trainer.sft_steps=2", "eval.num_episodes=-1"]
    said = run(train, "model.max_pixels=4096", *first_look, family="idefics3")
    run(export)
    run(predict)

    columns = re.findall(r"^\| `(.*?)` \|", PAGES["guide"], re.MULTILINE)
    assert len(columns) == 5 and [name for name in columns if name not in said] == []
    assert [step["reward/mean"] is None for step in read_metrics("run")] == [True, True, False]
    assert Path("run/report.html").exists()

    [example] = blocks("guide", "python")
    exec(example, {})
    printed = capsys.readouterr().out
    serve, request = (block for block in blocks("guide", "bash") if not commands(block))
    body = json.loads(subprocess.check_output(["bash", "-c", "curl() { cat; }\n" + request]))
    image, text = body["messages"][0]["content"]
    photo = base64.b64decode(image["image_url"]["url"].partition(",")[2])
    assert body["model"] == shlex.split(serve)[2] and Path(body["model"], "config.json").exists()
    # Both ask what training asked, and the export answers as the run does.
    assert pd.read_parquet("run/episodes").prompt[0].endswith(text["text"])
    assert json.dumps(text["text"]) in example
    assert printed == vlm_rl.load("run/checkpoints/best").generate(text["text"], [photo]) + "\n" != "\n"

    assert len(on_a_gpu) == 2
    for words in on_a_gpu:
        run(words, family="qwen3_vl")


def test_the_guides_figures_are_the_recipes():
    trainer = compose(["+recipe=classify_grpo"]).trainer
    text = " ".join(PAGES["guide"].split())
    assert f"takes {trainer.total_steps} steps" in text and f"The first {trainer.sft_steps} steps" in text


def write_rows(path, source, truth, images=1):
    row = {"data_source": source, "prompt": user_prompt("Is it red?", images), "ability": source, "extra_info": {}}
    label = {"reward_model": {"style": "rule", "ground_truth": truth}}
    write_parquet([row | label | {"images": [noise(56, 56, seed)] * images} for seed in range(2)], path)


@pytest.fixture(scope="module")
def readers_files(tiny, tmp_path_factory):
    """What the pages take a reader to have."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(home := tmp_path_factory.mktemp("reader"))
        for page in PAGES:
            for block in blocks(page, "python", "yaml"):
                if name := re.match(r"# (\S+\.(?:py|yaml))\n", block):
                    save(Path(name[1]), block)
        save(Path("replies.jsonl"), blocks("evaluation", "json")[0])
        write_class_folders()
        photo_table(home, 10, "photos.csv")
        save(Path("receipts.csv"), "image,company,date,total\n0.jpg,Maple Bakery,25/03/2018,12.00\n")
        noise(64, 64).save("photo.jpg")
        exif = Image.Exif()
        exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (45.0, 45.0, 0.0), 3: "E", 4: (4.0, 51.0, 0.0)}
        Path("Pictures/trips").mkdir(parents=True)
        noise(64, 64).save("Pictures/trips/1.jpg", exif=exif)
        osv5m_layout(Path("osv5m/osv5m"))  # a folder is taken before a hub id
        Path("osv5m/osv5m/images/test/00.zip").rename("osv5m/osv5m/images/test/04.zip")
        box = "<name>cat</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
        for split in ("train", "val"):
            save(Path(f"VOC2007/Annotations/{split}.xml"), f"<annotation><object>{box}</object></annotation>")
            save(Path(f"VOC2007/JPEGImages/{split}.jpg"), Path("photo.jpg").read_bytes())
            save(Path(f"VOC2007/ImageSets/Main/{split}.txt"), split)
            write_rows(f"photos/{split}.parquet", "geospot", '{"country": "FR"}')
            write_rows(f"nlvr2/{split.replace('val', 'dev')}.parquet", "nlvr2", "true", images=2)
            for folder in (".", "vqa", "shelves"):
                write_rows(f"{folder}/{split}.parquet", "vqa", "yes")
        data = f"data.train={write_colours(Path('colours.parquet'))}"
        lora = [
            "env=vqa",
            data,
            "model.lora.rank=2",
            "data.val=colours.parquet",
            "eval.num_episodes=2",
            "output_dir=my_run",
        ]
        lora += ["eval.shuffled_images=false", "eval.constant_answers=0"]
        vlm_rl.train([*SMALL, *lora, f"model.path={tiny('qwen2_vl')}"])
        for copy in ("run_a", "run_b", "my_sweep/0", "my_sweep/1"):
            shutil.copytree("my_run", copy)
    return home


RUN = {name: own for name, block in BLOCKS.items() if (own := list(filter(is_run, block)))}
PARSED = sorted({tuple(words) for block in BLOCKS.values() for words in block if not is_run(words)})


@pytest.mark.parametrize("block", RUN.values(), ids=RUN)
def test_a_block_of_commands_runs(block, run, readers_files, monkeypatch):
    shutil.copytree(readers_files, ".", dirs_exist_ok=True)
    if any("data_prep" in words[0] for words in block):
        for path in Path("photos").glob("*.parquet"):  # a converter writes its own
            path.unlink()
    monkeypatch.setenv("HOME", str(Path.cwd()))
    for words in block:
        run(words)


class Parsed(Exception):
    pass


@pytest.mark.parametrize("words", PARSED, ids=" ".join)
def test_any_other_command_is_understood(words, monkeypatch):
    if words[0] in HYDRA_COMMANDS:
        # Less what only a plug-in or a server's own environment can check. A sweep is its first job.
        overrides = [word for word in words[1:] if not re.search(r"^--multirun|^hydra|tag\(|^rollout\.python", word)]
        overrides = [word.partition(",")[0] if "--multirun" in words else word for word in overrides]
        assert isinstance(compose([word.replace("=NAME", "=vqa_grpo") for word in overrides]), Settings)
        return

    def parse_and_stop(parser, arguments=None):
        assert parser.parse_known_args(arguments)[1] == []
        raise Parsed

    for method in ("parse_args", "parse_intermixed_args"):
        monkeypatch.setattr(argparse.ArgumentParser, method, parse_and_stop)
    with pytest.raises(Parsed):
        python_m(*words)
