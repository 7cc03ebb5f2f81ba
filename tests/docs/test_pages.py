"""The manual's links lead somewhere, and the keys and messages that it quotes are the real ones."""

import re

import pytest

from tests.docs import keys
from tests.docs.manual import PAGES, ROOT

KEYS = list(keys.keys_of())


def source_files(*folders):
    files = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return [path for path in files if path.is_file() and path.suffix in ("", ".py", ".yaml", ".js", ".html", ".sh")]


def assert_exists(target, anchor):
    assert target.exists(), target
    if anchor:
        prose = "".join(target.read_text(encoding="utf-8").split("```")[::2])
        headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert anchors.count(anchor) == 1, f"{target.name}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    own = ROOT / "README.md" if page == "README" else ROOT / "docs" / f"{page}.md"
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", PAGES[page]):
        assert_exists(own.parent / path if path else own, anchor)


def test_the_pages_that_code_and_configs_name_exist():
    files = source_files("vlm_rl", "data_prep", "conf", "recipes", "tests", ".ci")
    text = "".join(path.read_text(encoding="utf-8") for path in files)
    named = set(re.findall(r"(?<![\w/])(docs/\w+\.md)(?:#([\w-]+))?", text))
    assert len(named) > 5
    for path, anchor in named:
        assert_exists(ROOT / path, anchor)


def test_the_readme_lists_every_page():
    listed = re.findall(r"]\(docs/(\w+)\.md\)", PAGES["README"].partition("## Docs")[2])
    assert sorted(listed) == sorted(PAGES.keys() - {"README"})


def test_the_manual_is_short_enough_to_read():
    words = sum(len(text.partition(keys.MARK)[0].split()) for text in PAGES.values())
    assert words <= 28_000, "not counting the generated list of keys"


@pytest.mark.parametrize("page", PAGES)
def test_documented_keys_exist(page):
    names = {key.name for key in KEYS}
    # Of the tables of other trainers' keys, the second column alone is ours.
    text = re.sub(r"(?m)^\|.*?\|", "", PAGES[page]) if page == "migrating" else PAGES[page]
    sections = "|".join({name.partition(".")[0] for name in names if "." in name})
    for key in re.findall(rf"`((?:{sections})(?:\.[a-z_]+)+)[`=]", text):
        assert key.endswith((".py", ".json", ".md")) or any(f"{name}.".startswith(f"{key}.") for name in names), key


def test_the_list_of_keys_is_current():
    assert PAGES["keys"] == keys.current_page(), "run: python -m tests.docs.keys"
    assert PAGES["migrating"] == keys.current_migrating_page(), "run: python -m tests.docs.keys"


def test_every_key_has_a_meaning():
    assert [key.name for key in KEYS if not key.meaning] == [], "give each field a comment, after it or above it"


def test_a_meaning_is_the_comment_after_a_field_or_else_above_it():
    source = """class Section:
    # Of the next few.
    first: int = 0  # after
    bare: str = "# no comment"
    # above, on
    # two lines
    second: int = 0
    wrapped: list[int] = field(
        default_factory=list
    )  # at its end
"""
    expected = {"first": "after", "bare": "", "second": "above, on two lines", "wrapped": "at its end"}
    assert keys.meanings_in(source) == expected


def test_a_keys_default_and_limits_are_the_schemas():
    for row in (
        "| `optim.lr` | `5e-7` | a number, at least 0 |",
        "| `model.lora.alpha` | `null` | a number, above 0 |",
        "| `model.device` | `auto` | auto, cpu, cuda |",
        "| `algorithm.views.NAME.gradient` | `false` | true, false |",
    ):
        assert row in keys.current_page()


def test_the_quoted_messages_are_the_real_ones():
    said = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "vlm_rl").rglob("*.py"))
    said = re.sub(r'"\s+f?"', "", said)  # a message may span lines
    quoted = re.findall(r"`([^`]*)`", "".join(PAGES["troubleshooting"].split("```")[::2]))
    messages = [text for text in quoted if re.fullmatch(r"[a-z-]+( [a-z]+)+", text)]
    assert len(messages) > 10 and [text for text in messages if text not in said] == []
