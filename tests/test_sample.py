import pytest

from tests.helpers import colour_overrides, noise
from vlm_rl.config import compose
from vlm_rl.errors import UserError
from vlm_rl.sample import describe, sample
from vlm_rl.tracking.console import printable
from vlm_rl.types import Episode, Group, Prompt, Reply, Row, Task, Turn


@pytest.fixture
def shown(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise(64, 64).save("photo.png")

    def run(*overrides, env=None):
        own = [f"env={env}", f"model.path={tiny('qwen2_vl')}", "sampling.max_new_tokens=3"]
        sample(compose([*(own if env else colour_overrides(tiny("qwen2_vl"), tmp_path / "run")), *overrides]))
        return capsys.readouterr().out

    return run


def test_named_rows_follow_the_seed_and_sampling_settings(shown):
    keys = ["sample.rows=[5,2]", "sample.group_size=3", "sampling.temperature=0.7", "sampling.top_p=0.9"]
    first = shown(*keys)
    assert first.index("row 5:") < first.index("row 2:") and first.count("(colour ") == 6
    assert first == shown(*keys) != shown(*keys, "seed=1")
    assert len(set(shown(*keys, "sampling.top_k=1").split("\n\n")[0].splitlines()[3:])) == 1


def test_your_own_image_takes_the_datas_prompt_or_your_own(shown):
    assert "your input: <image>Which?\n  -" in shown("sample.image=photo.png")
    own = ["sample.image=[photo.png,photo.png]", 'sample.prompt="Same, <image> and <image>?"']
    scored = shown(*own, "sample.truth=yes", env="vqa")
    assert "Same, <image> and <image>?\nAnswer with" in scored and "(accuracy 0.00" in scored


def test_an_env_that_needs_a_label_is_passed_over_without_one(shown):
    assert "your input: <image>Where?\n  -" in shown("sample.image=photo.png", "sample.prompt=Where?", env="geospot")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sample.image=absent.png", r"sample\.image: .*absent\.png.*not found"),
        ("sample.image=colours.parquet", r"sample\.image: .*no known format"),
        ("sample.prompt='<image>'", r"sample\.prompt: .*1 <image> marker\(s\) for 0"),
        ("sample.imag=photo.png", r"Did you mean sample\.image"),
        ("sample.rows=[8]", "no row 8"),
        ("sample.truth=a", "give sample.image or sample.prompt"),
        ("sample.image=photo.png sample.env=vqa", "set sample.env"),
        ("sample.image=photo.png data.max_prompt_tokens=2", "your input: its prompt has"),
    ],
)
def test_a_mistake_names_its_key(shown, overrides, message):
    with pytest.raises(UserError, match=message):
        shown(*overrides.split())


def test_no_text_can_steer_the_terminal():
    turn = Turn(Prompt(), Reply("\x1b[2J\x9b\u202e"), (), None, {"error": "\x07"}, "\x1b]0;")
    text = printable(describe(Group(Task(Row(0, (), "\r"), "env"), Prompt(), [Episode([turn])], "\x08")))
    assert text.replace("\n", "").isprintable() and "\\x1b[2J" in text
