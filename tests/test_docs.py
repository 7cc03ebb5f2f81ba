"""The manual's commands compose, its keys exist, and its links lead somewhere."""

import re
import shlex
from dataclasses import asdict
from functools import reduce
from pathlib import Path

import pytest

from vlm_rl.config import compose
from vlm_rl.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DEFAULTS = asdict(Settings())


def commands():
    """The overrides of each command that needs no file of the reader's and no plug-in."""
    for page in PAGES:
        blocks = "".join(page.read_text().split("```")[1::2]).replace("\\\n", " ")
        for line in re.findall(r"-m vlm_rl\.(?:main|eval|sample|check) (.*)", blocks):
            if not re.search(r"NAME|--help|--config-dir|hydra[/.]", line):
                words = shlex.split(line, comments=True)
                sweeps = "--multirun" in words
                yield tuple(word.partition(",")[0] if sweeps else word for word in words if word != "--multirun")


@pytest.mark.parametrize("overrides", sorted(set(commands())), ids=" ".join)
def test_a_documented_command_composes(overrides):
    assert isinstance(compose(overrides), Settings)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_keys_exist(page):
    text = page.read_text()
    if page.name == "verl.md":
        text = "\n".join(row.split("|")[2] for row in text.splitlines() if row.startswith("|"))
    sections = "|".join(name for name, value in DEFAULTS.items() if isinstance(value, dict) and name != "env")
    for key in re.findall(rf"`((?:{sections})(?:\.[a-z_]+)+)[`=]", text):
        *parents, leaf = key.split(".")
        assert leaf in ("py", "json", "md") or leaf in reduce(dict.get, parents, DEFAULTS), key


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
