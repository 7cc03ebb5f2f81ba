"""The manual's pages, and the code in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    return [code for language, code in found if language in languages]


def commands(block):
    """What follows `python -m`, in words. A line with a placeholder in place of its files or overrides is none."""
    lines = re.findall(r"-m (vlm_rl\..*)", block.replace("\\\n", " "))
    return [shlex.split(line, comments=True) for line in lines if not re.search(r"\[overrides]|--out (DIR|FILE)", line)]
